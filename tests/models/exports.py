"""Exports models from Hugging Face to ONNX, once, into the user's cache directory.

`python tests/models/exports.py NAME...` does the work, so that the tests need not import PyTorch.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tvm-ext" / "test-models"
GPT2, SMOLLM2 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def exported(name):
    path = CACHE / name / "model.onnx"
    if not path.exists():
        subprocess.run([sys.executable, __file__, name], check=True)
    return path


def _export(path, model, forward, inputs, outputs, dynamo=True):
    """`inputs` maps each name to an example and the names of its dynamic axes."""
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *tensors):
            return forward(self.model, *tensors)

    axes = {name: dynamic for name, (_, dynamic) in inputs.items()}
    dynamic = {"dynamic_shapes": (tuple(axes.values()),)} if dynamo else {"dynamic_axes": axes}
    torch.onnx.export(
        Wrapper().eval(),
        tuple(example for example, _ in inputs.values()),
        path,
        input_names=list(inputs),
        output_names=outputs,
        opset_version=18,
        dynamo=dynamo,
        **dynamic,
    )


def _resnet(path):
    import torch
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    inputs = {"pixels": (torch.randn(2, 3, 224, 224), {0: "batch", 2: "height", 3: "width"})}
    _export(path, model, lambda model, x: model(x).logits, inputs, ["logits"], dynamo=False)


def _whisper_encoder(path):
    import torch
    from transformers import WhisperModel

    model = WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    inputs = {"features": (torch.randn(2, 80, 3000), {0: "batch"})}
    _export(path, model, lambda model, x: model(x).last_hidden_state, inputs, ["hidden"])


def _language_model(repository):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)


def _tokens(length, name):
    import torch

    return torch.ones(2, length, dtype=torch.int64), {0: "batch", 1: name}


def _decoder(path, repository, dynamo):
    def forward(model, ids, mask):
        return model(input_ids=ids, attention_mask=mask, use_cache=False).logits

    inputs = {"input_ids": _tokens(7, "length"), "attention_mask": _tokens(7, "length")}
    _export(path, _language_model(repository), forward, inputs, ["logits"], dynamo)


def _decoder_with_cache(path):
    import torch
    from transformers import DynamicCache

    def forward(model, ids, mask, *past):
        cache = DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = model(input_ids=ids, attention_mask=mask, past_key_values=cache).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    model = _language_model(GPT2)
    layers, heads = model.config.n_layer, model.config.n_head
    parts = [f"{layer}.{kind}" for layer in range(layers) for kind in ("key", "value")]
    inputs = {"input_ids": _tokens(3, "length"), "attention_mask": _tokens(8, "total")}
    for part in parts:
        example = torch.randn(2, heads, 5, model.config.n_embd // heads)
        inputs[f"past.{part}"] = example, {0: "batch", 2: "past"}
    _export(path, model, forward, inputs, ["logits", *(f"present.{part}" for part in parts)])


_EXPORTS = {
    "resnet-50": _resnet,
    "whisper-tiny-encoder": _whisper_encoder,
    "distilgpt2-dynamo": lambda path: _decoder(path, GPT2, dynamo=True),
    "distilgpt2-torchscript": lambda path: _decoder(path, GPT2, dynamo=False),
    "distilgpt2-with-cache": _decoder_with_cache,
    "smollm2": lambda path: _decoder(path, SMOLLM2, dynamo=True),
}

if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    for name in sys.argv[1:]:
        # An interrupted export must not be taken for a model.
        unfinished = CACHE / f"{name}.unfinished"
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        _EXPORTS[name](str(unfinished / "model.onnx"))
        unfinished.rename(CACHE / name)
