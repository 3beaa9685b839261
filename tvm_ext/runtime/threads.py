"""Runs compiled code on a chosen number of threads, and leaves the caller's affinity alone.

TVM keeps one pool for each calling thread. Its size is fixed when it is first used, and making it
pins the caller. It cannot be destroyed in a forked child, which therefore has to end with
`os._exit`, as those of `multiprocessing` do.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

_SHARE_ALL_CORES = -3


class _State(threading.local):
    threads = 0
    """What this thread's pool is set to."""
    deputy: ThreadPoolExecutor | None = None
    """A thread that calls in this one's place, if this one's pool is too small or dead."""
    deputy_threads = 0
    pool_is_dead = False


_state = _State()


def _after_fork() -> None:
    _state.pool_is_dead, _state.threads = True, 0  # its workers stayed in the parent
    _state.deputy, _state.deputy_threads = None, 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if psutil.LINUX else set(range(os.cpu_count() or 1))


def physical_cores() -> int:
    """The cores that this process may use, counting hyper-threads of one core once."""
    lists = [
        Path(f"/sys/devices/system/cpu/cpu{x}/topology/thread_siblings_list")
        for x in _allowed_cpus()
    ]
    if all(path.exists() for path in lists):
        return len({path.read_text() for path in lists})
    return min(psutil.cpu_count(logical=False) or len(lists), len(lists))


def call_with_threads(threads: int, function: Callable[..., Any], *arguments: Any) -> Any:
    if _state.threads == threads or (not _state.pool_is_dead and _configure(threads)):
        return function(*arguments)
    if _state.deputy is None or _state.deputy_threads < threads:
        _state.deputy, _state.deputy_threads = ThreadPoolExecutor(1, "tvm-ext"), threads
    return _state.deputy.submit(call_with_threads, threads, function, *arguments).result()


def _configure(threads: int) -> bool:
    import tvm  # here, so that the command line can ask for the core count without it

    allowed = _allowed_cpus()
    cpus = [str(cpu) for cpu in sorted(allowed)]
    cpus += cpus[:1] * (threads - len(cpus))  # the list's length is the size of a new pool
    tvm.get_global_func("runtime.config_threadpool")(_SHARE_ALL_CORES, threads, cpus)
    if psutil.LINUX:
        os.sched_setaffinity(0, allowed)
    _state.threads = tvm.runtime.num_threads()
    return _state.threads == threads
