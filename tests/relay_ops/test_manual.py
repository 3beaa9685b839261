"""The manual says what the code does."""

import re
from pathlib import Path

import pytest

from tvm_ext import relay_ops
from tvm_ext.relay_ops._manual import refreshed

PAGE = (Path(__file__).parents[2] / "docs" / "operators.md").read_text(encoding="utf-8")


def test_the_table_is_current():
    assert refreshed(PAGE) == PAGE, "run: python -m tvm_ext.relay_ops._manual docs/operators.md"


def test_every_public_name_is_described():
    assert [name for name in relay_ops.__all__ if not re.search(rf"`{name}\b", PAGE)] == []


@pytest.mark.usefixtures("scratch_table")
def test_the_examples_run():
    examples = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    assert examples and all("assert" in example for example in examples)
    exec("\n".join(examples), {})
