"""The check in front of step(). It is on every optimizer, as any may hold a wrapped parameter."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradsum.torch import ops
from gradsum.torch._averaging import gradients
from gradsum.torch._averaging.gradients import Gradients
from gradsum.torch._averaging.parameters import owner_of
from gradsum.torch._averaging.place import stepped_by

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


@functools.cache
def watch() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(before))
    register_optimizer_step_post_hook(torch.compiler.disable(after))


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def _owners(parameters: list[Tensor]) -> list[Gradients]:
    owners = {owner_of(p) for p in parameters}
    checked = (each for each in owners if isinstance(each, Gradients) and not each.is_applying)
    return sorted(checked, key=lambda each: each.tag)


def _equalize(optimizer: Optimizer) -> bool:
    """Returns whether any of the optimizer's parameters is a wrapper's."""
    parameters = parameters_of(optimizer)
    if not all(map(owner_of, parameters)):
        for wrapper in list(gradients.alive):
            wrapper.refresh()  # one of them may have new parameters
    owners = _owners(parameters)
    for owner in owners:
        owner.refresh()
        owner.equalize(stepped_by(optimizer))
    return bool(owners)


def _average_loss(loss: Any) -> Any:
    """LBFGS steers by the loss, so ranks must see the same one. A tensor keeps its graph."""
    if isinstance(loss, float):
        return ops.push_pull_inplace(torch.tensor(loss, dtype=torch.float64, device="cpu")).item()
    if isinstance(loss, Tensor):
        with torch.enable_grad():
            return ops.push_pull_inplace(loss.clone())
    return loss


def _call_and_equalize(
    optimizer: Optimizer, closure: Callable[..., Any], *arguments: Any, **keywords: Any
) -> Any:
    loss = closure(*arguments, **keywords)
    _equalize(optimizer)
    return _average_loss(loss)


def before(
    optimizer: Optimizer, arguments: Arguments, keywords: Keywords
) -> tuple[Arguments, Keywords]:
    """Returns step()'s arguments, of which the first is the optimizer."""
    if _equalize(optimizer):
        checked = functools.partial(functools.partial, _call_and_equalize, optimizer)
        if callable(keywords.get("closure")):
            keywords = keywords | {"closure": checked(keywords["closure"])}
        elif len(arguments) > 1 and callable(arguments[1]):
            arguments = (arguments[0], checked(arguments[1]), *arguments[2:])
    return arguments, keywords


def after(optimizer: Optimizer, *_: object) -> None:
    for owner in _owners(parameters_of(optimizer)):
        owner.after_step()
