"""`compile` and `Model`, as a user meets them."""

import gc
import subprocess
import sys

import numpy as np
import onnx
import pytest
import tvm
from tvm import relax

import tvm_ext
from support import DEVICE, HOST, build, module, normal, parse
from tvm_ext import Error

LOOKUP = """g (float[n,37] x, int32[n] ids) => (float[n,37] y, float[n] total)
    <float[4,1] table = {1, 2, 3, 4}, int64[1] axes = {1}> {
        [lookup] scale = Gather(table, ids)
        [scaling] y = Mul(x, scale)
        [summing] total = ReduceSum<keepdims=0>(y, axes)
    }"""
X, IDS = normal(3, 37), np.array([3, 0, -2], "int32")
Y = X * np.float32([[4], [1], [3]])
GOOD = {"x": X, "ids": IDS}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90\n"


@pytest.fixture(scope="module")
def model():
    return tvm_ext.compile(parse(LOOKUP), DEVICE, shapes={"x": (3, 37)})


def check(outputs):
    assert list(outputs) == ["y", "total"]
    np.testing.assert_array_equal(outputs["y"], Y, strict=True)
    np.testing.assert_allclose(outputs["total"], Y.sum(1), atol=1e-5, strict=True)


def refusal(function, *arguments, **options):
    with pytest.raises(Error) as caught:
        function(*arguments, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_pinned_model_describes_itself_before_it_runs(model):
    specs = [(x.name, x.dtype, x.shape) for x in (*model.inputs, *model.outputs)]
    assert specs == [
        ("x", "float32", (3, 37)),
        ("ids", "int32", (3,)),
        ("y", "float32", (3, 37)),
        ("total", "float32", (3,)),
    ]
    kernel = model.kernels[-1]
    assert kernel.nodes == ("lookup", "scaling", "summing")
    assert kernel.bytes >= 2 * X.nbytes and min(kernel.range) >= 1
    assert kernel.name in model.source()


def test_dynamic_dimensions_take_any_size():
    model = tvm_ext.compile(parse(LOOKUP), DEVICE)
    assert model.inputs[0].shape == ("n", 37)
    for rows in (3, 1, 0, 3):
        outputs = model.run({"x": X[:rows], "ids": IDS[:rows]})
        np.testing.assert_array_equal(outputs["y"], Y[:rows], strict=True)
    assert "lookup" in model.kernels[-1].nodes
    assert "broadcast" in refusal(model.run, {"x": X, "ids": IDS[:2]})


def test_a_model_proto_is_left_unchanged():
    proto = parse(LOOKUP)
    before = proto.SerializeToString()
    check(tvm_ext.compile(proto, DEVICE, shapes={"ids": [3]}).run(GOOD))
    assert proto.SerializeToString() == before


@pytest.mark.parametrize("kind", ["bytes", "text", "external data"])
def test_sources(tmp_path, kind):
    proto = parse(LOOKUP)
    (folder := tmp_path / "mes modèles").mkdir()
    if kind == "bytes":
        source = proto.SerializeToString()
    elif kind == "text":
        onnx.save(proto, source := str(folder / "à lire.onnxtxt"))
    else:
        table = proto.graph.initializer[0]
        table.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(table), "table"))
        onnx.save(proto, source := folder / "à.onnx", save_as_external_data=True, size_threshold=0)
        assert len(list(folder.iterdir())) == 2
    check(tvm_ext.compile(source, DEVICE).run(GOOD))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        (b"", "empty"),
        (parse(LOOKUP).SerializeToString()[:100], "cut off"),
        (b"\x89PNG\r\n\x1a\n" + bytes(50), "not an ONNX model"),
        (LFS_POINTER, "Git LFS pointer"),
    ],
    ids=["missing", "empty", "cut off", "image", "pointer"],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, cause):
    path = tmp_path / "model.onnx"
    if content is not None:
        path.write_bytes(content)
    message = refusal(tvm_ext.compile, path)
    assert message.startswith(f"{path}: ") and cause in message.removeprefix(str(path))


def test_missing_external_data(tmp_path):
    proto, path = parse(LOOKUP), tmp_path / "model.onnx"
    proto.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(normal(4, 1), "table"))
    onnx.save(proto, path, save_as_external_data=True, location="weights", size_threshold=0)
    (tmp_path / "weights").unlink()
    assert "'weights' of tensor 'table' is missing" in refusal(tvm_ext.compile, path)


def test_unsupported_operators_are_refused_before_any_shape_is_known():
    text = "g (float[n,n] x) => (float y) { [one] d = RegexFullMatch(x)  [two] y = my.Thing(d) }"
    message = refusal(tvm_ext.compile, parse(text))
    assert "RegexFullMatch (node 'one'); my.Thing (node 'two')" in message


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shapes": {"idz": [3]}}, "unknown input 'idz' in shapes: did you mean 'ids'?"),
        ({"shapes": {"x": [3]}}, "'x' has the wrong rank: expected shape [n, 37], given [3]"),
        ({"shapes": {"x": [3, 5]}}, "'x' has the wrong size: expected shape [n, 37], given [3, 5]"),
        ({"shapes": {"x": [-1, 37]}}, "the shape of input 'x'"),
        ({"shapes": {"x": "3x37"}}, "the shape of input 'x'"),
        ({"shapes": [(3, 37)]}, "shapes must map input names"),
        ({"threads": 0}, "threads must be"),
        ({"threads": 1.5}, "threads must be"),
        ({"target": "abacus"}, "'abacus' is not a TVM target"),
        ({"target": None}, "None is not a TVM target"),
        ({"target": "vulkan", "shapes": {"x": [3, 37]}}, "vulkan"),
    ],
    ids=str,
)
def test_bad_options(options, cause):
    assert cause in refusal(tvm_ext.compile, parse(LOOKUP), **options)


def misaligned(array, by):
    memory = np.zeros(array.nbytes + 128, "uint8")
    start = -memory.ctypes.data % 64 + by
    view = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


FORMS = {
    "strided": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "column-major": np.asfortranarray,
    "off a vector": lambda x: misaligned(x, 4),
    "off an element": lambda x: misaligned(x, 1),
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "list": np.ndarray.tolist,
    "wider": lambda x: x.astype(f"{x.dtype.kind}8"),
    "narrower integers": lambda x: x.astype("int8") if x.dtype.kind == "i" else x,
    "subclass": lambda x: x.view(np.recarray),
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_arrays(model, form):
    inputs = {name: FORMS[form](GOOD[name].copy()) for name in ("ids", "x")}
    check(model.run(inputs))
    for name, given in inputs.items():
        np.testing.assert_array_equal(given, GOOD[name])


def test_scalars_and_bools():
    text = "g (float a, bool[2] c) => (float[2] y, float z) { z = Neg(a)  y = Where(c, a, z) }"
    model = tvm_ext.compile(parse(text), DEVICE)
    for a in (2, 2.0, np.float32(2), np.array(2.0)):
        outputs = model.run({"a": a, "c": [True, False]})
        assert outputs["y"].tolist() == [2, -2] and outputs["z"].shape == ()


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"x": X}, "missing input 'ids' (int32[3]); given 'x'"),
        (GOOD | {"mask": X}, "unknown input 'mask': the model's inputs are 'x', 'ids'"),
        ({"x": X, "id": IDS}, "unknown input 'id': did you mean 'ids'?"),
        (GOOD | {"x": X[0]}, "'x' has the wrong rank: expected shape [3, 37], given [37]"),
        (GOOD | {"x": X[:2]}, "'x' has the wrong size: expected shape [3, 37], given [2, 37]"),
        (GOOD | {"ids": [0, 1, 2**32]}, "given int64 with the value 4294967296"),
        (GOOD | {"ids": [0, 1, 1.5]}, "expected int32, given float64 with the value 1.5"),
        (GOOD | {"x": np.full(X.shape, 1e300)}, "given float64 with the value 1e+300"),
        (GOOD | {"x": X * 1j}, "expected float32, given complex64"),
        (GOOD | {"ids": ["a", "b", "c"]}, "'ids' has the wrong dtype"),
        (GOOD | {"ids": None}, "'ids' has the wrong dtype"),
        (GOOD | {"x": [[1], [2, 3]]}, "'x' is not an array of numbers"),
        ([X, IDS], "inputs must map names to arrays"),
        (GOOD | {"ids": [0, 4, 0]}, "lookup: index 4 is out of range for an axis of size 4"),
        (GOOD | {"ids": [0, 0, -5]}, "index -5 is out of range"),
        (GOOD | {"ids": [2**31 - 1, 0, 0]}, "index 2147483647 is out of range"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_inputs_leave_the_model_usable(model, capfd, inputs, cause):
    assert cause in refusal(model.run, inputs)
    check(model.run(GOOD))
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    "node",
    [
        "GatherElements(x, at)",
        "GatherND(x, at)",
        "ScatterElements(x, at, x)",
        "ScatterND(x, at, x)",
    ],
)
def test_every_operator_that_takes_indices_checks_them(node):
    text = f"g (float[2,1] x, int64[2,1] at) => (float[2,1] y) {{ y = {node} }}"
    model, x = tvm_ext.compile(parse(text), DEVICE), normal(2, 1)
    assert f"index {2**40} is out of range" in refusal(model.run, {"x": x, "at": [[0], [2**40]]})
    np.testing.assert_array_equal(model.run({"x": x, "at": [[-1], [0]]})["y"], x[::-1])


def test_outputs_are_the_callers():
    text = """g (float[4] x) => (float[4] y, float[4] same, float[2,2] view, float[4] twin,
        float[2] w, float[4] x) <float[2] w = {5, 6}, int64[2] shape = {2, 2}> {
            y = Neg(x)  same = Identity(x)  view = Reshape(x, shape)  twin = Identity(y)
        }"""
    model, x = tvm_ext.compile(parse(text), DEVICE), np.float32([1, 2, 3, 4])
    expected = [[-1, -2, -3, -4], [1, 2, 3, 4], [[1, 2], [3, 4]], [-1, -2, -3, -4], [5, 6]]
    expected.append([1, 2, 3, 4])
    kept = model.run({"x": x})
    for _ in range(3):
        for array in model.run({"x": x}).values():
            array[...] = 0
        model.run({"x": 10 * x})
    fresh = model.run({"x": x})
    del model
    gc.collect()
    arrays = [x, *kept.values()]
    assert not any(np.shares_memory(a, b) for n, a in enumerate(arrays) for b in arrays[:n])
    for outputs in (kept, fresh):
        assert [array.tolist() for array in outputs.values()] == expected


def test_the_pipeline_has_a_name():
    x = normal(5, 9)
    mod = module(lambda x: relax.op.sum(relax.op.exp(x), 1), x)
    [got] = build(mod, "tvm_ext", HOST)(x)
    np.testing.assert_allclose(got, np.exp(x).sum(1), rtol=1e-6)
    with HOST:
        lowered = relax.get_pipeline("tvm_ext")(mod)
    assert sum(isinstance(x, tvm.tirx.PrimFunc) for x in lowered.functions.values()) == 1


def python(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_importing_is_lazy():
    code = "import sys, tvm_ext; print({'numpy', 'onnx', 'tvm', 'tvm_ffi'} & set(sys.modules))"
    assert python(code) == "set()"


STOCK_IS_UNCHANGED = f"""
import os, sys
sys.modules["torch"] = None
import onnx, tvm, tvm_ffi
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx, onnx_frontend

def parse():
    return onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 18]>' + {LOOKUP!r})

def state():
    converters = onnx_frontend._get_convert_map()
    return (
        relax.transform.LegalizeOps()(from_onnx(parse())).script(),
        [dict(vars(x)) for x in (onnx_frontend.ONNXGraphImporter, *converters.values())],
        converters,
        dict(os.environ),
    )

before, pipelines = state(), set(relax.pipeline.PIPELINE_MAP)
operators = set(tvm.ir.Op.list_op_names())
import tvm_ext
assert set(tvm.ir.Op.list_op_names()) == operators
tvm_ext.compile(parse(), shapes={{"x": (3, 37)}})
assert state() == before
print(set(relax.pipeline.PIPELINE_MAP) - pipelines)
"""


def test_stock_tvm_gains_only_a_pipeline():
    assert python(STOCK_IS_UNCHANGED) == "{'tvm_ext'}"
