"""The backends that share a group with gradsum, as Gloo does in "cpu:gloo,cuda:gradsum"."""

import traceback
from typing import Any

import torch
import torch.distributed as dist


def create(options: Any, pg_options: object, own_name: str) -> dict[str, dist.ProcessGroup]:
    """A group for each type of device that is not gradsum's. PyTorch drops those that it has made,
    and makes no more, as soon as a backend turns out to be written in Python."""
    return {
        device: _create_one(device, name, options, pg_options)
        for device, name in _requested().items()
        if name != own_name
    }


def _requested() -> dict[str, str]:
    """PyTorch tells a backend of the others only once the group is complete."""
    for frame, _ in traceback.walk_stack(None):
        # Not by the function's identity: DeepSpeed puts a wrapper of the same name in its place.
        if frame.f_globals is vars(dist.distributed_c10d) and "backend_config" in frame.f_locals:
            return dict(frame.f_locals["backend_config"].get_device_backend_map())
    return {}


def _create_one(device: str, name: str, options: Any, pg_options: object) -> dist.ProcessGroup:
    c10d: Any = dist
    position = (
        c10d.PrefixStore(f"beside/{device}", options.store),
        options.group_rank,
        options.group_size,
    )
    if name == dist.Backend.GLOO and dist.is_gloo_available():
        backend = c10d.ProcessGroupGloo(*position, timeout=options.timeout)
    elif name == dist.Backend.NCCL and dist.is_nccl_available():
        kind = c10d.ProcessGroupNCCL.Options
        settings = pg_options if isinstance(pg_options, kind) else kind()
        settings._timeout = options.timeout
        settings.global_ranks_in_group = options.global_ranks_in_group
        backend = c10d.ProcessGroupNCCL(*position, settings)
    else:
        raise NotImplementedError(
            f"gradsum shares a group only with Gloo or NCCL, if PyTorch has them, not with {name}"
        )
    group: dist.ProcessGroup = c10d.ProcessGroup(*position)
    group._set_default_backend(dist.Backend.backend_type_map[name])
    group._register_backend(torch.device(device), dist.Backend.backend_type_map[name], backend)
    group._set_group_name(options.group_id)
    return group
