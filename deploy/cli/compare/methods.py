"""The ways of summing gradients that are compared, and the least time that links allow each."""

from collections.abc import Sequence
from dataclasses import dataclass

LIBRARIES = {"nccl": "NCCL", "mpi": "Open MPI", "gloo": "Gloo", "gradsum": "gradsum"}
WIRE_BYTES = {"exact": 4, "bf16": 2, "fp16": 2, "int8": 66 / 64}


@dataclass(frozen=True)
class Method:
    comm: str
    wire: str = "exact"
    spares: bool = False  # it uses the spare machines

    def __str__(self) -> str:
        return f"{LIBRARIES[self.comm]}, {self.wire}"


def choose(comms: Sequence[str], wires: Sequence[str], has_spares: bool) -> list[Method]:
    """Lossy formats bring the libraries' own 16-bit runs with them."""
    has_smaller = any(WIRE_BYTES[wire] < 2 for wire in wires)
    halves = [wire for wire in wires if WIRE_BYTES[wire] == 2] or ["bf16"] * has_smaller
    theirs = ["exact"] * ("exact" in wires) + halves
    methods = [Method(comm, wire) for wire in theirs for comm in comms if comm != "gradsum"]
    if "gradsum" in comms:
        methods += [Method("gradsum")] * (has_spares and "exact" in wires)
        methods += [Method("gradsum", wire, has_spares) for wire in wires]
    return sorted(methods, key=lambda method: list(WIRE_BYTES).index(method.wire))


def bound_seconds(workers: int, servers: int, size: float, bits_per_second: float) -> float:
    """To sum `size` bytes. With no servers it is a perfect ring's time, and servers beyond one for
    each worker gain nothing."""
    n, k = workers, min(servers, workers)
    crossings = 2 * n * (n - 1) / (n * n + k * n - 2 * k) if n > 1 else 1
    return crossings * 8 * size / bits_per_second
