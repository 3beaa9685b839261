import os

from hypothesis import HealthCheck, settings

from tvm_ext.cli.startup import import_tvm_without_torch

import_tvm_without_torch()
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Idle workers spin for a fifth of a second, which only slows down the other test processes.
os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "100")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
