"""Jobs that a real srun starts, on one host and across two."""

import contextlib
import re
import tempfile

import pytest
from launchers import Hosts
from slurm_cluster import slurm_cluster
from test_launchers import FAULTS, SUITE, SUITE_BYTES_ON_LINK, assert_suite_passed

MPICH = {"TILEWIRE_LIBMPI": "libmpich.so.12", "UCX_TLS": "tcp,self"}
OPEN_MPI = {"TILEWIRE_LIBMPI": "libmpi.so.40", "OMPI_MCA_osc": "pt2pt,rdma"}


@pytest.fixture(scope="module")
def hosts():
    # Slurm's sockets lie in this folder, so its path must be short.
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Hosts(folder, privileged=True)) as made,
    ):
        yield made


@pytest.fixture(scope="module")
def srun(hosts):
    with slurm_cluster(hosts, hosts.remote_shell.parent) as launcher:
        yield launcher


def test_one_host_needs_no_mpi(srun):
    assert_suite_passed(srun([SUITE, "shared memory"], ["-N1"], TILEWIRE_LIBMPI="/missing"))


@pytest.mark.parametrize(("plugin", "variables"), [("pmix", OPEN_MPI), ("pmi2", MPICH)])
def test_the_suite_passes_across_hosts(hosts, srun, plugin, variables):
    before = hosts.bytes_on_link()
    transport = "shared memory and MPI one-sided operations"
    assert_suite_passed(srun([SUITE, transport], ["-N2", f"--mpi={plugin}"], **variables))
    assert hosts.bytes_on_link() - before in SUITE_BYTES_ON_LINK


def failure_of(srun, fault, options, variables, folder):
    """Once a task has failed, srun may drop the end of the others' output, but not from a file."""
    ending = srun([FAULTS, fault, "run", 30], [*options, f"--output={folder}/%t"], **variables)
    assert ending.status != 0
    return [file.read_text() for file in sorted(folder.iterdir())]


def test_a_missing_mpi_option_is_named(srun, tmp_path):
    for output in failure_of(srun, "none", ["-N2", "--mpi=none"], MPICH, tmp_path):
        assert "under Slurm pass --mpi=pmix or --mpi=pmi2" in output


@pytest.mark.parametrize(
    "options",
    [["-N1"], ["-N2", "--mpi=pmi2"], ["-N2", "--mpi=pmi2", "--ntasks=2"]],
    ids=["one host", "two hosts", "alone on its host"],
)
def test_every_survivor_names_a_killed_task(srun, options, tmp_path):
    *survivors, _ = failure_of(srun, "is killed", options, MPICH, tmp_path)
    assert survivors
    for output in survivors:
        assert re.search(rf"(because|waiting for) PE {len(survivors)} ", output), output
