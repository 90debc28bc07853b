"""The GPU emulator reports the mistakes that a card would hide or hang on."""

from ctypes import byref, c_void_p

import numpy as np
import pytest
from raw_cuda import load, run, start, tensor_map, upload


@pytest.fixture
def host_gpu(gpu):
    if gpu.name != "host_gpu":
        pytest.skip("a card would hang or lose its context")
    return gpu


def kernel(body):
    return f"""
extern "C" __global__ void __launch_bounds__(256)
test(u32* data, const __grid_constant__ TensorMap map, u32 which) {{
  const u32 thread = thread_index(), warp = thread / 32, tile = shared_base(), full = tile + 32768;
  const u64 descriptor = tile / 16 | 64ULL << 32 | 1ULL << 62;
  float d[4] = {{}};
  const auto multiply = [&] {{
    wgmma_fence();
    wgmma<8, Input::f16, Input::f16, false, false>(d, descriptor, descriptor);
    wgmma_commit();
  }};
  const auto start_load = [&](u32 bytes) {{
    if (thread == 0)
      mbarrier_arrive_expecting(full, bytes), tma_load<false, 2>(tile, &map, {{}}, full);
  }};
  if (thread == 0) mbarrier_init(full, 1);
  sync_threads(0, 256);
  {body}
}}
"""


def arguments(gpu):
    data = upload(gpu, np.ones((64, 64), np.float16))
    return data, tensor_map(gpu, data, (64, 64), 128)


STORE = "store_shared<4>(tile + thread * 4, {thread});"
MISTAKES = {
    "misaligned": "load_shared<16>(tile + 8);",
    "outside the block's 65536 bytes": "load_shared<4>(tile + 65536);",
    "global memory is misaligned": "load_global<16>(data + 1);",
    "outside global memory": "store_global<4>(data + 2048, {});",
    "races with a": STORE + "load_shared<4>(tile + (thread ^ 32) * 4);",
    "races with a read": """
        load_shared<4>(tile);
        if (warp == 0) for (int i = 0; i < 99; ++i) now_ns();
        if (thread == 0) store_shared<4>(tile, {});""",
    "needs a proxy fence": STORE + "sync_threads(0, 256); multiply();",
    "needs a proxy fence after the load": """
        load_shared<4>(tile); sync_threads(0, 256); start_load(8192); mbarrier_wait(full, 0);""",
    "before the wait for a copy": "start_load(8192); sync_threads(0, 256); load_shared<4>(tile);",
    "before the wait for a WGMMA": "multiply(); sync_threads(0, 256);" + STORE,
    "WGMMA in flight": "multiply();",
    "did not all run the same WGMMAs": "if (warp == 1) multiply(), wgmma_wait<0>();",
    "lacks 0 of 1 arrivals and 16 bytes": "start_load(8208); mbarrier_wait(full, 0);",
    "threads 0 to 31 ended": "if (warp != 0) sync_threads(1, 256);",
    "spare registers": "if (warp < 4) grow_registers<256>();",
    "while other lanes": "if (thread % 2) sync_warp(); else shuffle_word(0, 0);",
    "before its mbarrier.init": "mbarrier_arrive(full + 8);",
    "not on a multiple of 16 bytes": "tma_load<false, 2>(tile, &map, {4, 0}, full);",
    "address that 128 divides": "tma_load<false, 2>(tile + 64, &map, {}, full);",
    "no wait for a TMA load": "start_load(8192);",
    "may still read shared memory": "if (thread == 0) tma_store<2>(&map, {}, tile);",
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_fails_the_launch_with_its_cause(host_gpu, capfd, message):
    cases = "".join(f"if (which == {i}) {{ {body} }}\n" for i, body in enumerate(MISTAKES.values()))
    with pytest.raises(OSError, match="719"):
        run(host_gpu, kernel(cases), *arguments(host_gpu), [*MISTAKES].index(message), threads=256)
    assert message in capfd.readouterr().err


def test_a_fault_quotes_its_line(host_gpu, capfd):
    with pytest.raises(OSError, match="719"):
        run(host_gpu, kernel("load_shared<8>(tile + 4);"), *arguments(host_gpu), 0, threads=256)
    assert ": load_shared<8>(tile + 4);" in capfd.readouterr().err


def test_results_land_no_sooner_than_their_waits(host_gpu):
    body = """
        start_load(8192);
        mbarrier_wait(full, 0);
        multiply();
        const float early = d[0];
        float copy = d[1];
        wgmma_wait<0>();
        pin(copy);
        sync_threads(0, 256);
        if (thread != 0) return;
        store_shared<4>(tile, {5});
        fence_async_shared();
        tma_store<2>(&map, {}, tile);
        commit_stores();
        await_store_sources<0>();
        const u32 before = load_global<4>(data).words[0];
        await_stores();
        store_global<16>(data + 4, {{early != early, u32(d[0]), u32(copy), before}});"""
    data, encoded = arguments(host_gpu)
    run(host_gpu, kernel(body), data, encoded, 0, threads=256)
    words = host_gpu.numpy(data).view(np.uint32)[0]
    assert [words[0], *words[4:8]] == [5, 1, 16, 16, 0x3C003C00]


def test_kernels_of_different_streams_wait_for_each_other(host_gpu):
    body = """
        if (thread != 0) return;
        for (u32 turn = which; turn < 100; turn += 2) {
          while (load_ordered<4, Order::acquire, Scope::device>(data) != turn) {}
          store_ordered<4, Order::release, Scope::device>(data, turn + 1);
        }"""
    function = load(host_gpu, kernel(body))
    turn, encoded = upload(host_gpu, np.zeros(1, np.uint32)), arguments(host_gpu)[1]
    for which in (1, 0):
        stream = c_void_p()
        host_gpu.call("cuStreamCreate", byref(stream), 1)
        start(host_gpu, function, turn, encoded, which, threads=256, stream=stream)
    assert host_gpu.numpy(turn) == 100
