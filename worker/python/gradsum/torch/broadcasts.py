"""Gives every rank the root's model, optimizer or object. Ranks call these in the same order."""

import hashlib
import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from gradsum.torch import _transfer, ops

T = TypeVar("T")


def broadcast_tensors(tensors: Iterable[Tensor], root: int) -> None:
    job = ops.current_job()
    for transfer in [_transfer.broadcast(job, tensor, root) for tensor in tensors]:
        transfer.wait()


def _check_same_names(names: list[str], root: int) -> None:
    digest = list(hashlib.sha256(repr(names).encode()).digest())
    digests = ops.allgather(torch.tensor([digest], dtype=torch.uint8, device="cpu"))
    differing = (digests != digests[0]).any(1).nonzero().flatten().tolist()
    if differing:
        roots = broadcast_object(names, root)
        odd = sorted(set(names) ^ set(roots))[:5]
        raise ValueError(
            f"rank {differing[0]} has other parameter names than rank 0"
            + (f"; this rank and the root differ in {odd}" if odd else "")
        )


def broadcast_parameters(
    params: Mapping[str, Any] | Iterable[tuple[str, Tensor]], root_rank: int, prefix: str = ""
) -> None:
    """In place. `params` is a state_dict(), or pairs as from named_parameters(), in any order."""
    pairs = list(params.items() if isinstance(params, Mapping) else params)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError("params must be a dict, or (name, tensor) pairs")
    pairs = sorted((pair for pair in pairs if isinstance(pair[1], Tensor)), key=lambda p: p[0])
    _check_same_names([name for name, _ in pairs], root_rank)
    broadcast_tensors((tensor for _, tensor in pairs), root_rank)


def broadcast_object(obj: T, root_rank: int = 0, name: str | None = None) -> T:
    """Returns the root's object, which travels pickled. Tensors in it arrive on the CPU."""
    is_root = ops.rank() == root_rank
    pickled = io.BytesIO()
    if is_root:
        torch.save(obj, pickled)
    length = int(ops.broadcast(torch.tensor(pickled.tell(), device="cpu"), root_rank))
    data = bytearray(pickled.getbuffer() if is_root else length)
    broadcast_tensors([torch.frombuffer(data, dtype=torch.uint8)], root_rank)
    return obj if is_root else torch.load(io.BytesIO(data), "cpu", weights_only=False)


@dataclass
class _Blank:
    """Stands for a tensor of the root's."""

    shape: torch.Size
    dtype: torch.dtype
    is_cuda: bool


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer, root_rank: int, prefix: str = ""
) -> None:
    """The other ranks take the root's options and state, of which they may have none so far."""
    state = optimizer.state_dict()
    outline = tree_map_only(Tensor, lambda t: _Blank(t.shape, t.dtype, t.is_cuda), state)
    outline = broadcast_object(outline, root_rank)
    is_root = ops.rank() == root_rank
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    gpu = next((p.device for p in parameters if p.is_cuda), "cuda")

    def allocate(blank: _Blank) -> Tensor:
        return torch.empty(blank.shape, dtype=blank.dtype, device=gpu if blank.is_cuda else "cpu")

    if not is_root:
        state = tree_map_only(_Blank, allocate, outline)
    broadcast_tensors((leaf for leaf in tree_leaves(state) if isinstance(leaf, Tensor)), root_rank)
    if not is_root:
        optimizer.load_state_dict(state)
