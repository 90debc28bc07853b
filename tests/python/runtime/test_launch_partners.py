"""Streams and CUDA graphs of torch and CuPy. These need a real GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from graph_kernels import add, add_to_each, take_turns

import tilewire as ct


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("needs torch with an NVIDIA GPU")
    return module


@pytest.fixture
def cupy():
    module = pytest.importorskip("cupy")
    if not module.cuda.is_available():
        pytest.skip("needs CuPy with an NVIDIA GPU")
    return module


def test_any_torch_stream_from_any_thread(torch):
    kernel = ct.kernel(add)
    xs = [torch.zeros(1000 + i, device="cuda") for i in range(4)]
    turns = [torch.zeros(1, dtype=torch.int32, device="cuda") for _ in xs]
    torch.cuda.synchronize()

    def work(x, turn):
        stream = torch.cuda.Stream()
        for _ in range(100):
            ct.launch(stream, (4,), kernel, (x, 1.0))
            ct.launch(stream.cuda_stream, (4,), kernel, (x, 2.0))
            ct.launch(stream, (8,), take_turns, (turn,))
        stream.synchronize()

    with ThreadPoolExecutor(len(xs)) as pool:
        list(pool.map(work, xs, turns))
    assert all((x == 300).all() for x in xs)
    assert [turn.item() for turn in turns] == [800] * len(xs)
    assert len(kernel._variants) == 1


def test_a_graph_replays_lists_and_counters(torch):
    xs = [torch.zeros(256, device="cuda") for _ in range(3)]
    others = [torch.zeros(256, device="cuda") for _ in range(3)]
    turn = torch.zeros(1, dtype=torch.int32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        stream = torch.cuda.current_stream()
        ct.launch(stream, (1,), ct.kernel(add), (xs[0], 0.5))  # compiled during the capture
        ct.launch(stream, (1, 3), add_to_each, (xs,))
        ct.launch(stream, (500,), take_turns, (turn,))
    for _ in range(4):
        ct.launch(torch.cuda.current_stream(), (1, 3), add_to_each, (others,))
        graph.replay()
    assert [x[255].item() for x in xs + others] == [6, 4, 4, 4, 4, 4]
    assert turn.item() == 2000


def test_programmatic_dependent_launch(torch):
    @ct.kernel
    def chained(x):
        ct.grid_dependency_control_launch_dependents()
        ct.grid_dependency_control_wait()
        add(x, 1)

    x, stream = torch.zeros(4096, device="cuda"), torch.cuda.current_stream()
    for _ in range(50):
        ct.launch(stream, (16,), chained, (x,), programmatic_dependent_launch=True)
    assert (x == 50).all()


def test_a_gpu_array_past_two_to_the_31_elements(torch):
    @ct.kernel
    def add_to_last_row(x):
        at = (x.shape[0] - 1, ct.bid(0))
        ct.store(x, at, ct.load(x, at, (1, 1024)) + 1)

    x = torch.zeros((2**16 + 1, 2**15), dtype=torch.int8, device="cuda")
    ct.launch(torch.cuda.current_stream(), (32,), add_to_last_row, (x,))
    assert (x[-1] == 1).all()
    assert not x[:-1].any()


def test_cupy_arrays_streams_and_graphs(cupy):
    kernel, stream = ct.kernel(add), cupy.cuda.Stream(non_blocking=True)
    with stream:
        x = cupy.zeros(512, cupy.float32)
        ct.launch(stream, (1,), kernel, (x[::2], 1.0))
        stream.begin_capture()
        ct.launch(stream, (1,), kernel, (x[::2], 2.0))
        graph = stream.end_capture()
        graph.launch(stream)
        graph.launch(stream)
        assert x.get().tolist() == [5, 0] * 256


@ct.kernel
def sum_over_pes(x):
    ct.store(x, (0,), ct.comm.all_reduce(ct.load(x, (0,), (256,))))


def test_torch_inside_a_world(torch):
    capturing = threading.Lock()

    def main(world):
        assert torch.cuda.current_stream().cuda_stream == int(world.stream)
        x = torch.from_dlpack(world.zeros((256,), torch.float32))
        x += world.my_pe + 1
        world.prepare(sum_over_pes, (x,))
        world.barrier()

        graph = torch.cuda.CUDAGraph()
        with capturing:  # torch's random generator takes part in one capture at a time.
            graph.capture_begin(capture_error_mode="thread_local")
            ct.launch(world.stream, (1,), sum_over_pes, (x,))
            with pytest.raises(ct.comm.CommError, match="cannot be captured"):
                world.barrier()
            graph.capture_end()
        world.barrier()
        for _ in range(3):
            graph.replay()
        world.synchronize()
        world.barrier()
        return x[0].item()

    assert ct.comm.run(main, n_pes=2, device="cuda", timeout=10) == [12, 12]
