"""Run time at ten times the elements, and compile time at ten times the nodes."""

from collections.abc import Callable

import onnx

from benchmarks import report
from benchmarks.case import case_of, parse_graph
from benchmarks.engines import FLOOR
from benchmarks.harness import Harness
from benchmarks.suites.graphs import WORKLOADS, read_graph

GROWTH = 10
SMALL_BATCHES = {
    "bias_gelu": 2,
    "image_preprocess": 1,
    "masked_softmax": 1,
    "residual_rmsnorm": 256,
    "scale_shift_grad": 4,
    "strided_focus": 1,
}
FEW_REPEATS = 8


def run(harness: Harness) -> list[str]:
    if not harness.chosen("tvm-ext"):
        return ["This suite times only tvm-ext."]
    run_rows = [_run_time_row(harness, name) for name in SMALL_BATCHES if harness.wants(name)]
    compile_rows = [_compile_time_row(harness, name) for name in GRAPHS if harness.wants(name)]
    if not run_rows and not compile_rows:
        return ["No case matches."]
    return [
        report.table(f"Milliseconds a call, at {GROWTH} times the elements.", run_rows),
        report.table(f"Seconds to the first result, at {GROWTH} times the nodes.", compile_rows),
    ]


def _run_time_row(harness: Harness, name: str) -> dict[str, str]:
    small, large = (
        harness.measure(
            case_of(f"{name}_{batch}", _with_batch(name, batch), harness.scratch),
            ["tvm-ext", FLOOR],
        )
        for batch in (SMALL_BATCHES[name], GROWTH * SMALL_BATCHES[name])
    )
    growth = report.ratio(large["tvm-ext"].seconds, small["tvm-ext"].seconds)
    floor_growth = report.ratio(large[FLOOR].seconds, small[FLOOR].seconds)
    return {
        "graph": name,
        "small": report.milliseconds(small["tvm-ext"]),
        "large": report.milliseconds(large["tvm-ext"]),
        "growth": report.factor(growth),
        "copy's growth": report.factor(floor_growth),
        "over copy's": report.factor(report.ratio(growth, floor_growth)),
    }


def _with_batch(workload: str, batch: int) -> onnx.ModelProto:
    model = read_graph(WORKLOADS / f"{workload}.onnxtxt")
    values = [*model.graph.input, *model.graph.output]
    leading = [value.type.tensor_type.shape.dim[0] for value in values]
    original = leading[0].dim_value
    for dimension in leading:
        if dimension.dim_value == original:
            dimension.dim_value = batch
    return model


def _compile_time_row(harness: Harness, name: str) -> dict[str, str]:
    # The first is a warm-up: a process's one-time costs would make the growth look smaller.
    models = [GRAPHS[name](repeats) for repeats in (1, FEW_REPEATS, GROWTH * FEW_REPEATS)]
    counts = [len(model.graph.node) for model in models]
    _, few, many = (
        harness.check(case_of(f"{name}_{count}", model, harness.scratch), ["tvm-ext"])["tvm-ext"]
        for count, model in zip(counts, models, strict=True)
    )
    return {
        "graph": name,
        "nodes": f"{counts[1]} to {counts[2]}",
        "small": report.compile_seconds(few),
        "large": report.compile_seconds(many),
        "growth": report.factor(report.ratio(many.compile_seconds, few.compile_seconds)),
    }


def _stacked(layer: str, repeats: int) -> onnx.ModelProto:
    """`layer` computes x{j} from x{i}, and is repeated with j = i + 1."""
    body = " ".join(layer.format(i=i, j=i + 1) for i in range(repeats))
    return parse_graph(
        f"g (float[64,256] x0, float[256] pos_w, float[256] b) => (float[64,256] x{repeats}) "
        f"<float half = {{0.5}}, int64[1] last = {{-1}}> {{ {body} }}"
    )


def _elementwise_chain(repeats: int) -> onnx.ModelProto:
    layer = """
        m{i} = Mul(x{i}, pos_w)  a{i} = Add(m{i}, b)  t{i} = Tanh(a{i})
        s{i} = Add(t{i}, x{i})  x{j} = Mul(s{i}, half)
    """
    return _stacked(layer, repeats)


def _stacked_norms(repeats: int) -> onnx.ModelProto:
    layer = """
        h{i} = Add(x{i}, b)  q{i} = Mul(h{i}, h{i})  v{i} = ReduceMean(q{i}, last)
        r{i} = Sqrt(v{i})  u{i} = Div(h{i}, r{i})  x{j} = Mul(u{i}, pos_w)
    """
    return _stacked(layer, repeats)


def _independent_branches(repeats: int) -> onnx.ModelProto:
    # Each has its own size, so that no two kernels can share their code.
    types = [f"float[{i + 2},67]" for i in range(repeats)]
    inputs = ", ".join(f"{kind} x{i}, {kind} y{i}" for i, kind in enumerate(types))
    outputs = ", ".join(f"{kind} z{i}" for i, kind in enumerate(types))
    body = " ".join(
        f"m{i} = Mul(x{i}, y{i})  a{i} = Abs(m{i})  r{i} = Sqrt(a{i})  "
        f"s{i} = Sub(r{i}, x{i})  z{i} = Max(s{i}, y{i})"
        for i in range(repeats)
    )
    return parse_graph(f"g ({inputs}) => ({outputs}) {{ {body} }}")


GRAPHS: dict[str, Callable[[int], onnx.ModelProto]] = {
    "elementwise_chain": _elementwise_chain,
    "stacked_norms": _stacked_norms,
    "independent_branches": _independent_branches,
}
