"""Narrower types for gradients on their way through the network."""

from collections import Counter
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from gradsum._group import Group
from gradsum._library import WIRES
from gradsum.torch import _feedback

_COLLECTIVES_PER_STEP = 4099  # a prime, so that counts do not repeat soon after they wrap around


class Compressor(Protocol):
    """What compress() returns is summed element by element, and then given to decompress()."""

    def compress(self, tensor: Tensor, /) -> tuple[Tensor, Any]: ...

    def decompress(self, tensor: Tensor, context: Any, /) -> Tensor: ...


class _Cast:
    def __init__(self, dtype: torch.dtype | None) -> None:
        self._dtype = dtype

    def compress(self, tensor: Tensor) -> tuple[Tensor, torch.dtype]:
        narrows = self._dtype is not None and tensor.is_floating_point()
        return tensor.to(self._dtype) if narrows else tensor, tensor.dtype

    def decompress(self, tensor: Tensor, context: torch.dtype) -> Tensor:
        return tensor.to(context)


class Wire:
    """A format in which the library sends sums and means of float32: "exact", "bf16", "fp16",
    "int8", "onebit" or "topk". Anything else travels exactly. It also serves as a `compression`.

    The last two are for gradients. They keep what each tensor has yet to send, which every rank
    should save with state_dict().

    int8's random rounding follows how often a tensor has been sent. To repeat a run after resuming
    it, give a `step` that returns the number of the training step, the same on every rank.
    """

    residuals: _feedback.Residuals | None = None  # for a format with error feedback

    def __init__(self, name: str, step: Callable[[], int] | None = None) -> None:
        if name not in WIRES:
            raise ValueError(f"a wire format is one of {', '.join(WIRES)}, not {name!r}")
        if step is not None and not callable(step):
            raise TypeError(f"step must be a function that returns the step's number, not {step!r}")
        self.name = name
        self._step = step
        self._latest_step: int | None = None
        self._collectives: Counter[int] = Counter()  # of that step, by the id of their group
        if any(_feedback.counts_of(name, 0)):
            self.residuals = _feedback.Residuals(name)

    def state_dict(self) -> dict[str, Any]:
        """This rank's residuals."""
        return self.residuals.state_dict() if self.residuals else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Every rank loads the state of the same step: its own, or else that of another rank."""
        if self.residuals:
            self.residuals.load_state_dict(state)

    def check_needs_no_name(self, user: str) -> None:
        if self.residuals:
            raise ValueError(
                f"{self.name} keeps a residual for each tensor, which {user} cannot tell apart; "
                "give it to a wrapper, to the DDP hook, or to a push_pull that has a name"
            )

    def next_use_count(self, group: Group, *, is_named: bool) -> int:
        """For gradsum_options. Collectives have no name to tell them apart, so they are counted:
        for each group, since its ranks may differ in which other groups they are in."""
        if self._step is None:
            return 0
        step = int(self._step())
        if step != self._latest_step:
            self._latest_step, self._collectives = step, Counter()
        self._collectives[group.id] += not is_named
        count = step * _COLLECTIVES_PER_STEP + (0 if is_named else self._collectives[group.id])
        return count % (2**32 - 1) + 1

    def compress(self, tensor: Tensor) -> tuple[Tensor, None]:
        return tensor, None

    def decompress(self, tensor: Tensor, context: None) -> Tensor:
        return tensor


EXACT = Wire("exact")


def wire_of(compression: Compressor) -> Wire:
    return compression if isinstance(compression, Wire) else EXACT


class Compression:
    none: Compressor = _Cast(None)
    fp16: Compressor = _Cast(torch.float16)
    bf16: Compressor = _Cast(torch.bfloat16)
    int8: Compressor = Wire("int8")
