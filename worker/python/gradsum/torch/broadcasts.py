"""Gives every rank the root's model, optimizer or object. Ranks call these in the same order."""

import io
import json
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradsum.torch import _json, _transfer, ops
from gradsum.torch._averaging import agreement, digest

T = TypeVar("T")


def broadcast_tensors(tensors: Iterable[Tensor], root: int) -> None:
    group = ops.current_group()
    for transfer in [_transfer.broadcast(group, tensor, root) for tensor in tensors]:
        transfer.wait()


def _broadcast_bytes(data: bytes, root: int) -> bytearray:
    length = torch.tensor(len(data), device="cpu")
    broadcast_tensors([length], root)
    received = bytearray(data if ops.rank() == root else int(length))
    broadcast_tensors([torch.frombuffer(received, dtype=torch.uint8)], root)
    return received


def _check_alike(tensors: dict[str, Tensor]) -> None:
    group = ops.current_group()
    own = {name: f"{tensor.dtype}{list(tensor.shape)}" for name, tensor in tensors.items()}
    if not agreement.Comparison(group, [digest.of_value(own)]).differing():
        return
    first, *others = _json.allgather(group, own)
    rank, other = next((rank, each) for rank, each in enumerate(others, 1) if each != first)
    if odd := sorted(first.keys() ^ other.keys()):
        raise ValueError(f"rank {rank} has other parameter names than rank 0: {odd[:5]}")
    name = next(name for name in first if first[name] != other[name])
    raise ValueError(f'"{name}" is {first[name]} on rank 0, but {other[name]} on rank {rank}')


def broadcast_parameters(
    params: Mapping[str, Any] | Iterable[tuple[str, Tensor] | Tensor],
    root_rank: int,
    prefix: str = "",
) -> None:
    """In place. `params` is a state_dict(), or pairs as from named_parameters(), in any order; or
    tensors, in the same order on every rank."""
    items = params.items() if isinstance(params, Mapping) else params
    pairs = [(None, item) if isinstance(item, Tensor) else item for item in items]
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError("params must be a dict, (name, tensor) pairs or tensors")
    tensors: dict[str, Tensor] = {}
    for i, (name, value) in enumerate(pairs):
        if isinstance(value, Tensor):
            is_ambiguous = name is None or str(name) in tensors
            tensors[f"{name or 'tensor'} {i}" if is_ambiguous else str(name)] = value
    tensors = dict(sorted(tensors.items(), key=lambda pair: pair[0]))
    _check_alike(tensors)
    broadcast_tensors(tensors.values(), root_rank)


def _pickle(obj: object) -> bytes:
    import cloudpickle  # only these calls need it

    pickled = io.BytesIO()
    torch.save(obj, pickled, cloudpickle)
    return pickled.getvalue()


def _unpickle(data: bytes | bytearray) -> Any:
    return torch.load(io.BytesIO(data), "cpu", weights_only=False)


def broadcast_object(obj: T, root_rank: int = 0, name: str | None = None) -> T:
    """Returns the root's object, which travels pickled. Tensors in it arrive on the CPU."""
    is_root = ops.rank() == root_rank
    data = _broadcast_bytes(_pickle(obj) if is_root else b"", root_rank)
    return obj if is_root else _unpickle(data)


def allgather_object(obj: T, name: str | None = None) -> list[T]:
    """Returns every rank's object, as broadcast_object() does the root's."""
    return [
        _unpickle(data) for data in _transfer.allgather_bytes(ops.current_group(), _pickle(obj))
    ]


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer, root_rank: int, prefix: str = ""
) -> None:
    """The other ranks take the root's options and state, of which they may have none so far."""
    state = optimizer.state_dict()
    tensors: list[Tensor] = []
    if ops.rank() == root_rank:
        _broadcast_bytes(json.dumps(_json.outline(state, tensors)).encode(), root_rank)
        broadcast_tensors(tensors, root_rank)
        return
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    gpu = next((p.device for p in parameters if p.is_cuda), torch.device("cuda"))
    outline = json.loads(_broadcast_bytes(b"", root_rank))
    try:
        state = _json.fill(outline, state, tensors, gpu)
    except ValueError as error:
        agreement.fail(ops.current_group(), f"cannot broadcast the optimizer's state: {error}")
    broadcast_tensors(tensors, root_rank)
    optimizer.load_state_dict(state)
