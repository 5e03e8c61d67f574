"""Finds out whether ranks agree, and ends the job where they do not."""

import contextlib
import hashlib
import weakref
from collections.abc import Callable, Sequence
from typing import NoReturn

from gradsum import _host
from gradsum._group import Group
from gradsum._library import Error

FIRST = 2**31 - 1  # as a priority

_BYTES_PER_STEP = 1 << 20
_LONGEST_PERIOD = 100

ANY = -(2**63), 2**63  # as a number to compare, it agrees with every other


def fail(group: Group, cause: str) -> NoReturn:
    """One rank's call is enough: the others raise the same cause."""
    group.job.leave(cause)
    with contextlib.suppress(Error):
        group.job.wait_until_left()
    raise Error(cause)


def digest_of(value: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7], "big")


class Comparison:
    """Numbers that are being compared among all ranks. With a name it is not in the order of the
    collectives. A rank that `abstains` has no say. A pair stands for the numbers from its first to
    its second, of which ranks must have one in common."""

    def __init__(
        self,
        group: Group,
        numbers: Sequence[int | tuple[int, int]],
        name: str | None = None,
        *,
        abstains: bool = False,
    ) -> None:
        ranges = (ANY if abstains else n if isinstance(n, tuple) else (n, n) for n in numbers)
        both = [bound for low, high in ranges for bound in (low, -high)]
        self.transfer, self._extremes = _host.start_maximum(group, both, name, FIRST)

    def differing(self) -> list[int]:
        """Waits, and returns the positions of the numbers that differ."""
        self.transfer.wait()
        pairs = zip(self._extremes[::2], self._extremes[1::2], strict=True)
        return [i for i, (highest, negated_lowest) in enumerate(pairs) if highest > -negated_lowest]


def describe_drift(
    differing: list[int], name_of: Callable[[int], str], module: str, broadcast: str | None
) -> str:
    """Without a `broadcast` to recommend, the cause is that no wrapper has their gradients."""
    others = f" and {len(differing) - 1} more" if len(differing) > 1 else ""
    remedy = f"Give every rank the same weights, as {broadcast} does, and the same optimizer state"
    if not broadcast:
        remedy = "Nothing averages their gradients. Wrap their optimizer in DistributedOptimizer"
    return (
        f'the weights of "{name_of(differing[0])}"{others} differ between ranks. {remedy}; or, if '
        f"they are meant to differ, call {module}.allow_different_weights()"
    )


class Schedule:
    """When to compare weights: at steps 1, 2, 4, 8 and so on, and once in as many steps as they
    have MiB, but at least once in 100. It starts again in a new job, which may have new ranks."""

    def __init__(self, first_step: int = 1) -> None:
        self._first_step = first_step
        self._steps: weakref.WeakKeyDictionary[Group, int] = weakref.WeakKeyDictionary()

    def count_step(self, group: Group, weight_bytes: int) -> bool:
        """Says whether a comparison is due."""
        self._steps[group] = step = self._steps.get(group, 0) + 1
        period = min(1 + weight_bytes // _BYTES_PER_STEP, _LONGEST_PERIOD)
        is_due = step.bit_count() == 1 or step % period == 0
        return is_due and group.size > 1 and step >= self._first_step
