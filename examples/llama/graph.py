"""A CUDA graph, from the driver. With PyTorch, `torch.cuda.CUDAGraph` does the same."""

import ctypes
import os
import weakref

THREAD_LOCAL = 1  # The other PEs' threads may do as they like meanwhile.


def captured(world, action):
    """A function that replays what `action` launches. On the CPU that is `action` itself."""
    if world.device == "cpu":
        return action
    driver = ctypes.CDLL(os.getenv("TILEWIRE_LIBCUDA", "libcuda.so.1"))
    stream, graph, executable = ctypes.c_void_p(world.stream), ctypes.c_void_p(), ctypes.c_void_p()

    def call(name, *args):
        if error := getattr(driver, name)(*args):
            raise RuntimeError(f"{name} failed with CUDA error {error}")

    call("cuStreamBeginCapture_v2", stream, THREAD_LOCAL)
    try:
        action()
    finally:
        call("cuStreamEndCapture", stream, ctypes.byref(graph))
    call("cuGraphInstantiateWithFlags", ctypes.byref(executable), graph, ctypes.c_uint64(0))
    call("cuGraphDestroy", graph)
    world.barrier()  # No PE may still be in the driver when the first replay waits for it.

    def replay():
        call("cuGraphLaunch", executable, stream)

    weakref.finalize(replay, driver.cuGraphExecDestroy, executable)
    return replay
