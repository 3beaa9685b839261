"""Graph breaks: a model with control flow or data-dependent shapes as a plan of stages."""

from tvm_ext.control.runner import Runner, is_one_stage

__all__ = ["Runner", "is_one_stage"]
