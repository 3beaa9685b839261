"""ONNX graphs replayed node by node, for compilers that trace Python instead of reading ONNX."""
