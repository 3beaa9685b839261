"""Threads: the model's own, the caller's, and a fork's."""

import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm

import tvm_ext
from support import DEVICE, normal, parse
from tvm_ext.runtime.threads import call_with_threads, physical_cores

TEXT = """g (float[n,300] x, int64[n] rows) => (float[n,300] y) {
    picked = Gather(x, rows)
    y = Softmax(picked)
}"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's affinity calls")


def check(model, size=400, seed=0):
    x = normal(size, 300, seed=seed)
    y = model.run({"x": x, "rows": np.arange(size)[::-1]})["y"]
    powers = np.exp(x[::-1])
    np.testing.assert_allclose(y, powers / powers.sum(1, keepdims=True), rtol=1e-5)


def at_once(work, count=4):
    start = threading.Barrier(count)

    def run(number):
        start.wait()
        return work(number)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def test_several_threads_run_one_model():
    model = tvm_ext.compile(parse(TEXT), DEVICE, shapes={"rows": [400]}, threads=2)

    def work(number):
        for step in range(15):
            check(model, seed=100 * number + step)
            if number == 0:
                with pytest.raises(tvm_ext.Error, match="index 400 is out of range"):
                    model.run({"x": normal(400, 300), "rows": np.full(400, 400)})

    at_once(work)


def test_several_threads_bring_new_shapes():
    model = tvm_ext.compile(parse(TEXT), DEVICE)
    at_once(lambda number: check(model, size=(5, 400, 5, 33)[number]))


def test_several_threads_compile():
    def work(number):
        check(tvm_ext.compile(parse(TEXT), DEVICE, shapes={"rows": [number + 1]}), number + 1)

    at_once(work)


def test_one_caller_changes_between_thread_counts():
    counts = [1, 3, 2, 5, 1]
    [seen] = at_once(lambda _: [call_with_threads(n, tvm.runtime.num_threads) for n in counts], 1)
    assert seen == counts


def test_results_do_not_depend_on_the_thread_count():
    text = "g (float[700,999] x) => (float y) { y = ReduceSum<keepdims=0>(x) }"
    models = [tvm_ext.compile(parse(text), threads=threads) for threads in (1, 2, 7)]
    assert models[0].kernels[0].range != (1,)
    assert len({model.run({"x": normal(700, 999)})["y"].item() for model in models}) == 1


@on_linux
@pytest.mark.parametrize("threads", [None, 1, 3])
@pytest.mark.parametrize("confined", [False, True], ids=["free", "confined"])
def test_the_callers_affinity_is_unchanged(threads, confined):
    def work(_):
        if confined:
            os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
            assert physical_cores() == 1
        allowed, others = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
        check(tvm_ext.compile(parse(TEXT), threads=threads))
        assert os.sched_getaffinity(0) == allowed
        workers = set(os.listdir("/proc/self/task")) - others
        assert len(workers) >= (threads or physical_cores()) - 1
        assert all(os.sched_getaffinity(int(worker)) == allowed for worker in workers)

    at_once(work, 1)


@on_linux
def test_a_forked_child_runs_and_compiles():
    code = f"""
        import multiprocessing, signal, sys
        sys.modules["torch"] = None
        import numpy as np
        import tvm_ext

        def compiled():
            return tvm_ext.compile({parse(TEXT).SerializeToString()!r}, threads=2)

        def run(model):
            y = model.run({{"x": np.ones((400, 300)), "rows": np.arange(400)}})["y"]
            assert np.allclose(y, 1 / 300)

        def work():
            signal.alarm(60)
            run(model)
            run(compiled())

        run(model := compiled())
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join()
        print(child.exitcode)
        run(model)
    """
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (0, "0\n"), result.stderr
