"""What the passes achieve together."""

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax

import tvm_ext
from support import DEVICE, HOST, build, const, emit, launches, module, normal, parse, reference
from tvm_ext.pipeline import kernel_passes

op = relax.op
SHAPE = (4, 6, 5, 37)
EPSILON = 1e-5


def kernels(mod):
    return launches(tvm.transform.Sequential(kernel_passes(HOST))(mod))


def mean(x, axes):
    return emit(op.mean(x, axes, True))


def standardised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + EPSILON)


def rms_normalised(x, axes):
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + EPSILON)


def softmax(x, axes):
    return np.exp(x) / np.exp(x).sum(axes, keepdims=True)


def norm_with_power(x, axes):
    centred = emit(x - mean(x, axes))
    return centred / op.sqrt(mean(op.power(centred, const(2)), axes) + const(EPSILON))


def norm_with_variance(x, axes):
    return (x - mean(x, axes)) * op.rsqrt(op.variance(x, axes, True) + const(EPSILON))


def norm_from_moments(x, axes):
    first = mean(x, axes)
    return (x - first) / op.sqrt(mean(x * x, axes) - first * first + const(EPSILON))


def rms_with_reciprocal(x, axes):
    return x * (const(1) / op.sqrt(mean(op.square(x), axes) + const(EPSILON)))


def shifted_softmax(x, axes):
    powers = emit(op.exp(x - op.max(x, axes, True)))
    return powers / op.sum(powers, axes, True)


def softmax_through_its_logarithm(x, axes):
    shifted = emit(x - op.max(x, axes, True))
    return op.exp(shifted - op.log(op.sum(op.exp(shifted), axes, True)))


def softmax_without_kept_dimensions(x, axes):
    powers = emit(op.exp(x))
    return powers / op.broadcast_to(op.expand_dims(op.sum(powers, axes), axes), SHAPE)


SPELLINGS = {
    norm_with_power: standardised,
    norm_with_variance: standardised,
    norm_from_moments: standardised,
    rms_with_reciprocal: rms_normalised,
    shifted_softmax: softmax,
    softmax_through_its_logarithm: softmax,
    softmax_without_kept_dimensions: softmax,
}


def ones(*shape):
    return const(np.ones(shape))


def by_groups(x):
    return standardised(x.reshape(4, 2, -1), -1).reshape(SHAPE)


OPERATORS = {
    "softmax": (lambda x: op.nn.softmax(x, 1), lambda x: softmax(x, 1)),
    "log_softmax": (op.nn.log_softmax, lambda x: np.log(softmax(x, -1))),
    "layer_norm": (
        lambda x: op.nn.layer_norm(x, ones(5, 37), ones(5, 37), [2, 3]),
        lambda x: standardised(x, (2, 3)) + 1,
    ),
    "rms_norm": (lambda x: op.nn.rms_norm(x, ones(37), [3]), lambda x: rms_normalised(x, 3)),
    "group_norm": (
        lambda x: op.nn.group_norm(x, ones(6), ones(6), 2, 1, [2, 3]),
        lambda x: by_groups(x) + 1,
    ),
    "group norm by reshapes": (
        lambda x: op.reshape(norm_with_power(emit(op.reshape(x, [4, 2, -1])), [2]), SHAPE),
        by_groups,
    ),
    "channel norm by transposes": (
        lambda x: op.permute_dims(
            norm_with_power(emit(op.permute_dims(x, [0, 2, 3, 1])), [3]), [0, 3, 1, 2]
        ),
        lambda x: standardised(x, 1),
    ),
}


def check_one_kernel_each(bodies, definitions):
    x = normal(*SHAPE)
    for body in bodies:
        assert len(kernels(module(body, x))) == 1
    mod = module(
        lambda *xs: [body(x) for body, x in zip(bodies, xs, strict=True)], *[x] * len(bodies)
    )
    for got, definition in zip(build(mod)(*[x] * len(bodies)), definitions, strict=True):
        np.testing.assert_allclose(got, definition(x.astype("f8")), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("axes", [(3,), (1,), (2, 3), (0, 2, 3), (0, 1, 2, 3)], ids=str)
def test_any_spelling_of_a_norm_or_softmax_is_one_kernel(axes):
    check_one_kernel_each(
        [lambda x, spell=spell: spell(x, axes) for spell in SPELLINGS],
        [lambda x, define=define: define(x, axes) for define in SPELLINGS.values()],
    )


def test_each_norm_operator_is_one_kernel():
    check_one_kernel_each(*zip(*OPERATORS.values(), strict=True))


@pytest.mark.parametrize(
    ("node", "opset"),
    [
        ("Softmax<axis=1>(x)", 11),
        ("LogSoftmax<axis=2>(x)", 13),
        ("LayerNormalization(x, row, row)", 17),
        ("RMSNormalization(x, row)", 23),
        ("InstanceNormalization(x, channel, channel)", 18),
        ("GroupNormalization<num_groups=3>(x, channel, channel)", 21),
        ("MeanVarianceNormalization(x)", 13),
        ("LpNormalization<axis=1>(x)", 18),
    ],
)
def test_each_norm_of_onnx_is_one_kernel(node, opset):
    inputs = {"x": normal(*SHAPE), "row": normal(37), "channel": normal(6)}
    declared = ", ".join(f"float{list(x.shape)} {name}" for name, x in inputs.items())
    proto = parse(f"g ({declared}) => (float{list(SHAPE)} y) {{ y = {node} }}", opset)
    model = tvm_ext.compile(proto, DEVICE)
    assert len(model.kernels) == 1
    np.testing.assert_allclose(model.run(inputs)["y"], *reference(proto, inputs), atol=1e-5)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_producers_of_a_concat_write_into_the_result(axis):
    def body(x, y, w):
        return op.concat([op.exp(x), op.nn.softmax(y), op.matmul(x, w), y], axis)

    arrays = x, y, w = normal(300, 40), normal(300, 40, seed=1), normal(40, 40)
    mod = module(body, *arrays)
    [kernel] = kernels(mod)
    assert max(allocated_elements(kernel)) < x.size
    want = np.concatenate([np.exp(x), softmax(y, 1), x.astype("f8") @ w, y], axis)
    np.testing.assert_allclose(build(mod)(*arrays)[0], want, rtol=1e-5, atol=1e-5)


def allocated_elements(function):
    sizes = []

    def note(allocation):
        sizes.append(np.prod([int(size) for size in allocation.buffer.shape]))

    tvm_ffi.structural_walk(function.body, (tvm.tirx.AllocBuffer, note))
    return sizes


def test_sibling_reductions_read_their_input_once():
    mod = module(lambda x: [op.sum(x, 1), op.max(x, 1), op.sum(x * x, 1)], normal(7, 64))
    [kernel] = kernels(mod)
    [alone] = kernels(module(lambda x: op.sum(x, 1), normal(7, 64)))
    assert kernel.script().count("in0_flat[") == alone.script().count("in0_flat[") > 0
