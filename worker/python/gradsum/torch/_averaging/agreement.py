"""Whether ranks agree, for PyTorch's parameters."""

from collections.abc import Callable, Iterable

from torch import Tensor

from gradsum import _agreement
from gradsum._agreement import FIRST as FIRST
from gradsum._agreement import fail as fail
from gradsum._group import Group
from gradsum.torch import _backward
from gradsum.torch._averaging import digest

_MAY_DIFFER = "_gradsum_may_differ"


class Comparison(_agreement.Comparison):
    def differing(self) -> list[int]:
        _backward.wait(self.transfer)
        return super().differing()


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
    return _agreement.describe_drift(differing, name_of, "gradsum.torch", "broadcast_parameters()")


class WeightSchedule(_agreement.Schedule):
    def advance(self, group: Group, parameters: Iterable[Tensor]) -> bool:
        """Counts a step, and says whether a comparison is due."""
        return self.count_step(group, sum(p.numel() * p.dtype.itemsize for p in parameters))
