"""Seeded random graphs: fused, unfused and NumPy must agree."""

import math
import random

import numpy as np
import pytest
import tvm
from tvm import relax

from support import TARGET, build, const, emit, module
from tvm_ext import passes, relay_ops
from tvm_ext.pipeline import lowering_passes

op = relax.op
SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 6, 8, 12, 17, 32, 40, 85]
MAX_ELEMENTS = 400_000


class Graph:
    """Grows a Relax function and its NumPy values together."""

    def __init__(self, seed, parameters, arrays):
        self.random = random.Random(seed)
        self.values = list(zip(parameters, (array.astype("f8") for array in arrays), strict=True))

    def pick(self):
        recent = self.values[-2:] if self.random.random() < 0.7 else self.values
        return self.random.choice(recent)

    def axis(self, a):
        return self.random.randrange(a.ndim)

    def partner(self, fits):
        found = [pair for pair in self.values if fits(pair[1])]
        return self.random.choice(found)

    def unary(self, x, a):
        return self.random.choice(
            [
                (op.tanh(x), np.tanh(a)),
                (op.nn.relu(x), np.maximum(a, 0)),
                (op.negative(x), -a),
                (op.sigmoid(x), (1 + np.tanh(a / 2)) / 2),
                (x * const(0.5), a * 0.5),
            ]
        )

    def binary(self, x, a):
        def fits(b):
            pairs = list(zip(a.shape[::-1], b.shape[::-1], strict=False))
            return (
                all(m == n or 1 in (m, n) for m, n in pairs)
                and np.broadcast(a, b).size <= MAX_ELEMENTS
            )

        y, b = self.partner(fits)
        return self.random.choice(
            [
                (x + y, a + b),
                (y - x, b - a),
                (x * op.tanh(y), a * np.tanh(b)),
                (relay_ops.max(x, y), np.maximum(a, b)),
            ]
        )

    def reduce(self, x, a):
        axes = tuple(sorted({self.axis(a) for _ in range(self.random.randint(1, 3))}))
        keep = self.random.random() < 0.7
        name = self.random.choice(["sum", "max", "min", "mean"]) if a.size else "sum"
        return getattr(op, name)(x, axes, keep), getattr(np, name)(a, axes, keepdims=keep)

    def centre(self, x, a):
        axes = tuple(sorted({self.axis(a), self.axis(a)}))
        return (x - op.mean(x, axes, True), a - a.mean(axes, keepdims=True)) if a.size else None

    def softmax(self, x, a):
        axis = self.axis(a)
        powers = np.exp(a - a.max(axis, keepdims=True, initial=-np.inf))
        return op.nn.softmax(x, axis), powers / powers.sum(axis, keepdims=True)

    def transpose(self, x, a):
        order = self.random.sample(range(a.ndim), a.ndim)
        return op.permute_dims(x, order), a.transpose(order)

    def reshape(self, x, a):
        shape, rest = [], a.size
        for _ in range(self.random.randint(0, 3)):
            shape.append(self.random.choice([d for d in range(1, 100) if rest % d == 0]))
            rest //= shape[-1]
        shape.insert(self.random.randint(0, len(shape)), rest)
        return (op.reshape(x, shape), a.reshape(shape)) if a.size else None

    def slice(self, x, a):
        axis = self.axis(a)
        size, step = a.shape[axis], self.random.choice([1, 1, 2, 3, -1, -2])
        if size < 2:
            return None
        low, high = sorted(self.random.sample(range(size), 2))
        start, stop = (low, high + 1) if step > 0 else (high, low - 1 if low else -size - 1)
        picked = a.take(range(size)[start:stop:step], axis)
        return op.strided_slice(x, [axis], [start], [stop], [step]), picked

    def concat(self, x, a):
        axis = self.axis(a)

        def fits(b):
            return b.ndim == a.ndim and all(
                b.shape[d] == a.shape[d] for d in range(a.ndim) if d != axis
            )

        parts = [(x, a), *(self.partner(fits) for _ in range(self.random.randint(1, 2)))]
        self.random.shuffle(parts)
        return op.concat([y for y, _ in parts], axis), np.concatenate([b for _, b in parts], axis)

    def gather(self, x, a):
        axis = self.axis(a)
        if not (size := a.shape[axis]):
            return None
        start, stride = self.random.randrange(size), self.random.randrange(3)
        regular = [(start + stride * i + j) % size for j in range(2) for i in range(3)]
        scattered = [self.random.randrange(-size, size) for _ in range(21)]
        indices = self.random.choice([regular, scattered])
        return op.take(x, const(indices, "int64"), axis), a.take(indices, axis)

    def tile(self, x, a):
        repeats = [self.random.choice([1, 1, 2, 3]) for _ in a.shape]
        return (op.tile(x, repeats), np.tile(a, repeats)) if a.size else None

    def expand(self, x, a):
        shape = [2, *(self.random.choice(SIZES) if size == 1 else size for size in a.shape)]
        return (op.broadcast_to(x, shape), np.broadcast_to(a, shape)) if a.ndim < 5 else None

    def pad(self, x, a):
        widths = [(self.random.choice([0, 0, 1]), self.random.choice([0, 0, 2])) for _ in a.shape]
        return op.nn.pad(x, [n for pair in widths for n in pair]), np.pad(a, widths)

    def matmul(self, x, a):
        if a.ndim > 1 and self.random.random() < 0.4:
            order = [*range(a.ndim - 2), a.ndim - 1, a.ndim - 2]
            if a.size * a.shape[-2] > MAX_ELEMENTS:
                return None
            return op.matmul(op.tanh(x), op.permute_dims(x, order)), np.tanh(a) @ a.transpose(order)
        shape = (a.shape[-1], self.random.choice(SIZES))
        weights = np.random.default_rng(a.size).standard_normal(shape).astype("f4") / 4
        return op.matmul(x, const(weights)), a @ weights

    def grow(self, steps):
        moves = [self.unary, self.binary, self.binary, self.binary, self.reduce, self.centre]
        moves += [self.softmax, self.transpose, self.reshape, self.slice, self.concat, self.gather]
        moves += [self.tile, self.expand, self.pad, self.matmul]
        first = len(self.values)
        while len(self.values) < first + steps:
            x, a = self.pick()
            result = self.random.choice(moves if a.ndim else moves[:4])(x, a)
            if result and result[1].size <= MAX_ELEMENTS:
                self.values.append((emit(result[0]), np.asarray(result[1])))
        extra = self.random.sample(self.values[first:-1], self.random.randint(0, 3))
        return [self.values[-1], *extra]


def random_graph(seed):
    choose = random.Random(seed)
    shape = [MAX_ELEMENTS]
    while math.prod(shape) > MAX_ELEMENTS // 2:
        shape = [choose.choice(SIZES) for _ in range(choose.randint(1, 4))]
    if seed % 3 == 0:  # large enough for threads, blocks and partial reductions
        shape[choose.randrange(len(shape))] *= MAX_ELEMENTS // 2 // math.prod(shape)
    if seed % 10 == 1:
        shape[choose.randrange(len(shape))] = 0
    shapes = [shape, shape, [choose.choice([1, size]) for size in shape[choose.randint(0, 1) :]]]
    generator = np.random.default_rng(seed)
    arrays = [np.asarray(generator.standard_normal(each), "float32") for each in shapes]
    expected = []

    def body(*parameters):
        outputs = Graph(seed, parameters, arrays).grow(choose.randint(5, 14))
        expected.extend(array for _, array in outputs)
        return [value for value, _ in outputs]

    return module(body, *arrays), arrays, expected


def check(seed):
    mod, arrays, expected = random_graph(seed)
    unfused = tvm.transform.Sequential(
        [passes.Legalize(TARGET), passes.Schedule(TARGET), *lowering_passes()]
    )
    for pipeline in (None, unfused):
        for got, want in zip(build(mod, pipeline)(*arrays), expected, strict=True):
            assert got.shape == want.shape
            np.testing.assert_allclose(got, want, atol=2e-4 * np.abs(want).max(initial=1), rtol=0)


@pytest.mark.parametrize("seed", range(20))
def test_random_graph(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20, 100))
def test_more_random_graphs(seed):
    check(seed)
