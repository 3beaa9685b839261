"""ONNX operators as Relax, one family a file. Importing a family registers it."""

from tvm_ext.frontend.converters import (  # noqa: F401
    activations,
    broadcasting,
    convolution,
    indexing,
    layout,
    linear,
    normalization,
    ordering,
    pooling,
    quantization,
    reductions,
    resize,
    shapes,
    stock,
    unary,
)
from tvm_ext.frontend.converters.registry import CONVERTERS, find

__all__ = ["CONVERTERS", "find"]
