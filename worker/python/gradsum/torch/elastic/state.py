"""What a script keeps through a regrouping, and hands to newcomers."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from gradsum.torch import broadcasts
from gradsum.torch.elastic import _commits


class State:
    """A subclass gives save(), restore() and sync(). Only the last may communicate."""

    def __init__(self, bcast_object: object = None, get_rank: object = None) -> None:
        self._reset_callbacks: list[Callable[[], object]] = []

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Survivors call them after each regrouping, with the new ranks and before sync()."""
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def commit(self) -> None:
        """Saves the state on every rank that stays in the job, or on none. Machines join and leave
        here."""
        _commits.commit(self.save)

    def check_host_updates(self) -> None:
        """As commit(), but it saves only if a machine joins or leaves."""
        _commits.commit(self.save, is_needed=False)

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        """Goes back to the last save()."""
        raise NotImplementedError

    def sync(self) -> None:
        """Gives every rank the state of rank 0."""
        raise NotImplementedError

    def reset(self) -> None:
        """For a subclass, in place of a reset callback."""


class ObjectState(State):
    """Each keyword becomes an attribute, which is saved as a deep copy and travels pickled."""

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] = broadcasts.broadcast_object,
        get_rank: object = None,
        **values: Any,
    ) -> None:
        super().__init__()
        self._broadcast = bcast_object
        self._saved_values = values
        vars(self).update(values)
        ObjectState.save(self)

    def _values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._saved_values}

    def save(self) -> None:
        self._saved_values = copy.deepcopy(self._values())

    def restore(self) -> None:
        vars(self).update(copy.deepcopy(self._saved_values))

    def sync(self) -> None:
        if self._saved_values:
            vars(self).update(self._broadcast(self._values()))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{name!r} is not among the keywords that this state was made with")


class TorchState(ObjectState):
    """As ObjectState, but whatever has a state_dict() is restored and synchronized in place: a
    model, an optimizer, a learning-rate scheduler, a GradScaler or an ElasticSampler."""

    def __init__(
        self, model: Module | None = None, optimizer: Optimizer | None = None, **values: Any
    ) -> None:
        values = {"model": model, "optimizer": optimizer, **values}
        holders = {name: each for name, each in values.items() if _has_state(each)}
        super().__init__(**{name: each for name, each in values.items() if name not in holders})
        vars(self).update(holders)
        self._saved_holders = {name: _snapshot(holders[name]) for name in sorted(holders)}

    def save(self) -> None:
        for name in self._saved_holders:
            self._saved_holders[name] = _snapshot(getattr(self, name))
        super().save()

    def restore(self) -> None:
        for name, (holder, saved) in self._saved_holders.items():
            setattr(self, name, holder)
            # An optimizer goes on to update the tensors that it is given.
            holder.load_state_dict(saved if isinstance(holder, Module) else copy.deepcopy(saved))
            if isinstance(holder, torch.GradScaler) and holder.is_enabled():
                holder._per_optimizer_states.clear()  # it may be between unscale_() and update()
        super().restore()

    def sync(self) -> None:
        for name in self._saved_holders:
            holder = getattr(self, name)
            if isinstance(holder, Module):
                broadcasts.broadcast_parameters(holder.state_dict(), root_rank=0)
            elif isinstance(holder, Optimizer):
                broadcasts.broadcast_optimizer_state(holder, root_rank=0)
            else:
                holder.load_state_dict(broadcasts.broadcast_object(holder.state_dict()))
        super().sync()


def _has_state(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _snapshot(holder: Any) -> tuple[Any, Any]:
    return holder, copy.deepcopy(holder.state_dict())
