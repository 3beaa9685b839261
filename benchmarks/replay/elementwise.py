"""Arithmetic, comparisons and activations."""

from functools import reduce

import onnx

from benchmarks.replay.library import Array
from benchmarks.replay.node import Node, Operator

_SAME_IN_LOWER_CASE = (
    *("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Exp"),
    *("Floor", "Greater", "IsNaN", "Less", "Log", "MatMul", "Reciprocal", "Round", "Sign"),
    *("Sin", "Sinh", "Sqrt", "Tan", "Tanh", "Where"),
)
_FUNCTIONS = {name: name.lower() for name in _SAME_IN_LOWER_CASE} | {
    "And": "logical_and",
    "BitwiseAnd": "bitwise_and",
    "BitwiseNot": "bitwise_not",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "GreaterOrEqual": "greater_equal",
    "LessOrEqual": "less_equal",
    "Mul": "multiply",
    "Neg": "negative",
    "Not": "logical_not",
    "Or": "logical_or",
    "Sub": "subtract",
    "Xor": "logical_xor",
}
_CHAINS = {"Add": "add", "Sum": "add", "Max": "maximum", "Min": "minimum"}
_ACTIVATIONS = {
    "Mish": "mish",
    "Relu": "relu",
    "Sigmoid": "sigmoid",
    "Softplus": "softplus",
}


def _function(name: str) -> Operator:
    return lambda node: getattr(node.numpy, name)(*node.operands)


def _chain(name: str) -> Operator:
    return lambda node: reduce(getattr(node.numpy, name), node.operands)


def _activation(name: str) -> Operator:
    return lambda node: getattr(node.library.nn, name)(node[0])


def _divide(node: Node) -> Array:
    x, y = node.operands
    return x / y if node.library.is_float(x) else (x - node.numpy.fmod(x, y)) // y


def _modulo(node: Node) -> Array:
    return node.numpy.fmod(*node.operands) if node.attribute("fmod") else node[0] % node[1]


def _power(node: Node) -> Array:
    # Both compilers turn a Python integer exponent into multiplications.
    known = node.known(1)
    if known is None or known.size != 1 or known.ndim > node[0].ndim:
        return node[0] ** node[1]
    exponent = known.item()
    return node[0] ** (int(exponent) if float(exponent).is_integer() else exponent)


def _clip(node: Node) -> Array:
    x, lowest, highest = node[0], node[1], node[2]
    x = x if lowest is None else node.numpy.maximum(x, lowest)
    return x if highest is None else node.numpy.minimum(x, highest)


def _hard_sigmoid(node: Node, alpha: float, beta: float) -> Array:
    return node.numpy.clip(node[0] * alpha + beta, 0.0, 1.0)


def _selu(node: Node) -> Array:
    alpha, gamma = node.attribute("alpha", 1.67326319), node.attribute("gamma", 1.05070102)
    return gamma * node.library.nn.elu(node[0], alpha)


def _cast(node: Node) -> Array:
    return node.library.cast(node[0], onnx.helper.tensor_dtype_to_np_dtype(node.attribute("to")))


OPERATORS: dict[str, Operator] = {
    **{operator: _function(name) for operator, name in _FUNCTIONS.items()},
    **{operator: _chain(name) for operator, name in _CHAINS.items()},
    **{operator: _activation(name) for operator, name in _ACTIVATIONS.items()},
    "Cast": _cast,
    "CastLike": lambda node: node.library.cast_like(node[0], node[1]),
    "Celu": lambda node: node.library.nn.celu(node[0], node.attribute("alpha", 1.0)),
    "Clip": _clip,
    "Div": _divide,
    "Elu": lambda node: node.library.nn.elu(node[0], node.attribute("alpha", 1.0)),
    "Equal": lambda node: node[0] == node[1],
    "Erf": lambda node: node.library.special.erf(node[0]),
    "Gelu": lambda node: node.library.gelu(node[0], node.attribute("approximate", "none")),
    "HardSigmoid": lambda node: _hard_sigmoid(
        node, node.attribute("alpha", 0.2), node.attribute("beta", 0.5)
    ),
    "HardSwish": lambda node: node[0] * _hard_sigmoid(node, 1 / 6, 0.5),
    "LeakyRelu": lambda node: node.library.nn.leaky_relu(node[0], node.attribute("alpha", 0.01)),
    "Mean": lambda node: reduce(node.numpy.add, node.operands) / len(node.operands),
    "Mod": _modulo,
    "Pow": lambda node: node.library.cast_like(_power(node), node[0]),
    "PRelu": lambda node: node.numpy.where(node[0] < 0, node[0] * node[1], node[0]),
    "Selu": _selu,
    "Softsign": lambda node: node[0] / (1 + abs(node[0])),
}
