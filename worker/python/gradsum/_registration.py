"""Makes "gradsum" a backend of torch.distributed.

PyTorch calls register() at the end of every `import torch`, through the entry point in
pyproject.toml. So this module loads nothing else of gradsum's until a script asks for the backend.
"""

import functools
import importlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

NAME = "gradsum"


def register() -> None:
    import torch.distributed as dist

    if not dist.is_available() or NAME in dist.Backend.backend_list:
        return
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    # These two ask for Gloo or NCCL by name.
    c10d: Any = dist.distributed_c10d
    c10d.monitored_barrier = _with_monitored_barrier(c10d, c10d.monitored_barrier)
    dist.monitored_barrier = c10d.monitored_barrier
    # This one is private, and an error here would break every `import torch`.
    if hasattr(c10d, "_set_pg_timeout"):
        c10d._set_pg_timeout = _with_set_timeout(c10d, c10d._set_pg_timeout)


def _create(options: Any, pg_options: object) -> Any:
    return importlib.import_module("gradsum.torch.backend").create(options, pg_options)


def _own(c10d: Any, group: Any) -> Any:
    """The group that is meant, if it is gradsum's."""
    group = c10d.GroupMember.WORLD if group is None else group
    return group if hasattr(group, "library_group") else None


def _with_monitored_barrier(c10d: Any, original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def call(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        if own := _own(c10d, group):
            own.monitored_barrier(timeout, wait_all_ranks)
        else:
            original(group, timeout, wait_all_ranks)

    return call


def _with_set_timeout(c10d: Any, original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def call(timeout: timedelta, group: Any = None) -> None:
        if own := _own(c10d, group):
            own.set_timeout(timeout)
        else:
            original(timeout, group)

    return call
