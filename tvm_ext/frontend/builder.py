"""A block builder that marks each binding with the ONNX node that it came from."""

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import tvm
from tvm import relax

_current: ContextVar["Builder"] = ContextVar("builder")
# TVM keeps the builders with an open function on one stack for the whole process.
_BUILDING = threading.Lock()


class Builder(relax.BlockBuilder):
    def __init__(self) -> None:
        super().__init__()
        self._numbers = itertools.count()
        self._span = None

    @staticmethod
    def active() -> "Builder":
        """The builder of the node that is being converted."""
        return _current.get()

    @contextmanager
    def main(self, parameters: list[relax.Var]) -> Iterator[None]:
        """Opens the function `main`."""
        with _BUILDING, self.function("main", parameters, {"num_input": len(parameters)}):
            try:
                yield
            except BaseException:
                self._end_block()  # TVM prints a warning about a block that is left open.
                raise

    @contextmanager
    def converting(self, label: str) -> Iterator[None]:
        """Makes this the active builder, and attributes what it emits to `label`."""
        outer_span = self._span
        self._span = tvm.ir.Span(tvm.ir.SourceName(label), 0, 0, 0, 0)
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
            self._span = outer_span

    def emit(self, expr: relax.Expr, name_hint: str = "") -> relax.Var:
        value = self.normalize(expr)
        variable = relax.DataflowVar(f"v{next(self._numbers)}", value.ty, self._span)
        self.emit_normalized(relax.VarBinding(variable, value))
        return variable
