"""Random operators: their distributions, and what a seed does."""

import math

import numpy as np
import pytest

import tvm_ext
from support import DEVICE, parse

COUNT = 20_000
EVERY_KIND = """
g (float[20000] p, float[2,3] logits, float ratio)
=> (float[?] uniform, float16[?] half, double[?] normal, float[?] like, float[?] twin,
    bool[?] coin, int32[?,?] chosen, float[?] dropped, bool[?] mask) <bool yes = {1}> {
    uniform = RandomUniform<shape = [20000], low = -1.0, high = 3.0>()
    half = RandomUniformLike<dtype = 10, low = 1.0, high = 2.0>(p)
    normal = RandomNormal<shape = [20000], dtype = 11, mean = 5.0, scale = 2.0>()
    like = RandomNormalLike(p)
    twin = RandomNormalLike(p)
    coin = Bernoulli<dtype = 9>(p)
    chosen = Multinomial<sample_size = 20000>(logits)
    dropped, mask = Dropout(p, ratio, yes)
}"""
CHANCES = np.tile(np.float32([0, 0.25, 0.75, 1]), COUNT // 4)
CLASSES = np.float32([[0.2, 0.3, 0.5], [0, 0.9, 0.1]])
SEEDED = """
g (float[64] x) => (float[64] seeded, float[64] other, float[64] free) {
    seeded = RandomUniformLike<seed = 1.0>(x)
    other = RandomUniformLike<seed = 1.5>(x)
    free = RandomUniformLike(x)
}"""


@pytest.fixture(scope="module")
def drawn():
    with np.errstate(divide="ignore"):
        inputs = {"p": CHANCES, "logits": np.log(CLASSES) + 7, "ratio": np.float32(0.25)}
    return tvm_ext.compile(parse(EVERY_KIND), DEVICE).run(inputs)


def assert_uniform(values):
    """Kolmogorov and Smirnov's test. Right numbers fail it once in 10**7 times."""
    distance = np.abs(np.sort(values.astype("f8")) - (np.arange(COUNT) + 0.5) / COUNT).max()
    assert distance < 3 / math.sqrt(COUNT)


def assert_frequency(events, chance):
    assert abs(events.mean() - chance) <= 6 * math.sqrt(chance * (1 - chance) / events.size)


def test_uniform_numbers_fill_a_half_open_range(drawn):
    for values, low, high in ((drawn["uniform"], -1, 3), (drawn["half"], 1, 2)):
        assert low <= values.min() and values.max() < high
        assert_uniform((values - low) / (high - low))


def test_normal_numbers_are_normal_and_independent(drawn):
    for standard in ((drawn["normal"] - 5) / 2, drawn["like"]):
        assert_uniform((1 + np.vectorize(math.erf)(standard / math.sqrt(2))) / 2)
    series = [drawn["like"], drawn["twin"], np.roll(drawn["like"], 1), drawn["uniform"]]
    assert np.abs(np.corrcoef(series) - np.eye(4)).max() < 6 / math.sqrt(COUNT)


def test_bernoulli_and_multinomial_follow_their_chances(drawn):
    for position, chance in enumerate(CHANCES[:4]):
        assert_frequency(drawn["coin"][position::4], chance)
    for (row, column), chance in np.ndenumerate(CLASSES):
        assert_frequency(drawn["chosen"][row] == column, chance)


def test_dropout_scales_what_it_keeps(drawn):
    assert_frequency(drawn["mask"], 0.75)
    np.testing.assert_allclose(drawn["dropped"], CHANCES * drawn["mask"] / 0.75, rtol=1e-6)


def test_a_seed_repeats_across_models_and_every_run_is_new():
    models = [tvm_ext.compile(parse(SEEDED), DEVICE) for _ in range(2)]
    assert [spec.name for spec in models[0].inputs] == ["x"]
    first, second = ([m.run({"x": np.zeros(64, "f4")}) for _ in range(2)] for m in models)
    for ours, theirs in zip(first, second, strict=True):
        np.testing.assert_array_equal(ours["seeded"], theirs["seeded"])
        assert (ours["seeded"] != ours["other"]).mean() > 0.9
        assert (ours["free"] != theirs["free"]).mean() > 0.9
    for name in first[0]:
        assert (first[0][name] != first[1][name]).mean() > 0.9


def test_each_iteration_of_a_loop_draws_anew():
    text = """g (int64 n) => (float[?,64] all) {
        all = Loop(n, "") <body = step (int64 i, bool go) => (bool more, float[64] noise) {
            more = Identity(go)
            noise = RandomUniform<shape = [64], seed = 3.0>()
        }>
    }"""
    noise = tvm_ext.compile(parse(text), DEVICE).run({"n": 3})["all"]
    assert noise.shape == (3, 64)
    assert len(np.unique(noise)) > 180
