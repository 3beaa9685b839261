"""The GPU benchmark: packed here, and run on a machine that has no TVM."""
