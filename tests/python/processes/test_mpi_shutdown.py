"""Jobs across hosts end by themselves, under a launcher that does not kill the survivors."""

import re

import pytest
from folders import JOBS
from launchers import build_library, find_program, mpich

FOR_EVER = 1000  # seconds; a job that waits for this timeout counts as hung
NO_GETS_FROM_LAST = """
int PMPI_Get(void*, int, int, int, long, int, int, int);
int MPI_Get(void* to, int count, int type, int rank, long from, int, int, int window) {
  constexpr int kOtherError = 15;
  return rank == 3 ? kOtherError : PMPI_Get(to, count, type, rank, from, count, type, window);
}
"""
SLOW_PROBES = """
int usleep(unsigned), PMPI_Iprobe(int, int, int, int*, void*);
int MPI_Iprobe(int from, int tag, int communicator, int* found, void* status) {
  usleep(5000);
  return PMPI_Iprobe(from, tag, communicator, found, status);
}
"""


@pytest.fixture
def override(tmp_path, monkeypatch):
    """Replaces functions of MPICH. The file that has MPI_Finalize counts as the library."""
    find_program("mpiexec.hydra")
    finalize = "int PMPI_Finalize(); int MPI_Finalize() { return PMPI_Finalize(); }"
    library = tmp_path / "overriding.so"
    monkeypatch.setenv("TILEWIRE_LIBMPI", str(library))
    options = "-Wl,--no-as-needed", "-l:libmpich.so.12"
    return lambda code: build_library(library, f'extern "C" {{ {finalize} {code} }}', *options)


def run(case, hosts, timeout=FOR_EVER):
    return mpich(
        [JOBS / "mpi_shutdown.py", case, timeout], hosts, options=["-disable-auto-cleanup"]
    )


def blame_last(output, reason):
    return sorted(re.findall(rf"PE (\d) stops because PE 3 failed: {reason}", output))


@pytest.mark.parametrize(
    "case", ["first_gets_from_last", "first_gets_from_last_once_it_has_finished"]
)
def test_a_living_pe_that_mpi_cannot_reach_is_blamed(hosts, override, case):
    override(NO_GETS_FROM_LAST)
    output, reason = run(case, hosts).output, "PE 0 cannot reach PE 3: MPI_Get failed"
    assert blame_last(output, reason) == list("012"), output
    assert f"CommError: {reason}" in output


@pytest.mark.parametrize(
    ("case", "timeout"), [("last_raises_and_does_not_wait", FOR_EVER), ("last_raises", 5)]
)
def test_pes_that_catch_a_failure_can_exit(hosts, case, timeout):
    output = run(case, hosts, timeout).output
    assert blame_last(output, "KeyError") == list("012"), output


def test_the_child_of_a_fork_can_exit(hosts, override):
    override(SLOW_PROBES)  # The post's thread is then inside MPI at nearly every fork.
    ending = run("forks", hosts)
    assert (ending.status, ending.output) == (0, "")
