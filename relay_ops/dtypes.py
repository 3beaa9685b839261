"""The dtypes that operators take, and the ones they compute in."""

from tvm import ir, tirx

BOOL = ("bool",)
SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGER = SIGNED + UNSIGNED
HALF = ("float16", "bfloat16")
FLOAT = (*HALF, "float32", "float64")
NUMBER = INTEGER + FLOAT
ANY = BOOL + NUMBER


def dtype_of(value: ir.Expr) -> str:
    """The element type of a Relax tensor or of a TIR expression."""
    return str(value.ty if ir.is_prim_expr(value) else value.ty.dtype)


def bits_of(dtype: str) -> int:
    return 8 if dtype == "bool" else int(dtype.lstrip("abfilnotu"))


def cast(value: ir.Expr, dtype: str) -> ir.Expr:
    return value if dtype_of(value) == dtype else tirx.Cast(dtype, value)


def working_dtype(dtype: str) -> str:
    """Half floats round once, from float32; TVM has no arithmetic or order on bool."""
    return "float32" if dtype in HALF else "uint8" if dtype == "bool" else dtype


def widen(value: ir.Expr) -> ir.Expr:
    return cast(value, working_dtype(dtype_of(value)))


def describe_dtypes(dtypes: tuple[str, ...]) -> str:
    """Name a set of dtypes by its families, such as "bool, integers"."""
    words, rest = [], list(dtypes)
    for word, family in (("bool", BOOL), ("integers", INTEGER), ("floats", FLOAT)):
        if set(family) <= set(rest):
            words.append(word)
            rest = [dtype for dtype in rest if dtype not in family]
    return ", ".join(words + rest)
