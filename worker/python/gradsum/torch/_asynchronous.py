"""What the wrappers do in place of averaging gradients, with BYTEPS_ENABLE_ASYNC=1.

Each rank steps by its own gradients. What a step has changed goes into the background rounds, and
the other ranks' changes are added to the weights at the end of each step.
"""

import contextlib
import gc
import itertools
import multiprocessing.util
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from gradsum._group import Group, create_group
from gradsum._library import Error
from gradsum.torch import _flat, _transfer, ops, process_sets
from gradsum.torch._averaging import agreement, digest
from gradsum.torch._averaging.gradients import namesakes
from gradsum.torch._averaging.parameters import NamedParameters
from gradsum.torch._rounds import Rounds, Stage
from gradsum.torch.compression import Compressor, wire_of

# A parameter's Changes outlive its wrappers, so none is lost when a script replaces an optimizer.
_changes_of = WeakIdKeyDictionary()
_numbers = itertools.count()
_alive: weakref.WeakValueDictionary[int, "Changes"] = weakref.WeakValueDictionary()  # oldest first
_running: weakref.WeakSet[Rounds] = weakref.WeakSet()


def is_on() -> bool:
    return ops.is_initialized() and ops.current_group().job.max_staleness > 0


def enroll(
    named: NamedParameters,
    compression: Compressor,
    ranks: Sequence[int] | None = None,
    *,
    is_copy: bool = False,
) -> None:
    """Gives rounds to those parameters that are trainable and have none yet. They start at once,
    so a rank need never make a step. Those of a copy wait for one: a single rank may keep it. A
    newcomer's wait too, since it may start nothing until it has met the others in elastic.run."""
    if (wire := wire_of(compression)).residuals:
        raise ValueError(
            f"asynchronous training cannot have {wire.name}, or any format with error feedback; "
            "use int8, or unset BYTEPS_ENABLE_ASYNC"
        )
    new = {p: name for name, p in named if p.requires_grad and p not in _changes_of}
    if not new:
        return
    parameters = sorted(new, key=new.__getitem__)
    name = f"changes of {len(new)} parameters, from {new[parameters[0]][:50]}"
    changes = _alive[next(_numbers)] = Changes(name, parameters, compression, ranks)
    for parameter in parameters:
        _changes_of[parameter] = changes
    if not is_copy:
        changes.share()
        if not ops.current_group().job.is_awaited:
            changes.start()


class Changes:
    """Those of some parameters, which it does not keep alive."""

    def __init__(
        self,
        name: str,
        parameters: Sequence[Tensor],
        compression: Compressor,
        ranks: Sequence[int] | None,
    ) -> None:
        self._name, self._compression, self._ranks = name, compression, ranks
        self._parameters = [
            (weakref.ref(p), torch.empty_like(p, device="meta")) for p in parameters
        ]
        self._form = _flat.zeros_for(self._views(), "meta")
        self.world: Group | None = None  # in which the latest rounds were started
        self._members: Sequence[int] = ()  # its ranks that still had these parameters at their end
        self.label = ""  # their group's name, once all ranks are known to have these parameters
        self.rounds: Rounds | None = None
        self._before: Tensor | None = None  # the weights, during a step
        self._owed: Tensor | None = None  # what a narrow type could not yet take up

    def _views(self) -> list[Tensor]:
        """Zeros stand in for a parameter that has gone, or that is each rank's own."""
        pairs = ((reference(), form) for reference, form in self._parameters)
        return _flat.views_of(
            [
                torch.zeros_like(form, device="cpu") if p is None or agreement.may_differ(p) else p
                for p, form in pairs
            ]
        )

    def _read(self) -> Tensor:
        return _flat.read(self._views(), "cpu").to(self._form.dtype)

    def share(self) -> None:
        """Two models of one kind need different labels, since their threads make new groups in any
        order when a rank leaves."""
        if not self.label:
            counts, description = namesakes(), digest.of_value((self._name, self._ranks))
            counts[description] += 1
            self.label = f"{self._name}, {description % 2**32:08x}.{counts[description]}"

    def start(self) -> Rounds:
        world = ops.current_group()
        if self.rounds and self.world is world:
            return self.rounds
        if self.world is not world:
            self._members = process_sets.subgroup(self._ranks).ranks
        self.share()
        group = create_group(world.job, self._members, self.label)
        self.rounds = Rounds(group, self._compression, self._form)
        self.world, self._owed = world, None
        on_drop = weakref.finalize(self, _leave_if_running, weakref.ref(self.rounds))
        on_drop.atexit = False  # type: ignore[misc]
        _running.add(self.rounds)
        if _finish_for_good not in world.before_close:
            world.before_close.append(_finish_for_good)
            # At exit, this runs before the job is left.
            multiprocessing.util.Finalize(None, _leave_all, exitpriority=1)
        return self.rounds

    def before_step(self) -> None:
        rounds, self._before = self.start(), self._read()
        rounds.first_digest = rounds.first_digest or digest.of_tensors([self._before])[0]

    def after_step(self) -> None:
        before, self._before = self._before, None
        if before is not None and self.rounds:
            weights = self._read()
            self.rounds.give(weights - before)
            self._add(self.rounds.take(), weights)

    def _add(self, arrived: Tensor | None, weights: Tensor) -> None:
        if arrived is None:
            return
        views = self._views()
        weights += arrived if self._owed is None else arrived + self._owed
        _flat.write(views, weights)
        if any(view.dtype != weights.dtype for view in views):
            self._owed = weights - self._read()

    def finish(self, rounds: Rounds) -> None:
        """Every rank has added the same changes, but in its own order. So one rank's bits count."""
        rounds.await_end()
        if rounds.has_summed:
            self._add(rounds.take(), self._read())
            weights = self._read()
            _transfer.broadcast(rounds.group, weights, 0).wait()
            _flat.write(self._views(), weights)
        self.rounds, self._members = None, rounds.group.ranks
        rounds.group.close()


def _leave_if_running(reference: weakref.ref[Rounds]) -> None:
    if (rounds := reference()) and rounds.group.job.is_ours():
        rounds.announce(Stage.LEAVING)


def _stepped_by(optimizer: Optimizer) -> list[Changes]:
    if not (_alive and is_on()):
        return []
    found = {_changes_of.get(p) for group in optimizer.param_groups for p in group["params"]}
    return [each for each in list(_alive.values()) if each in found]


def before_step(optimizer: Optimizer) -> None:
    for changes in _stepped_by(optimizer):
        changes.before_step()


def after_step(optimizer: Optimizer) -> None:
    for changes in _stepped_by(optimizer):
        changes.after_step()


def _finish(some: list[Changes]) -> None:
    pairs = [(changes, changes.rounds) for changes in some if changes.rounds]
    for _, rounds in pairs:
        rounds.announce(Stage.JOINING)
    for changes, rounds in pairs:
        changes.finish(rounds)


def join() -> None:
    """Returns once all ranks have called it, with equal weights. They may then train on."""
    if not is_on():
        return
    if any(each.world not in (None, ops.current_group()) for each in list(_alive.values())):
        gc.collect()  # or some ranks might wait for a model that the others have dropped
    started = [each for each in list(_alive.values()) if each.label]
    for changes in started:
        changes.start()  # the job may be a new one
    _finish(started)
    for changes in started:
        changes.start()


def _finish_for_good() -> None:
    with contextlib.suppress(Error):  # leaving the job tells of it
        _finish(
            [each for each in list(_alive.values()) if each.rounds and each.rounds.group.is_open]
        )
    _leave_all()


def _leave_all() -> None:
    """This rank's last changes still reach the others, who go on without it."""
    running = [each for each in _running if each.group.job.is_ours()]
    for rounds in running:
        rounds.announce(Stage.LEAVING)
    for rounds in running:
        with contextlib.suppress(Error):
            rounds.await_end()
        rounds.group.close()
