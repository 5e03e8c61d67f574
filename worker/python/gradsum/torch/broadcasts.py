"""Gives every rank the root's model, optimizer or object. Ranks call these in the same order."""

import io
import json
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradsum._group import Group
from gradsum.torch import _json, _owed, _transfer, ops, process_sets
from gradsum.torch._averaging import agreement, digest
from gradsum.torch.process_sets import ProcessSet, global_process_set

T = TypeVar("T")


def broadcast_tensors(tensors: Iterable[Tensor], root: int, group: Group | None = None) -> None:
    group = group or ops.current_group()
    dense = []
    for tensor in tensors:
        if tensor.is_sparse:
            _broadcast_sparse(tensor, root, group)
        else:
            dense.append(_transfer.broadcast(group, tensor, root))
    for transfer in dense:
        transfer.wait()


def _broadcast_sparse(tensor: Tensor, root: int, group: Group) -> None:
    """Such as SGD's momentum for a sparse gradient. The root's is coalesced too, since the order of
    its entries would show in the rounding of its next step."""
    own = tensor.detach().coalesce()
    sizes = torch.tensor(own.indices().shape, device="cpu")
    broadcast_tensors([sizes], root, group)
    sparse_dim, count = sizes.tolist()
    indices, values = own.indices(), own.values()
    if group.rank != root:
        indices = indices.new_empty(sparse_dim, count)
        values = values.new_empty(count, *own.shape[sparse_dim:])
    broadcast_tensors([indices, values], root, group)
    with torch.no_grad():
        tensor.zero_().sparse_resize_and_clear_(own.shape, sparse_dim, own.dim() - sparse_dim)
        tensor.copy_(torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=True))
        tensor._coalesced_(True)


def _broadcast_bytes(data: bytes, root: int, group: Group | None = None) -> bytearray:
    group = group or ops.current_group()
    length = torch.tensor(len(data), device="cpu")
    broadcast_tensors([length], root, group)
    received = bytearray(data if group.rank == root else int(length))
    broadcast_tensors([torch.frombuffer(received, dtype=torch.uint8)], root, group)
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
    if not _owed.puts_off_tensors(tensors):
        _check_alike(tensors)
        broadcast_tensors(tensors.values(), root_rank)


def _pickle(obj: object) -> bytes:
    import cloudpickle  # only these calls need it

    pickled = io.BytesIO()
    torch.save(obj, pickled, cloudpickle)
    return pickled.getvalue()


def _unpickle(data: bytes | bytearray) -> Any:
    return torch.load(io.BytesIO(data), "cpu", weights_only=False)


def broadcast_object(
    obj: T,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> T:
    """Returns the root's object, which travels pickled. Tensors in it arrive on the CPU."""
    is_root = ops.rank() == root_rank
    group = process_sets.group_of(process_set)
    root = process_sets.position_of(root_rank, process_set)
    data = _broadcast_bytes(_pickle(obj) if is_root else b"", root, group)
    return obj if is_root else _unpickle(data)


def allgather_object(
    obj: T, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[T]:
    """Returns every rank's object, as broadcast_object() does the root's."""
    group = process_sets.group_of(process_set)
    return [_unpickle(data) for data in _transfer.allgather_bytes(group, _pickle(obj))]


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer, root_rank: int, prefix: object = "", model: object = None
) -> None:
    """The other ranks take the root's options and state, of which they may have none so far.
    BytePS's `prefix` and Horovod's `model` are not needed."""
    if _owed.puts_off_optimizer(optimizer):
        return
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
