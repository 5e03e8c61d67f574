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
    max_staleness: int = 0  # 0 unless it trains asynchronously

    @staticmethod
    def of(run: Record) -> "Method":
        later = {
            key: run[key] for key in ("worker_share", "sync_every", "max_staleness") if key in run
        }
        return Method(run["comm"], run["wire"], run["spares"], **later)

    @property
    def name(self) -> str:
        name = LIBRARIES[self.comm] + " + NCCL" * (self.worker_share == "nccl")
        name += f", {self.sync_every} local steps" * bool(self.sync_every)
        return name + f", staleness {self.max_staleness}" * bool(self.max_staleness)

    @property
    def steps_alone(self) -> bool:
        """Whether each rank steps by its own gradients."""
        return bool(self.sync_every or self.max_staleness)

    @property
    def bytes_per_parameter(self) -> float:
        """The least that a step sums, on average."""
        return WIRE_BYTES[self.wire] / (self.sync_every or self.max_staleness or 1)

    @property
    def trains_differently(self) -> bool:
        """By more than rounding, so that its speed alone says little."""
        return self.steps_alone or self.wire in WITH_FEEDBACK

    def words(self) -> list[str]:
        """For a file's name."""
        words = [self.comm, *["nccl"] * (self.worker_share == "nccl"), self.wire]
        words += [f"every{self.sync_every}"] * bool(self.sync_every)
        return words + [f"staleness{self.max_staleness}"] * bool(self.max_staleness)

    def variables(self) -> dict[str, str]:
        """Those that it needs set, or set otherwise than the user has."""
        found = {}
        if os.environ.get("GRADSUM_WORKER_SHARE", "cpu") != self.worker_share:
            found["GRADSUM_WORKER_SHARE"] = self.worker_share
        if self.max_staleness:
            found |= {"BYTEPS_ENABLE_ASYNC": "1", "GRADSUM_MAX_STALENESS": str(self.max_staleness)}
        elif "BYTEPS_ENABLE_ASYNC" in os.environ:
            found["BYTEPS_ENABLE_ASYNC"] = "0"
        return found

    def __str__(self) -> str:
        return f"{self.name}, {self.wire}"


def choose(
    comms: Sequence[str],
    wires: Sequence[str],
    has_spares: bool,
    shares: Sequence[str],
    sync_every: Sequence[int] = (),
    max_staleness: Sequence[int] = (),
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
        plain = [wire for wire in wires if wire not in WITH_FEEDBACK]
        methods += [
            Method("gradsum", w, has_spares, max_staleness=s) for s in max_staleness for w in plain
        ]
    return sorted(methods, key=lambda method: list(WIRE_BYTES).index(method.wire))


def bound_seconds(workers: Sequence[float], spares: Sequence[float], size: float) -> float:
    """To sum `size` bytes, given each machine's bits a second. With equal workers and no spares it
    is a perfect ring's time."""
    n = len(workers)
    shared = 2 * n * (n - 1) / (n * sum(workers) + (n - 2) * sum(spares)) if n > 2 else 0
    return 8 * size * max(shared, 1 / min(workers))
