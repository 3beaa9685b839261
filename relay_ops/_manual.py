"""Rewrites the table in the manual: `python -m tvm_ext.relay_ops._manual docs/operators.md`."""

import sys
from pathlib import Path

from tvm_ext.relay_ops.dtypes import describe_dtypes
from tvm_ext.relay_ops.operator import OnnxForm, Operator
from tvm_ext.relay_ops.table import TABLE

_START, _END = "<!-- generated: start -->\n", "<!-- generated: end -->\n"
_HEADER = ["Operator", "Computes", "Operands", "Result", "Relax", "ONNX"]


def _onnx(form: OnnxForm) -> str:
    return " ".join([form.op_type, *(f"{key}={value}" for key, value in form.attributes.items())])


def _row(operator: Operator) -> list[str]:
    return [
        f"`{operator.name}`",
        operator.summary.replace("*", r"\*"),
        describe_dtypes(operator.dtypes),
        operator.result or "as x",
        f"`{operator.relax_op}`" if operator.relax_op else "",
        ", ".join(map(_onnx, operator.onnx)),
    ]


def refreshed(page: str) -> str:
    """`page` with the current table between its markers."""
    rows = [_HEADER, ["---"] * len(_HEADER), *map(_row, TABLE.values())]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return page[: page.index(_START)] + _START + table + page[page.index(_END) :]


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(refreshed(path.read_text(encoding="utf-8")), encoding="utf-8")
