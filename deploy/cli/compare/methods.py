"""The ways of summing gradients that are compared, and the least time that links allow each."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from . import Record

LIBRARIES = {"nccl": "NCCL", "mpi": "Open MPI", "gloo": "Gloo", "gradsum": "gradsum"}
WORKER_SHARES = ["cpu", "nccl"]
WIRE_BYTES = {"exact": 4, "bf16": 2, "fp16": 2, "int8": 66 / 64}
WIRE_BYTES |= {"topk": 34 / 64 * (7 / 16 + 1 / 64), "onebit": 12 / 64}
WITH_FEEDBACK = ["topk", "onebit"]


@dataclass(frozen=True)
class Method:
    comm: str
    wire: str = "exact"
    spares: bool = False  # it uses the spare machines
    worker_share: str = "cpu"
    sync_every: int = 0  # local steps between sums; 0 sums every step's gradients

    @staticmethod
    def of(run: Record) -> "Method":
        later = {key: run[key] for key in ("worker_share", "sync_every") if key in run}
        return Method(run["comm"], run["wire"], run["spares"], **later)

    @property
    def name(self) -> str:
        local = f", {self.sync_every} local steps" if self.sync_every else ""
        return LIBRARIES[self.comm] + " + NCCL" * (self.worker_share == "nccl") + local

    @property
    def bytes_per_parameter(self) -> float:
        """That a step sums, on average."""
        return WIRE_BYTES[self.wire] / (self.sync_every or 1)

    @property
    def trains_differently(self) -> bool:
        """By more than rounding, so that its speed alone says little."""
        return self.sync_every > 0 or self.wire in WITH_FEEDBACK

    def words(self) -> list[str]:
        """For a file's name."""
        local = [f"every{self.sync_every}"] if self.sync_every else []
        return [self.comm, *["nccl"] * (self.worker_share == "nccl"), self.wire, *local]

    def variables(self) -> dict[str, str]:
        name = "GRADSUM_WORKER_SHARE"
        return {name: self.worker_share} if os.environ.get(name, "cpu") != self.worker_share else {}

    def __str__(self) -> str:
        return f"{self.name}, {self.wire}"


def choose(
    comms: Sequence[str],
    wires: Sequence[str],
    has_spares: bool,
    shares: Sequence[str],
    sync_every: Sequence[int] = (),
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
        methods += [
            Method("gradsum", w, has_spares, sync_every=h) for h in sync_every for w in wires
        ]
    return sorted(methods, key=lambda method: list(WIRE_BYTES).index(method.wire))


def bound_seconds(workers: Sequence[float], spares: Sequence[float], size: float) -> float:
    """To sum `size` bytes, given each machine's bits a second. With equal workers and no spares it
    is a perfect ring's time."""
    n = len(workers)
    shared = 2 * n * (n - 1) / (n * sum(workers) + (n - 2) * sum(spares)) if n > 2 else 0
    return 8 * size * max(shared, 1 / min(workers))
