"""The check in front of step(). It is on every optimizer, as any may hold a wrapped parameter."""

import functools
import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradsum._group import Group
from gradsum._library import Op
from gradsum.torch import _asynchronous, _backward, _transfer, ops
from gradsum.torch._averaging import gradients
from gradsum.torch._averaging.gradients import Gradients, ModelGradients
from gradsum.torch._averaging.parameters import owner_of, was_ever_wrapped
from gradsum.torch._averaging.place import stepped_by
from gradsum.torch.compression import Compression

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_adopters: weakref.WeakKeyDictionary[Optimizer, list[Gradients]] = weakref.WeakKeyDictionary()
# The optimizers inside ZeRO's, each of which has its rank's share. The outer one is checked.
_shares: weakref.WeakSet[Optimizer] = weakref.WeakSet()


@functools.cache
def watch() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(before))
    register_optimizer_step_post_hook(torch.compiler.disable(after))
    for name in "unscale_", "step":
        setattr(GradScaler, name, _averaging_first(getattr(GradScaler, name)))


def _averaging_first(method: Callable[..., Any]) -> Callable[..., Any]:
    """Ranks skip a step together only if they look for infinities in the same gradients."""

    @functools.wraps(method)
    def call(scaler: GradScaler, optimizer: Optimizer, *arguments: Any, **keywords: Any) -> Any:
        for owner in _find_owners(optimizer) if scaler.is_enabled() else ():
            owner.synchronize()
        return method(scaler, optimizer, *arguments, **keywords)

    return call


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def _is_exempt(optimizer: Optimizer) -> bool:
    if ops.is_initialized():
        return optimizer in _shares or any(each.is_applying for each in gradients.alive)
    # Outside a job, a wrapped model may still be the frozen part of another.
    return not any(owner_of(p) and p.grad is not None for p in parameters_of(optimizer))


def _owners(optimizer: Optimizer) -> list[Gradients]:
    owners = () if _is_exempt(optimizer) else set(map(owner_of, parameters_of(optimizer)))
    return sorted((each for each in owners if isinstance(each, Gradients)), key=attrgetter("tag"))


def _find_owners(optimizer: Optimizer) -> list[Gradients]:
    """As _owners(), once those parameters that should have an owner have one."""
    parameters = parameters_of(optimizer)
    if not _is_exempt(optimizer) and not all(map(owner_of, parameters)):
        for wrapper in list(gradients.alive):
            wrapper.refresh()  # one of them may have new parameters
        _adopt(optimizer, parameters)
    return _owners(optimizer)


def _adopt(optimizer: Optimizer, parameters: list[Tensor]) -> None:
    """An optimizer that follows a wrapped one, or outlives a wrapped model, is wrapped too. Beside
    a wrapped model that lives on, it may have parameters that are each rank's own."""
    if any(was_ever_wrapped(p) and not isinstance(owner_of(p), ModelGradients) for p in parameters):
        named = [(f"parameter {i}", p) for i, p in enumerate(parameters) if not owner_of(p)]
        if named:
            _adopters.setdefault(optimizer, []).append(Gradients(lambda: named, Compression.none))


def _equalize(optimizer: Optimizer) -> list[Gradients]:
    """Returns the wrappers that have any of the optimizer's parameters."""
    owners = _find_owners(optimizer)
    for owner in owners:
        owner.refresh()
        owner.equalize(stepped_by(optimizer))
    if hasattr(optimizer, "consolidate_state_dict") and hasattr(optimizer, "optim"):
        _shares.add(optimizer.optim)
    return owners


def _average(group: Group, tensor: Tensor) -> Tensor:
    _backward.wait(_transfer.allreduce(group, tensor, tensor, Op.MEAN))
    return tensor


def _average_loss(group: Group, loss: Any) -> Any:
    """LBFGS steers by the loss, so ranks must see the same one. A tensor keeps its graph."""
    if isinstance(loss, float):
        return _average(group, torch.tensor(loss, dtype=torch.float64, device="cpu")).item()
    if isinstance(loss, Tensor):
        with torch.enable_grad():
            return _average(group, loss.clone())
    return loss


def _call_and_equalize(
    optimizer: Optimizer, closure: Callable[..., Any], *arguments: Any, **keywords: Any
) -> Any:
    loss = closure(*arguments, **keywords)
    owners = _equalize(optimizer)
    return _average_loss(owners[0].peers, loss) if owners else loss


def before(
    optimizer: Optimizer, arguments: Arguments, keywords: Keywords
) -> tuple[Arguments, Keywords]:
    """Returns step()'s arguments, of which the first is the optimizer."""
    _asynchronous.before_step(optimizer)
    if _equalize(optimizer):
        checked = functools.partial(functools.partial, _call_and_equalize, optimizer)
        if callable(keywords.get("closure")):
            keywords = keywords | {"closure": checked(keywords["closure"])}
        elif len(arguments) > 1 and callable(arguments[1]):
            arguments = (arguments[0], checked(arguments[1]), *arguments[2:])
    return arguments, keywords


def after(optimizer: Optimizer, *_: object) -> None:
    for owner in _owners(optimizer):
        owner.after_step()
    _asynchronous.after_step(optimizer)
