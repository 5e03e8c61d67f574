"""Finds out whether ranks agree, and ends the job where they do not."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from gradsum._group import Group
from gradsum._library import Error, Op
from gradsum.torch import _backward, _transfer
from gradsum.torch._averaging import digest

FIRST = 2**31 - 1  # as a priority

_BYTES_PER_STEP = 1 << 20
_LONGEST_PERIOD = 100
_LOWEST = -(2**63)
_MAY_DIFFER = "_gradsum_may_differ"


def fail(group: Group, cause: str) -> NoReturn:
    """One rank's call is enough: the others raise the same cause."""
    group.job.leave(cause)
    with contextlib.suppress(Error):
        group.job.wait_until_left()
    raise Error(cause)


class Comparison:
    """Numbers that are being compared among all ranks. With a name it is not in the order of the
    collectives. A rank that `abstains` has no say."""

    def __init__(
        self,
        group: Group,
        numbers: Sequence[int],
        name: str | None = None,
        *,
        abstains: bool = False,
    ) -> None:
        rows = [[_LOWEST if abstains else sign * each for each in numbers] for sign in (1, -1)]
        self._extremes = both = torch.tensor(rows, dtype=torch.int64, device="cpu")
        self.transfer = _transfer.allreduce(group, both, both, Op.MAX, name, FIRST)

    def differing(self) -> list[int]:
        """Waits, and returns the positions of the numbers that differ."""
        _backward.wait(self.transfer)
        pairs = zip(*self._extremes.tolist(), strict=True)
        return [i for i, (highest, negated_lowest) in enumerate(pairs) if highest > -negated_lowest]


def allow_different_weights(parameters: Iterable[Tensor]) -> None:
    """Lets these parameters hold different values on different ranks. Their gradients are still
    averaged. Every rank names the same ones."""
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        setattr(parameter, _MAY_DIFFER, True)


def may_differ(parameter: Tensor) -> bool:
    return hasattr(parameter, _MAY_DIFFER)


def weight_digests(parameters: Iterable[Tensor]) -> list[int]:
    return digest.of_tensors(
        p if digest.is_readable(p) and not may_differ(p) else None for p in parameters
    )


def describe_drift(differing: list[int], name_of: Callable[[int], str]) -> str:
    others = f" and {len(differing) - 1} more" if len(differing) > 1 else ""
    return (
        f'the weights of "{name_of(differing[0])}"{others} differ between ranks. Give every rank '
        "the same weights, as broadcast_parameters() does, and the same optimizer state; or, if "
        "they are meant to differ, call gradsum.torch.allow_different_weights()"
    )


class WeightSchedule:
    """When to compare weights: at steps 1, 2, 4, 8 and so on, and once in as many steps as they
    have MiB, but at least once in 100. It starts again in a new job, which may have new ranks."""

    def __init__(self) -> None:
        self._steps: weakref.WeakKeyDictionary[Group, int] = weakref.WeakKeyDictionary()

    def advance(self, group: Group, parameters: Iterable[Tensor]) -> bool:
        """Counts a step, and says whether a comparison is due."""
        self._steps[group] = step = self._steps.get(group, 0) + 1
        size = sum(p.numel() * p.dtype.itemsize for p in parameters)
        period = min(1 + size // _BYTES_PER_STEP, _LONGEST_PERIOD)
        return group.size > 1 and (step.bit_count() == 1 or step % period == 0)
