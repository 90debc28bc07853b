from typing import Annotated

import numpy as np

import tilewire as ct

ThreeColumns = Annotated[ct.Array, ct.ArrayAnnotation(static_shape_dims=(1,))]


@ct.kernel
def scale_rows(x: ThreeColumns, rest, width: ct.Constant[int]):
    out, factor = rest
    ct.store(out, (ct.bid(0), 0), factor * ct.load(x, (ct.bid(0), 0), (1, width)))


@ct.kernel
def total(x):
    ct.store(x, 0, ct.comm.all_reduce(ct.load(x, 0, 4)))


x = np.zeros((2, 3), np.float32)
ct.launch(None, (2,), scale_rows, (x, (x.copy(), 2.0), 4))
ct.comm.run(lambda world: ct.launch(None, (1,), total, (np.zeros(4, np.int32),)), 4, "cpu")
