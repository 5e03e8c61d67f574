"""Local steps, as in Streaming DiLoCo.

Each rank trains its own copy of the model. The job's weights are the *anchor*, and the ranks' mean
change from it is the gradient of an outer Nesterov step. A fragment is an eighth of every
parameter's rows, and fragments take evenly spaced *turns*. At a turn, the one that has been
travelling is applied, and the next sets out. The state holds what this rank has sent, but not what
came back, so after loading it the fragment is simply sent again.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradsum._library import Error, Op
from gradsum.torch import _asynchronous, _flat, _transfer, broadcasts, ops
from gradsum.torch._averaging import digest
from gradsum.torch._averaging.gradients import Gradients
from gradsum.torch._averaging.parameters import no_parameters
from gradsum.torch._averaging.steps import parameters_of
from gradsum.torch.compression import Compression, Compressor, Wire, wire_of
from gradsum.torch.optimizer import AveragingOptimizer, extend

_FRAGMENTS = 8
_BLOCK = 64  # elements that a wire format codes together
_KEY = "local_steps"  # in the optimizer's state_dict()


@dataclass
class _State:
    """From the first step on, the lists have an entry for each fragment."""

    anchors: list[Tensor] = field(default_factory=list)
    momenta: list[Tensor] = field(default_factory=list)
    sent: Tensor | None = None  # the anchor less this rank's weights, at the latest turn
    turns: int = 0
    credit: int = 0  # a step earns _FRAGMENTS, and a turn costs sync_every


class _Mean:
    """A fragment's mean change in flight, beside whether any rank is still training. The ranks also
    compare their anchors, since nothing else would ever bring those together."""

    def __init__(
        self,
        name: str,
        anchor: Tensor,
        parts: Sequence[Tensor],
        compression: Compressor,
        wire: Wire,
        *,
        trains: bool,
    ) -> None:
        """The change has a part for each parameter. No two share a block, in which onebit's noise
        would move one that is frozen."""
        self.group, self._compression = ops.current_group(), compression
        gaps = [-len(part) % _BLOCK if wire.residuals else 0 for part in parts]
        zeros = anchor.new_zeros(_BLOCK)
        pieces = [
            each for part, gap in zip(parts, gaps, strict=True) for each in (part, zeros[:gap])
        ]
        self._counts = [len(piece) for piece in pieces]
        sent, self._context = compression.compress(torch.cat(pieces))
        self._mean = torch.empty_like(sent)
        own = digest.of_tensors([anchor])[0]
        self._votes = votes = torch.tensor([trains, own, -own], device="cpu")
        self._transfers = [
            _transfer.allreduce(self.group, votes, votes, Op.MAX, f"{name}, votes"),
            _transfer.allreduce(self.group, sent, self._mean, Op.MEAN, name, wire=wire),
        ]

    def wait(self) -> tuple[Tensor, bool]:
        for transfer in self._transfers:
            transfer.wait()
        any_trains, highest, lowest_negated = self._votes.tolist()
        if highest != -lowest_negated:
            raise Error(
                "the ranks' outer steps have led to different weights; give all the same outer_lr "
                "and outer_momentum, and load their states from the same checkpoint"
            )
        pieces = self._compression.decompress(self._mean, self._context).split(self._counts)
        return torch.cat(pieces[::2]), bool(any_trains)


class LocalStepsOptimizer(AveragingOptimizer):
    """What LocalSteps() adds to an optimizer's class."""

    sync_every: int
    outer_lr: float
    outer_momentum: float
    _compression: Compressor
    _wire: Wire  # any residuals in it change only when a mean is waited for
    _outer: _State
    _mean: _Mean | None = None  # of the latest turn
    _steps = 0

    def step(self, *arguments: Any, **options: Any) -> Any:
        self._begin()
        loss = super().step(*arguments, **options)
        self._count_step()
        return loss

    step.hooked = True  # type: ignore[attr-defined]

    def finish(self) -> None:
        """Waits until all ranks have called it, and gives each the mean of their weights."""
        self._begin()
        while self._apply():
            self._set_out(trains=False)
        # No later mean would make up for the error of a format with feedback.
        wire = Wire("int8", lambda: self._outer.turns) if self._wire.residuals else self._wire
        for index, anchor in enumerate(self._outer.anchors):
            views = self._fragment(index)
            change = anchor - _flat.read(views, anchor.device)
            anchor -= self._start_mean("last fragment", index, change, wire, trains=False).wait()[0]
            _flat.write(views, anchor)
        self._outer.credit = 0

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Once training has begun, every rank calls it, since it implies finish()."""
        if self._outer.anchors:
            self.finish()
        self._outer = _State(turns=self._outer.turns)
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), _KEY: self._saved()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = state_dict.get(_KEY, {})
        outer = _read_state(saved, parameters_of(self)[0].device)
        counts = [sum(view.numel() for view in self._fragment(i)) for i in range(_FRAGMENTS)]
        if outer.anchors and [anchor.numel() for anchor in outer.anchors] != counts:
            raise ValueError("the state's local steps are for parameters of other shapes")
        super().load_state_dict({key: state_dict[key] for key in state_dict if key != _KEY})
        # After broadcast_optimizer_state() the root has loaded nothing, and will not send again.
        is_same_turn = outer.turns == self._outer.turns and outer.sent is not None
        if not is_same_turn and (mean := self._in_flight()):
            mean.wait()
            self._mean = None
        self._outer = outer
        if saved.get("wire", {}).get("wire") == self._wire.name:
            self._wire.load_state_dict(saved["wire"])

    def __reduce__(self) -> tuple[Callable[..., AveragingOptimizer], tuple[Any, ...]]:
        plain = super().__reduce__()[1][0]
        options = self.sync_every, self._compression, self.outer_lr, self.outer_momentum
        return _restore, (plain, options, self._saved())

    def _saved(self) -> dict[str, Any]:
        return {**vars(self._outer), "wire": self._wire.state_dict()}

    def _fragment(self, index: int) -> list[Tensor]:
        views = _flat.views_of(parameters_of(self))
        return [view.tensor_split(_FRAGMENTS)[index] for view in views]

    def _start_mean(
        self, kind: str, index: int, change: Tensor, wire: Wire, *, trains: bool
    ) -> _Mean:
        anchor = self._outer.anchors[index]
        name = f"{kind} {index} of {len(anchor)}, {self._gradients.tag}"
        parts = change.split([view.numel() for view in self._fragment(index)])
        return _Mean(name, anchor, parts, self._compression, wire, trains=trains)

    def _in_flight(self) -> _Mean | None:
        return self._mean if self._mean and self._mean.group.is_open else None

    def _begin(self) -> None:
        outer = self._outer
        if not outer.anchors:
            parameters = parameters_of(self)
            broadcasts.broadcast_parameters(parameters, root_rank=0)
            device = parameters[0].device
            outer.anchors = [_flat.read(self._fragment(i), device) for i in range(_FRAGMENTS)]
            outer.momenta = [torch.zeros_like(anchor) for anchor in outer.anchors]
        if outer.sent is not None and not self._in_flight():
            self._send(outer.sent, trains=True)

    def _count_step(self) -> None:
        self._steps += 1
        self._outer.credit += _FRAGMENTS
        while self._outer.credit >= self.sync_every:
            self._outer.credit -= self.sync_every
            self._apply()
            self._set_out(trains=True)

    def _send(self, change: Tensor, *, trains: bool) -> None:
        index = self._outer.turns % _FRAGMENTS
        self._mean = self._start_mean("fragment", index, change, self._wire, trains=trains)

    def _set_out(self, *, trains: bool) -> None:
        outer = self._outer
        outer.turns += 1
        index = outer.turns % _FRAGMENTS
        anchor = outer.anchors[index]
        outer.sent = anchor - _flat.read(self._fragment(index), anchor.device)
        self._send(outer.sent, trains=trains)

    def _apply(self) -> bool:
        """Takes the outer step of the fragment in flight. False if no rank was still training."""
        outer = self._outer
        if outer.sent is None or not self._mean:
            return True
        mean, any_trains = self._mean.wait()
        index = outer.turns % _FRAGMENTS
        anchor, momentum, views = outer.anchors[index], outer.momenta[index], self._fragment(index)
        if any_trains:
            since_sent = _flat.read(views, anchor.device) - (anchor - outer.sent)
            momentum.mul_(self.outer_momentum).add_(mean)
            anchor -= self.outer_lr * (mean + self.outer_momentum * momentum)
            _flat.write(views, anchor + since_sent)
        outer.sent = self._mean = None
        return any_trains


def _read_state(saved: dict[str, Any], device: torch.device) -> _State:
    if not saved:
        return _State()
    anchors = [vector.to(device, copy=True) for vector in saved["anchors"]]
    momenta = [vector.to(device, copy=True) for vector in saved["momenta"]]
    sent = None if saved["sent"] is None else saved["sent"].to(device, copy=True)
    return _State(anchors, momenta, sent, saved["turns"], saved["credit"])


@functools.cache
def _count_skipped_steps() -> None:
    """Each rank's GradScaler skips steps of its own, but all must keep the same turns."""
    step = GradScaler.step

    @functools.wraps(step)
    def counting(scaler: GradScaler, optimizer: Optimizer, *arguments: Any, **options: Any) -> Any:
        if not isinstance(optimizer, LocalStepsOptimizer):
            return step(scaler, optimizer, *arguments, **options)
        optimizer._begin()
        before = optimizer._steps
        result = step(scaler, optimizer, *arguments, **options)
        if optimizer._steps == before:
            optimizer._count_step()
        return result

    GradScaler.step = counting  # type: ignore[method-assign,assignment]


def _restore(
    plain: Optimizer, options: tuple[int, Compressor, float, float], saved: dict[str, Any]
) -> LocalStepsOptimizer:
    """Pickles hold this function's name and arguments."""
    extended = _wrap(plain, *options, is_copy=True)
    extended._outer = _read_state(saved, parameters_of(plain)[0].device)
    extended._wire.load_state_dict(saved["wire"])
    return extended


def _wrap(
    plain: Optimizer,
    sync_every: int,
    compression: Compressor,
    outer_lr: float,
    outer_momentum: float,
    *,
    is_copy: bool,
) -> LocalStepsOptimizer:
    extended = extend(plain, LocalStepsOptimizer, None)
    extended._gradients = Gradients(
        no_parameters, compression, policy={"ranks": []}, is_copy=is_copy
    )
    extended.sync_every, extended._compression, extended._outer = sync_every, compression, _State()
    extended.outer_lr, extended.outer_momentum = outer_lr, outer_momentum
    weak = weakref.proxy(extended)
    extended._wire = Wire(wire_of(compression).name, step=lambda: weak._outer.turns)
    _count_skipped_steps()
    return extended


def LocalSteps(
    optimizer: Optimizer,
    sync_every: int,
    compression: Compressor = Compression.none,
    outer_lr: float = 1,
    outer_momentum: float = 0,
) -> LocalStepsOptimizer:
    """Returns an optimizer of the same kind that steps by this rank's gradients alone, and sends
    each weight's change once in `sync_every` steps. The first step starts from rank 0's weights.
    Call its finish() after the last."""
    if not isinstance(sync_every, int) or sync_every < 1:
        raise ValueError(f"sync_every must be a whole number of at least 1, not {sync_every!r}")
    if not (outer_lr >= 0 and 0 <= outer_momentum < 1):
        raise ValueError(
            f"outer_lr must not be negative, and outer_momentum must be at least 0 and under 1; "
            f"they are {outer_lr} and {outer_momentum}"
        )
    if _asynchronous.is_on():
        raise ValueError("asynchronous training cannot have local steps; unset BYTEPS_ENABLE_ASYNC")
    return _wrap(optimizer, sync_every, compression, outer_lr, outer_momentum, is_copy=False)
