"""Where a rank is when a wrapper communicates. Ranks go on only from the same place."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

BACKWARD = "the end of backward()"
STEP = "step()"
CHANGED_STEP = "step(), with gradients that were changed after backward()"
PLAIN_STEP = "a step() that waits for its gradients"
DISCARD = "the dropping of a failed backward()'s gradients"
JOIN = "join()"

AGAIN = " again"  # ends the label of what a pass has added to a gradient in flight

ADVICE = "Ranks must make the same calls, freeze the same parameters and use the same options"


class Place(NamedTuple):
    occasion: str
    tag: str  # the wrapper's
    tensors: list[str]


# The parameters that an optimizer is about to update, each with its group's options in words.
Stepped = Mapping[Tensor, str]


def stepped_by(optimizer: Optimizer) -> Stepped:
    known = getattr(optimizer, "defaults", ())
    stepped: dict[Tensor, str] = {}
    for group in optimizer.param_groups:
        numbers = {name: _numbers(value) for name, value in group.items() if name in known}
        words = " ".join(f"{name}={value}" for name, value in sorted(numbers.items()) if value)
        stepped |= dict.fromkeys(group["params"], words)
    return stepped


def _numbers(option: object) -> str:
    if isinstance(option, tuple | list):
        return ",".join(map(_numbers, option))
    is_number = isinstance(option, Real) and not isinstance(option, bool)
    is_scalar = isinstance(option, Tensor) and option.numel() == 1
    return str(float(option)) if is_number or is_scalar else ""  # type: ignore[arg-type]


def describe_difference(places: Sequence[Place]) -> str:
    """`places` holds each rank's."""
    (one, first), *others = (pair for pair in enumerate(places) if pair[1].occasion != JOIN)
    rank, other = next((rank, place) for rank, place in others if place != first)
    if first.occasion != other.occasion:
        found = f"rank {one} is at {first.occasion}, but rank {rank} at {other.occasion}"
    elif odd := sorted(set(first.tensors) ^ set(other.tensors)):
        has, lacks = (one, rank) if odd[0] in first.tensors else (rank, one)
        found = f"at {first.occasion}, rank {has} has {odd[0]}, but rank {lacks} has not"
    else:
        found = f"at {first.occasion}, ranks {one} and {rank} are in different copies of a wrapper"
    return f"{found}. {ADVICE}"
