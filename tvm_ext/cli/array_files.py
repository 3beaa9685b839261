"""Reading and writing .npy and .npz files. Nothing is ever unpickled."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from tokenize import TokenError

import numpy as np

from tvm_ext.errors import Error

_DAMAGED = (ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error)


def read_inputs(arguments: Sequence[str]) -> dict[str, np.ndarray]:
    """The arrays named by arguments of the forms FILE.npz and NAME=FILE.npy."""
    arrays: dict[str, np.ndarray] = {}
    for argument in arguments:
        for name, array in _read_argument(argument).items():
            if name in arrays:
                raise Error(f"input '{name}' is given twice")
            arrays[name] = array
    return arrays


def _read_argument(argument: str) -> dict[str, np.ndarray]:
    name, separator, path = argument.partition("=")
    if not separator or Path(argument).is_file():
        contents = _read(argument)
        if not isinstance(contents, dict):
            raise Error(f"{argument} holds one unnamed array: pass it as NAME={argument}")
        return contents
    contents = _read(path)
    if isinstance(contents, dict):
        raise Error(f"{path} holds named arrays: pass it without '{name}='")
    return {name: contents}


def _read(path: str) -> np.ndarray | dict[str, np.ndarray]:
    try:
        with open(path, "rb") as file:
            is_archive = file.read(2) == b"PK"
            file.seek(0)
            if not is_archive:
                return np.lib.format.read_array(file, allow_pickle=False)
            with np.load(file, allow_pickle=False) as archive:
                return {name: archive[name] for name in archive.files}
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from error
    except _DAMAGED as error:
        raise Error(f"{path} is not a .npy or .npz file of numbers: {error}") from error


def check_writable(path: Path) -> None:
    """Catch a mistyped output path before the compile rather than after it."""
    if path.is_dir():
        raise Error(f"cannot write {path}: it is a directory")
    if not path.parent.is_dir():
        raise Error(f"cannot write {path}: there is no directory {path.parent}")


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    # np.savez takes names as keywords, so it cannot save an output called "file".
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in arrays.items():
                # The format has no name for bfloat16 and its kin, and float32 holds them exactly.
                portable = array if array.dtype.isbuiltin != 2 else array.astype(np.float32)
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, portable, allow_pickle=False)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from error
