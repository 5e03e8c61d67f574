"""What gradsum.keras needs of its back end, for PyTorch."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

import gradsum.torch
from gradsum import _agreement, _membership, _process_sets
from gradsum._policy import Policy
from gradsum._reductions import Sum
from gradsum.torch import _json
from gradsum.torch._averaging import agreement, gradients
from gradsum.torch._averaging.parameters import owner_of

plugin = gradsum.torch
unconverted = torch.compiler.disable

_IS_WRAPPED = "_gradsum_is_wrapped"


class Averager:
    """From the second step on, gradients leave as backward() produces them."""

    awaits_broadcast = False  # the model is built before its first step, so none comes later

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._names: dict[Tensor, str] = {}
        self._held: dict[Tensor, str] = {}  # those whose hooks report to this optimizer
        self._local: set[Tensor] = set()
        self._gradients: gradients.Gradients | None = None
        self._totals: dict[Tensor, Tensor] = {}
        self._passes = 0

    def keep_local(self, variable: Any) -> None:
        self._local.add(variable.value)

    def apply(
        self,
        given: Sequence[Tensor | None],
        variables: Sequence[Any],
        update: Callable[[Sequence[Any]], Any],
        count_pass: Callable[[], Any],
    ) -> Any:
        """Calls `update` with averaged gradients, or `count_pass` if more passes are to come."""
        parameters = [variable.value for variable in variables]
        for parameter, gradient in zip(parameters, given, strict=True):
            setattr(parameter, _IS_WRAPPED, True)
            if gradient is not None and parameter in self._totals:
                self._totals[parameter] += gradient
            elif gradient is not None:
                self._totals[parameter] = gradient.clone() if self.policy.passes > 1 else gradient
        self._passes = (self._passes + 1) % self.policy.passes
        if self._passes:
            return count_pass()
        for parameter in parameters:
            parameter.grad = self._scaled(parameter, self._totals.pop(parameter, None))
        shared = [variable for variable in variables if variable.value not in self._local]
        averaging = self._follow(shared)
        averaging.equalize({variable.value: "" for variable in shared})
        result = update([parameter.grad for parameter in parameters])
        averaging.after_step()
        return result

    def _scaled(self, parameter: Tensor, total: Tensor | None) -> Tensor | None:
        divisor = self.policy.passes if self.policy.averages_passes else 1
        if parameter in self._local and self.policy.scales_local_gradients:
            divisor *= len(self.policy.process_set.ranks)
        return total if total is None or divisor == 1 else total / divisor

    def _follow(self, shared: Sequence[Any]) -> gradients.Gradients:
        held = self._held
        if self._gradients and (lost := [p for p in held if owner_of(p) is not self._gradients]):
            for parameter in lost:  # to another optimizer, from which they are taken back below
                del held[parameter]
            self._gradients.refresh()
        new = [variable for variable in shared if variable.value not in self._names]
        for variable in new:
            self._names[variable.value] = f"{len(self._names)}: {variable.path}"
        held.update((variable.value, self._names[variable.value]) for variable in shared)
        if not self._gradients:
            policy = self.policy
            _process_sets.check_added(policy.process_set)
            options = gradients.Policy(
                sums=policy.op == Sum, sparse_as_dense=policy.sparse_as_dense
            )
            if policy.process_set.process_set_id != 0:
                options["ranks"] = policy.process_set.given_ranks
            self._gradients = gradients.Gradients(
                lambda: [(name, p) for p, name in held.items()], policy.compression, policy=options
            )
            # Hooks may serve the next optimizer's first step, which a sum would spoil.
            self._gradients.enabled = policy.passes == 1 and policy.op != Sum
        for variable in new:
            # Ranks collect a replaced optimizer at different times, so its hooks must outlive it.
            weakref.finalize(variable, lambda _: None, self._gradients)
        self._gradients.refresh()
        return self._gradients


def allow_different_weights(variables: Iterable[Any]) -> None:
    listed: Iterable[Any] = [variables] if hasattr(variables, "assign") else variables
    agreement.allow_different_weights(variable.value for variable in listed)


def evaluate(collective: Callable[[Tensor], Tensor], value: Any) -> Any:
    return collective(torch.as_tensor(value).detach()).cpu().numpy()


def exchange(purpose: str, value: object) -> Sequence[Any]:
    return _json.allgather(_membership.current_group(), value)


def broadcast_variables(variables: Sequence[Any], root_rank: int) -> None:
    plugin.broadcast_parameters([variable.value for variable in variables], root_rank)


def watch(variables: Iterable[Any]) -> None:
    for variable in variables:
        setattr(variable.value, _IS_WRAPPED, False)


def is_wrapped(variable: Any) -> bool:
    """Whether a wrapper has had its gradient since watch()."""
    return getattr(variable.value, _IS_WRAPPED, False)


def compare(variables: Sequence[Any]) -> None:
    group = _membership.current_group()
    digests = agreement.weight_digests(variable.value for variable in variables)
    if differing := agreement.Comparison(group, digests).differing():
        names = [variable.path for variable in variables]
        cause = _agreement.describe_drift(differing, names.__getitem__, "gradsum.keras", None)
        _agreement.fail(group, cause)


def scale(variables: Sequence[Any], factor: float) -> None:
    for variable in variables:
        variable.assign(variable.value * factor)


def broadcast_global_variables(root: int) -> None:
    raise RuntimeError("PyTorch has no global variables; use broadcast_variables()")
