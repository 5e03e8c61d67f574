"""Ends a batch of PyTorch's _coalescing_manager() when an exception leaves it.

PyTorch leaves the batch open. It would then put a later all_reduce() aside and never run it, and no
other call would wait for its result.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

_c10d: Any = dist.distributed_c10d


@functools.cache
def end_on_exceptions() -> None:
    """Scripts import the manager by name, so it is the generator inside it that is replaced."""
    manager = _c10d._coalescing_manager
    original: Any = getattr(manager, "__wrapped__", None)

    def manage(group: Any = None, *arguments: Any, **keywords: Any) -> Iterator[Any]:
        has_begun = False
        try:
            with contextlib.contextmanager(original)(group, *arguments, **keywords) as batch:
                has_begun = True
                yield batch
        except BaseException:
            group = group or dist.group.WORLD
            if has_begun and hasattr(group, "abandon_batch"):
                _c10d._world.pg_coalesce_state.pop(group, None)
                group.abandon_batch()
            raise

    for cell in manager.__closure__ or ():
        if original and cell.cell_contents is original:
            cell.cell_contents = manage
