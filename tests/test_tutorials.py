"""The notebooks' code runs, and does what their text says."""

import json
from pathlib import Path

from support import launches

TUTORIALS = Path(__file__).parents[1] / "tutorials"


def test_fusion():
    cells = json.loads((TUTORIALS / "fusion.ipynb").read_text("utf-8"))["cells"]
    names = {}
    for cell in cells:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert [len(launches(names[step])) for step in ("vertical", "horizontal")] == [2, 1]
