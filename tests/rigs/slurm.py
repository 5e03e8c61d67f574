"""A Slurm cluster of its own in a lab: MUNGE and slurmctld on host 0, and slurmd on every host.

The first `gpu_nodes` hosts have eight GPUs each, as far as Slurm can tell.
"""

import os
import subprocess
from collections.abc import Callable
from pathlib import Path

from rigs.lab import Lab, Node, wait_until

CONFIGURATION = """\
ClusterName=lab
SlurmctldHost=host0
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
PluginDir={plugins}
PlugStackConfig={folder}/none
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=bf_interval=1,batch_sched_delay=0
MessageTimeout=60
GresTypes=gpu
NodeName=host[0-{last_gpu}] CPUs=4 RealMemory=1000 Gres=gpu:8
NodeName=host[{first_cpu}-{last}] CPUs=4 RealMemory=1000
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, lab: Lab, programs: Path, folder: Path, gpu_nodes: int) -> None:
        self.lab, self.programs, self.folder = lab, programs, folder
        plugins = next(programs.glob("usr/lib/*/slurm-wlm"))
        self.variables = {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{programs}/usr/bin:{programs}/usr/sbin:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": f"{plugins}:{plugins.parent}",
        }
        nodes = {"last_gpu": gpu_nodes - 1, "first_cpu": gpu_nodes, "last": lab.hosts - 1}
        (folder / "slurm.conf").write_text(
            CONFIGURATION.format(folder=folder, plugins=plugins, **nodes)
        )
        (folder / "gres.conf").write_text(
            f"NodeName=host[0-{gpu_nodes - 1}] Name=gpu File={folder}/gpu[0-7]\n"
        )
        # No cgroup is used, but slurmd would look for their version, and hosts have none mounted.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        for gpu in range(8):
            (folder / f"gpu{gpu}").touch()
        self._daemons: list[Node] = []
        self._start_munge()
        self._start_slurm()

    def run(self, *words: object) -> subprocess.CompletedProcess[str]:
        """Runs a command on host 0."""
        return subprocess.run(
            self.lab.command("exec", 0, *words),
            env=os.environ | self.variables,
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )

    def ask(self, *words: object) -> str:
        """The output of a command that must succeed."""
        done = self.run(*words)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def wait_until(self, condition: Callable[[], object]) -> None:
        wait_until(condition, *self._daemons)

    def _start(self, host: int, *words: str) -> None:
        self._daemons.append(self.lab.start(words[0], host, words, self.variables))

    def _start_munge(self) -> None:
        key = self.folder / "munge.key"
        self.ask("mungekey", "--keyfile", key)
        files = [f"--{kind}-file={self.folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._start(0, "munged", "--foreground", f"--socket={key.with_suffix('.socket')}", *files)
        self.wait_until(key.with_suffix(".socket").exists)

    def _start_slurm(self) -> None:
        self._start(0, "slurmctld", "-D")
        for host in range(self.lab.hosts):
            (self.folder / f"spool-host{host}").mkdir()
            self._start(host, "slurmd", "-D", "-d", f"{self.programs}/usr/sbin/slurmstepd")
        idle = ["sinfo", "--noheader", "--format=%D %t"]
        self.wait_until(lambda: self.run(*idle).stdout.strip() == f"{self.lab.hosts} idle")
