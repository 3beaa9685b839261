import importlib.util
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def exported():
    """From the name of an export to its file."""
    spec = importlib.util.spec_from_file_location("exports", Path(__file__).with_name("exports.py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.exported
