"""Horovod's join(), for ranks that have different amounts of data."""

import functools

import torch

from gradsum._group import Group
from gradsum.torch import _asynchronous, _json, broadcasts, ops, optimizer
from gradsum.torch._averaging import absence, agreement, gradients
from gradsum.torch.horovod import operations


def join(device: int = -1) -> int:
    """Contributes nothing to the other ranks' allreduces and gradients until all have called it.
    Returns the rank that was last. If that rank has trained meanwhile, all take its weights and its
    optimizers' state. In asynchronous training, all get every rank's changes instead."""
    _asynchronous.join()
    group = ops.current_group()
    if device < 0:
        device = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    stand_in = functools.partial(operations.stand_in, device)
    operation = operations.negotiator_of(group).join(stand_in)
    if absence.is_expected:
        absence.stand_in(group, device)
    last: int = ops.synchronize(operation)
    if missed := absence.missed.pop(group, None):
        _catch_up(group, missed, last)
    return last


def _catch_up(group: Group, tags: set[str], last: int) -> None:
    """A wrapper that some rank has dropped is left as it is."""
    wrappers = {tag: each for tag, each in gradients.by_tag.items() if tag in tags}
    optimizers = {tag: optimizer.optimizer_of(each) for tag, each in wrappers.items()}
    for wrapper in wrappers.values():
        wrapper.refresh()
    in_use = _json.allgather(group, [tag for tag in wrappers if wrappers[tag].parameters.entries])
    for tag in sorted(tags.intersection(*in_use)):
        shared = [p for p in wrappers[tag].parameters.entries if not agreement.may_differ(p)]
        broadcasts.broadcast_parameters(shared, last)
        if stepped := optimizers[tag]:
            broadcasts.broadcast_optimizer_state(stepped, last)
