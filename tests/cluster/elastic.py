"""Elastic jobs of `elastic-scenario` on loopback."""

import os
import re
import signal

from cluster.jobs import logs, read_until


class Elastic:
    def __init__(self, job, tmp_path, *words, has_daemon=True):
        self.job, self.stop = job, tmp_path / "stop"
        self.words = ("elastic-scenario", str(self.stop), *words)
        self.procs = int(job.variables["BYTEPS_LOCAL_SIZE"])
        self.pids = {}
        if has_daemon:
            job.start_scheduler()
        job.start_servers()
        for machine in range(job.workers):
            self.start(machine)
        self.runs_on(*range(job.workers))

    def start(self, machine, **variables):
        variables = {"DMLC_WORKER_ID": machine, "NCCL_HOSTID": machine} | variables
        return self.job.start(f"worker {machine}", "worker", *self.words, **variables)

    def runs_on(self, *machines, doing="running"):
        """Waits until these machines, in this order, have taken a step together."""
        size = len(machines) * self.procs
        for place, machine in enumerate(machines):
            text = read_until(
                self.job.nodes[f"worker {machine}"].stdout, f" of {size} is {doing}", self.procs
            )
            found = sorted(
                re.findall(rf"rank (\d+) of {size} is {doing} as (\d+)", text)[-self.procs :]
            )
            assert [int(rank) // self.procs for rank, _ in found] == [place] * self.procs
            self.pids[machine] = [int(pid) for _, pid in found]

    def signal(self, machine, sent=signal.SIGKILL):
        """To the machine's last rank. The machine is no longer expected to finish."""
        os.kill(self.pids[machine][-1], sent)
        return self.job.nodes.pop(f"worker {machine}")

    def finish(self):
        self.stop.touch()
        ends = self.job.finish()
        assert all(end.returncode == 0 for end in ends.values()), logs(ends)
        steps = re.findall(r"done at step (\d+)", "".join(end.stdout for end in ends.values()))
        workers = sum(name.startswith("worker") for name in ends)
        assert steps == steps[:1] * workers * self.procs
        return ends
