"""Starts jobs of several processes: by each launcher, on one host or on two."""

import contextlib
import dataclasses
import importlib.util
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

ADDRESSES = ("10.99.0.1", "10.99.0.2")
LINK = "wire"
TIMEOUT_S = 200  # for a whole job on a busy machine
OPEN_MPI_OPTIONS = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]


@dataclasses.dataclass
class Ending:
    status: int
    output: str


def run_together(commands, environments=None):
    """Runs the commands at once. Nothing that they start outlives this call."""
    with contextlib.ExitStack() as scopes:
        started = []
        for command, extra in zip(commands, environments or [{}] * len(commands)):
            log = scopes.enter_context(tempfile.TemporaryFile("a+", errors="replace"))
            process = subprocess.Popen(
                list(map(str, command)),
                env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", **extra},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            scopes.callback(_stop, process)
            started.append((process, log))
        endings = []
        for process, log in started:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(TIMEOUT_S)
            log.seek(0)
            assert process.returncode is not None, f"The job hangs:\n{log.read()}"
            endings.append(Ending(process.returncode, log.read()))
        return endings


def _stop(process):
    # A launcher that is asked to end takes its processes with it, whatever their group.
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            os.killpg(process.pid, signal_number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)


def merged(endings):
    status = next((ending.status for ending in endings if ending.status), 0)
    return Ending(status, "".join(ending.output for ending in endings))


def slurm_step(n_pes):
    """The variables that srun gives all the tasks of a new step."""
    return {
        "SLURM_JOB_ID": str(secrets.randbelow(2**31)),
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_NODES": "1",
        "SLURM_STEP_NUM_TASKS": str(n_pes),
    }


def slurm_tasks(n_pes, arguments, started=None):
    """Processes with srun's variables. As under srun, nothing stops the rest when one ends."""
    step = slurm_step(n_pes)
    environments = [{**step, "SLURM_PROCID": str(pe)} for pe in started or range(n_pes)]
    return run_together([[sys.executable, *arguments]] * len(environments), environments)


def find_program(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    return found or pytest.skip(f"needs {names[-1]}")


def build_library(path, source, *options):
    path.with_name("source.cpp").write_text(source)
    command = ["c++", "-shared", "-fPIC", path.with_name("source.cpp"), "-o", path, *options]
    (built,) = run_together([command])
    assert built.status == 0, built.output


class Hosts:
    """Two network namespaces with a link between them.

    They lie inside a user namespace of their own, unless they are `privileged`, which needs root.
    """

    def __init__(self, folder, privileged=False):
        self._user = [] if privileged else ["--user"]
        self._tool = {name: find_program(name) for name in ("unshare", "nsenter")}
        self._ip = find_program("/usr/sbin/ip", "ip")
        self._holders = []
        unshare = [self._tool["unshare"], "--net", "--uts", "--mount"]
        self._hold(unshare if privileged else [*unshare, "--user", "--map-root-user"])
        self._hold([*self.enter(0), *unshare])
        far_end = ["peer", "name", LINK, "netns", self._holders[1].pid]
        self._call(0, self._ip, "link", "add", "name", LINK, "type", "veth", *far_end)
        for host, address in enumerate(ADDRESSES):
            self._call(
                host, sys.executable, "-c", f"import socket; socket.sethostname('{address}')"
            )
            # MPICH's transports look there for the host's links.
            self._call(host, find_program("mount"), "-t", "sysfs", "sysfs", "/sys")
            self._call(host, self._ip, "address", "add", f"{address}/24", "dev", LINK)
            for link in ("lo", LINK):
                self._call(host, self._ip, "link", "set", link, "up")
        for host in (0, 1):
            self._await_link(host)
        # Stands in for ssh. It runs on host 0, and so is in the user namespace already.
        self.remote_shell = Path(folder) / "remote_shell"
        self.remote_shell.write_text(
            '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\nshift\n'
            f"exec {self._tool['nsenter']} --target {self._holders[1].pid} --net --uts --mount "
            'sh -c "$*"\n'
        )
        self.remote_shell.chmod(0o700)

    def _hold(self, command):
        """A namespace lasts as long as this `cat`, which ends with its input."""
        holder = subprocess.Popen([*command, "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._holders.append(holder)
        with contextlib.suppress(BrokenPipeError):
            os.write(holder.stdin.fileno(), b"\n")
        if not holder.stdout.readline():
            self.close()
            pytest.skip(
                f"needs to make network namespaces as {'any user' if self._user else 'root'}"
            )

    def _call(self, host, *command):
        subprocess.run([*self.enter(host), *map(str, command)], check=True)

    def _await_link(self, host):
        """The kernel takes up to a second to call it up, and until then MPICH passes it over."""
        deadline = time.monotonic() + TIMEOUT_S
        command = [*self.enter(host), self._ip, "link", "show", LINK]
        while "state UP" not in subprocess.check_output(command, text=True):
            assert time.monotonic() < deadline, "The link between the hosts does not come up"
            time.sleep(0.02)

    def enter(self, host):
        target = ["--target", str(self._holders[host].pid), "--preserve-credentials"]
        return [self._tool["nsenter"], *target, *self._user, "--net", "--uts", "--mount"]

    def bytes_on_link(self):
        table = Path(f"/proc/{self._holders[0].pid}/net/dev").read_text()
        counts = table.split(f"{LINK}:")[1].split()
        return int(counts[0]) + int(counts[8])

    def close(self):
        for holder in reversed(self._holders):
            holder.communicate()


def _mpirun():
    """Debian names Open MPI's launcher after it. Elsewhere it lies beside `ompi_info`."""
    return shutil.which("mpirun.openmpi") or Path(find_program("ompi_info")).with_name("mpirun")


def open_mpi(arguments, hosts=None, options=(), program=sys.executable, processes=4):
    """With `hosts`, as with the launchers below, PEs 2 and 3 of four are on the second."""
    command = [_mpirun(), *OPEN_MPI_OPTIONS, *options, "-n", processes]
    if hosts is not None:
        command[:0] = hosts.enter(0)
        command += ["--host", ",".join(f"{address}:2" for address in ADDRESSES)]
        command += ["--mca", "plm_rsh_agent", hosts.remote_shell]
    return run_together([[*command, program, *arguments]])[0]


def mpich(arguments, hosts=None, program=sys.executable, options=()):
    command = [find_program("mpiexec.hydra"), *options, "-n", 4]
    if hosts is not None:
        command[:0] = hosts.enter(0)
        command += ["-hosts", ",".join(f"{address}:2" for address in ADDRESSES)]
        command += ["-launcher", "ssh", "-launcher-exec", hosts.remote_shell]
    # Its transports would otherwise find that the hosts share a kernel, and go round the link.
    return run_together([[*command, program, *arguments]], [{"UCX_TLS": "tcp,self"}])[0]


def torchrun(arguments, hosts=None, processes=4):
    if importlib.util.find_spec("torch") is None:
        pytest.skip("needs torch")
    command = [sys.executable, "-m", "torch.distributed.run"]
    if hosts is None:
        # The machine's own name may not resolve.
        command += ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]
        return run_together([[*command, *arguments]], [{"GLOO_SOCKET_IFNAME": "lo"}])[0]
    command += ["--nnodes=2", "--nproc-per-node=2", f"--master-addr={ADDRESSES[0]}"]
    commands = [
        [*hosts.enter(host), *command, f"--node-rank={host}", *arguments] for host in (0, 1)
    ]
    return merged(run_together(commands, [{"GLOO_SOCKET_IFNAME": LINK}] * 2))


def slurm(arguments):
    return merged(slurm_tasks(4, arguments))
