"""Averages gradients between a backward pass and an update, in eager mode or in a graph."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from gradsum import _agreement, _membership, _process_sets
from gradsum._group import Group
from gradsum._policy import Policy
from gradsum._reductions import Average
from gradsum.tensorflow import _graph
from gradsum.tensorflow._averaging import analysis, weights
from gradsum.tensorflow._averaging.round import (
    DENSE,
    SPARSE,
    Accumulation,
    Gradient,
    Outcome,
    Round,
    Slot,
    form_of,
)
from gradsum.tensorflow.compression import wire_of
from gradsum.tensorflow.job import size_op

# A node costs a call into Python, and on a GPU a wait for its stream. So small gradients share one.
_NODE_BYTES = 4 << 20
# Scripts broadcast after their first step, which makes the optimizer's variables.
_FIRST_COMPARED_STEP = 2


class Averager:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.awaits_broadcast = False  # until which the weights are not compared
        self._local: list[weights.Notes] = []
        self._accumulations: dict[str, Accumulation] = collections.defaultdict(Accumulation)
        self._is_last_pass: Any = None  # from reduce(), for the apply() that follows

    def keep_local(self, variable: Any) -> None:
        self._local.append(notes := weights.notes_on(variable))
        notes.is_local = True

    def is_local(self, source: Any) -> bool:
        is_known = self._local and weights.is_variable(source)
        return bool(is_known) and any(weights.notes_on(source) is each for each in self._local)

    def reduce(self, gradients: Sequence[Any], sources: Sequence[Any]) -> list[Gradient]:
        """For gradients that the script is given."""
        for variable in filter(weights.is_variable, sources):
            weights.notes_on(variable).is_reduced_early = True
        reduced, self._is_last_pass = self._reduce(gradients, sources, self.policy)
        return reduced

    def apply(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        update: Callable[[Sequence[Any]], Any],
        count_pass: Callable[[], Any],
    ) -> Any:
        """Calls `update` with averaged gradients, or `count_pass` if more passes are to come."""
        is_last_pass, self._is_last_pass = self._is_last_pass, None
        policy, shared = self.policy, [v for v in variables if not self.is_local(v)]
        if shared and all(weights.notes_on(variable).is_reduced_early for variable in shared):
            policy = dataclasses.replace(policy, op=Average, scales_local_gradients=False)
        if policy.passes > 1 and is_last_pass is None:
            gradients, is_last_pass = self._reduce(gradients, variables, policy)

        def step() -> Any:
            pairs = zip(gradients, variables, strict=True)
            if analysis.are_averaged([each for each, v in pairs if not self.is_local(v)]):
                return update(gradients)
            return update(self._reduce(gradients, variables, _once(policy))[0])

        if policy.passes == 1:
            return step()
        if tf.executing_eagerly():
            return step() if is_last_pass else count_pass()
        return tf.cond(is_last_pass, _branch(step), _branch(count_pass)).op

    def _reduce(
        self, gradients: Sequence[Any], sources: Sequence[Any], policy: Policy
    ) -> tuple[list[Gradient], Any]:
        """Also returns whether this is a step's last pass."""
        _graph.check_not_compiled()
        if tf.distribute.get_strategy().num_replicas_in_sync > 1:
            raise ValueError(
                "gradsum takes the place of tf.distribute's strategies; drop the strategy, and run "
                "one process for each GPU"
            )
        results = [_prepared(each, policy) for each in gradients]
        local = [i for i, source in enumerate(sources) if self.is_local(source)]
        shared = sorted(set(range(len(sources))) - set(local))
        for i in local if policy.scales_local_gradients else ():
            results[i] = _divided(results[i], size_op(policy.process_set.process_set_id or 0))

        is_last_pass = None
        for positions, peers in (local, lambda: None), (shared, lambda: _peers(policy)):
            if positions is shared or (positions and policy.passes > 1):
                own, theirs = [results[i] for i in positions], [sources[i] for i in positions]
                means, is_last_pass = self._run(own, theirs, policy, peers)
                for i, mean in zip(positions, means, strict=True):
                    results[i] = mean
        analysis.mark_averaged([results[i] for i in shared])
        return results, is_last_pass

    def _run(
        self,
        gradients: list[Gradient],
        sources: Sequence[Any],
        policy: Policy,
        peers: Callable[[], Group | None],
    ) -> tuple[list[Gradient], Any]:
        slots = _slots(sources)
        # A session may run two places at once that have the same variables.
        place = "" if _graph.is_ordered() else _graph.node_name("gradients_of_gradsum")
        terms = [s.name for s in slots], policy.op, wire_of(policy.compression), policy.passes
        tag = f"gradients {_agreement.digest_of((terms, place)) % 2**32:08x}"
        variables = list(filter(weights.is_variable, sources))
        devices = [getattr(getattr(each, "handle", each), "device", "") for each in sources]
        is_due = functools.partial(self._is_comparison_due, variables, tag)
        notes = list(map(weights.notes_on, variables))
        accumulation = self._accumulations[f"{tag} {id(notes[0]) if notes else 0}"]
        round = Round(policy, tag, slots, devices, peers, accumulation, is_due, notes)

        means, is_last_pass, compares = (_now if tf.executing_eagerly() else _nodes)(
            round, gradients
        )
        compare = functools.partial(
            weights.compare, lambda: peers() or _group(policy), variables, tag
        )
        if tf.executing_eagerly():
            if compares:
                compare()
            return means, is_last_pass
        with tf.control_dependencies([tf.cond(compares, compare, lambda: tf.constant(False))]):
            return [_identity(each) for each in means], tf.identity(is_last_pass)

    def _is_comparison_due(self, variables: list[Any], tag: str, group: Group) -> bool:
        if not variables or self.awaits_broadcast:
            return False
        schedules = weights.notes_on(variables[0]).schedules
        schedule = schedules.setdefault(tag, _agreement.Schedule(_FIRST_COMPARED_STEP))
        return schedule.count_step(group, sum(map(weights.bytes_of, variables)))


def _once(policy: Policy) -> Policy:
    """Local gradients that have been through an accumulation are scaled already."""
    scales = policy.scales_local_gradients and policy.passes == 1
    return dataclasses.replace(policy, passes=1, scales_local_gradients=scales)


def _group(policy: Policy) -> Group:
    return _process_sets.group_of(policy.process_set)


def _peers(policy: Policy) -> Group | None:
    """It is asked whenever a node runs, since a graph may outlive its job."""
    job = _membership.current_group().job
    _process_sets.check_added(policy.process_set)
    if not policy.process_set.included():
        return None
    is_forced = job.setting("BYTEPS_FORCE_DISTRIBUTED") not in ("", "0")
    return group if (group := _group(policy)).size > 1 or is_forced else None


def _branch(function: Callable[[], Any]) -> Callable[[], tf.Tensor]:
    def run() -> tf.Tensor:
        result = function()
        needed = [] if result is None or _graph.is_ordered() else [tf.group(result)]
        with tf.control_dependencies(needed):
            return tf.identity(True)

    return run


def _prepared(gradient: Any, policy: Policy) -> Gradient:
    keeps_slices = form_of(gradient) == SPARSE and not policy.sparse_as_dense and policy.passes == 1
    return gradient if gradient is None or keeps_slices else tf.convert_to_tensor(gradient)


def _with_values(gradient: Gradient, change: Callable[[tf.Tensor], tf.Tensor]) -> Gradient:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(change(gradient.values), gradient.indices, gradient.dense_shape)
    return None if gradient is None else change(gradient)


def _divided(gradient: Gradient, divisor: tf.Tensor) -> Gradient:
    return _with_values(gradient, lambda values: values / tf.cast(divisor, values.dtype))


def _identity(gradient: Gradient) -> Gradient:
    return _with_values(gradient, tf.identity)


def _slots(sources: Sequence[Any]) -> list[Slot]:
    """Variables may well share their names."""
    slots, counts = [], collections.Counter[str]()
    for source in sources:
        counts[name := weights.name_of(source)] += 1
        shape = tf.TensorShape(source.shape)
        sizes = [size or 0 for size in shape.as_list()] if shape.rank else []
        name += f" #{counts[name]}" if counts[name] > 1 else ""
        slots.append(Slot(name, tf.as_dtype(source.dtype).base_dtype.name, sizes))
    return slots


def _in_form(form: str, gradients: list[Gradient]) -> dict[int, Any]:
    return {i: each for i, each in enumerate(gradients) if form_of(each) == form}


def _now(round: Round, gradients: list[Gradient]) -> Outcome:
    dense = _in_form(DENSE, gradients)
    round.give(list(dense), list(dense.values()))
    return Outcome(*_graph.finish(round.conclude(None, _in_form(SPARSE, gradients))))


def _nodes(round: Round, gradients: list[Gradient]) -> Outcome:
    """Nodes that send the dense gradients as they become ready, and one that waits for all."""
    round.fixed_forms = "".join(map(form_of, gradients))
    dense, sparse = _in_form(DENSE, gradients), _in_form(SPARSE, gradients)
    # What the backward pass reaches last, the next forward pass needs first.
    depths = dict(zip(dense, analysis.depths(list(dense.values())), strict=True))
    round.priorities = depths
    order = sorted(dense, key=lambda i: (depths[i], -i))

    def give(positions: list[int], *tensors: tf.Tensor) -> list[bool]:
        round.give(positions, tensors)
        return [True]

    def start(name: str | None, *parts: tf.Tensor) -> _graph.Pending:
        pairs = zip(sparse, parts[::2], parts[1::2], strict=True)
        operation, outputs = round.conclude(name, {i: tf.IndexedSlices(*p) for i, *p in pairs})

        def flatten() -> list[Any]:
            means, *flags = outputs()
            slices = [part for i in sparse for part in (means[i].values, means[i].indices)]
            return [*flags, *(means[i] for i in dense), *slices]

        return _graph.Pending(operation, flatten)

    given: list[tf.Tensor] = []
    with contextlib.ExitStack() as scope:
        if _graph.is_ordered():
            scope.enter_context(_graph.in_turn())
        for positions in _batches(order, dense):
            inputs = [dense[i] for i in positions]
            given += _graph.call(functools.partial(give, positions), inputs, [tf.bool])
    parts = [p for each in sparse.values() for p in (each.values, tf.cast(each.indices, tf.int64))]
    dtypes = [tf.bool, tf.bool, *(each.dtype for each in (*dense.values(), *parts))]
    with tf.control_dependencies(given):
        results = iter(_graph.perform(start, parts, dtypes, None))

    flags = [tf.reshape(next(results), []) for _ in range(2)]
    means = list(gradients)
    for i, own in dense.items():
        means[i] = tf.ensure_shape(next(results), own.shape)
    for i, own in sparse.items():
        values = tf.ensure_shape(next(results), [None, *round.slots[i].shape[1:]])
        indices = tf.cast(tf.ensure_shape(next(results), [None]), own.indices.dtype)
        means[i] = tf.IndexedSlices(values, indices, own.dense_shape)
    return Outcome(means, *flags)


def _batches(order: list[int], dense: dict[int, tf.Tensor]) -> Iterator[list[int]]:
    """No gradient waits for a later one that would bring the node's size over the limit."""
    batch: list[int] = []
    size = 0
    for i in order:
        if batch and size + weights.bytes_of(dense[i]) > _NODE_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(i)
        size += weights.bytes_of(dense[i])
    if batch:
        yield batch
