"""CrossBarrier's gradients: neither backward() nor step() waits, and whatever needs a result does.

Ranks compare the same things as for the other wrappers. But they only start each comparison, by
name, and look at its outcome before they use the gradients that came after it.
"""

import collections
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from gradsum._group import Group
from gradsum.torch import ops
from gradsum.torch._averaging import agreement, digest, guard
from gradsum.torch._averaging.gradients import Gradients
from gradsum.torch._averaging.parameters import NamedParameters
from gradsum.torch._averaging.place import ADVICE, CHANGED_STEP, PLAIN_STEP, STEP, Place, Stepped
from gradsum.torch._averaging.round import Round
from gradsum.torch.compression import Compressor

Groups = list[dict[str, Any]]

_NAMES = 16  # how many comparisons may be unfinished


class _Comparisons:
    """A group's unfinished ones. All its wrappers share them, so that ranks in different wrappers
    meet."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._names: Iterator[int] = itertools.cycle(range(_NAMES))
        self._open: collections.deque[tuple[agreement.Comparison, Callable[[list[int]], str]]]
        self._open = collections.deque()

    def start(self, subject: str, numbers: list[int], describe: Callable[[list[int]], str]) -> None:
        self.verify(_NAMES - 1)
        name = f"comparison {next(self._names)} of {subject}"
        self._open.append((agreement.Comparison(self._group, numbers, name), describe))

    def are_ready(self) -> bool:
        return all(comparison.transfer.wait(0) for comparison, _ in self._open)

    def verify(self, leaving: int = 0) -> None:
        while len(self._open) > leaving:
            comparison, describe = self._open[0]
            if differing := comparison.differing():
                agreement.fail(self._group, describe(differing))
            self._open.popleft()


_comparisons_of = functools.lru_cache(maxsize=1)(_Comparisons)


def _gradient_digests(parameters: Iterable[Tensor]) -> dict[Tensor, int]:
    holders = [p for p in parameters if p.grad is not None]
    return dict(zip(holders, digest.of_tensors(p.grad for p in holders), strict=True))


class LateGradients(Gradients):
    """`apply` takes a plain step with the given parameter groups."""

    def __init__(
        self,
        source: Callable[[], NamedParameters],
        compression: Compressor,
        passes: int,
        apply: Callable[[Groups], None],
    ) -> None:
        self._apply = apply
        self._comparisons: _Comparisons | None = None
        self._round: Round | None = None  # between backward() and step(), until it is needed
        self._landed: dict[Tensor, int] = {}  # the digests of what such a round brought
        # The updates still to make, each with its group's options as they were at step().
        self.owed: dict[Tensor, tuple[Round, dict[str, Any]]] = {}
        self._overdue: set[Tensor] = set()  # those that were still owed when this pass began
        super().__init__(source, compression, passes)

    def _compare(
        self, subject: str, numbers: list[int], describe: Callable[[list[int]], str]
    ) -> None:
        self._comparisons = _comparisons_of(ops.current_group())
        self._comparisons.start(subject, numbers, describe)

    def _announce(self, place: Place) -> None:
        cause = (
            f"rank {ops.rank()} was at {place.occasion} with {len(place.tensors)} tensors, but "
            f"another rank was elsewhere, or had other tensors or options. {ADVICE}"
        )
        self._compare("places", [digest.of_value(place)], lambda _: cause)

    def _verify(self) -> None:
        if self._comparisons:
            self._comparisons.verify()

    def start_over(self) -> None:
        for parameter in self.parameters.entries:
            guard.release(parameter)
        self._comparisons = self._round = None
        self._landed, self.owed, self._overdue = {}, {}, set()
        super().start_over()

    def finish_updates(self) -> None:
        self.update(self.owed)

    # ---- From backward() to step() ----

    def _begin_pass(self) -> None:
        self._overdue = set(self.owed)
        self._settle()
        super()._begin_pass()

    def after_accumulation(self, parameter: Tensor) -> None:
        if parameter in self._overdue:
            agreement.fail(
                ops.current_group(),
                f'"{self.parameters.entries[parameter].name}" was used before its update, by '
                "code outside Python; call the optimizer's synchronize() before that use",
            )
        super().after_accumulation(parameter)

    def _end_last_pass(self) -> None:
        round = self._launch()
        self._announce(round.place)
        if round.held:  # the other ranks may need those gradients before this one does
            self._verify()
            self._send_held(round)
        self._round = round
        for parameter in round.flights:
            guard.hold(parameter, lambda _: self._settle())
        # A view of a flat buffer can be reached through the buffer, which no guard sees.
        if any(each and each.gradient._base is not None for each in round.flights.values()):
            self._settle()

    def _take_round(self) -> Round | None:
        round, self._round = self._round, None
        for parameter in round.flights if round else ():
            guard.release(parameter)
        return round

    def _settle(self) -> None:
        """Waits for everything that has left."""
        self.update(self.owed)
        self._verify()
        if round := self._take_round():
            parameters = list(round.flights)
            with torch.inference_mode(False):
                self._land(round)
            self._landed = _gradient_digests(parameters)

    def finish_failed_pass(self) -> None:
        if self._flights:
            self._end_last_pass()
            self._settle()

    def synchronize(self) -> None:
        self._settle()
        holds_any = any(p.grad is not None for p in self.parameters.entries)
        if self._flights or (holds_any and not self.is_averaged):
            self._end_last_pass()
            self._settle()

    def equalize(self, stepped: Stepped) -> None:
        """Ranks meet by name first: one that waited for a name would not see a collective."""
        self.finish_failed_pass()
        self._announce(Place(PLAIN_STEP, self.tag, []))
        self._settle()
        super().equalize(stepped)

    # ---- From step() to the updates ----

    def step(self, groups: Groups, stepped: Stepped) -> None:
        self.update(self.owed)
        self.finish_failed_pass()
        if not self.is_averaged:
            self._settle()
            self._end_last_pass()
        round = self._take_round()
        self.refresh()
        is_changed = self._is_changed(round, set(stepped))
        self._announce(self._step_place(CHANGED_STEP if is_changed else STEP, stepped))
        viewed = list(filter(guard.has_views, round.flights if round else ()))
        if is_changed:
            self._verify()
            if round:
                self._land(round)
            self._apply(groups)  # behind the check that every optimizer gets
        else:
            self._start_weight_check()
            self._owe(round, groups)
        for parameter in stepped:
            parameter.grad = None
        self.is_averaged, self._passes_done = False, 0
        self.update(viewed)

    def _is_changed(self, round: Round | None, stepped: set[Tensor]) -> bool:
        """Whether the step has other gradients than the round brings. Reading changes nothing."""
        if round:
            sent = round.flights.keys()
            return not sent <= stepped or any(p.grad is not None for p in stepped - sent)
        return self._landed != _gradient_digests(stepped)

    def _start_weight_check(self) -> None:
        parameters, names = self.parameters.entries, [name for name, _ in self._named()]
        if self._schedule.advance(ops.current_group(), parameters):
            self._compare(
                f"{len(names)} weights",
                agreement.weight_digests(parameters),
                lambda differing: agreement.describe_drift(differing, names.__getitem__),
            )

    def _owe(self, round: Round | None, groups: Groups) -> None:
        if not round or not round.flights:
            self._verify()
            if round:
                self._land(round)  # no update would wait for its flags
            self._apply_unchecked(groups)
            return
        for group in groups:
            options = copy.deepcopy({k: v for k, v in group.items() if k != "params"})
            for parameter in filter(round.flights.__contains__, group["params"]):
                self.owed[parameter] = round, options
                guard.hold(parameter, lambda needed: self.update([needed]), guard.GRADIENT)

    def _apply_unchecked(self, groups: Groups) -> None:
        self.is_applying = True
        try:
            self._apply(groups)
        finally:
            self.is_applying = False

    def ready(self) -> list[Tensor]:
        """The parameters that update() would not wait for."""
        if self._comparisons and not self._comparisons.are_ready():
            return []
        return [p for p, (round, _) in self.owed.items() if round.is_ready(p)]

    def update(self, parameters: Iterable[Tensor]) -> None:
        due = [p for p in dict.fromkeys(parameters) if p in self.owed]
        if not due:
            return
        self._verify()
        groups: dict[int, dict[str, Any]] = {}
        accumulated = [p.grad for p in due]
        # The caller may be a forward pass under autocast or inference mode.
        with torch.inference_mode(False), torch.autocast(due[0].device.type, enabled=False):
            for parameter in due:
                round, options = self.owed[parameter]
                parameter.grad = round.land(parameter)
                del self.owed[parameter]
                guard.release(parameter)
                groups.setdefault(id(options), options | {"params": []})["params"].append(parameter)
            self._apply_unchecked(list(groups.values()))
        for parameter, gradient in zip(due, accumulated, strict=True):
            parameter.grad = gradient
