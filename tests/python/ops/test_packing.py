"""The kernel that packs the tensors of torch.distributed's `send` and `recv`."""

import numpy as np

from tilewire import _core
from tilewire._distributed._packing import Layout, packing_kernel, repack

VIEWS = [
    (np.uint8, lambda x: x[3:700:2]),
    (np.float16, lambda x: x[1:2].reshape(())),
    (np.float32, lambda x: x.reshape(32, 32)[1:, 3:].T),
    (np.int64, lambda x: x.reshape((2,) * 10)[1, 0, :, :, :, :, :, :, :, 1].T),
    (np.complex128, lambda x: x[5:9]),
    (np.float32, lambda x: x[:0]),
]


def test_one_variant_serves_every_layout_both_ways(device):
    before = len(packing_kernel._variants)
    for dtype, select in VIEWS:
        whole = np.random.default_rng(0).integers(1, 99, 1024).astype(dtype)
        view, expected = select(whole), np.zeros_like(whole)
        signs = (whole.dtype.kind in "fc") << whole.itemsize - 1
        source, target = (device.array(x.view(np.uint8)) for x in (whole, expected))
        packed = device.zeros(view.nbytes, np.uint8)
        for memory, packs in (source, True), (target, False):
            address = _core.read_array(memory)._address + view.ctypes.data - whole.ctypes.data
            layout = Layout(address, view.shape, view.strides, view.itemsize, signs)
            repack(device.stream, layout, _core.read_array(packed), packs)
        device.synchronize()
        seen = -view if whole.dtype.kind == "f" else view.conj()
        assert device.numpy(packed).tobytes() == seen.tobytes()
        select(expected)[...] = view
        assert device.numpy(target).tobytes() == expected.tobytes()
    assert len(packing_kernel._variants) == before + 1
