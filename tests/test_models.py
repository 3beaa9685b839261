"""A real model, from Hugging Face, against onnxruntime."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import tvm_ext
from support import DEVICE, reference, relative_error

VOCABULARY = 30522


@pytest.fixture(scope="module")
def path():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


@pytest.fixture(scope="module")
def minilm(path):
    return tvm_ext.compile(path, DEVICE)


def sentences(batch, tokens):
    """Random tokens. Each sentence is shorter than the one before, and padded."""
    generator = np.random.default_rng(tokens)
    lengths = tokens - 9 * np.arange(batch)
    return {
        "input_ids": generator.integers(0, VOCABULARY, (batch, tokens)),
        "attention_mask": (np.arange(tokens) < lengths[:, None]).astype("int64"),
        "token_type_ids": generator.integers(0, 2, (batch, tokens)),
    }


@pytest.mark.parametrize("shape", [(1, 16), (3, 37)], ids=str)
def test_minilm(path, minilm, shape):
    inputs = sentences(*shape)
    [want] = reference(path, inputs)
    assert relative_error(minilm.run(inputs)["last_hidden_state"], want) < 1e-4


def test_minilm_with_pinned_shapes(path):
    inputs = sentences(1, 128)
    model = tvm_ext.compile(path, DEVICE, shapes=dict.fromkeys(inputs, (1, 128)))
    assert len(model.kernels) <= 70
    assert model.outputs[0].shape == (1, 128, 384)
    [want] = reference(path, inputs)
    assert relative_error(model.run(inputs)["last_hidden_state"], want) < 1e-4


def test_a_token_past_the_vocabulary(minilm):
    inputs = sentences(1, 16)
    before = minilm.run(inputs)["last_hidden_state"]
    with pytest.raises(tvm_ext.Error, match=f"word_embeddings.*index {VOCABULARY} is out of range"):
        minilm.run(inputs | {"input_ids": np.full((1, 16), VOCABULARY)})
    np.testing.assert_array_equal(minilm.run(inputs)["last_hidden_state"], before)
