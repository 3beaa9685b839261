from tvm_ext.errors import Error

__all__ = ["Error"]
