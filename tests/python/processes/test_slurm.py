"""Jobs that a real srun starts, on one host and across two."""

import contextlib
import re
import tempfile

import pytest
from job_checks import FAULTS, SUITE, SUITE_BYTES_ON_LINK, assert_suite_passed
from launchers import Hosts
from slurm_cluster import slurm_cluster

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


def failure_of(srun, folder, fault, tasks, options, variables):
    """Once a task has failed, srun may drop the end of the others' output, but not from a file."""
    options = [*options, f"--ntasks={tasks}", f"--output={folder}/%t"]
    assert srun([FAULTS, fault, "run", 10], options, **variables).status != 0
    return [(folder / str(task)).read_text() for task in range(tasks)]


def test_a_missing_mpi_option_is_named(srun, tmp_path):
    for output in failure_of(srun, tmp_path, "none", 4, ["-N2", "--mpi=none"], MPICH):
        assert "under Slurm pass --mpi=pmix or --mpi=pmi2" in output


# On two hosts PE 1 of 3 is alone, so that only MPI can tell the others of its end.
@pytest.mark.parametrize(
    ("fault", "tasks", "options", "variables"),
    [
        ("is killed", 3, ["-N1"], {}),
        ("is killed", 4, ["-N2", "--mpi=pmi2"], MPICH),
        ("is killed", 3, ["-N2", "--mpi=pmi2"], MPICH),
        ("is killed in add_to", 3, ["-N2", "--mpi=pmi2"], MPICH),
        ("is killed in put_to", 3, ["-N2", "--mpi=pmi2"], MPICH),
        ("is killed in get_from", 2, ["-N2", "--mpi=pmix"], OPEN_MPI),
    ],
)
def test_every_survivor_names_a_killed_task(srun, tmp_path, fault, tasks, options, variables):
    options, variables = [*options, "--distribution=cyclic"], {**variables, "CULPRIT": "1"}
    outputs = failure_of(srun, tmp_path, fault, tasks, options, variables)
    for output in outputs[:1] + outputs[2:]:
        assert re.search(r"(PeerFailed|CommTimeout)Error: .*(because|waiting for) PE 1 ", output)
        assert "During handling" not in output
