"""Convolutions, with every form of padding made explicit."""

from dataclasses import replace

from tvm import relax

from tvm_ext.errors import Error
from tvm_ext.frontend import movement
from tvm_ext.frontend.converters.registry import Node, converts
from tvm_ext.frontend.converters.windows import Windows, auto_pad, split_padding
from tvm_ext.frontend.sizes import are_natural, at_most, is_static, same, surely_empty
from tvm_ext.frontend.tensor import Tensor

_BY_RANK = {1: relax.op.nn.conv1d, 2: relax.op.nn.conv2d, 3: relax.op.nn.conv3d}


def convolve(x: Tensor, weights: Tensor, windows: Windows, groups: int) -> Tensor:
    if len(windows.sizes) not in _BY_RANK:
        raise Error(f"{len(windows.sizes)} spatial axes are not supported; at most 3 are")
    filters, channels = map(int, weights.shape[:2])
    if x.dtype != weights.dtype or not same(x.shape[1], channels * groups) or filters % groups:
        raise Error(f"the weights {weights} do not fit {x} with group={groups}")
    shape = (x.shape[0], filters, *windows.counts)
    if surely_empty(x.shape + shape):
        return movement.broadcast(x.widened().like(0), shape)
    befores, afters = zip(*windows.pads, strict=True)
    if not is_static(*befores, *afters):
        x = movement.pad(x, [(0, 0), (0, 0), *windows.pads], 0)
        befores = afters = (0,) * len(befores)
    call = _BY_RANK[len(windows.sizes)](
        x.widened().expr,
        weights.widened().expr,
        strides=windows.strides,
        padding=befores + afters,
        dilation=windows.dilations,
        groups=groups,
    )
    return Tensor.emit(call)


def _with_bias(result: Tensor, node: Node) -> Tensor:
    if (bias := node.optional(2)) is not None:
        if not same(bias.shape, result.shape[1:2]):
            raise Error(f"the bias {bias} does not fit {result.shape[1]} output channels")
        result += movement.along(bias.widened(), 1, result.rank)
    return result.cast(node[0].dtype)


@converts("Conv")
def conv(node: Node) -> Tensor:
    windows = Windows.of(node, node[1].shape[2:])
    return _with_bias(convolve(node[0], node[1], windows, node.get("group", 1)), node)


@converts("ConvTranspose")
def conv_transpose(node: Node) -> Tensor:
    """A plain convolution with the mirrored kernel, over the input spread out by the strides."""
    x, weights, groups = node[0], node[1], node.get("group", 1)
    windows = Windows.as_written(node, weights.shape[2:])
    rank, mode = len(windows.sizes), auto_pad(node)
    extras = node.get("output_padding") or [0] * rank
    requested = node.get("output_shape", [])[-rank:]
    if not requested and mode.startswith("SAME"):
        requested = [n * stride for n, stride in zip(windows.sizes, windows.strides, strict=True)]

    widths = [(0, 0), (0, 0)]
    for axis, (before, after) in enumerate(windows.pads):
        stride, reach = windows.strides[axis], windows.spans[axis] - 1
        if requested:
            total = (windows.sizes[axis] - 1) * stride + reach + 1 + extras[axis] - requested[axis]
            before, after = split_padding(total, mode) if at_most(0, total) else (0, total)
        x = _spread(x, 2 + axis, stride)
        # Spreading leaves stride - 1 zeros after the last element.
        widths.append((reach - before, reach - after + extras[axis] - (stride - 1)))
    x = movement.pad(x, widths, 0)

    channels, filters, *kernel = weights.shape
    grouped = movement.reshape(weights, (groups, channels // groups, filters, *kernel))
    swapped = movement.transpose(grouped, (0, 2, 1, *range(3, grouped.rank)))
    weights = movement.reshape(swapped, (groups * filters, channels // groups, *kernel))
    weights = movement.flip(weights, range(2, weights.rank))
    plain = replace(windows, sizes=x.shape[2:], strides=(1,) * rank, pads=((0, 0),) * rank)
    if not are_natural(plain.counts):
        raise Error("the pads are larger than the output")
    return _with_bias(convolve(x, weights, plain, groups), node)


def _spread(x: Tensor, axis: int, stride: int) -> Tensor:
    """`x` with `stride - 1` zeros after each element along `axis`."""
    if stride == 1:
        return x
    head, tail = x.shape[: axis + 1], x.shape[axis + 1 :]
    widths = [(0, 0)] * len(head) + [(0, stride - 1)] + [(0, 0)] * len(tail)
    spread = movement.pad(movement.reshape(x, (*head, 1, *tail)), widths, 0)
    return movement.reshape(spread, (*head[:-1], head[-1] * stride, *tail))
