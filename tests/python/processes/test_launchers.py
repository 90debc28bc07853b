"""The same programs under each launcher, on one host and across two."""

import re
import sys

import pytest
from cpp_programs import assert_right_on_four_pes, example
from folders import JOBS
from job_checks import FAULTS, SUITE, SUITE_BYTES_ON_LINK, assert_channels_pass, assert_suite_passed
from launchers import build_library, mpich, open_mpi, run_together, slurm, torchrun

import tilewire as ct

GROUPS = JOBS / "groups.py"


@pytest.mark.parametrize("launcher", [open_mpi, mpich, torchrun, slurm])
def test_the_suite_passes_on_one_host(launcher):
    assert_suite_passed(launcher([SUITE, "shared memory"]))


@pytest.mark.parametrize(
    ("launcher", "options", "network"),
    [
        (open_mpi, {"options": ["--mca", "osc", "pt2pt,rdma"]}, "MPI one-sided operations"),
        # This component makes no window between hosts.
        (open_mpi, {"options": ["--mca", "osc", "sm"]}, "MPI messages"),
        (mpich, {}, "MPI one-sided operations"),
        (torchrun, {}, "torch.distributed's store"),
    ],
)
def test_the_suite_passes_across_hosts(hosts, launcher, options, network):
    assert_suite_passed(launcher([SUITE, f"shared memory and {network}"], hosts, **options))
    assert hosts.bytes_on_link() in SUITE_BYTES_ON_LINK


@pytest.mark.parametrize("spread", [False, True])
@pytest.mark.parametrize(("launcher", "library"), [(open_mpi, "mpi4py"), (torchrun, "torch")])
def test_a_group_becomes_a_world(request, launcher, library, spread):
    pytest.importorskip(library)
    ending = launcher([GROUPS, library], request.getfixturevalue("hosts") if spread else None)
    assert ending.status == 0, ending.output
    transports = re.findall(r"\d in \[.*\]: (.*)", ending.output)
    assert len(transports) == 12
    assert transports.count("shared memory") == (0 if spread else 12)


@pytest.mark.parametrize(
    ("fault", "timeout", "text"),
    [
        ("raises", 100, "PE 0 stops because PE 3 failed: KeyError: 'no such luck'"),
        ("is older", 100, "but PE 3 has Tilewire 0.0.1"),
        ("is late", 2, "of waiting for the job's other processes to start MPI"),
        ("is killed", 100, ""),  # mpirun may well kill the others before they have said why
    ],
)
def test_a_fault_on_another_host_ends_the_job(hosts, fault, timeout, text):
    ending = open_mpi([FAULTS, fault, "run", timeout], hosts)
    assert ending.status != 0
    assert text in ending.output


def test_torchrun_on_one_host_hears_of_a_death_on_the_other(hosts):
    ending = torchrun([FAULTS, "is killed", "run", 10], hosts)
    assert ending.status != 0
    assert re.search(r"PE [01] stops because PE 3 failed|waiting for PE 3", ending.output)


def test_info_names_the_launchers_own_mpi():
    ending = mpich(["-m", "tilewire", "info"])
    assert re.findall(r"^MPI +(\w+)", ending.output, re.MULTILINE) == ["MPICH"] * 4, ending.output


def test_a_cpp_program_finds_mpich_by_any_of_its_names(hosts):
    assert_right_on_four_pes(mpich(["cpu"], hosts, example("remote_add")))


@pytest.mark.parametrize("language", ["Python", "C++"])
def test_under_srun_the_mpi_beside_mpiexec_is_tried_first(tmp_path, language):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "mpiexec").touch(0o700)
    (tmp_path / "lib64").mkdir()
    # It says that it was loaded, and ends the process before any MPI can start.
    source = "#include <unistd.h>\nstatic const int kEnd = (_exit(12), 0);\n"
    build_library(tmp_path / "lib64" / "libmpi.so.12", source)
    in_python = [sys.executable, "-c", "import tilewire; tilewire.comm.init('cpu')"]
    command = in_python if language == "Python" else [example("remote_add"), "cpu"]
    step = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2"}
    (ending,) = run_together([command], [{**step, "PATH": f"/missing:{tmp_path}/bin"}])
    assert ending.status == 12, ending.output


def test_the_launcher_decides_how_many_pes_there_are(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "1")
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_SIZE", "1")
    monkeypatch.setenv("PMIX_NAMESPACE", str(id(monkeypatch)))
    with pytest.warns(UserWarning, match="n_pes=3 is ignored: openmpi started 1"):
        assert ct.comm.run(lambda world: world.n_pes, 3, "cpu") == [1]
    monkeypatch.setenv("TILEWIRE_LAUNCHER", "none")
    assert ct.comm.run(lambda world: world.n_pes, 3, "cpu") == [3, 3, 3]


def test_a_shell_under_slurm_is_alone(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "1")
    assert ct.comm.run(lambda world: world.my_pe, 2, "cpu") == [0, 1]


@pytest.mark.parametrize(
    ("variables", "kind", "text"),
    [
        ({"TILEWIRE_LAUNCHER": "ray"}, ValueError, "it must be none, torchrun"),
        ({"TILEWIRE_LAUNCHER": "mpich"}, ValueError, "PMI_RANK is not set"),
        ({"SLURM_PROCID": "-1"}, ValueError, "SLURM_PROCID is '-1'"),
        ({"SLURM_PROCID": "2"}, ValueError, "SLURM_STEP_NUM_TASKS is only 2"),
        ({"SLURM_STEP_NUM_TASKS": "73"}, ct.TileUnsupportedFeatureError, "at most 72 PEs"),
        ({"TILEWIRE_LIBMPI": "/missing/libmpi.so"}, RuntimeError, "/missing/libmpi.so cannot"),
        ({"TILEWIRE_LIBMPI": "libm.so.6"}, RuntimeError, "it has no MPI_"),
    ],
)
def test_a_job_that_cannot_work_is_refused(monkeypatch, variables, kind, text):
    step = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2"}
    for name, value in {**step, **variables}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(kind, match=text):
        ct.comm.run(print, device="cpu")


def test_channels_join_the_processes_of_one_host():
    assert_channels_pass(open_mpi, "cpu", "shared memory")


def test_channels_cross_hosts(hosts):
    assert_channels_pass(open_mpi, "cpu", "MPI", hosts, processes=4)
