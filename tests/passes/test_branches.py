"""Relax's own control flow under the pipeline."""

import numpy as np
from tvm.script import ir as I
from tvm.script import relax as R

from support import HOST, build, normal


@I.ir_module
class Branches:
    @R.function
    def main(
        condition: R.Tensor((), "bool"),
        x: R.Tensor(("n",), "float32"),
        y: R.Tensor(("m",), "float32"),
    ):
        if condition:  # noqa: SIM108
            z = R.add(x, y)
        else:
            z = R.exp(x)
        return (R.maximum(z, x),)


def test_no_storage_comes_from_a_branch_that_is_not_taken():
    run, x, y = build(Branches, target=HOST), normal(5), normal(1)
    for condition, z in ((False, np.exp(x)), (True, x + y)):
        [got] = run(np.array(condition), x, y)
        np.testing.assert_allclose(got, np.maximum(z, x), rtol=1e-6)
