"""A CUDA graph, from the driver. With PyTorch, `torch.cuda.CUDAGraph` does the same."""

import os
import weakref
from ctypes import CDLL, byref, c_uint64, c_void_p

import tilewire as ct

THREAD_LOCAL = 1  # The other PEs' threads may do as they like meanwhile.


def captured(world, action):
    """Collective: a function that replays what `action` launches. On the CPU, `action` itself."""
    if world.device == "cpu":
        return action
    driver = CDLL(os.getenv("TILEWIRE_LIBCUDA", "libcuda.so.1"))
    stream, context, graph, executable = c_void_p(world.stream), c_void_p(), c_void_p(), c_void_p()
    _, gpu = world.empty(1, ct.int32).__dlpack_device__()
    driver.cuDevicePrimaryCtxRetain(byref(context), gpu)

    def call(name, *args):
        driver.cuCtxPushCurrent_v2(context)
        error = getattr(driver, name)(*args)
        driver.cuCtxPopCurrent_v2(byref(c_void_p()))
        if error:
            raise RuntimeError(f"{name} failed with CUDA error {error}")

    def replay():
        call("cuGraphLaunch", executable, stream)

    call("cuStreamBeginCapture_v2", stream, THREAD_LOCAL)
    try:
        action()
    finally:
        call("cuStreamEndCapture", stream, byref(graph))
    call("cuGraphInstantiateWithFlags", byref(executable), graph, c_uint64(0))
    call("cuGraphDestroy", graph)
    weakref.finalize(replay, call, "cuGraphExecDestroy", executable)
    world.barrier()  # No PE may still be in the driver when the first replay waits for it.
    return replay
