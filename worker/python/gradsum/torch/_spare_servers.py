"""Brings all ranks into the job of the spare servers, when the default group is Gloo's or NCCL's.

The servers wait for every rank, but a subgroup's members cannot call the others: PyTorch tells a
backend nothing of a group that its rank is not in. So all join when the default group is made. They
stay beyond its end, since the servers would leave with them, and a script may make another.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from gradsum import _lifetime
from gradsum._group import Group
from gradsum.torch import _rendezvous

_held: Group | None = None  # runs nothing, but keeps the job open


def release() -> None:
    """Lets the job end with its last other group."""
    global _held
    group, _held = _held, None
    if group:
        _lifetime.leave(group)


def _timeout_of(default: Any) -> float | None:
    """None unless it is a group of Gloo's or NCCL's alone."""
    for device in default._device_types:
        backend = default._get_backend(device)
        if backend.name() in ("gloo", "nccl"):
            options = getattr(backend, "wrapped_pg", backend).options
            return float(options._timeout.total_seconds())
    return None


def _follow(update: Callable[[Any], None], default: Any) -> None:
    global _held
    update(default)
    if _held:
        _held.job.leave_if_failed()
    if not default or _lifetime.WORLD in _lifetime.current_jobs():
        return
    if _rendezvous.servers_await(default.size()) and (timeout := _timeout_of(default)):
        _held = _rendezvous.join_all(timeout)


def watch_default_group() -> None:
    c10d: Any = dist.distributed_c10d
    c10d._update_default_pg = functools.partial(_follow, c10d._update_default_pg)
