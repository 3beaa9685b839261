"""From values to the instructions of LLVM, with the meaning that NumPy gives them."""

import math
from collections.abc import Sequence

from tvm import ir, tirx

from tvm_ext.kernel.values import Value, apply, cast, const, is_float, item_size, reinterpret
from tvm_ext.schedules.cpu import maths

_NODES = {"add": tirx.Add, "sub": tirx.Sub, "mul": tirx.Mul, "div": tirx.Div, "rem": tirx.Mod}
_NODES |= {"min": tirx.Min, "max": tirx.Max, "lt": tirx.LT, "le": tirx.LE, "eq": tirx.EQ}
_NODES |= {"shl": tirx.LShift, "shr": tirx.RShift, "select": tirx.Select, "not": tirx.BitwiseNot}
_NODES |= {"and": tirx.BitwiseAnd, "or": tirx.BitwiseOr, "xor": tirx.BitwiseXor}
_LOGICAL = {"and": tirx.And, "or": tirx.Or, "not": tirx.Not}
_INTRINSICS = {name: name for name in ("sqrt", "floor", "ceil", "trunc", "copysign")}
_INTRINSICS |= {"abs": "fabs", "round": "nearbyint", "fma": "fmuladd", "fence": "arithmetic.fence"}


def expand(_old: Value, node: Value) -> Value:
    """Rewrite one node in terms of what `instruction` can emit."""
    op, args = node.op, node.args
    if not args or op == "reinterpret":
        return node
    dtype = args[-1].dtype
    if op == "cast":
        # LLVM leaves a negative float to unsigned undefined; NumPy wraps through a wider integer.
        narrow = is_float(dtype) and "int" in node.dtype and node.dtype not in ("int32", "uint64")
        wider = "int32" if item_size(node.dtype) < 4 else "int64"
        return cast(cast(args[0], wider), node.dtype) if narrow else node
    if dtype == "bool" and op not in ("and", "or", "not", "select"):
        return cast(apply(op, *(cast(arg, "uint8") for arg in args)), "bool")
    return _expand_float(node, dtype) if is_float(dtype) else _expand_integer(node)


def _expand_float(node: Value, dtype: str) -> Value:
    op, args = node.op, node.args
    if op in ("add", "sub"):
        # LLVM would contract this to a multiply-add. A product that is computed twice, as in
        # x*s - max(x*s), would then be rounded in one place and not in the other.
        return apply(op, *(apply("fence", x) if x.op == "mul" else x for x in args))
    if op in ("max", "min"):
        return _extreme(op, *sorted(args, key=lambda x: (x.op != "const", len(x.axes))))
    if op == "rsqrt":
        return apply("div", 1, apply("sqrt", *args))
    if op == "sigmoid":
        return maths.sigmoid(*args)
    return maths.FLOAT32[op](*args) if dtype == "float32" and op in maths.FLOAT32 else node


def _extreme(op: str, steady: Value, varying: Value) -> Value:
    """One instruction keeps a NaN in `varying`. The test of `steady` may leave the loop."""
    wins = apply("lt", varying, steady) if op == "max" else apply("lt", steady, varying)
    result = apply("select", wins, steady, varying)
    if steady.op == "const":
        return steady if math.isnan(steady.detail) else result
    bits = f"int{8 * item_size(steady.dtype)}"
    nan = apply("select", apply("isnan", steady), const(-1, bits), 0)
    return reinterpret(apply("or", reinterpret(apply("fence", result), bits), nan), steady.dtype)


def _expand_integer(node: Value) -> Value:
    if node.op == "fma":
        return apply("add", apply("mul", *node.args[:2]), node.args[2])
    if node.op not in ("div", "rem", "floordiv", "floormod"):
        return node
    # Every lane is divided, even on the side of a choice that is not taken: none may trap.
    x, y = node.args
    is_zero = apply("eq", y, 0)
    is_minus_one = apply("and", apply("eq", y, -1), apply("lt", y, 0))
    divisor = apply("select", apply("or", is_zero, is_minus_one), 1, y)
    rest = apply("rem", x, divisor)
    quotient = apply("select", is_minus_one, apply("sub", 0, x), apply("div", x, divisor))
    quotient = apply("select", is_zero, 0, quotient)
    opposed = apply("and", cast(rest, "bool"), apply("lt", apply("xor", rest, y), 0))
    return {
        "div": quotient,
        "rem": rest,
        "floordiv": apply("sub", quotient, cast(opposed, node.dtype)),
        "floormod": apply("select", opposed, apply("add", rest, y), rest),
    }[node.op]


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def instruction(node: Value, operands: Sequence[ir.Expr], lanes: int) -> ir.Expr:
    """One expanded node, on operands of `lanes` lanes."""
    op, result = node.op, vector_type(node.dtype, lanes)
    if op == "cast":
        return tirx.Cast(result, operands[0])
    if op == "reinterpret":
        return tirx.reinterpret(result, operands[0])
    if op == "isnan":
        return tirx.call_intrin(result, "tirx.isnan", operands[0])
    if node.dtype == "bool" and op in _LOGICAL:
        return _LOGICAL[op](*operands)
    if op in ("add", "sub", "mul") and "int" in node.dtype and item_size(node.dtype) >= 4:
        # TVM tells LLVM that these never overflow. LLVM narrows this form, without that promise.
        signed, wide = result.removeprefix("u"), vector_type("int128", lanes)
        return tirx.Cast(result, _NODES[op](*(tirx.Cast(wide, x.astype(signed)) for x in operands)))
    if op in _NODES:
        return _NODES[op](*operands)
    if op in _INTRINSICS:
        return tirx.call_llvm_pure_intrin(result, f"llvm.{_INTRINSICS[op]}", *operands)
    name = op + "f" * (node.dtype == "float32")
    calls = [
        tirx.call_pure_extern(node.dtype, name, *(shuffle([x], [lane]) for x in operands))
        for lane in range(lanes)
    ]
    return concatenate(calls)


def lanes_of(vector: ir.Expr) -> int:
    return int(vector.ty.dtype.lanes)


def shuffle(vectors: Sequence[ir.Expr], picks: Sequence[int]) -> ir.Expr:
    """The picked lanes of the vectors laid end to end."""
    if len(vectors) == 1 and list(picks) == list(range(lanes_of(vectors[0]))):
        return vectors[0]
    if len(vectors) == 1 and lanes_of(vectors[0]) == 1:
        return tirx.Broadcast(vectors[0], len(picks))
    copies = math.ceil(len(picks) / sum(map(lanes_of, vectors)))  # TVM lets no shuffle grow
    vectors = list(vectors) * copies
    return tirx.Shuffle(list(vectors), [tirx.IntImm("int32", pick) for pick in picks])


def concatenate(vectors: Sequence[ir.Expr]) -> ir.Expr:
    return shuffle(vectors, range(sum(map(lanes_of, vectors))))
