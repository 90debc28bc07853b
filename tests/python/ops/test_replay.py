"""The plan cache of `tilewire.ops`. The third call with like arguments is the first replay."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ops_checks
import pytest
from devices import address_of
from ops_checks import BF16, assert_close, assert_exact, fetch, integers, noise, wide

import tilewire as ct
from tilewire import ops
from tilewire.ops import _replay, _torch_tensors
from tilewire.ops._call import Call


@pytest.fixture
def planned(monkeypatch):
    """The names of the operations that were planned, on any thread."""
    names, start = [], Call.__init__
    monkeypatch.setattr(
        Call, "__init__", lambda call, name: (names.append(name), start(call, name))[1]
    )
    _replay._plans.by_key.clear()
    return names


def on_a_cache_line(values):
    """Arrays of another alignment have another plan."""
    spare = np.empty(values.nbytes + 128, np.uint8)
    copy = np.ndarray(values.shape, values.dtype, spare, -address_of(spare) % 128)
    copy[...] = values
    return copy


GAIN = 1.0


def amplified(tile):
    return tile * GAIN


def thrice(function, *args, **options):
    return [function(*args, **options) for _ in range(3)][-1]


def test_a_replay_uses_the_new_arrays_and_new_scratch(device, planned):
    a, b = integers(1, 4, 3, 2048, dtype=BF16), integers(2, 4, 2048, 72, dtype=BF16)

    def main(world):
        x, w = world.array(a), world.array(b)
        results = [ops.matmul(x[i], w[i], out_dtype=np.float32) for i in range(4)]
        return np.stack([each.numpy() for each in results])

    assert_exact(ct.comm.run(main, 1, device.comm)[0], wide(a) @ wide(b), np.float32)
    assert len(planned) == 2


LOCAL = {
    "backwards": lambda x: ops.softmax(x[::-1, :, ::-2], 1),
    "in place": lambda x: ops.rms_norm(x, out=x),
    "views of one array": lambda x: ops.layer_norm(x[0], x[1, 0], x[1, 1], out=x[2]),
    "two results": lambda x: ops.attention(x[None], x[None], x[None], return_lse=True),
    "lists": lambda x: ops.grouped_matmul([x[0], x[1, :5]], [x[2], x[3]]),
    "epilogue": lambda x: ops.matmul(x, x[0], epilogue=lambda t, u: t - u, epilogue_args=[x[1]]),
}


@pytest.mark.parametrize("operation", LOCAL.values(), ids=LOCAL)
def test_a_replay_gives_what_planning_does(operation, planned):
    inputs = [on_a_cache_line(noise(seed, 4, 16, 16)) for seed in (0, 0, 1, 1)]
    *_, replayed = map(operation, inputs[:3])
    assert len(planned) == 2
    _replay._plans.by_key.clear()
    np.testing.assert_equal(replayed, operation(inputs[3]))


def test_a_new_overlap_is_still_refused():
    x = noise(1, 96, 32)
    thrice(ops.matmul, x[:32], x[32:64], out=x[64:])
    with pytest.raises(ValueError, match="out overlaps b"):
        ops.matmul(x[:32], x[32:64], out=x[63:95])
    thrice(ops.softmax, x[:32], out=x[:32])
    with pytest.raises(ValueError, match="out overlaps x"):
        ops.softmax(x[:32], out=x[1:33])


def test_arrays_that_were_one_may_be_two():
    x = integers(1, 64, 32)
    thrice(ops.matmul, x[:32], x[:32])
    assert_exact(ops.matmul(x[:32], x[32:]), x[:32] @ x[32:], np.float32)


def test_the_result_is_out_wherever_the_keyword_stands():
    x = noise(1, 8, 8)
    thrice(ops.softmax, out=x, x=x)
    assert ops.softmax(out=(view := x[:]), x=x) is view


def test_a_replay_reads_an_epilogues_globals_again(monkeypatch):
    a = integers(1, 8, 8)
    for gain in 1.0, 1.0, 1.0, 2.0:
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert_exact(ops.matmul(a, a, epilogue=amplified), a @ a * gain, np.float32)


def test_numbers_and_captured_values_may_change():
    a = integers(1, 8, 8)
    for gain in 1.0, 1.0, 1.0, 2.0:
        assert_exact(ops.matmul(a, a, scale_a=gain), a @ a * gain, np.float32)
        assert_exact(ops.matmul(a, a, epilogue=lambda tile: tile * gain), a @ a * gain, np.float32)
    assert_exact(ops.matmul(a, a, epilogue=lambda tile: -tile), -a @ a, np.float32)


def test_values_that_the_host_reads_are_read_again():
    x, eps, ends = noise(1, 8, 8), np.array(0.5, np.float32), np.int32([8])
    thrice(ops.rms_norm, x, None, eps)
    thrice(ops.grouped_matmul, x, x[None], ends)
    eps[...], ends[...] = 9, 9
    assert_close(ops.rms_norm(x, None, eps), ops_checks.rms_norm(x, 1, 9), np.float32)
    with pytest.raises(ValueError, match=r"offsets\[0\] is 9"):
        ops.grouped_matmul(x, x[None], ends)


def test_plans_are_few_and_keep_no_array(monkeypatch, planned):
    monkeypatch.setattr(_replay, "MOST_PLANS", 4)
    for rows in range(1, 9):
        x = noise(1, rows, 8)
        arrays = weakref.ref(x), weakref.ref(thrice(ops.softmax, x))
    del x
    gc.collect()
    assert [each() for each in arrays] == [None, None] and len(_replay._plans.by_key) == 4


def test_a_call_with_many_arrays_leaves_no_key(monkeypatch, planned):
    monkeypatch.setattr(_replay, "MOST_ARRAYS", 3)
    ops.grouped_matmul(*[[noise(1, 8, 8)] * 2] * 2)
    assert not _replay._plans.by_key


def grow_from_another_thread(world, big, monkeypatch):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ops.all_reduce, big, team=world, algorithm="one_shot").result()


def grow_in_a_capture(world, big, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ct.comm.CommError, match="graph"):
        patch.setattr(_replay._core, "is_capturing", lambda *_: True)
        ops.all_reduce(big, algorithm="one_shot")


@pytest.mark.parametrize("grow", [grow_from_another_thread, grow_in_a_capture])
def test_a_growth_leaves_no_plan_in_freed_memory(gpu, monkeypatch, grow):
    def main(world):
        x, big = world.array(np.ones(64, np.float32)), world.zeros(1 << 19, np.float32)
        thrice(ops.all_reduce, x, algorithm="two_shot")
        grow(world, big, monkeypatch)
        world.barrier()
        fresh = world.zeros(1 << 18, np.float32)
        total = fetch(ops.all_reduce(x, algorithm="two_shot"))[0]
        return total, fresh.numpy().any()

    assert ct.comm.run(main, 1, gpu.comm, timeout=30) == [(1, False)]


def test_collectives_are_replayed_across_a_growth_of_the_workspace(device, planned):
    def main(world):
        sums = []
        for step in range(7):
            if step == 4:
                ops.all_reduce(world.zeros(1 << 19, np.float32), algorithm="one_shot")
            x = world.array(np.full(64, step + world.my_pe, np.float32))
            sums.append(fetch(ops.all_reduce(x, algorithm="two_shot"))[0])
        return sums

    assert ct.comm.run(main, 2, device.comm, timeout=30) == [[1, 3, 5, 7, 9, 11, 13]] * 2
    assert planned.count("all_reduce") == 2 * (1 + 2 + 1 + 2)  # two growths, two recordings


IDS, EXPERTS = np.int32([[0, 3], [1, 2]] * 8), noise(9, 2, 16, 16)
JOINT = {
    "all_gather": lambda x: ops.all_gather(x.T),
    "all_reduce_rms_norm": lambda x: ops.all_reduce_rms_norm(x, x),
    "all_gather_matmul": lambda x: ops.all_gather_matmul(x, x),
    "matmul_reduce_scatter": lambda x: ops.matmul_reduce_scatter(x, x),
    "ring_attention": lambda x: ops.ring_attention(*[x[None, None]] * 3),
    "moe": lambda x: ops.moe(x, IDS, x[:, :2], EXPERTS, EXPERTS[:, :8], 16),
}


@pytest.mark.parametrize("name", JOINT)
def test_a_joint_replay_gives_what_planning_does(name, planned, monkeypatch):
    def main(world):
        inputs = [on_a_cache_line(noise(2 * step + world.my_pe, 16, 16)) for step in range(5)]
        return [JOINT[name](x) for x in inputs]

    replayed = ct.comm.run(main, 2, "cpu", timeout=30)
    assert len(planned) < 2 * 5
    monkeypatch.setattr(_replay._core, "call_key", lambda *_: None)
    np.testing.assert_equal(replayed, ct.comm.run(main, 2, "cpu", timeout=30))


def test_torch_keeps_its_rules(planned):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    a, out = torch.ones(8, 8), torch.empty(8, 8)
    thrice(ops.matmul, a, a)
    version = thrice(ops.matmul, a, a, out=out)._version
    assert ops.matmul(a, a, out=out)._version == version + 1 and len(planned) == 4
    with torch.autocast("cpu", torch.bfloat16):
        assert ops.matmul(a, a).dtype == torch.bfloat16
    negated = torch._neg_view(a)
    assert (ops.matmul(negated, a) == -8).all()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="tangent"):
        ops.matmul(torch.autograd.forward_ad.make_dual(a, a), a)
    a.requires_grad_()
    with torch.no_grad():
        thrice(ops.matmul, a, a)
    with pytest.raises(RuntimeError, match="requires grad"):
        ops.matmul(a, a)


@pytest.mark.parametrize("shape", [(), (3, 1, np.int64(2))])
def test_only_the_current_gpus_results_skip_the_dispatcher(monkeypatch, shape):
    """Torch's allocator for the CPU takes the same arguments as that for a GPU."""
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    guards = torch._C._dynamo.guards
    monkeypatch.setattr(guards, "_empty_strided_cuda", guards._empty_strided_cpu)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 1, raising=False)
    first = torch.empty(1, device="meta")
    for gpu, device in (1, "cpu"), (0, "meta"):
        made = _torch_tensors.allocator(gpu, shape, torch.int8)(first, 0)
        assert (made.device.type, made.shape, made.dtype) == (device, shape, torch.int8)
        assert made.is_contiguous()
