"""`ct.timeline` on each back end, its file, and the command line around it."""

import bisect
import collections
import inspect
import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from folders import EXAMPLES
from launchers import slurm_tasks
from pe_checks import launch, right_neighbour

import tilewire as ct
from tilewire import comm


@ct.kernel
def pass_right(x, inbox, flags):
    block = ct.bid(0)
    comm.put(inbox, block, ct.load(x, block, 64), right_neighbour(), signal=(flags, block))
    comm.wait(flags, block, comm.epoch(flags))
    ct.store(x, block, ct.load(inbox, block, 64))


PUT_LINE = inspect.getsourcelines(pass_right.__wrapped__)[1] + 3
WAIT = f"wait flags test_timeline.py:{PUT_LINE + 1}"


def ring(world, rounds=2, late_pe=None):
    x = world.array(np.full(192, world.my_pe, np.int32))
    inbox, flags = world.empty(192, ct.int32), world.zeros(3, ct.int32)
    world.prepare(pass_right, (x, inbox, flags))
    for _ in range(rounds):
        world.barrier()
        if world.my_pe == late_pe:
            time.sleep(0.2)
        launch(world, pass_right, x, inbox, flags, grid=(3,))
    assert (x.numpy() == (world.my_pe - rounds) % world.n_pes).all()


def events_in(path, **wanted):
    events = json.loads(Path(path).read_text())["traceEvents"]
    return [event for event in events if wanted.items() <= event.items()]


def arrows_in(path):
    """The span at each end of each arrow, found as Perfetto does."""
    tracks = collections.defaultdict(list)
    for span in sorted(events_in(path, ph="X"), key=lambda span: span["ts"]):
        tracks[span["pid"], span["tid"], span["cat"]].append(span)

    def under(end, category):
        track = tracks[end["pid"], end["tid"], category]
        span = track[bisect.bisect_right(track, end["ts"], key=lambda span: span["ts"]) - 1]
        assert span["ts"] <= end["ts"] <= span["ts"] + span["dur"] + 1e-4
        return span

    starts = {start["id"]: start for start in events_in(path, ph="s")}
    return [(under(starts[e["id"]], "signal"), under(e, "wait")) for e in events_in(path, ph="f")]


def test_each_signal_has_an_arrow_to_its_wait(device, tmp_path):
    path = tmp_path / "trace.json"
    with ct.timeline(path):
        for _ in range(2):  # the second world's allocations have the numbers of the first's
            comm.run(ring, 4, device.comm)

    names = {event["args"]["name"] for event in events_in(path, name="process_name")}
    assert names == {f"PE {pe}" for pe in range(4)}
    puts = events_in(path, cat="put", name=f"put inbox test_timeline.py:{PUT_LINE}")
    assert len(puts) == len(events_in(path, cat="wait", name=WAIT)) == 2 * 2 * 4 * 3
    assert all(put["args"]["peer"] == (put["pid"] + 1) % 4 for put in puts)
    assert events_in(path, cat="compute", name=f"store test_timeline.py:{PUT_LINE + 2}")
    arrows = arrows_in(path)
    assert len({id(signal) for signal, _ in arrows}) == len(arrows) == len(puts)
    for signal, wait in arrows:
        assert wait["pid"] == (signal["pid"] + 1) % 4
        assert wait["args"]["block"] == signal["args"]["block"]


def test_the_summary_names_the_line_that_waited():
    with ct.timeline() as timeline:
        comm.run(ring, 2, "cpu", args=(1, 0))
    assert list(timeline.exposed_seconds) == [WAIT]
    assert 0.1 < timeline.exposed_seconds[WAIT] <= timeline.worker_seconds
    assert str(timeline).splitlines()[1].endswith(f"%  {WAIT}")


@ct.kernel
def hear_from_pe_0(flags, way: ct.Constant[str]):
    if way == "barrier":
        comm.barrier()
    elif comm.my_pe() == 0:
        if way == "atomic":
            ct.atomic_add(comm.peer(flags, 1), 0, 1)
        else:
            comm.signal(flags, 0, 1)
    elif way == "test":
        while not comm.test(flags, 0, 1):
            ct.store(flags, 1, 1)
    else:
        comm.wait(flags, 0, 1)


@pytest.mark.parametrize("way", ["barrier", "atomic", "test"])
def test_other_ways_to_signal_and_to_wait_have_arrows(way, tmp_path):
    def main(world):
        flags = world.zeros(2, ct.int32)
        world.prepare(hear_from_pe_0, (flags, way))
        world.barrier()
        time.sleep(0.01 * (world.my_pe == 0))
        launch(world, hear_from_pe_0, flags, way)

    with ct.timeline(tmp_path / "trace.json"):
        comm.run(main, 2, "cpu")
    ((signal, wait),) = arrows_in(tmp_path / "trace.json")
    assert {signal["pid"], wait["pid"]} == {0, 1}
    assert way in (signal["args"]["operation"], wait["args"]["operation"], wait["name"].split()[0])


def test_the_summary_counts_the_wait_at_the_hosts_barrier():
    def main(world):
        launch(world, double, np.ones(4))
        time.sleep(0.01 * world.my_pe)
        world.barrier()

    with ct.timeline() as timeline:
        comm.run(main, 2, "cpu")
    assert list(timeline.exposed_seconds) == ["world.barrier() on the host"]


@ct.kernel
def product_behind_a_wait(a, b, c, flags):
    comm.signal(flags, ct.bid(0), right_neighbour())
    comm.wait(flags, ct.bid(0), 1)
    total = ct.zeros((64, 64), ct.float32)
    for k in range(ct.num_tiles(a, 1, (64, 64))):
        total = ct.mma(ct.load(a, (ct.bid(0), k), (64, 64)), ct.load(b, (k, 0), (64, 64)), total)
    ct.store(c, (ct.bid(0), 0), total)


def test_a_producer_has_a_track_of_its_own(gpu, tmp_path):
    def main(world):
        a, b = (world.array(np.ones(shape, np.float16)) for shape in [(128, 128), (128, 64)])
        c, flags = world.empty((128, 64), ct.float32), world.zeros(2, ct.int32)
        launch(world, product_behind_a_wait, a, b, c, flags, grid=(2,))
        assert (c.numpy() == 128).all()

    path = tmp_path / "trace.json"
    with ct.timeline(path):
        comm.run(main, 2, gpu.comm)
    tracks = {(e["pid"], e["tid"]): e["args"]["name"] for e in events_in(path, name="thread_name")}

    def roles_of(operation):
        spans = [
            e for e in events_in(path, ph="X") if e.get("args", {}).get("operation") == operation
        ]
        assert len(spans) == 4
        return {tracks[span["pid"], span["tid"]].endswith("producer") for span in spans}

    assert roles_of("wait") == {True}
    assert roles_of("mma") == {False}
    assert len(arrows_in(path)) == 4


@ct.kernel
def double(x):
    ct.store(x, ct.bid(0), 2 * ct.load(x, ct.bid(0), 4))


def test_only_launches_inside_the_block_are_recorded(device, tmp_path):
    path, x = tmp_path / "trace.json", np.ones(400, np.int32)
    device.run((100,), double, x)
    with ct.timeline(path):
        device.run((100,), double, x)
    device.run((100,), double, x)
    assert (x == 8).all()
    spans = events_in(path, ph="X")
    assert sorted(span["args"]["block"] for span in spans) == list(range(100))
    spans.sort(key=lambda span: (span["tid"], span["ts"], span["dur"]))
    for first, second in itertools.pairwise(spans):
        if first["tid"] == second["tid"]:
            assert first["ts"] + first["dur"] <= second["ts"] + 1e-4


def test_a_run_that_fails_shows_where_it_waited(tmp_path):
    def main(world):
        arrays = [world.zeros(64, ct.int32) for _ in range(3)]
        if world.my_pe == 0:
            launch(world, pass_right, *arrays)

    with pytest.raises(comm.DeadlockError), ct.timeline(tmp_path / "trace.json"):
        comm.run(main, 2, "cpu")
    assert [wait["pid"] for wait in events_in(tmp_path / "trace.json", name=WAIT)] == [0]


def test_names_stay_text(tmp_path):
    program = tmp_path / os.fsdecode(b'a "}\\\xff.py')
    program.write_text(
        "import numpy, tilewire as ct\n"
        "@ct.kernel\ndef größe(x):\n    ct.store(x, 0, 1.0)\n"
        "ct.launch(None, (1,), größe, (numpy.zeros(1),))\n"
    )
    assert tilewire("run", "--trace", tmp_path / "t.json", program).returncode == 0
    (span,) = events_in(tmp_path / "t.json", ph="X")
    assert span["args"]["kernel"] == "größe"
    assert span["name"].startswith('store a "}\\')


def test_what_cannot_be_recorded_is_refused_at_once(tmp_path):
    for path in (tmp_path, tmp_path / "missing" / "trace.json"):
        with pytest.raises(ValueError, match="Cannot write"), ct.timeline(path):
            pytest.fail("the block ran")
    with ct.timeline(), pytest.raises(RuntimeError, match="already"), ct.timeline():
        pass


def tilewire(*words):
    command = [sys.executable, "-m", "tilewire", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120)


def test_the_traces_of_processes_become_one(tmp_path):
    path = tmp_path / "trace.json"
    path.with_suffix(".pe1.json").write_text("left by an earlier job")
    words = ["-m", "tilewire", "run", "--trace", path, EXAMPLES / "ring_all_reduce.py"]
    endings = slurm_tasks(3, [*words, "--device=cpu", "--pes=3"])
    assert [ending.status for ending in endings] == [0, 0, 0], endings
    assert "on 3 PEs" in "".join(ending.output for ending in endings)
    assert os.listdir(tmp_path) == ["trace.json"]
    assert {(signal["pid"], wait["pid"]) for signal, wait in arrows_in(path)} >= {(0, 1), (2, 0)}


FAMILY = """
import multiprocessing, subprocess, sys
import numpy, tilewire as ct

@ct.kernel
def fill(x):
    ct.store(x, ct.bid(0), 1.0)

def work(blocks):
    ct.launch(None, (blocks,), fill, (numpy.zeros(blocks),))

if sys.argv[1:]:
    work(8)
    sys.exit()
work(1)
with ct.timeline(sys.argv[0] + ".json"):
    work(2)
forked = multiprocessing.get_context("fork").Process(target=work, args=(4,))
forked.start()
subprocess.run([sys.executable, __file__, "child"], check=True)
forked.join()
work(16)
"""


def test_a_trace_holds_the_children_and_the_programs_own_timeline(tmp_path):
    program, path = tmp_path / "family.py", tmp_path / "trace.json"
    program.write_text(FAMILY)
    with ct.timeline(path):  # that of an earlier run
        ct.launch(None, (1,), double, (np.ones(4),))
    ending = tilewire("run", "--trace", path, program)
    assert ending.returncode == 0, ending.stderr
    blocks = collections.Counter(span["args"]["launch"] for span in events_in(path, ph="X"))
    assert sorted(blocks.values()) == [1, 2, 4, 8, 16]
    assert len(events_in(f"{program}.json", ph="X")) == 2


def test_a_trace_that_cannot_be_written_is_refused_in_a_sentence(tmp_path, monkeypatch):
    path = tmp_path / "missing" / "trace.json"
    sentence = f"Cannot write {path}: its folder is missing or read-only\n"
    assert tilewire("run", "--trace", path, "program.py").stderr == f"tilewire run: {sentence}"
    monkeypatch.setenv("TILEWIRE_TRACE", str(path))
    ending = tilewire("info")
    assert (ending.returncode, ending.stderr) == (1, f"tilewire: {sentence}")


def test_merge_keeps_every_span_and_refuses_other_files(tmp_path):
    first, merged = tmp_path / "first.json", tmp_path / "merged.json"
    with ct.timeline(first):
        comm.run(ring, 2, "cpu")
    assert tilewire("merge", "-o", merged, first).returncode == 0
    assert merged.read_text() == first.read_text()

    whole = first.read_text()
    newer = whole.replace('"tilewire_trace": 1', '"tilewire_trace": 2')
    for text, reason in [(whole[:-9], "not a whole trace"), ("[]", "not a"), (newer, "format 2")]:
        first.write_text(text)
        ending = tilewire("merge", "-o", merged, first)
        assert ending.returncode == 1
        assert reason in ending.stderr
        assert merged.read_text() == whole


def test_run_checks_a_program_that_has_no_world(tmp_path):
    program = tmp_path / "collide.py"
    program.write_text(
        "import numpy, cuda.tile as ct\n"
        "@ct.kernel\ndef collide(x):\n    ct.store(x, 0, ct.bid(0))\n"
        "ct.launch(None, (2,), collide, (numpy.zeros(1, 'i4'),))\n"
    )
    assert tilewire("run", program).returncode == 0
    ending = tilewire("run", "--check", "--seed", 3, program)
    assert "RaceError: race on x[0]" in ending.stderr
    assert "not a positive integer" in tilewire("run", "--seed", 0, program).stderr
