"""The ways of summing gradients that are compared, and the least time that links allow each."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from . import Record

LIBRARIES = {"nccl": "NCCL", "mpi": "Open MPI", "gloo": "Gloo", "gradsum": "gradsum"}
WORKER_SHARES = ["cpu", "nccl"]
WIRE_BYTES = {"exact": 4, "bf16": 2, "fp16": 2, "int8": 66 / 64}


@dataclass(frozen=True)
class Method:
    comm: str
    wire: str = "exact"
    spares: bool = False  # it uses the spare machines
    worker_share: str = "cpu"

    @staticmethod
    def of(run: Record) -> "Method":
        return Method(run["comm"], run["wire"], run["spares"], run.get("worker_share", "cpu"))

    @property
    def name(self) -> str:
        return LIBRARIES[self.comm] + " + NCCL" * (self.worker_share == "nccl")

    def words(self) -> list[str]:
        """For a file's name."""
        return [self.comm, *["nccl"] * (self.worker_share == "nccl"), self.wire]

    def variables(self) -> dict[str, str]:
        name = "GRADSUM_WORKER_SHARE"
        return {name: self.worker_share} if os.environ.get(name, "cpu") != self.worker_share else {}

    def __str__(self) -> str:
        return f"{self.name}, {self.wire}"


def choose(
    comms: Sequence[str], wires: Sequence[str], has_spares: bool, shares: Sequence[str]
) -> list[Method]:
    """Lossy formats bring the libraries' own 16-bit runs with them."""
    has_smaller = any(WIRE_BYTES[wire] < 2 for wire in wires)
    halves = [wire for wire in wires if WIRE_BYTES[wire] == 2] or ["bf16"] * has_smaller
    theirs = ["exact"] * ("exact" in wires) + halves
    methods = [Method(comm, wire) for wire in theirs for comm in comms if comm != "gradsum"]
    if "gradsum" in comms:
        ours = [Method("gradsum")] * (has_spares and "exact" in wires)
        ours += [Method("gradsum", wire, has_spares) for wire in wires]
        methods += ours * ("cpu" in shares)
        shareable = [each for each in ours if WIRE_BYTES[each.wire] >= 2]  # NCCL cannot sum int8
        methods += [replace(each, worker_share="nccl") for each in shareable] * ("nccl" in shares)
    return sorted(methods, key=lambda method: list(WIRE_BYTES).index(method.wire))


def bound_seconds(workers: Sequence[float], spares: Sequence[float], size: float) -> float:
    """To sum `size` bytes, given each machine's bits a second. With equal workers and no spares it
    is a perfect ring's time."""
    n = len(workers)
    shared = 2 * n * (n - 1) / (n * sum(workers) + (n - 2) * sum(spares)) if n > 2 else 0
    return 8 * size * max(shared, 1 / min(workers))
