"""The `tvm-ext` command."""

from tvm_ext.cli.app import main

__all__ = ["main"]
