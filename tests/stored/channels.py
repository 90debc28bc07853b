import tilewire as ct

TILE = 8, 16


@ct.kernel
def gather(x, out):
    at = x.tile_order(out, TILE)
    ct.store(out, at, x.load(at, TILE))


@ct.kernel
def sum_and_share(x, sums, totals, out):
    rows = out.shape[0] // TILE[0]
    if ct.bid(0) == rows:
        for row in range(rows):
            ct.store(out, (row, 0), totals.load((row, 0), TILE))
        return
    owner, row, column = sums.tile_order()
    at = owner * (rows // sums.team.n_pes) + row, column
    part = ct.load(x, at, TILE)
    if owner != sums.team.my_pe:
        sums.add((owner, row, column), part)
    else:
        totals.store(at, sums.total((row, column), part))


@ct.kernel
def pass_on(x, queue, out):
    for n in range(x.shape[0]):
        queue.forward(2 * n, x, n)
        queue.send(2 * n + 1, ct.full((16,), 100, ct.int32))
        slots = queue.receive(2 * n), queue.receive(2 * n + 1)
        first = ct.load(queue.buffers[0], (slots[0], 0), (1, 16))
        ct.store(out, (n, 0), first + ct.load(queue.buffers[0], (slots[1], 0), (1, 16)))
        queue.release(2 * n)
        queue.release(2 * n + 1)


@ct.kernel
def put_rows(x, arrived, out):
    def send(i):
        right = (ct.comm.my_pe() + 1) % ct.comm.n_pes()
        arrived.await_members()
        ct.comm.copy_array(ct.comm.peer(out, right).slice(0, i, i + 1), x.slice(0, i, i + 1))
        arrived.add(0, right)

    ct.comm.transfers(x.shape[0], send)
    arrived.wait(0, x.shape[0])


def main(world):
    x, out = (world.empty((8, 16), ct.int32) for _ in range(2))
    sums, totals = world.scattered_sum(TILE, ct.int32, TILE), world.gathered(TILE, ct.int32)
    world.prepare(gather, (world.gathered(x), out))
    world.prepare(sum_and_share, (x, sums, totals, out))
    world.prepare(pass_on, (x, world.queue((16, ct.int32), slots=2), out))
    world.prepare(put_rows, (x, world.counters(1), out))


ct.comm.run(main, 2, "cpu")
