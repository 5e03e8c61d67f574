"""The backends that share a group with gradsum, as Gloo does in "cpu:gloo,cuda:gradsum".

PyTorch drops those that it has made, and makes no more, as soon as a backend turns out to be
written in Python.
"""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from gradsum.torch._rendezvous import Rendezvous


def create(
    name: str, device: str, place: Rendezvous, global_ranks: list[int], pg_options: object
) -> Any:
    c10d: Any = dist
    position = c10d.PrefixStore(f"beside/{device}", place.store), place.rank, place.size
    timeout = timedelta(seconds=place.timeout)
    if name == dist.Backend.GLOO and dist.is_gloo_available():
        return c10d.ProcessGroupGloo(*position, timeout=timeout)
    if name == dist.Backend.NCCL and dist.is_nccl_available():
        kind = c10d.ProcessGroupNCCL.Options
        settings = pg_options if isinstance(pg_options, kind) else kind()
        settings._timeout = timeout
        settings.global_ranks_in_group = global_ranks
        return c10d.ProcessGroupNCCL(*position, settings)
    raise NotImplementedError(
        f"gradsum shares a group only with Gloo or NCCL, if PyTorch has them, not with {name}"
    )
