import pytest

from tvm_ext.relay_ops import TABLE


@pytest.fixture
def scratch_table():
    """Takes back whatever a test registers. TVM remembers an operator's name, so use it once."""
    before = {name: list(operator.implementations) for name, operator in TABLE.items()}
    yield
    for name in set(TABLE) - set(before):
        del TABLE[name]
    for name, implementations in before.items():
        TABLE[name].implementations[:] = implementations
