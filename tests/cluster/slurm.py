"""A real Slurm on a Network: the controller on the first host, and a node on each. Nothing of it is seen outside."""

import os
import shutil

from tests.cluster.network import wait_for

CONFIG = """
ClusterName=kernrig
SlurmctldHost=node0(10.77.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
KillWait=15
NodeName=node0 NodeAddr=10.77.0.1 CPUs=2
NodeName=node1 NodeAddr=10.77.0.2 CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def why_no_slurm():
    absent = [tool for tool in ("munged", "slurmctld", "slurmd", "srun") if not shutil.which(tool)]
    return f"needs {', '.join(absent)}: install slurm-wlm and munge" if absent else None


class Slurm:
    """`folder` is the file system that the nodes share."""

    def __init__(self, network, folder):
        self.network, self.folder = network, folder
        home = folder / "slurm"
        (home / "state").mkdir(parents=True)
        (home / "slurm.conf").write_text(CONFIG.format(home=home))
        (home / "munge.key").write_bytes(os.urandom(128))
        (home / "munge.key").chmod(0o600)
        self.env = {"SLURM_CONF": str(home / "slurm.conf")}
        first = network.hosts[0]
        files = [f"--{name}-file={home}/munge.{name}" for name in ("key", "pid", "seed")]
        self.daemons = [first.start("munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files)]
        wait_for((home / "munge.socket").exists, "munged")
        self.daemons.append(first.start("slurmctld", "-D", env=self.env))
        self.daemons += [host.start("slurmd", "-D", env=self.env) for host in network.hosts]
        wait_for(self._ready, "the nodes to be idle", 60)

    def _ready(self):
        assert all(daemon.process.poll() is None for daemon in self.daemons), [one.stderr for one in self.daemons]
        return self.start("sinfo", "--noheader", "--format=%t %D").wait().stdout.split() == ["idle", "2"]

    def start(self, *command, folder=None, env=None):
        folder = folder or self.folder
        variables = {**self.env, "TMPDIR": str(folder), **(env or {})}
        return self.network.hosts[0].start(*command, folder=folder, env=variables)

    def queue(self):
        return self.start("squeue", "--noheader", "--array", "--format=%i").wait().stdout.split()

    def assert_nothing_is_left(self):
        def ours():
            lines = (line for host in self.network.hosts for line in host.processes().values())
            return [line for line in lines if "python" in line]

        wait_for(lambda: not self.queue() and not ours(), "the jobs' processes to end", 60)
