"""Whole models from Hugging Face."""

import os
from pathlib import Path

import numpy as np

from benchmarks import report
from benchmarks.case import Case
from benchmarks.harness import Harness
from benchmarks.result import Result

REPOSITORY, FILE = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
VOCABULARY = 30522
SHAPES = {
    f"MiniLM {batch}x{tokens}": (batch, tokens) for batch, tokens in ((1, 16), (1, 128), (3, 37))
}


def run(harness: Harness) -> list[str]:
    names = list(filter(harness.wants, SHAPES))
    if not names:
        return ["No model matches."]
    path = download()
    engines = harness.chosen("tvm-ext", "onnxruntime", "openvino", "stock-tvm")
    times, compile_times = [], []
    for name in names:
        results = harness.measure(Case(name, path, sentences(*SHAPES[name])), engines)
        ours, onnxruntime, stock = (
            results.get(engine, Result()) for engine in ("tvm-ext", "onnxruntime", "stock-tvm")
        )
        speed_up = report.ratio(onnxruntime.seconds, ours.seconds)
        times.append(
            {
                "model": name,
                **{engine: report.milliseconds(result) for engine, result in results.items()},
                "speed-up": report.factor(speed_up),
                "launches": report.launches(ours),
                "error": report.error(ours),
            }
        )
        compile_ratio = report.ratio(ours.compile_seconds, stock.compile_seconds)
        compile_times.append(
            {
                "model": name,
                **{engine: report.compile_seconds(result) for engine, result in results.items()},
                "over stock-tvm": report.factor(compile_ratio),
            }
        )
    return [
        report.table("Milliseconds a call. Speed-up and error are against onnxruntime.", times),
        report.table("Seconds from the file to the first result.", compile_times),
    ]


def download() -> Path:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download  # No other suite needs it installed.

    return Path(hf_hub_download(REPOSITORY, FILE))


def sentences(batch: int, tokens: int) -> dict[str, np.ndarray]:
    """Random tokens. Each sentence after the first is shorter than the last, and padded."""
    lengths = tokens - np.arange(batch) * (tokens // (batch + 1))
    return {
        "input_ids": np.random.default_rng(0).integers(0, VOCABULARY, (batch, tokens), np.int64),
        "attention_mask": (np.arange(tokens) < lengths[:, None]).astype(np.int64),
        "token_type_ids": np.zeros((batch, tokens), np.int64),
    }
