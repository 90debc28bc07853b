"""The bytes that cross between PEs, which cost nothing on one GPU and everything on a link."""

import numpy as np
import pytest
from ops_checks import noise
from pe_checks import launch, right_neighbour

import tilewire as ct
from tilewire import comm, ops

PES = 4
M, K, N = 512, 256, 384
SHARE = (PES - 1) / PES  # of an evenly split array, what is another PE's
SPARE = 1.02  # for flags, and for the check that the PEs agree


def test_each_kind_of_access_is_counted():
    @ct.kernel
    def talk(x, flags):
        comm.put(x, 1, ct.ones(8, ct.int32), right_neighbour(), signal=(flags, 0))  # 2 are inside
        ct.store(x, 0, comm.get(x, 1, 4, right_neighbour()))
        ct.store(x, 0, comm.all_reduce(ct.ones(2, ct.int32)))

    def main(world):
        arrays = world.zeros(10, ct.int32), world.zeros(1, ct.int64)
        with world.count_traffic() as traffic:
            launch(world, talk, *arrays)
        launch(world, talk, *arrays)
        return traffic.sent, traffic.fetched, traffic.signalled

    assert comm.run(main, 3, "cpu")[0] == ([0, 8 + 8, 8], [0, 16, 0], [0, 8, 0])


def bytes_moved(call, *shapes):
    """By all the PEs together, for random float16 arrays of these shapes."""

    def main(world):
        arrays = [noise(world.my_pe, *shape, dtype=np.float16) for shape in shapes]
        with world.count_traffic() as traffic:
            call(world, *arrays)
        return sum(traffic.sent + traffic.fetched + traffic.signalled)

    return sum(comm.run(main, PES, "cpu"))


def two_shot(x):
    return ops.all_reduce(x, algorithm="two_shot")


def normalise(x, residual, weight):
    return ops.all_reduce_rms_norm(x, residual, weight, 1e-6)


def causal_attention(q, k, v):
    return ops.ring_attention(q, k, v, causal=True)


HEADS = [(1, 4, 128, 64), (1, 2, 128, 64), (1, 2, 128, 64)]


@pytest.mark.parametrize(
    ("op", "shapes", "elements_a_pe"),
    [
        (ops.all_gather, [(M, N)], (PES - 1) * M * N),
        (ops.all_gather, [(4 * M, N)], (PES - 1) * 4 * M * N),
        (ops.reduce_scatter, [(M, N)], SHARE * M * N),
        (ops.all_to_all, [(M, N)], SHARE * M * N),
        (two_shot, [(M, 2048)], 2 * SHARE * M * 2048),
        (ops.all_reduce, [(2048, 2048)], 2 * SHARE * 2048 * 2048),
        (normalise, [(2048, 2048), (2048, 2048), (2048,)], 2 * SHARE * 2048 * 2048),
        (ops.all_gather_matmul, [(M, K), (K, N)], (PES - 1) * M * K),
        (ops.all_gather_matmul, [(2 * M, 3 * K), (3 * K, 4 * N)], (PES - 1) * 2 * M * 3 * K),
        (ops.matmul_reduce_scatter, [(M, K), (K, N)], SHARE * M * N),
        (ops.matmul_all_reduce, [(M, K), (K, N)], 2 * SHARE * M * N),
        (ops.ring_attention, HEADS, (PES - 1) * 2 * 2 * 128 * 64),
        (causal_attention, HEADS, (PES - 1) / 2 * 2 * 2 * 128 * 64),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_an_op_moves_no_more_than_its_algorithm_needs(op, shapes, elements_a_pe):
    least = 2 * PES * elements_a_pe
    assert least <= bytes_moved(lambda _, *arrays: op(*arrays), *shapes) <= SPARE * least


def test_a_token_crosses_once_to_each_pe_that_it_chose():
    tokens, width, experts = 96, 4096, 2
    ids = np.random.default_rng(1).integers(0, PES * experts, (PES, tokens, 3), np.int32)

    def there_and_back(world, x):
        weights = np.ones(ids.shape[1:], np.float32)
        sent = ops.moe_dispatch(x, ids[world.my_pe], weights, experts, tokens)
        ops.moe_combine(sent.rows, sent)

    def whole_layer(world, x, gate_up, down):
        ops.moe(x, ids[world.my_pe], np.ones(ids.shape[1:], np.float32), gate_up, down, tokens)

    trips = sum(len({*(row // experts)} - {pe}) for pe in range(PES) for row in ids[pe])
    least = 2 * trips * width * 2
    assert least <= bytes_moved(there_and_back, (tokens, width)) <= SPARE * least
    shapes = (tokens, width), (experts, width, 16), (experts, 8, width)
    assert least <= bytes_moved(whole_layer, *shapes) <= SPARE * least


def workspace_after(call, pes):
    def main(world):
        call(world)
        return sum(workspace.size for workspace in world._workspaces.values())

    return comm.run(main, pes, "cpu")[0]


@pytest.mark.parametrize("op", [ops.matmul_reduce_scatter, ops.matmul_all_reduce])
def test_a_narrow_product_pads_its_workspace_no_further_than_a_vector(op):
    a, b = np.ones((1 << 16, 4), np.float32), np.ones((4, 4), np.float32)
    assert workspace_after(lambda _: op(a, b), 2) <= SPARE * 2 * a.nbytes


def test_a_token_of_one_choice_has_one_place_to_return_to():
    x, ids = np.ones((256, 1024), np.float32), np.arange(256, dtype=np.int32)[:, None] % 8

    def there_and_back(world):
        sent = ops.moe_dispatch(x, ids, x[:, :1], 1, len(x))
        ops.moe_combine(sent.rows, sent)

    assert workspace_after(there_and_back, 8) <= SPARE * 2 * x.nbytes


def test_the_workspace_of_a_ring_does_not_grow_with_the_pes():
    q, k = np.ones((1, 2, 1, 128), np.float32), np.ones((1, 2, 1024, 128), np.float32)
    sizes = {workspace_after(lambda _: ops.ring_attention(q, k, k), pes) for pes in (4, 8)}
    assert len(sizes) == 1 and sizes.pop() <= SPARE * 8 * k.nbytes  # 6, rounded up
