"""Collectives on plain values, which run at once and return NumPy arrays."""

import functools
from typing import Any

from gradsum._reductions import Average, Reduction
from gradsum.keras._version import backend


def _now(kind: str, value: Any, **options: Any) -> Any:
    return backend.evaluate(functools.partial(getattr(backend.plugin, kind), **options), value)


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: Reduction | None = None,
    compression: Any = backend.plugin.Compression.none,
) -> Any:
    factors = {"prescale_factor": prescale_factor, "postscale_factor": postscale_factor}
    options = {"name": name, "average": average, "op": op, "compression": compression}
    return _now("allreduce", value, **options, **factors)


def push_pull(value: Any, name: str | None = None, average: bool = True) -> Any:
    return allreduce(value, name, average)


def allgather(value: Any, name: str | None = None) -> Any:
    return _now("allgather", value, name=name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    return _now("broadcast", value, root_rank=root_rank, name=name)


def reducescatter(value: Any, name: str | None = None, op: Reduction = Average) -> Any:
    return _now("reducescatter", value, name=name, op=op)


def broadcast_global_variables(root_rank: int) -> None:
    """For Keras 2 after disable_eager_execution()."""
    backend.broadcast_global_variables(root_rank)
