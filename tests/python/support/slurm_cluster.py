"""A real Slurm, whose daemons can be reached only from inside two hosts made of namespaces."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from launchers import ADDRESSES, find_program, run_together

CONFIGURATION = """\
ClusterName=tests
SlurmctldHost=10({addresses[0]})
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
StateSaveLocation={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
TmpFS={folder}/%n
SlurmdParameters=config_overrides
NodeName=host0 NodeAddr={addresses[0]} CPUs=4
NodeName=host1 NodeAddr={addresses[1]} CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""


@contextlib.contextmanager
def slurm_cluster(hosts, folder):
    """Gives a launcher. The daemons call setgroups, so the hosts must be privileged."""
    controller, node = (find_program(f"/usr/sbin/{name}", name) for name in ("slurmctld", "slurmd"))
    configuration = Path(folder) / "slurm.conf"
    configuration.write_text(CONFIGURATION.format(addresses=ADDRESSES, folder=folder))
    # No control group is used, but the plugin for the second version insists on making one.
    configuration.with_name("cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    environment = {"SLURM_CONF": str(configuration)}

    def srun(arguments, options, **variables):
        command = [*hosts.enter(0), find_program("srun"), "--ntasks=4", *options, sys.executable]
        return run_together([[*command, *arguments]], [{**environment, **variables}])[0]

    with contextlib.ExitStack() as daemons:
        for host, *command in [(0, controller), (0, node, "-Nhost0"), (1, node, "-Nhost1")]:
            daemon = subprocess.Popen(
                [*hosts.enter(host), *command, "-D"], env={**os.environ, **environment}
            )
            daemons.enter_context(daemon)
            daemons.callback(daemon.kill)
        yield srun
