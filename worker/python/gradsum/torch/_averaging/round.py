"""Gradients on their way.

A round covers every trainable parameter once. A dense gradient leaves at once. A rank that has a
sparse one, or none, holds it back until a small tensor of flags has told what the others have. If
any had a dense one, it sends a dense one too, and if none had any, the gradient stays None.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsum._group import Group
from gradsum._library import Op
from gradsum.torch import _sparse, _transfer, ops
from gradsum.torch._averaging import agreement
from gradsum.torch._averaging.place import Place
from gradsum.torch.compression import EXACT, Compressor, Wire

# The flags, of which the highest wins. A sparse gradient's is SPARSE plus its sparse dimensions.
ABSENT, SPARSE, DENSE = 0, 1, 255


def flag_of(gradient: Tensor | None) -> int:
    if gradient is None:
        return ABSENT
    return SPARSE + gradient.sparse_dim() if gradient.is_sparse else DENSE


class Route(NamedTuple):
    """How a tensor travels."""

    name: str
    op: Op
    priority: int
    wire: Wire = EXACT

    def send(self, group: Group, tensor: Tensor) -> ops.Handle:
        """In place."""
        name, op, priority, wire = self
        if tensor.is_sparse:
            return ops.Handle(_sparse.allreduce(group, tensor, op, name, priority), tensor)
        transfer = _transfer.allreduce(group, tensor, tensor, op, name, priority, wire)
        return ops.Handle(transfer, tensor)


def send_flags(group: Group, tag: str, flags: list[int]) -> ops.Handle:
    route = Route(f"{len(flags)} flags, {tag}", Op.MAX, agreement.FIRST)
    return route.send(group, torch.tensor(flags, dtype=torch.uint8, device="cpu"))


@dataclass(eq=False)
class Flight:
    label: str
    route: Route
    handle: ops.Handle
    context: Any
    compression: Compressor
    gradient: Tensor
    # Reentrant checkpointing can add to a gradient that has left. That part travels separately.
    rest: "Flight | None" = None
    sparse_dim: int | None = None  # of a sparse gradient that travels as a dense one

    def is_ready(self) -> bool:
        return ops.poll(self.handle) and (self.rest is None or self.rest.is_ready())

    def land(self) -> Tensor:
        """Waits for the mean. Call it once."""
        mean = self.compression.decompress(ops.synchronize(self.handle), self.context)
        if mean is not self.gradient:
            self.gradient.data.copy_(mean)
        if self.rest:
            self.gradient.data.add_(self.rest.land())
        return self.gradient.to_sparse(self.sparse_dim) if self.sparse_dim else self.gradient


@dataclass(eq=False)
class Round:
    """Nothing in it may be waited for until ranks have agreed on its place."""

    place: Place
    flights: dict[Tensor, Flight | None]  # in the order of the flags
    flags: ops.Handle
    held: dict[Tensor, Tensor | None]  # the gradients that wait for the flags
    _has_flags: bool = False

    def is_ready(self, parameter: Tensor) -> bool:
        flight = self.flights[parameter]
        return ops.poll(self.flags) and (flight is None or flight.is_ready())

    def land(self, parameter: Tensor) -> Tensor | None:
        """Waits for the mean. None if no rank had a gradient."""
        if not self._has_flags:
            ops.synchronize(self.flags)  # the next round needs their name
            self._has_flags = True
        flight = self.flights.pop(parameter)
        return flight.land() if flight else None
