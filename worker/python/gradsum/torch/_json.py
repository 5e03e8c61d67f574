"""Descriptions and states travel as JSON and tensors: a pickle could run the sender's code."""

import json
from typing import Any

import torch
from torch import Tensor

from gradsum._group import Group
from gradsum.torch import _transfer

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}
_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
_ABSENT = object()


def allgather(group: Group, value: object) -> list[Any]:
    return [
        json.loads(data) for data in _transfer.allgather_bytes(group, json.dumps(value).encode())
    ]


def outline(value: Any, tensors: list[Tensor]) -> list[Any]:
    """Describes a state_dict() for JSON, and adds the tensors in it to `tensors`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return ["tensor", str(value.dtype), list(value.shape), value.is_cuda, value.is_sparse]
    if value is None or isinstance(value, int | float | str):
        return ["plain", value]
    if isinstance(value, torch.dtype):
        return ["dtype", str(value)]
    if isinstance(value, dict):
        return ["dict", *([outline(k, tensors), outline(v, tensors)] for k, v in value.items())]
    for kind, sequence in _SEQUENCES.items():
        if isinstance(value, sequence):
            return [kind, *(outline(item, tensors) for item in value)]
    if type(value).__module__ == "numpy" and value.dtype.kind in "biuf":
        return ["numpy", value.dtype.name, value.tolist()]
    return ["object", type(value).__name__]


def fill(outlined: list[Any], own: Any, tensors: list[Tensor], gpu: torch.device) -> Any:
    """Makes what outline() has described, and adds its tensors, still empty, to `tensors`. For an
    object such as a function, it takes the one at the same place in `own`."""
    kind, *parts = outlined
    if kind == "tensor":
        dtype, shape, is_cuda, is_sparse = parts
        device, layout = gpu if is_cuda else "cpu", torch.sparse_coo if is_sparse else torch.strided
        tensors.append(torch.empty(shape, dtype=_DTYPES[dtype], device=device, layout=layout))
        return tensors[-1]
    if kind in ("plain", "dtype"):
        return parts[0] if kind == "plain" else _DTYPES[parts[0]]
    if kind == "dict":
        pairs = ((fill(key, _ABSENT, tensors, gpu), item) for key, item in parts)
        return {key: fill(item, _part(own, key), tensors, gpu) for key, item in pairs}
    if kind in _SEQUENCES:
        items = (fill(item, _part(own, i), tensors, gpu) for i, item in enumerate(parts))
        return _SEQUENCES[kind](items)
    if kind == "numpy":
        import numpy  # the sender has it

        return numpy.array(parts[1], parts[0])[()]
    if type(own).__name__ != parts[0]:
        raise ValueError(
            f"the root's holds a {parts[0]}, which this rank's lacks; to send it pickled, call "
            "optimizer.load_state_dict(broadcast_object(optimizer.state_dict()))"
        )
    return own


def _part(container: Any, key: Any) -> Any:
    try:
        return container[key]
    except (LookupError, TypeError):
        return _ABSENT
