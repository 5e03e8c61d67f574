"""Starts jobs on simulated GPUs, and reads what the doubles saw."""

import os
import shlex
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

DEADLINE = 300

Result = subprocess.CompletedProcess[str]


@dataclass
class Layout:
    machines: int
    gpus: int
    servers: int = 0

    def __str__(self) -> str:
        return f"{self.machines}x{self.gpus}+{self.servers}"

    @property
    def ranks(self) -> int:
        return self.machines * self.gpus

    def attempt(self, *command: object, script: str = 'exec "$@"', **variables: object) -> Result:
        """Each rank runs the shell `script`, with the command as its arguments and $RANK set."""
        prologue = f"""
            export NCCL_HOSTID=$DMLC_WORKER_ID
            RANK=$((DMLC_WORKER_ID * {self.gpus} + BYTEPS_LOCAL_RANK))
        """
        words = [
            *("gradsum", "run", "--workers", self.machines, "--servers", self.servers),
            *("--procs", self.gpus, "--", "sh", "-c", prologue + script, "sh", *command),
        ]
        variables = {"GPU_DOUBLE_DEVICES": self.gpus} | variables
        return subprocess.run(
            [str(word) for word in words],
            env=os.environ | {name: str(value) for name, value in variables.items()},
            capture_output=True,
            text=True,
            timeout=DEADLINE,
        )

    def succeed(self, *command: object, **variables: object) -> str:
        result = self.attempt(*command, script='exec "$@"', **variables)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def calls(self, folder: Path, *command: object) -> list[Counter[str]]:
        """How often each rank made each call to CUDA or NCCL."""
        folder.mkdir(exist_ok=True)
        self.succeed(*command, GPU_DOUBLE_TRACE=folder)
        traces = [trace.read_text().splitlines() for trace in folder.glob("*.trace")]
        assert len(traces) == self.ranks
        return [Counter(line.split()[0] for line in trace) for trace in traces]

    def last_words(self, folder: Path, *command: object, **variables: object) -> list[str]:
        """Kills the last rank inside an NCCL call. The others must fail by themselves."""
        script = f"""
            cd {shlex.quote(str(folder))}
            [ $RANK != {self.ranks - 1} ] || export GPU_DOUBLE_DIES_IN_CALL=3
            "$@" 2>log.$RANK
            echo $? >status.$RANK
            until [ $(ls status.* | wc -l) = {self.ranks} ]; do sleep 0.1; done
        """
        self.attempt(*command, script=script, **variables)
        statuses = [int((folder / f"status.{rank}").read_text()) for rank in range(self.ranks)]
        assert statuses == [1] * (self.ranks - 1) + [137]
        return [(folder / f"log.{rank}").read_text() for rank in range(self.ranks - 1)]
