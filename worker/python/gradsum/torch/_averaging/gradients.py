"""Averages a wrapper's gradients, each starting as soon as backward() has produced it."""

import collections
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import NoReturn, TypedDict

import torch
from torch import Tensor

from gradsum import _regrouping
from gradsum._group import Group
from gradsum._library import Op
from gradsum.torch import _backward, _sparse, ops, process_sets
from gradsum.torch._averaging import absence, agreement, digest
from gradsum.torch._averaging.parameters import NamedParameters, Parameters, no_parameters
from gradsum.torch._averaging.place import (
    AGAIN,
    BACKWARD,
    DISCARD,
    STEP,
    Place,
    Stepped,
    describe_difference,
)
from gradsum.torch._averaging.round import (
    ABSENT,
    DENSE,
    SPARSE,
    Flight,
    Round,
    Route,
    flag_of,
    send_flags,
)
from gradsum.torch.compression import Compression, Compressor, wire_of

# For each gradient in flight, what the pass has left in `.grad`, and at which version.
Left = dict[Tensor, tuple[Tensor | None, int]]

# How many wrappers of each description have been made since init(). Models may well share their
# names. Earlier jobs do not count: a failure finds ranks at different places, and ranks may be new.
_namesakes: weakref.WeakKeyDictionary[Group, collections.Counter[int]] = weakref.WeakKeyDictionary()
_namesakes_outside_jobs: collections.Counter[int] = collections.Counter()
by_tag: weakref.WeakValueDictionary[str, "Gradients"] = weakref.WeakValueDictionary()
alive: weakref.WeakSet["Gradients"] = weakref.WeakSet()


def namesakes() -> collections.Counter[int]:
    if not ops.is_initialized():
        return _namesakes_outside_jobs
    return _namesakes.setdefault(ops.current_group(), collections.Counter())


def _start_over(_: Group) -> None:
    for wrapper in list(alive):
        wrapper.start_over()


_regrouping.listeners.append(_start_over)


class Policy(TypedDict, total=False):
    """Horovod's options. Pickles hold it."""

    sums: bool  # in place of averaging
    sparse_as_dense: bool
    ranks: Sequence[int]  # those that take part, unless all do


def _is_part(tensor: Tensor) -> bool:
    """The parts of a flat buffer, or of the gradient of a cat(), count their versions together."""
    return not tensor.is_sparse and tensor.nbytes < tensor.untyped_storage().nbytes()


class Gradients:
    """Gradients are averaged by the time that the last backward() of a step returns.

    `source` lists the wrapper's parameters. It is asked again for every pass and every step.
    """

    def __init__(
        self,
        source: Callable[[], NamedParameters],
        compression: Compressor,
        passes: int = 1,
        policy: Policy | None = None,
        *,
        is_copy: bool = False,
    ) -> None:
        self.set_passes(passes)
        self._is_idle = source is no_parameters
        self._policy = policy or {}
        self._op = Op.SUM if self._policy.get("sums") else Op.MEAN
        self._present: Sequence[int] | None = None  # at the latest meeting, if some were in join()
        self.enabled = True
        self.is_averaged = False
        self._compression = compression
        self._priorities: dict[str, int] = {}
        self._schedule = agreement.WeightSchedule()
        self._stepped_in: weakref.WeakSet[Group] = weakref.WeakSet()
        self.is_applying = False  # an optimizer is being given gradients that need no check
        self._passes_done = 0
        self._held_values = False  # whether the latest of those passes left more than zeros
        self._unsent: set[Tensor] = set()  # what has been trainable in them
        self._has_accumulated = False
        self._shares = 0  # into how many the running pass has cut the sums that it found
        # The running pass's callback, which autograd drops if the pass fails.
        self._pass_end: weakref.ref[Callable[[], None]] | None = None
        self._flights: dict[Tensor, Flight] = {}
        self._left: Left = {}
        self.parameters = Parameters(self, source)
        self.refresh()
        shapes = [(name, p.shape) for name, p in self._named()]
        self._description = digest.of_value((shapes, self._policy.get("ranks")))
        if not is_copy:
            _ = self.tag
        alive.add(self)

    @functools.cached_property
    def tag(self) -> str:
        """A copy takes its number once it trains, so that one rank alone may keep a copy."""
        counts = namesakes()
        counts[self._description] += 1
        tag = f"gradients {self._description % 2**32:08x}.{counts[self._description]}"
        # Earlier jobs' wrappers make way, each whether or not the others have been collected.
        known = dict(by_tag)
        for earlier in [by_tag.pop(each) for each in known if each.rstrip("'") == tag]:
            earlier.tag += "'"
            by_tag[earlier.tag] = earlier
        by_tag[tag] = self
        absence.is_expected |= "ranks" not in self._policy and not self._is_idle
        return tag

    @property
    def options(self) -> tuple[Compressor, int, Policy]:
        """The constructor's arguments after `source`."""
        return self._compression, self._passes, self._policy

    @property
    def group(self) -> Group:
        return process_sets.subgroup(self._policy.get("ranks"))

    @property
    def peers(self) -> Group:
        """The ranks of the group that take steps, unlike those in join()."""
        return process_sets.subgroup(self._present) if self._present else self.group

    def set_passes(self, passes: int) -> None:
        if passes < 1:
            raise ValueError(f"backward_passes_per_step must be at least 1, not {passes}")
        self._passes = passes

    def refresh(self) -> None:
        if not self._flights:
            self.parameters.refresh()

    def _named(self) -> list[tuple[str, Tensor]]:
        return [(entry.name, p) for p, entry in self.parameters.entries.items()]

    def start_over(self) -> None:
        """The job has regrouped. What was in flight is undefined, and a newcomer has no history."""
        self._flights, self._left, self._unsent = {}, {}, set()
        self._present = self._pass_end = None
        self._passes_done, self.is_averaged = 0, False
        for parameter in self.parameters.entries:
            parameter.grad = None

    def finish_updates(self) -> None:
        """Makes those of the steps so far that were put off."""

    # ---- A backward pass ----

    def before_accumulation(self, parameter: Tensor) -> None:
        if self._pass_end is None or self._pass_end() is None:
            self._begin_pass()
            end_pass = self._end_pass
            self._pass_end = weakref.ref(end_pass)
            _backward.at_outermost_end(end_pass)
        if parameter in self._flights and parameter.grad is self._flights[parameter].gradient:
            parameter.grad, self._left[parameter] = None, (None, 0)

    def after_accumulation(self, parameter: Tensor) -> None:
        if parameter.grad is None or parameter not in self.parameters.entries:
            return
        self.is_averaged, self._has_accumulated = False, True
        if not self.enabled or self._passes_done + 1 < self._passes:
            return
        if parameter not in self._flights:
            if parameter.grad.is_sparse:
                return
            self._flights[parameter] = self._send(parameter, parameter.grad)
        self._left[parameter] = parameter.grad, parameter.grad._version

    def _begin_pass(self) -> None:
        self._drop_failed_pass()
        self.refresh()
        self._has_accumulated = False
        if self._passes > 1 and self._passes_done and self._were_cleared():
            self._passes_done = 0
        # A pass may add to a sum that every rank holds, which must not count once for each.
        self._shares = self.peers.size if self._op == Op.SUM and self.is_averaged else 0
        if self._shares:
            self._scale(1 / self._shares)
            self.is_averaged = False

    def _scale(self, factor: float) -> None:
        for parameter in self.parameters.entries:
            if parameter.grad is not None:
                parameter.grad.detach().mul_(factor)

    def _were_cleared(self) -> bool:
        """The gradients themselves show it, whichever zero_grad() was called."""
        if self._held_values:
            return not self._holds_values()
        return all(p.grad is None for p in self.parameters.entries)

    def _holds_values(self) -> bool:
        return any(p.grad is not None and p.grad.any() for p in self.parameters.entries)

    def _end_pass(self) -> None:
        self._pass_end = None
        if not self._has_accumulated:
            if self._shares:
                self._scale(self._shares)
                self.is_averaged = True
            return
        if not self._flights:
            self._unsent.update(p for p in self.parameters.entries if p.requires_grad)
        if not self.enabled:
            return
        self._passes_done += 1
        self._held_values = self._passes > 1 and (bool(self._flights) or self._holds_values())
        if self._passes_done >= self._passes:
            sent = self._left.items()
            self._end_last_pass()
            # PyTorch's DDP would end the pass by writing what it has read of gradients in flight.
            left: Left = {p: (each, each._version) for p, (each, _) in sent if each is not None}
            _backward.at_end(functools.partial(self._check_unwritten, left))

    def _end_last_pass(self) -> None:
        self.synchronize()

    def finish_failed_pass(self) -> None:
        """Gradients that left in a backward() that raised must return before they are used."""
        if self._flights:
            self.synchronize()

    def _drop_failed_pass(self) -> None:
        """Before another pass. Gradients that are still in place may have been zeroed through
        `.data`, which nothing shows and which their return would undo."""
        if self._flights and self._has_failed() and not self._were_dropped():
            agreement.fail(
                ops.current_group(),
                "an earlier backward() raised after some of its gradients had left. Before the "
                "next pass, call zero_grad() to drop them or the wrapper's synchronize() to keep "
                "them",
            )
        self.finish_failed_pass()

    def _has_failed(self) -> bool:
        return self._pass_end is not None and self._pass_end() is None

    # ---- A round ----

    def _send(
        self,
        parameter: Tensor,
        gradient: Tensor | None,
        part: str = "",
        flag: int = DENSE,
        among: Group | None = None,
    ) -> Flight:
        """`flag` is the ranks' highest. Gradients that step() equalizes `among` some ranks are
        averaged, whatever the policy."""
        label = self.parameters.entries[parameter].label + part
        group, op = (among, Op.MEAN) if among else (self.group, self._op)
        name = f"{label}, {self.tag}" + ("" if op == self._op else ", mean")
        # What backward() reaches last, the next forward pass needs first.
        rank = 0 if gradient is None else len(self._priorities) + 1
        priority = self._priorities.setdefault(label, rank)
        sparse_dim = None if flag == DENSE else flag - SPARSE
        compression = self._compression
        if sparse_dim is not None and not self._policy.get("sparse_as_dense"):
            gradient = _sparse.zeros(parameter, sparse_dim) if gradient is None else gradient
            compression, sparse_dim = Compression.none, None
        elif gradient is None:
            gradient = torch.zeros_like(parameter)
        elif gradient.is_sparse:
            gradient = gradient.to_dense()
        sent, context = compression.compress(gradient)
        route = Route(name, op, priority, wire_of(compression))
        handle = route.send(group, sent)
        return Flight(label, route, handle, context, compression, gradient, sparse_dim=sparse_dim)

    def _were_dropped(self) -> bool:
        """Whether a failed pass's gradients were set to None or replaced. Any other change to a
        gradient in flight is a race."""
        self._check_unwritten(self._left)
        replaced = [p for p, (left, _) in self._left.items() if p.grad is not left]
        if replaced and not self._has_failed():
            self._fail_for_race(replaced[0])
        return bool(replaced)

    def _check_unwritten(self, gradients: Left) -> None:
        for parameter, (left, version) in gradients.items():
            if left is not None and left._version != version and not _is_part(left):
                self._fail_for_race(parameter)

    def _fail_for_race(self, parameter: Tensor) -> NoReturn:
        agreement.fail(
            ops.current_group(),
            f'the gradient of "{self.parameters.entries[parameter].name}" was changed while it was '
            "being averaged. Change gradients once backward() has returned; if it has raised, call "
            "the wrapper's synchronize() first. Do not use PyTorch's DDP on the same parameters",
        )

    def _launch(self) -> Round:
        """Sends what has not left yet. It waits for nothing."""
        self.refresh()
        occasion = DISCARD if self._were_dropped() else BACKWARD
        flights: dict[Tensor, Flight | None] = {}
        held: dict[Tensor, Tensor | None] = {}
        labels: list[str] = []
        for parameter, entry in self.parameters.entries.items():
            gradient = parameter.grad if occasion == BACKWARD else None
            if flight := self._flights.get(parameter):
                if gradient is not None and gradient is not flight.gradient:
                    flight.rest = self._send(parameter, gradient, AGAIN)
            elif not parameter.requires_grad and parameter not in self._unsent:
                continue
            elif flag_of(gradient) == DENSE:
                flight = self._send(parameter, gradient)
            else:
                held[parameter] = gradient
            flights[parameter] = flight
            labels += [entry.label, flight.rest.label] if flight and flight.rest else [entry.label]
        self._flights, self._left, self._unsent = {}, {}, set()
        self.is_averaged = occasion == BACKWARD
        return self._send_flags(self.group, Place(occasion, self.tag, labels), flights, held)

    def _send_flags(
        self,
        group: Group,
        place: Place,
        flights: dict[Tensor, Flight | None],
        held: dict[Tensor, Tensor | None],
    ) -> Round:
        own = [flag_of(held[p]) if p in held else DENSE for p in flights]
        return Round(place, flights, send_flags(group, self.tag, own), held)

    def _send_held(self, round: Round, among: Group | None = None) -> None:
        """Waits for the flags."""
        flags = ops.synchronize(round.flags)
        if round.held:
            for parameter, flag in zip(list(round.flights), flags.tolist(), strict=True):
                if parameter in round.held and flag != ABSENT:
                    gradient = round.held[parameter]
                    round.flights[parameter] = self._send(parameter, gradient, "", flag, among)
            round.held = {}

    def _land(self, round: Round) -> None:
        self._send_held(round)
        for parameter in list(round.flights):
            mean = round.land(parameter)
            if round.place.occasion != DISCARD:
                parameter.grad = mean

    def synchronize(self) -> None:
        if self._is_idle or (self.is_averaged and not self._flights):
            return
        round = self._launch()
        self._meet(round.place)
        if self._present:
            self._send_held(round)
            absence.tell(
                self.group, round.flights.values(), is_first=ops.rank() == self._present[0]
            )
        self._land(round)

    def _meet(self, place: Place, contents: Callable[[], int] = lambda: 0) -> bool:
        """Returns when all ranks are at `place`, and says whether their `contents` are equal."""
        group, self._present = self.group, None
        while group.size > 1:
            places, is_equal = absence.meet(group, place, contents())
            if not places:
                return is_equal
            self._present = absence.those_present(group, places)
            if self._present:
                absence.show_progress(group)
                return False
            self._catch_up(group, place, places)
        return True

    def _catch_up(self, group: Group, own: Place, places: list[Place]) -> None:
        """A rank whose backward() did not reach a wrapper joins the others' round from here."""
        awaited = min((each for each in places if each.occasion == BACKWARD), default=None)
        if awaited == own:
            return
        wrapper = by_tag.get(awaited.tag) if awaited else None
        if not wrapper or wrapper.is_averaged or (wrapper is self and own.occasion != STEP):
            agreement.fail(group, describe_difference(places))
        wrapper.synchronize()

    # ---- An optimizer's step ----

    def _step_place(self, occasion: str, stepped: Stepped) -> Place:
        def describe(parameter: Tensor, label: str) -> str:
            if parameter not in stepped:
                return label
            options = "" if agreement.may_differ(parameter) else stepped[parameter]
            return f"{label} in an optimizer ({options})"

        entries = self.parameters.entries.items()
        return Place(occasion, self.tag, [describe(p, entry.label) for p, entry in entries])

    def equalize(self, stepped: Stepped) -> None:
        """Averages those gradients of `stepped` that differ between ranks."""
        self.finish_failed_pass()
        if self._op == Op.SUM:
            self.synchronize()
        self._passes_done = 0
        self._stepped_in.add(self.group)
        parameters = [p for p in self.parameters.entries if p in stepped]
        place = self._step_place(STEP, stepped)
        if not self._meet(place, lambda: digest.of_all([p.grad for p in parameters])):
            peers, digests = self.peers, digest.of_tensors(p.grad for p in parameters)
            differing = [parameters[i] for i in agreement.Comparison(peers, digests).differing()]
            held = {p: p.grad for p in differing}
            round = self._send_flags(peers, place, dict.fromkeys(differing), held)
            self._send_held(round, peers)
            for parameter in differing:
                parameter.grad = round.land(parameter)
        self._unsent.difference_update(parameters)

    def after_step(self) -> None:
        self.is_averaged = False
        self._check_weights()

    def _check_weights(self) -> None:
        group = self.peers
        if self._schedule.advance(group, self.parameters.entries):
            named, digests = self._named(), agreement.weight_digests(self.parameters.entries)
            if differing := agreement.Comparison(group, digests).differing():
                agreement.fail(group, agreement.describe_drift(differing, lambda i: named[i][0]))


class ModelGradients(Gradients):
    """A model may be updated without an optimizer. Its passes then count as steps, but for the
    first, in which a rank may have moved its weights for a moment, as SAM does."""

    _has_landed = False
    _weights_seen: list[int] | None = None

    def start_over(self) -> None:
        super().start_over()
        self._has_landed, self._weights_seen = False, None
        self._stepped_in.clear()

    def _land(self, round: Round) -> None:
        super()._land(round)
        if self._has_landed and ops.current_group() not in self._stepped_in:
            self._check_weights()
        self._has_landed = True

    def _end_pass(self) -> None:
        super()._end_pass()
        if not self._has_accumulated and not self._has_landed and not self._stepped_in:
            self._follow_own_gradients()

    def _follow_own_gradients(self) -> None:
        """One rank alone may call autograd.grad(), unless the weights move by it."""
        weights = agreement.weight_digests(self.parameters.entries)
        earlier, self._weights_seen = self._weights_seen, weights
        if earlier not in (None, weights) and ops.is_initialized():
            self._check_weights()
