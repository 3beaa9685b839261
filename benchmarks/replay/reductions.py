"""Reductions, softmax and the norms."""

from collections.abc import Callable

from benchmarks.replay.library import Array
from benchmarks.replay.node import Node, Operator

Axes = tuple[int, ...]
Reducer = Callable[[Node, Array, Axes], Array]


def _sum(node: Node, x: Array, axes: Axes) -> Array:
    return x.sum(axes, dtype=x.dtype)


def _product(node: Node, x: Array, axes: Axes) -> Array:
    for axis in reversed(axes):  # PyTorch takes one axis at a time.
        x = x.prod(axis, dtype=x.dtype)
    return x


_REDUCERS: dict[str, Reducer] = {
    "ReduceL1": lambda node, x, axes: _sum(node, abs(x), axes),
    "ReduceL2": lambda node, x, axes: node.numpy.sqrt(_sum(node, x * x, axes)),
    "ReduceLogSum": lambda node, x, axes: node.numpy.log(_sum(node, x, axes)),
    "ReduceLogSumExp": lambda node, x, axes: node.library.special.logsumexp(x, axes),
    "ReduceMax": lambda node, x, axes: node.numpy.amax(x, axes),
    "ReduceMean": lambda node, x, axes: x.mean(axes),
    "ReduceMin": lambda node, x, axes: node.numpy.amin(x, axes),
    "ReduceProd": _product,
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda node, x, axes: _sum(node, x * x, axes),
}


def _reduction(reducer: Reducer) -> Operator:
    def reduce(node: Node) -> Array:
        x, given = node[0], node.setting(1, "axes")
        if not given and node.attribute("noop_with_empty_axes"):
            return reducer(node, x[None], (0,))
        axes = tuple(sorted(axis % x.ndim for axis in given or range(x.ndim)))
        result = reducer(node, x, axes)
        kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return result.reshape(kept) if node.attribute("keepdims", 1) else result

    return reduce


def _position_of_extreme(name: str) -> Operator:
    return lambda node: getattr(node.numpy, name)(
        node[0], axis=node.attribute("axis", 0), keepdims=bool(node.attribute("keepdims", 1))
    )


def _spatial_axes(x: Array) -> Axes:
    return tuple(range(2, x.ndim))


def _trailing_axes(node: Node) -> Axes:
    return tuple(range(node.attribute("axis", -1) % node[0].ndim, node[0].ndim))


def _inverse_root(node: Node, variance: Array) -> Array:
    return (variance + node.attribute("epsilon", 1e-5)) ** -0.5


def _standardised(node: Node, x: Array, axes: Axes) -> Array:
    mean, variance = node.library.moments(x, axes)
    return (x - mean) * _inverse_root(node, variance)


def _per_channel(node: Node, position: int) -> Array:
    return node[position].reshape(-1, *[1] * (node[0].ndim - 2))


def _channel_affine(node: Node, x: Array) -> Array:
    return x * _per_channel(node, 1) + _per_channel(node, 2)


def _layer_norm(node: Node) -> list[Array]:
    mean, variance = node.library.moments(node[0], _trailing_axes(node))
    inverse = _inverse_root(node, variance)
    scaled = (node[0] - mean) * inverse * node[1]
    return [scaled if node[2] is None else scaled + node[2], mean, inverse]


def _rms_norm(node: Node) -> Array:
    x = node[0]
    return x * _inverse_root(node, (x * x).mean(_trailing_axes(node), keepdims=True)) * node[1]


def _instance_norm(node: Node) -> Array:
    return _channel_affine(node, _standardised(node, node[0], _spatial_axes(node[0])))


def _group_norm(node: Node) -> Array:
    x = node[0]
    groups = x.reshape(x.shape[0], node.attribute("num_groups"), -1)
    return _channel_affine(node, _standardised(node, groups, (2,)).reshape(x.shape))


def _batch_norm(node: Node) -> Array:
    centred = node[0] - _per_channel(node, 3)
    return _channel_affine(node, centred * _inverse_root(node, _per_channel(node, 4)))


def _lp_norm(node: Node) -> Array:
    x, axis = node[0], node.attribute("axis", -1)
    if node.attribute("p", 2) == 1:
        return x / abs(x).sum(axis, keepdims=True)
    return x / node.numpy.sqrt((x * x).sum(axis, keepdims=True))


OPERATORS: dict[str, Operator] = {
    **{operator: _reduction(reducer) for operator, reducer in _REDUCERS.items()},
    "ArgMax": _position_of_extreme("argmax"),
    "ArgMin": _position_of_extreme("argmin"),
    "BatchNormalization": _batch_norm,
    "GlobalAveragePool": lambda node: node[0].mean(_spatial_axes(node[0]), keepdims=True),
    "GlobalMaxPool": lambda node: node.numpy.amax(node[0], _spatial_axes(node[0]), keepdims=True),
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "LogSoftmax": lambda node: node.library.nn.log_softmax(node[0], node.attribute("axis", -1)),
    "LpNormalization": _lp_norm,
    "RMSNormalization": _rms_norm,
    "Softmax": lambda node: node.library.nn.softmax(node[0], node.attribute("axis", -1)),
}
