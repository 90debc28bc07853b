"""Channels between PEs: gathered matrices, scattered sums, queues, counters and transfers."""

import itertools

import numpy as np
import pytest
from channel_checks import (
    TILE,
    copy_gathered,
    gather_each,
    grid_for,
    numbers,
    pass_each,
    pass_on,
    sum_each,
    sum_parts,
)
from world_checks import run

import tilewire as ct
from tilewire.comm import CommError, RaceError

# Whole panels, a few rows, no rows, no columns, rows that straddle panels, and misaligned rows.
SHAPES = [(256, 72), (3, 200), (0, 8), (5, 0), (150, 64), (33, 67)]
PROGRAMS = {
    "gathered": lambda team: gather_each(team, SHAPES),
    "sum": lambda team: sum_each(team, SHAPES[1:]),
    "sum in rounds": lambda team: sum_each(team, [(150, 72), (20, 8)], round_rows=64),
    "queue": lambda team: pass_each(team, [(7, 2), (3, 1), (0, 4), (9, 3)]),
    "queue to the left": lambda team: pass_each(team, [(5, 2)], shift=-1),
}


@pytest.mark.parametrize("n_pes", [1, 3])
@pytest.mark.parametrize("program", PROGRAMS)
def test_shapes_change_between_launches_with_no_barrier(device, program, n_pes):
    run(device, PROGRAMS[program], n_pes)


@pytest.mark.parametrize(("n_pes", "seed"), [(2, None), (4, 1), (5, 2)])
@pytest.mark.parametrize("program", PROGRAMS)
def test_they_pass_the_checker(program, n_pes, seed):
    ct.comm.run(PROGRAMS[program], n_pes, "cpu", check=True, seed=seed)


def test_a_team_has_channels_of_its_own(device):
    def main(world):
        for team in world.split_2d(2):
            gather_each(team, [(40, 64)])
            sum_each(team, [(40, 64)])
            pass_each(team, [(3, 2)])

    run(device, main, 4)


def test_channels_replay_in_a_graph_between_launches_of_other_shapes(gpu):
    def main(world):
        me, parts = world.my_pe, world.zeros((2, 8, 64), ct.float32)
        outs = [world.zeros((rows, 64), ct.float32) for rows in (16, 8, 8)]

        def launch():
            sums = world.scattered_sum((8, 64), ct.float32, TILE)
            queue = world.queue((64, ct.float32), slots=2)
            ct.launch(world.stream, (1,), copy_gathered, (world.gathered(parts[0]), outs[0]))
            ct.launch(world.stream, (sums.tiles,), sum_parts, (parts, sums, outs[1]))
            ct.launch(world.stream, (9,), pass_on, (parts[1], queue, outs[2]))

        with gpu.capture(world.stream), pytest.raises(CommError, match="once before the capture"):
            launch()
        launch()
        world.synchronize()
        with gpu.capture(world.stream) as replay:
            launch()
        world.barrier()
        for seed in range(3):
            values = numbers(seed, 2, 2, 8, 64)
            parts.copy_from(values[me])
            replay()
            expected = values[:, 0].reshape(16, 64), values[:, me].sum(0), values[1 - me, 1]
            for out, wanted in zip(outs, expected, strict=True):
                np.testing.assert_array_equal(out.numpy(), wanted)
            if seed == 0:  # The graph keeps the memory that the workspace outgrows.
                gather_each(world, [(40, 64)])
                world.gathered((5000, 64), ct.float32)

    run(gpu, main, timeout=30)


@pytest.mark.parametrize("n_pes", [1, 2, 3, 5, 8])
def test_the_order_of_tiles_starts_at_home_and_has_each_once(n_pes):
    @ct.kernel
    def note(x, like, places):
        row, column = x.tile_order(like, (8, 8))
        ct.store(places, (ct.bid(0),), row * 100 + column)

    def main(world):
        for rows in (1, 8, 13, 64, 91):
            like = world.empty((n_pes * rows, 20), ct.int8)
            places = world.empty(grid_for(like.shape, (8, 8)), ct.int32)
            ct.launch(None, places.shape, note, (world.gathered(like[:rows]), like, places))
            tiles = itertools.product(range(-(-n_pes * rows // 8)), range(3))
            assert sorted(places.numpy()) == [100 * row + column for row, column in tiles]
            if rows == 64:
                assert set(places.numpy()[:24] // 800) == {world.my_pe}

    ct.comm.run(main, n_pes, "cpu")


def test_a_member_with_no_block_still_sends_its_rows(device):
    def main(world):
        shard = world.array(np.full((40, 64), world.my_pe + 1, np.float32))
        out = world.zeros((80, 64), ct.float32)
        grid = grid_for(out.shape) if world.my_pe == 0 else (0,)
        for _ in range(2):
            ct.launch(world.stream, grid, copy_gathered, (world.gathered(shard), out))
        return out.numpy()[::40, 0].tolist()

    assert run(device, main) == [[1, 2], [0, 0]]


def test_blocks_store_a_gathered_matrix(device):
    @ct.kernel
    def share(x, whole, out):
        mine = ct.cdiv(x.shape[0], TILE[0])
        if ct.bid(0) < mine:
            tile = ct.load(x, (ct.bid(0), 0), TILE)
            whole.store((ct.comm.my_pe() * mine + ct.bid(0), 0), tile)
        else:
            ct.store(out, (ct.bid(0) - mine, 0), whole.load((ct.bid(0) - mine, 0), TILE))

    def main(world):
        for rows, width in [(96, 60), (32, 7)]:
            values = numbers(rows, 3, rows, width)
            x, out = world.array(values[world.my_pe]), world.zeros((3 * rows, width), ct.float32)
            whole = world.gathered(out.shape, ct.float32)
            ct.launch(world.stream, (4 * rows // TILE[0],), share, (x, whole, out))
            np.testing.assert_array_equal(out.numpy(), values.reshape(out.shape))

    run(device, main, 3)


@pytest.mark.parametrize("shape", [(37, 64), (5, 3), (1, 5000)])
def test_a_queue_forwards_arrays_in_parts(device, shape):
    @ct.kernel
    def forward(x, queue, out):
        part, message = ct.bid(0), ct.bid(1)
        if message < x.shape[0]:
            queue.forward(message, x, message, part)
        if message > 0 and part == 0:
            slot = queue.receive(message - 1)
            ct.comm.copy_array(
                out.slice(0, message - 1, message), queue.buffers[0].slice(0, slot, slot + 1)
            )
            queue.release(message - 1)

    def main(world):
        values = numbers(0, 2, 5, *shape)
        x, out = world.array(values[world.my_pe]), world.zeros((5, *shape), ct.float32)
        queue = world.queue((shape, ct.float32), slots=2, writers=3)
        ct.launch(world.stream, (3, 6), forward, (x, queue, out))
        np.testing.assert_array_equal(out.numpy(), values[1 - world.my_pe])

    run(device, main)


@pytest.mark.parametrize("n_pes", [2, 4])
def test_a_queue_relays_each_part_round_the_ring(device, n_pes):
    parts, hops = 3, n_pes - 1

    @ct.kernel
    def kernel(x, queue, out):
        if ct.bid(1) == 0:
            queue.forward(0, x, 0, ct.bid(0))
            for hop in range(1, hops):
                queue.relay(hop, hop - 1, ct.bid(0))
        elif ct.bid(0) == 0:
            for hop in range(hops):
                slot = queue.receive(hop)
                ct.store(out, (hop, 0, 0), ct.load(queue.buffers[0], (slot, 0, 0), (1, 8, 64)))

    def main(world):
        rows = numbers(0, n_pes, 1, 8, 64)
        out = world.zeros((hops, 8, 64), ct.float32)
        for _ in range(2):
            queue = world.queue(((8, 64), ct.float32), slots=hops, writers=parts)
            ct.launch(
                world.stream, (parts, 2), kernel, (world.array(rows[world.my_pe]), queue, out)
            )
        np.testing.assert_array_equal(out.numpy(), rows[world.my_pe - 1 - np.arange(hops), 0])

    run(device, main, n_pes)


def test_a_block_may_overwrite_what_it_has_forwarded(device):
    @ct.kernel
    def swap(x, queue):
        queue.forward(0, x, 0)
        ct.store(x, (0, 0, 0), ct.zeros((1, 64, 256), x.dtype))
        slot = queue.receive(0)
        ct.store(x, (1, 0, 0), ct.load(queue.buffers[0], (slot, 0, 0), (1, 64, 256)))

    def main(world):
        x = world.array(np.full((2, 64, 256), world.my_pe + 1, np.float32))
        ct.launch(world.stream, (1,), swap, (x, world.queue((x.shape[1:], x.dtype), slots=1)))
        return np.unique(x.numpy()[1]).tolist()

    assert run(device, main) == [[2], [1]]


@ct.kernel
def send_rows(x, chosen, inbox, arrived, out):
    def send(i):
        pe = (ct.comm.my_pe() + 1) % ct.comm.n_pes()
        arrived.await_members()
        ct.comm.copy_array(ct.comm.peer(inbox, pe), x, rows=chosen.slice(0, 4 * i, 4 * i + 4))
        arrived.add(0, pe)

    ct.comm.transfers(ct.cdiv(chosen.shape[0], 4), send)
    arrived.wait(0, ct.cdiv(chosen.shape[0], 4))
    ct.comm.copy_array(out, inbox)


@pytest.mark.parametrize(("width", "pitch"), [(8, 8), (2500, 2500), (6, 8), (7, 7)])
def test_transfers_copy_the_chosen_rows(device, width, pitch):
    def main(world):
        values, chosen = numbers(0, 2, 12, pitch), np.array([9, 0, -1, 4, 12, 11, 5], np.int32)
        x, inbox = world.array(values[world.my_pe]), world.zeros((12, pitch), ct.float32)
        out = world.zeros((12, width), ct.float32)
        arrays = x[:, :width], world.array(chosen), inbox[:, :width]
        for _ in range(3):  # The counters start anew each time.
            ct.launch(world.stream, (1,), send_rows, (*arrays, world.counters(1), out))
        expected = np.where(np.isin(np.arange(12), chosen)[:, None], values[1 - world.my_pe], 0)
        np.testing.assert_array_equal(out.numpy(), expected[:, :width])
        assert not inbox.numpy()[:, width:].any()

    run(device, main)


def test_transfers_need_no_world(device):
    @ct.kernel
    def fill(out):
        ct.comm.transfers(
            out.shape[0], lambda i: ct.store(out, (i, 0), ct.full((1, 8), i, out.dtype))
        )

    out = np.zeros((50, 8), np.int32)
    device.run((3,), fill, out)
    np.testing.assert_array_equal(out, np.arange(50)[:, None] + np.zeros(8))


def test_the_checker_finds_a_slot_that_is_released_before_it_is_read():
    @ct.kernel
    def hasty(x, queue, out):
        for n in range(2):
            queue.send(n, ct.load(x, (0,), (8,)))
            slot = queue.receive(n)
            queue.release(n)
            ct.store(out, (n, 0), ct.load(queue.buffers[0], (slot, 0), (1, 8)))

    def main(world):
        x, out = world.zeros(8, ct.int32), world.zeros((2, 8), ct.int32)
        ct.launch(None, (1,), hasty, (x, world.queue((8, ct.int32), slots=1), out))

    with pytest.raises(RaceError, match=r"queue\.buffers"):
        ct.comm.run(main, 2, "cpu", check=True)


@ct.kernel
def fill_and_read(x, out, filled, apart: ct.Constant[int], waits: ct.Constant[bool]):
    def fill(i):
        ct.store(x, i * apart, i + 1)
        filled.add(0, ct.comm.my_pe())

    ct.comm.transfers(2, fill)
    if waits:
        filled.wait(0, 2)
    ct.store(out, 0, ct.load(x, 0, 2))


def run_fill_and_read(apart, waits):
    def main(world):
        x, out = world.zeros(2, ct.int32), world.zeros(2, ct.int32)
        ct.launch(None, (1,), fill_and_read, (x, out, world.counters(1), apart, waits))
        return out.numpy().tolist()

    return ct.comm.run(main, 1, "cpu", check=True)


def test_for_the_checker_only_flags_order_a_transfer():
    assert run_fill_and_read(1, True) == [[1, 2]]
    with pytest.raises(RaceError, match=r"by PE 0, a transfer .*\n.* by PE 0, block \(0, 0, 0\)"):
        run_fill_and_read(1, False)
    with pytest.raises(RaceError, match=r"by PE 0, a transfer .*\n.* by PE 0, a transfer"):
        run_fill_and_read(0, True)


def test_members_that_disagree_are_told(device):
    def main(world):
        shard, out = world.zeros((8, 64), ct.float32), world.zeros((16, 64), ct.float32)
        ct.launch(world.stream, (1,), copy_gathered, (world.gathered(shard[world.my_pe :]), out))
        world.synchronize()

    with pytest.raises(RuntimeError, match="the PEs disagree"):
        run(device, main, timeout=10)


def test_members_whose_channels_grow_differently_are_told():
    with pytest.raises(CommError, match=r"counters\(name='\d'\), but .* counters\(name='\d'\)"):
        ct.comm.run(lambda world: world.counters(1, name=str(world.my_pe)), 2, "cpu")


@ct.kernel
def add_gathered(x, y, out):
    ct.store(out, (0, 0), x.load((0, 0), TILE) + y.load((0, 0), TILE))


def test_two_channels_of_one_kind_need_names(device):
    def main(world, name):
        x, y = (world.array(np.full((4, 8), n + world.my_pe, np.float32)) for n in (1, 10))
        out = world.zeros((8, 8), ct.float32)
        channels = world.gathered(x), world.gathered(y, name=name)
        ct.launch(world.stream, (1,), add_gathered, (*channels, out))
        return out.numpy()[::4, 0].tolist()

    assert run(device, main, args=("y",)) == [[11, 13]] * 2
    with pytest.raises(ValueError, match=r"x\.state and y\.state .* a name of its own"):
        run(device, main, args=("",), timeout=10)


def test_a_channel_outlives_the_growth_of_its_workspace(device):
    def main(world):
        shard = world.array(np.full((4, 64), world.my_pe, np.float32))
        out, early = world.zeros((8, 64), ct.float32), world.gathered(shard)
        world.gathered(world.empty((5000, 64), ct.float32))
        ct.launch(world.stream, (1,), copy_gathered, (early, out))
        return out.numpy()[::4, 0].tolist()

    assert run(device, main) == [[0, 1]] * 2


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda x, s, q: x.load((0,), (8, 8)), ct.TileTypeError, r"must be \(row, column\)"),
        (lambda x, s, q: x.store((0, 0), ct.zeros(TILE, x.dtype)), ct.TileTypeError, "from shards"),
        (lambda x, s, q: s.total((0, 0), ct.zeros((8, 8), s.dtype)), RuntimeError, "was made with"),
        (lambda x, s, q: s.total((1, 0), ct.zeros(TILE, s.dtype)), RuntimeError, "lies outside"),
        (lambda x, s, q: s.add((0, 0, 0), ct.zeros(TILE, s.dtype)), RuntimeError, "its own part"),
        (lambda x, s, q: q.send(0, ct.zeros(TILE, ct.int32)), ct.TileTypeError, "have 1 axes"),
        (lambda x, s, q: q.send(0, ct.ones((8,), x.dtype)), ct.TileTypeError, "carries int32"),
        (lambda x, s, q: s.tile_order(1), RuntimeError, "no tile of that number"),
        (lambda x, s, q: x.tile_order(x.buffer, (8, 4), 2), RuntimeError, "no tile of that number"),
        (lambda x, s, q: x.tile_order(q.buffers[0], TILE), RuntimeError, "has fewer rows"),
        (lambda x, s, q: q.receive(-1), RuntimeError, "numbered from 0"),
        (
            lambda x, s, q: ct.comm.transfers(1, lambda i: q.release(ct.bid(0))),
            ct.TileTypeError,
            "cannot use a block's id",
        ),
        (
            lambda x, s, q: ct.comm.transfers(1, lambda i: None) if ct.bid(0) else None,
            ct.TileTypeError,
            "cannot stand in a run-time branch",
        ),
    ],
)
def test_a_misuse_names_its_cause_and_line(use, error, message):
    @ct.kernel
    def misuse(x, sums, queue):
        use(x, sums, queue)

    def main(world):
        x = world.gathered(world.zeros((8, 8), ct.float32))
        sums, queue = (
            world.scattered_sum(TILE, ct.float32, TILE),
            world.queue((8, ct.int32), slots=1),
        )
        ct.launch(None, (1,), misuse, (x, sums, queue))

    with pytest.raises(error, match=message) as caught:
        ct.comm.run(main, 1, "cpu")
    assert "test_channels.py" in str(caught.value)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda w: w.gathered(np.zeros(3)), ValueError, "needs a matrix"),
        (lambda w: w.gathered((3, 3)), TypeError, "a shape and a dtype"),
        (lambda w: w.gathered((1, 1 << 24), ct.int8), ValueError, "at most 16777215 columns"),
        (lambda w: w.scattered_sum((3,), ct.int8, TILE), ValueError, r"\(rows, columns\)"),
        (lambda w: w.queue((8, ct.int8), slots=0), ValueError, "slots must be at least 1"),
        (lambda w: w.gathered(np.zeros((3, 3)), ct.int8), TypeError, "a shard has its own"),
        (lambda w: w.gathered((3, 3), ct.float4_e2m1fn), ValueError, "send its bytes"),
        (lambda w: w.scattered_sum(TILE, ct.int8, (3, 4)), ValueError, "powers of two"),
        (lambda w: w.queue((8, ct.int8), slots=1.5), TypeError, "slots must be an integer"),
        (lambda w: w.queue(((1 << 30,) * 3, ct.int8), slots=1), MemoryError, "No memory"),
        (lambda w: w.queue(slots=1), TypeError, r"a \(shape, dtype\)"),
        (lambda w: w.counters(1 << 40), ValueError, "at most 536870912 flags"),
        (lambda w: w.emulate_link().__enter__(), CommError, "share one GPU"),
    ],
)
def test_the_host_refuses_what_makes_no_channel(make, error, message):
    with pytest.raises(error, match=message):
        ct.comm.run(make, 1, "cpu")
