"""`astype` between all dtypes gives the same values on a GPU as on the CPU."""

import numpy as np
import pytest

import tilewire as ct

DTYPES = tuple(value for value in vars(ct).values() if isinstance(value, ct.DType))
SIZES = [0, 1e-42, 1e-7, 0.003, 0.25, 0.75, 1, 2.5, 5, 127.5, 300, 465, 61440, 65520, 2**24 + 1]
SIZES += [2**31, 2**32 + 2**8 + 1, 2**63, 1e30, 3.4e38, 1e300, np.inf, np.nan]


def cast(x, dtype):
    needs_mode = dtype == ct.float8_e8m0fnu and x.dtype != dtype
    if needs_mode:
        return x.astype(ct.float32).astype(dtype, rounding_mode=ct.RoundingMode.RP)
    return x.astype(dtype)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_astype_agrees_with_the_cpu(gpu, source):
    @ct.kernel
    def convert(values, out):
        x = cast(ct.load(values, (0,), (64,)), source)
        for row, dtype in ct.static_iter(enumerate(DTYPES)):
            ct.store(out, (row, 0), cast(x, dtype).astype(ct.float64)[None, :])

    values = np.resize(SIZES + [-size for size in SIZES], 64)
    expected, actual = np.zeros((2, len(DTYPES), 64))
    ct.launch(None, (1,), convert, (values, expected))
    gpu.run((1,), convert, values, actual)
    for dtype, got, wanted in zip(DTYPES, actual, expected):
        np.testing.assert_array_equal(got, wanted, f"to {dtype}")
