"""Gradients on their way, as eager tensors.

A dense gradient leaves by its name as soon as it is given. When a rank has given all, it tells the
others which it has. Ranks whose lists differ find out there, and so does a rank that must send
zeros, or a dense form of its slices, because another rank had a dense gradient.
"""

import collections
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from gradsum import _agreement, _host, _interrupts
from gradsum._group import Group
from gradsum._library import Error, Op
from gradsum._negotiation import Offer, Started, Waitable
from gradsum._policy import Policy
from gradsum.tensorflow import _graph, _negotiation, _transfer
from gradsum.tensorflow._averaging.weights import Notes
from gradsum.tensorflow.compression import Format, wire_of

KIND = "gradients"

# The forms of a gradient. Where ranks differ, the one that sorts last wins.
ABSENT, SPARSE, DENSE = "012"

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices | None


def form_of(gradient: Gradient) -> str:
    if gradient is None:
        return ABSENT
    return SPARSE if isinstance(gradient, tf.IndexedSlices) else DENSE


class Slot(NamedTuple):
    """A variable, as ranks must agree on it. It travels as JSON."""

    name: str
    dtype: str
    shape: list[int]

    def __str__(self) -> str:
        return f"{self.name} ({self.dtype}{self.shape})"


class Outcome(NamedTuple):
    gradients: list[Gradient]
    is_last_pass: Any  # of those of a step. Earlier passes give the sums so far.
    compares_weights: Any


@dataclass
class Accumulation:
    passes: int = 0
    totals: dict[int, tf.Tensor] = field(default_factory=dict)


@dataclass
class _Traffic:
    """That of one list of variables. It outlives a trace, and a step that has raised."""

    flights: dict[int, Started] = field(default_factory=dict)
    abandoned: list[int] = field(default_factory=list)
    priorities: dict[int, int] = field(default_factory=dict)  # a name keeps its first


_traffic: weakref.WeakKeyDictionary[Group, dict[str, _Traffic]] = weakref.WeakKeyDictionary()


class _Report(NamedTuple):
    """What a rank tells the others. It travels as JSON."""

    rank: int
    digest: int
    forms: str
    rows: list[int]  # of each sparse gradient
    compares_weights: bool


@dataclass
class Round:
    """The nodes of one place in a graph share it. In eager mode it is used once."""

    policy: Policy
    tag: str
    slots: list[Slot]
    devices: list[str]  # for the gradients that this rank lacks
    group_of: Callable[[], Group | None]  # None if this rank sums with nobody
    accumulation: Accumulation = field(default_factory=Accumulation)
    is_comparison_due: Callable[[Group], bool] = lambda _: False
    notes: Sequence[Notes] = ()  # on the variables
    fixed_forms: str | None = None  # those that a graph has outputs for
    priorities: dict[int, int] = field(default_factory=dict)
    _alone: _Traffic = field(default_factory=_Traffic)

    def _traffic_in(self, group: Group | None) -> _Traffic:
        if group is None:
            return self._alone
        return _traffic.setdefault(group, collections.defaultdict(_Traffic))[self.tag]

    @property
    def _is_last_pass(self) -> bool:
        return self.accumulation.passes + 1 >= self.policy.passes

    # ---- During the backward pass ----

    def give(self, positions: Sequence[int], gradients: Sequence[tf.Tensor]) -> None:
        """Dense ones."""
        group, totals = self.group_of(), self.accumulation.totals
        for i, gradient in zip(positions, gradients, strict=True):
            if i in totals:
                gradient += totals.pop(i)
            if self._is_last_pass:
                self._send(group, i, gradient)
            else:
                totals[i] = gradient

    def _send(self, group: Group | None, i: int, gradient: tf.Tensor) -> None:
        policy, traffic = self.policy, self._traffic_in(group)
        if policy.averages_passes and policy.passes > 1:
            gradient /= policy.passes
        if group is None:
            traffic.flights[i] = Started(finish=lambda: gradient)
            return
        if earlier := traffic.flights.pop(i, None):
            traffic.abandoned.append(i)
            for transfer in earlier.transfers:
                _interrupts.interruptibly(transfer.wait)
        self.slots[i] = slot = self.slots[i]._replace(shape=gradient.shape.as_list())
        sent, context = policy.compression.compress(gradient)
        dtype, shape, device = _negotiation.describe(sent)
        name = f"{slot.name} ({dtype}{shape} on {device}), {self.tag}"
        priority = traffic.priorities.setdefault(i, self.priorities.get(i, -i))
        route = name, priority, wire_of(policy.compression)
        transfers, finish = _transfer.allreduce(group, sent, Op[policy.op.name], *route)
        traffic.flights[i] = Started(
            transfers, lambda: policy.compression.decompress(finish(), context)
        )

    # ---- At its end ----

    def conclude(self, name: str | None, sparse: dict[int, tf.IndexedSlices]) -> _graph.Pending:
        """The outputs are an Outcome."""
        group, totals = self.group_of(), self.accumulation.totals
        for each in self.notes:
            each.is_averaged = True
        if not self._is_last_pass:
            self.accumulation.passes += 1
            return _ended([totals.get(i) for i in range(len(self.slots))], is_last_pass=False)
        self.give(left := list(totals), [tf.zeros_like(totals[i]) for i in left])
        self.accumulation.passes, traffic = 0, self._traffic_in(group)
        flights, abandoned = traffic.flights, sorted(traffic.abandoned)
        forms = "".join(
            DENSE if i in flights else form_of(sparse.get(i)) for i in range(len(self.slots))
        )
        self._check_outputs(forms, "in an earlier pass of this step")
        if group is None:
            own = sparse | {i: flights.pop(i).finish() for i in list(flights)}
            return _ended([own.get(i) for i in range(len(self.slots))], is_last_pass=True)

        traffic.abandoned = []
        digest = _agreement.digest_of((self.tag, self.slots, abandoned))
        rows = [len(sparse[i].indices) for i in sorted(sparse)]
        report = _Report(group.rank, digest, forms, rows, self.is_comparison_due(group))

        def start(among: Group, details: list[Any]) -> Started:
            reports = [_Report(*each) for each in details]
            if len(reports) < among.size or any(each.digest != digest for each in reports):
                _exchange_lists(among, self._describe(report, abandoned))
            return self._complete(group, among, reports, sparse)

        offer = Offer(KIND, detail=report, allows_join=True)
        operation, outputs = _negotiation.submit(group, name, offer, start)
        return _graph.Pending(_Fatal(group, operation), outputs)

    def _describe(self, report: _Report, abandoned: list[int]) -> dict[str, Any]:
        compression = self.policy.compression
        wire = compression.name if isinstance(compression, Format) else None
        options = {"op": self.policy.op.name, "compression": wire, "passes": self.policy.passes}
        return {
            "slots": self.slots,
            "options": options,
            "abandoned": [self.slots[i].name for i in abandoned],
            "tag": self.tag,
            "devices": [_negotiation.device_type(each) for each in self.devices],
            "report": report,
        }

    def _check_outputs(self, forms: str, where: str) -> None:
        for slot, own, form in zip(self.slots, self.fixed_forms or forms, forms, strict=True):
            if own == ABSENT != form:
                raise Error(
                    f'the gradient of "{slot.name}" is None in this rank\'s graph, but not '
                    f"{where}. Give the tape unconnected_gradients=tf.UnconnectedGradients.ZERO, "
                    "or put zeros in its place"
                )
            if own != form:
                raise Error(
                    f'the gradient of "{slot.name}" is sparse in this rank\'s graph, but dense '
                    f"{where}. Give the wrapper sparse_as_dense=True"
                )

    def _complete(
        self, group: Group, among: Group, reports: list[_Report], sparse: dict[int, Any]
    ) -> Started:
        """It runs in the same order on every rank, so it may start collectives `among` them."""
        forms = "".join(map(max, zip(*(each.forms for each in reports), strict=True)))
        self._check_outputs(forms, "on another rank")
        for notes in self.notes if SPARSE in forms else ():
            notes.has_met_slices = True
        rows: dict[int, list[int]] = collections.defaultdict(lambda: [0] * among.size)
        for report in reports:
            positions = (i for i, form in enumerate(report.forms) if form == SPARSE)
            for i, count in zip(positions, report.rows, strict=True):
                rows[i][report.rank] = count

        flights, parts = self._traffic_in(group).flights, []
        for i, (slot, form) in enumerate(zip(self.slots, forms, strict=True)):
            if form == DENSE and i not in flights:
                with tf.device(self.devices[i]):
                    own = sparse[i] if i in sparse else tf.zeros(slot.shape, slot.dtype)
                    self._send(group, i, tf.convert_to_tensor(own))
            if form == SPARSE:
                parts.append(self._gather(among, i, sparse.get(i), rows[i]))
            else:
                parts.append(flights.pop(i, Started()))
        compares = len(reports) == among.size and any(each.compares_weights for each in reports)
        transfers, finish = _transfer.together(parts)
        return Started(transfers, lambda: Outcome(finish(), True, compares))

    def _gather(
        self, among: Group, i: int, own: tf.IndexedSlices | None, counts: list[int]
    ) -> Started:
        """Slices are not merged, just as those of one process's larger batch would not be."""
        _, dtype, shape = self.slots[i]
        if own is None:
            with tf.device(self.devices[i]):
                own = tf.IndexedSlices(tf.zeros([0, *shape[1:]], dtype), tf.zeros([0], tf.int64))
        with tf.device(own.values.backing_device):
            sides = own.values, tf.identity(tf.cast(own.indices, tf.int64))
        transfers, finish = _transfer.together(
            [_transfer.allgather(among, s, counts) for s in sides]
        )

        def join() -> tf.IndexedSlices:
            values, indices = finish()
            values = values / among.size if self.policy.op == Op.MEAN else values
            return tf.IndexedSlices(values, indices, tf.constant(shape, tf.int64))

        return Started(transfers, join)


class _Ended:
    def wait(self, seconds: float = 0) -> bool:
        return True


def _ended(gradients: list[Gradient], *, is_last_pass: bool) -> _graph.Pending:
    return _graph.Pending(_Ended(), lambda: Outcome(gradients, is_last_pass, False))


class _Fatal(NamedTuple):
    """The job outlives the refusal of a collective. But gradients have left, and cannot return."""

    group: Group
    operation: Waitable

    def wait(self, seconds: float = math.inf) -> bool:
        try:
            return self.operation.wait(seconds)
        except Error as error:
            self.group.job.abort(str(error))
            raise


def _exchange_lists(among: Group, own: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Returns those of the ranks that are not in join(), or raises if they differ."""
    present = [each for each in _host.allgather_json(among, own) if each]
    for other in present[1:]:
        if difference := _describe_difference(present[0], other):
            raise Error(difference)
    return present


def _describe_difference(one: dict[str, Any], other: dict[str, Any]) -> str | None:
    ranks = [f"rank {each['report'][0]}" for each in (one, other)]
    lists = [[str(Slot(*slot)) for slot in each["slots"]] for each in (one, other)]
    for first, second in itertools.zip_longest(*lists, fillvalue="nothing"):
        if first != second:
            return (
                f"{ranks[0]} averages the gradient of {first} where {ranks[1]} has {second}. Ranks "
                "must build the same model, with the same names, and freeze the same variables"
            )
    if one["options"] != other["options"]:
        return f"{ranks[0]} averages with {one['options']}, but {ranks[1]} with {other['options']}"
    if one["abandoned"] != other["abandoned"]:
        return (
            f"an earlier step raised after some of its gradients had left: {one['abandoned'][:3]} "
            f"on {ranks[0]}, but {other['abandoned'][:3]} on {ranks[1]}"
        )
    if one["tag"] != other["tag"]:
        return f"{ranks[0]} and {ranks[1]} average gradients at different places of their graphs"
    return None


def stand_in(group: Group, among: Group) -> None:
    """For a rank in join(), which adds zeros."""
    present = _exchange_lists(among, None)
    model, options = present[0], present[0]["options"]
    if options["compression"] is None:
        raise Error(
            "join() cannot stand in for a script's own compressor; use one of Compression's"
        )
    policy = Policy(Format(options["compression"]), Op[options["op"]])
    slots = [Slot(*slot) for slot in model["slots"]]
    round = Round(policy, model["tag"], slots, model["devices"], lambda: group)
    started = round._complete(group, among, [_Report(*each["report"]) for each in present], {})
    for transfer in started.transfers:  # their names must be free for the next round
        transfer.wait()
