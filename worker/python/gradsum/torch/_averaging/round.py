"""Gradients on their way.

A round sends every trainable parameter once. A rank without a gradient sends zeros, and a small
tensor of flags tells whether any rank had one: if none did, the gradient stays None.
"""

import functools
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradsum.torch import ops
from gradsum.torch._averaging.place import Place
from gradsum.torch.compression import Compressor


@dataclass(eq=False)
class Flight:
    label: str
    handle: ops.Handle
    context: Any
    compression: Compressor
    gradient: Tensor
    # Reentrant checkpointing can add to a gradient that has left. That part travels separately.
    rest: "Flight | None" = None

    def is_ready(self) -> bool:
        return ops.poll(self.handle) and (self.rest is None or self.rest.is_ready())

    def land(self) -> Tensor:
        """Waits for the mean. Call it once."""
        mean = self.compression.decompress(ops.synchronize(self.handle), self.context)
        if mean is not self.gradient:
            self.gradient.data.copy_(mean)
        if self.rest:
            self.gradient.data.add_(self.rest.land())
        return self.gradient


@dataclass(eq=False)
class Round:
    """Nothing in it may be waited for until ranks have agreed on its place."""

    place: Place
    flights: dict[Tensor, Flight]
    flags: ops.Handle
    doubts: dict[Tensor, int]  # where this rank sent zeros: the position of the parameter's flag

    def is_ready(self, parameter: Tensor) -> bool:
        return ops.poll(self.flags) and self.flights[parameter].is_ready()

    @functools.cached_property
    def _landed_flags(self) -> Tensor:
        return ops.synchronize(self.flags)

    def land(self, parameter: Tensor) -> Tensor | None:
        """Waits for the mean. None if no rank had a gradient."""
        flags, mean = self._landed_flags, self.flights.pop(parameter).land()
        return mean if parameter not in self.doubts or flags[self.doubts[parameter]] else None
