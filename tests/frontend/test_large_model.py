"""A model that is too large for one protobuf message."""

import numpy as np
import onnx
import pytest

import tvm_ext
from support import parse

ROWS, WIDTH = 550_000, 1024


@pytest.mark.slow
def test_more_than_two_gigabytes_of_external_data(tmp_path):
    last = np.arange(WIDTH, dtype=np.float32)
    with (tmp_path / "table.bin").open("wb") as file:
        file.seek((ROWS - 1) * last.nbytes)  # The rest is a hole, which reads as zeros.
        file.write(last.tobytes())
        assert file.tell() > 2**31
    model = parse(f"g (int64[2] i) => (float[2,{WIDTH}] y) {{ y = Gather(table, i) }}")
    table = model.graph.initializer.add(name="table", dims=[ROWS, WIDTH])
    table.data_type, table.data_location = onnx.TensorProto.FLOAT, onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())

    outputs = tvm_ext.compile(tmp_path / "model.onnx").run({"i": [ROWS - 1, 5]})
    np.testing.assert_array_equal(outputs["y"], [last, 0 * last])
