"""`attention` with few queries, and `paged_attention`."""

import numpy as np
import ops_checks
import pytest
from ops_checks import BF16, assert_close, cases, checked, compiled, fetch, noise, on_each_pe

import tilewire as ct
from tilewire import ops
from tilewire.ops._call import Call, recording


@pytest.fixture
def workers(monkeypatch):
    """Sets the number of SMs or cores, which decides where the keys are split."""
    return lambda count: monkeypatch.setattr(Call, "workers", count)


def kernels_of(operation, *args, **options):
    with recording() as calls:
        operation.__wrapped__(*args, **options)
    return {each.kernel._function.__name__: each.grid for each in calls[0].launches}


@pytest.mark.parametrize("count", [5, 40])
@pytest.mark.parametrize(
    ("dtype", "heads", "lengths", "widths", "causal"),
    cases(
        [(BF16, (6, 2), (3, 1100), (64, 64), True)],
        [
            (BF16, (14, 1), (20, 642), (64, 64), True),
            (np.float16, (1, 1), (1, 2500), (24, 5), False),
        ],
    ),
)
def test_split_keys_match_numpy(device, workers, count, dtype, heads, lengths, widths, causal):
    workers(count)
    q = noise(1, 2, lengths[0], heads[0], widths[0], dtype=dtype).swapaxes(1, 2)
    k, v = (noise(2 + i, 2, heads[1], lengths[1], widths[i], dtype=dtype) for i in (0, 1))
    out, lse = checked(device, lambda *x: ops.attention(*x, causal, return_lse=True), q, k, v)
    expected, expected_lse = ops_checks.attention(q, k, v, causal)
    assert_close(out, expected, dtype, roundings=3)
    np.testing.assert_allclose(lse, expected_lse, rtol=1e-4, atol=1e-4)


def test_only_few_queries_are_split(workers):
    workers(32)

    def kernels(batch, heads, queries, keys):
        k = np.zeros((batch, 2, keys, 16), np.float32)
        return kernels_of(ops.attention, np.zeros((batch, heads, queries, 16), np.float32), k, k)

    assert kernels(1, 8, 1, 4096) == {"decode_kernel": (2, 16), "merge_kernel": (2, 16, 4)}
    assert kernels(16, 8, 1, 1024) == {"decode_kernel": (2, 16)}
    assert kernels(1, 8, 1, 200) == {"decode_kernel": (2, 1)}
    assert list(kernels(1, 8, 512, 1024)) == list(kernels(16, 2, 1, 1024)) == ["attention_kernel"]


@pytest.mark.parametrize("padding", [-np.inf, -1e30])
def test_splits_with_only_padding_and_scores_of_any_size(workers, padding):
    workers(8)
    q, k, v = np.ones((1, 1, 9, 16), np.float32), noise(1, 1, 1, 1024, 16), noise(2, 1, 1, 1024, 16)
    q[..., 1:], k[..., 1:] = 0, 0
    q[..., 0], k[..., 0] = np.geomspace(1e-6, 1e8, 9), np.random.default_rng(0).choice([7, 9], 1024)
    k[:, :, :300, 0] = padding
    k[:, :, 300:, 0] *= 1e5
    expected, _ = ops_checks.attention(q, k[:, :, 300:], v[:, :, 300:], False)
    assert_close(ops.attention(q, k, v), expected, np.float32, roundings=8)


def paged(lengths, counts, page, window=None, heads=(6, 2), widths=(64, 64), dtype=BF16):
    """The arguments, and the two results. All that must not be read is NaN, or no page."""
    entries = -(-max(lengths) // page) + 1
    order = np.random.default_rng(0).permutation(len(lengths) * entries).reshape(-1, entries)
    table = np.full(order.shape, 1 << 30, np.int32)
    q = noise(1, sum(counts), heads[0], widths[0], dtype=dtype)
    pages = [np.full((order.size, page, heads[1], width), np.nan, dtype) for width in widths]
    out, lse = np.zeros((*q.shape[:2], widths[1])), np.full(q.shape[:2], -np.inf)
    for s, (length, count, end) in enumerate(zip(lengths, counts, np.cumsum(counts))):
        k, v = (noise(2 * s + i, length, heads[1], widths[i], dtype=dtype) for i in (0, 1))
        for token in range(max(end - count, end - length), end):
            last = length - (end - token)
            seen = np.arange(max(last + 1 - (window or length), 0), last + 1)
            table[s, seen // page] = order[s, seen // page]
            place = order[s, seen // page], seen % page
            pages[0][place], pages[1][place] = k[seen], v[seen]
            one = (x.swapaxes(0, 1)[None] for x in (q[token : token + 1], k[seen], v[seen]))
            out[token], lse[token] = (x[0, :, 0] for x in ops_checks.attention(*one, False))
    return [q, *pages, table, np.array(lengths, np.int32)], out, lse


def assert_results(results, out, lse, dtype=BF16):
    assert_close(results[0], out, dtype, roundings=6)
    np.testing.assert_allclose(fetch(results[1]), lse, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("page", "window", "count"), [(16, None, 14), (1, 200, 6), (7, 1, 2), (256, None, 1)]
)
def test_one_token_of_each_sequence(device, workers, page, window, count):
    workers(count)
    arrays, *expected = paged([1, 900, 0, 128, 257], [1] * 5, page, window)
    attend = lambda *x: ops.paged_attention(*x, window=window, return_lse=True)
    assert_results(checked(device, attend, *arrays), *expected)


@pytest.mark.parametrize(("window", "count"), [(None, 10), (70, 64), (150, 2)])
def test_prompts_beside_single_tokens(device, workers, window, count):
    workers(count)
    counts = [0, 90, 1, 0, 5, 2, 30]  # Of the five, three come before any key.
    arrays, out, lse = paged([40, 300, 500, 0, 2, 0, 30], counts, 16, window)
    offsets = np.cumsum(counts)
    offsets[-1] -= 30  # These tokens are padding.
    out[-30:], lse[-30:] = 0, -np.inf

    def attend(*x):
        return ops.paged_attention(*x[:5], q_offsets=x[5], window=window, return_lse=True)

    assert_results(checked(device, attend, *arrays, offsets), out, lse)


@pytest.mark.parametrize("constant_table", [False, True])
@pytest.mark.parametrize(
    ("length", "spare"),
    [(70, 0), (600, 0), (70, 60)],
    ids=["one kernel", "two", "nothing to merge"],
)
def test_it_waits_for_all_that_is_not_constant(gpu, workers, length, spare, constant_table):
    workers(6)
    arrays, out, _ = paged([length, 0, 5], [1] * 3, 16, heads=(2, 1))
    arrays[3] = np.pad(arrays[3], [(0, 0), (0, spare)])
    late = 3 if constant_table else 5

    def main(world):
        given, turns = [world.array(x) for x in arrays], world.zeros(1, ct.int32)
        blanks = [[world.zeros(x.shape, x.dtype) for x in arrays[:late]] for _ in range(3)]
        for blank in blanks:  # The first compiles, which takes far longer than the copy.
            flat = (tuple(x.reshape(-1) for x in each) for each in (given[:late], blank))
            ct.launch(world.stream, (1,), ops_checks.copy_late, (*flat, turns))
            result = ops.paged_attention(*blank, *given[late:], constant_table=constant_table)
            # This would read too soon behind a kernel that never waits.
            result = ops.all_reduce(result)
        return result.numpy()

    assert_close(ct.comm.run(main, 1, gpu.comm)[0], out, BF16, roundings=6)


@pytest.mark.parametrize("length", [70, 600])
def test_a_constant_table_is_read_before_the_wait(length):
    arrays = paged([length], [1], 16)[0]
    for is_constant in False, True:
        first, *_ = compiled(ops.paged_attention, *arrays, constant_table=is_constant).values()
        assert (" load(" in first.source.partition("await_previous_grid")[0]) == is_constant


@pytest.mark.parametrize(
    ("pes", "page", "window"), cases([(3, 16, None)], [(2, 7, 30), (4, 1, 2), (1, 64, None)])
)
def test_pages_that_are_spread_over_a_team(device, pes, page, window):
    counts = [1, 20, 1, 4]
    (q, *pages, table, lengths), out, lse = paged([400, 70, 0, 3], counts, page, window)
    # With no spare entry, some members' rows are shorter than others'.
    tables = [table[:, pe:-1:pes].copy() for pe in range(pes)]

    def only_own(x):
        is_own = [np.isin(range(len(x)), own)[:, None, None, None] for own in tables]
        return [np.where(mask, x, np.nan).astype(BF16) for mask in is_own]

    def attend(_, *x):
        return ops.sharded_paged_attention(*x[:5], q_offsets=x[5], window=window, return_lse=True)

    shared = [lengths] * pes, [np.cumsum(counts)] * pes
    results = on_each_pe(device, attend, [q] * pes, *map(only_own, pages), tables, *shared)
    assert_results(results[0], out, lse)
    assert all(each[0].tobytes() == results[0][0].tobytes() for each in results)


def test_a_bad_page_on_one_member_is_an_error():
    q, k, v, table, lengths = paged([40], [1], 16)[0]

    def main(world):
        own = table[:, world.my_pe :: 2] + 9 * world.my_pe
        ops.sharded_paged_attention(q, k, v, own, lengths)

    with pytest.raises(RuntimeError, match="names a page that k_pages does not have"):
        ct.comm.run(main, 2, "cpu")


def test_a_length_past_the_shorter_table_of_a_member_is_an_error():
    q, k, v, table, lengths = paged([49], [1], 16)[0]

    def main(world):
        ops.sharded_paged_attention(q, k, v, table[:, world.my_pe : 3 : 2], lengths)

    with pytest.raises(RuntimeError, match=r"PE 1.*more than its row of page_table holds"):
        ct.comm.run(main, 2, "cpu")


def test_members_that_differ_in_their_heads_of_keys_get_an_error():
    q, k, v, table, lengths = paged([9], [1], 16)[0]

    def main(world):
        pages = (x[:, :, world.my_pe :] for x in (k, v))
        ops.sharded_paged_attention(q, *pages, table, lengths)

    with pytest.raises(RuntimeError, match="the PEs disagree"):
        ct.comm.run(main, 2, "cpu")


def test_many_sequences_in_views_with_wide_indices(workers):
    workers(7)
    lengths = np.random.default_rng(0).integers(0, 9, 150)
    lengths[140] = 700
    arrays, *expected = paged(lengths, [1] * 150, 64, None, (2, 1), (12, 20), np.float32)
    arrays[1] = arrays[1].swapaxes(1, 3).copy().swapaxes(1, 3)
    arrays[3:] = (x.astype(np.int64) for x in arrays[3:])
    results = ops.paged_attention(*arrays, return_lse=True)
    assert_results(results, *expected, np.float32)


def test_a_prompt_among_idle_sequences_is_not_taken_token_by_token():
    counts = [64] + [0] * 99
    arrays, out, _ = paged(counts, counts, 16, heads=(1, 1))
    with recording() as calls:
        result = ops.paged_attention.__wrapped__(*arrays, q_offsets=np.cumsum(counts))
    assert_close(result, out, BF16, roundings=6)
    *_, tile, _, _ = calls[0].launches[0].args
    assert tile[0] >= 32


def test_a_plan_serves_other_lengths():
    arrays, out, _ = paged([300, 20], [1, 1], 16)
    for lengths in [0, 0], [1, 2], [3, 4], [300, 20]:
        result = ops.paged_attention(*arrays[:4], np.array(lengths, np.int32))
    assert_close(result, out, BF16, roundings=6)


def test_nothing_to_attend_to():
    (q, k, v, table, lengths), _, _ = paged([0, 0], [1, 1], 16)
    assert not ops.paged_attention(q, k[:0], v[:0], table[:, :0], lengths).any()
    assert not ops.paged_attention(q, k, v, table[:0], lengths[:0], q_offsets=lengths[:0]).any()
    assert ops.paged_attention(q[:0], k, v, table[:0], lengths[:0]).shape == (0, 6, 64)


@pytest.mark.parametrize(
    ("argument", "index", "value", "text"),
    [
        (3, (1, 2), 8, "names a page that k_pages does not have"),
        (3, (0, 0), -1, "names a page"),
        (4, 1, 65, "more than its row of page_table holds"),
        (4, 0, -1, "a length is negative"),
        (5, 0, 4, "q_offsets must not be negative, fall"),
        (5, 0, -1, "q_offsets"),
        (5, 1, 1 << 32, "q_offsets"),
    ],
)
def test_bad_values_on_the_device_are_errors(device, argument, index, value, text):
    arrays = [*paged([5, 33], [2, 1], 16)[0], np.array([2, 3])]
    arrays[argument][index] = value
    with pytest.raises(RuntimeError, match=text):
        checked(
            device, lambda *x: ops.paged_attention(*x[:5], q_offsets=x[5], return_lse=True), *arrays
        )


def test_a_table_full_of_bad_pages_does_not_flood_the_output(capfd):
    q, k, v, table, lengths = paged([900], [1], 16)[0]
    with pytest.raises(RuntimeError, match="names a page"):
        ops.paged_attention(q, k, v, table + 1000, lengths)
    assert "".join(capfd.readouterr()).count("assertion failed") == 1


def test_short_sequences_take_one_kernel_which_checks_them(device):
    arrays = paged([5, 33], [1, 1], 16)[0]
    assert list(kernels_of(ops.paged_attention, *arrays)) == ["unsplit_kernel"]
    arrays[3][1, 2] = 8
    with pytest.raises(RuntimeError, match="names a page that k_pages does not have"):
        checked(device, lambda *x: ops.paged_attention(*x, return_lse=True), *arrays)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda x: {"q": x[0][:1]}, "1 tokens for 2 sequences; pass q_offsets"),
        (lambda x: {"q": x[0][:, :5]}, "5 heads of q are no multiple of the 2"),
        (lambda x: {"v_pages": x[2][1:]}, "v_pages must have the shape"),
        (lambda x: {"k_pages": x[1][:, :0], "v_pages": x[2][:, :0]}, "a page must hold"),
        (lambda x: {"lengths": x[4][:1]}, r"lengths must have the shape \(2,\)"),
        (lambda x: {"page_table": x[3].astype(np.float32)}, "page_table must be int32 or int64"),
        (lambda x: {"window": 0}, "window must be at least 1"),
    ],
)
def test_refusals(change, text):
    arrays = paged([5, 33], [1, 1], 16)[0]
    given = dict(zip(["q", "k_pages", "v_pages", "page_table", "lengths"], arrays))
    with pytest.raises((TypeError, ValueError), match=f"paged_attention: .*{text}"):
        ops.paged_attention(**given | change(arrays))


def test_both_caches_are_pipelined_on_hopper():
    arrays = paged([2000], [1], 16, 1, widths=(128, 128))[0]
    q, k = np.zeros((1, 8, 1, 128), BF16), np.zeros((1, 2, 2048, 128), BF16)
    for call in (ops.paged_attention, *arrays), (ops.attention, q, k, k):
        code = compiled(*call, only="decode")["decode_kernel"]
        assert "m64n8k16" in code.ptx and "C75" not in code.log and code.spilled_bytes == 0
        # Two CTAs fit an SM, and each has the tensor cores while the other waits for its WGMMAs.
        assert code.registers * code.threads <= 32768 and code.shared_bytes <= 113 * 1024
        assert all("do not overlap each other" in remark.text for remark in code.remarks)
