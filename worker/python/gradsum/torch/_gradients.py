"""Averages a set of parameters' gradients, each starting as soon as backward() has produced it.

A round sends every trainable parameter once. A rank without a gradient sends zeros, and a small
tensor of flags tells whether any rank had one: if none did, the gradient stays None.
"""

import collections
import functools
import hashlib
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakTensorKeyDictionary

from gradsum._library import Error
from gradsum.torch import _backward, ops
from gradsum.torch.compression import Compressor, wire_of

_FIRST = 2**31 - 1

# How many sets of each description have been made. Models may well share their parameters' names.
_namesakes: collections.Counter[str] = collections.Counter()

# A parameter reports only to the wrapper that took it last: two must not send one gradient at once.
_hooks = WeakTensorKeyDictionary()


@dataclass(eq=False)
class Flight:
    """A gradient on its way."""

    handle: ops.Handle
    context: Any
    compression: Compressor
    gradient: Tensor
    # For zeros that stand in for a gradient: the round's flags, and this parameter's place in them.
    doubt: tuple[ops.Handle, int] | None = None

    def land(self) -> Tensor | None:
        """Waits for the mean. None if no rank had a gradient."""
        mean = self.compression.decompress(ops.synchronize(self.handle), self.context)
        if self.doubt and not ops.synchronize(self.doubt[0])[self.doubt[1]]:
            return None
        if mean is not self.gradient:
            self.gradient.data.copy_(mean)
        return self.gradient


@dataclass(eq=False)
class _Entry:
    name: str
    priority: int | None = None
    is_hooked: bool = False
    flight: Flight | None = field(default=None, repr=False)


def _weakly(method: Callable[[Tensor], None], parameter: Tensor) -> Callable[[Tensor], None]:
    """A hook that keeps neither the wrapper nor the parameter alive."""
    weak_method, weak_parameter = weakref.WeakMethod(method), weakref.ref(parameter)

    def hook(_: Tensor) -> None:
        alive, tensor = weak_method(), weak_parameter()
        if alive and tensor is not None:
            alive(tensor)

    return hook


class Gradients:
    """Gradients are averaged by the time that the last backward() of a step returns."""

    def __init__(
        self,
        named: Iterable[tuple[str, Tensor]],
        compression: Compressor,
        passes: int = 1,
        *,
        is_copy: bool = False,
    ) -> None:
        named = list(named)
        description = repr(sorted((name, tuple(p.shape), str(p.dtype)) for name, p in named))
        self._digest = hashlib.sha256(description.encode()).hexdigest()[:8]
        if not is_copy:
            _ = self._tag
        self._compression = compression
        self._entries: dict[Tensor, _Entry] = {}
        self._ranked = 0
        self._flags: ops.Handle | None = None
        self._passes_done = 0
        # The running pass's callback, which autograd drops if the pass fails.
        self._pass_end: weakref.ref[Callable[[], None]] | None = None
        self.enabled = True
        self.is_averaged = False
        self.set_passes(passes)
        self.add(named)

    @functools.cached_property
    def _tag(self) -> str:
        """A copy takes its number once it trains, so that one rank alone may keep a copy."""
        _namesakes[self._digest] += 1
        return f"gradients {self._digest}.{_namesakes[self._digest]}"

    @property
    def options(self) -> tuple[Compressor, int]:
        """The constructor's arguments after `named`."""
        return self._compression, self._passes

    def set_passes(self, passes: int) -> None:
        if passes < 1:
            raise ValueError(f"backward_passes_per_step must be at least 1, not {passes}")
        self._passes = passes

    def add(self, named: Iterable[tuple[str, Tensor]]) -> None:
        entries = self._entries | {p: _Entry(name) for name, p in named if p not in self._entries}
        self._entries = dict(sorted(entries.items(), key=lambda item: item[1].name))
        self._hook_trainable()

    def _hook_trainable(self) -> None:
        for parameter, entry in self._entries.items():
            if parameter.requires_grad and not entry.is_hooked:
                entry.is_hooked = True
                earlier: list[RemovableHandle] = _hooks.get(parameter, [])
                for hook in earlier:
                    hook.remove()
                before, after = (_weakly(m, parameter) for m in (self._before, self._after))
                _hooks[parameter] = [
                    parameter.register_hook(before),
                    parameter.register_post_accumulate_grad_hook(after),
                ]

    def _before(self, parameter: Tensor) -> None:
        """Checkpointing can add to a gradient that has left already. Since the mean of a mean is
        itself, the sum can simply be sent again."""
        self._check_last_pass()
        entry = self._entries[parameter]
        if entry.flight:
            parameter.grad, entry.flight = entry.flight.land(), None

    def _check_last_pass(self) -> None:
        if self._pass_end is None or self._pass_end():
            return
        if any(entry.flight for entry in self._entries.values()):
            raise Error(
                "an earlier backward() failed after some of its gradients had left; finish that "
                "step with synchronize() before the next backward()"
            )
        self._pass_end = None

    def _after(self, parameter: Tensor) -> None:
        self.is_averaged = False
        if not self.enabled:
            return
        if self._pass_end is None:
            end_pass = self._end_pass
            self._pass_end = weakref.ref(end_pass)
            _backward.at_outermost_end(end_pass)
        if self._passes_done + 1 >= self._passes:
            self._send(parameter)

    def _end_pass(self) -> None:
        self._pass_end = None
        self._passes_done += 1
        if self._passes_done >= self._passes:
            self._end_last_pass()

    def _end_last_pass(self) -> None:
        self.synchronize()

    def _send(self, parameter: Tensor) -> Flight:
        entry = self._entries[parameter]
        if entry.priority is None:
            # What backward() reaches last, the next forward pass needs first.
            self._ranked += 1
            entry.priority = 0 if parameter.grad is None else self._ranked
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        sent, context = self._compression.compress(gradient)
        name = f"{entry.name} ({self._tag})"
        wire = wire_of(self._compression)
        handle = ops.push_pull_async_inplace(sent, name=name, priority=entry.priority, wire=wire)
        entry.flight = Flight(handle, context, self._compression, gradient)
        return entry.flight

    def close_round(self) -> dict[Tensor, Flight]:
        """Sends what has not left yet, and hands over all flights."""
        self._hook_trainable()
        self._passes_done, self._pass_end = 0, None
        present = [bool(e.flight) or p.grad is not None for p, e in self._entries.items()]
        if self._flags:
            ops.synchronize(self._flags)
        self._flags = ops.push_pull_async_inplace(
            torch.tensor(present, dtype=torch.bool, device="cpu"),
            average=False,
            name=f"{len(present)} flags ({self._tag})",
            priority=_FIRST,
        )
        flights = {}
        for index, (parameter, entry) in enumerate(self._entries.items()):
            if entry.flight or parameter.requires_grad:
                flights[parameter] = entry.flight or self._send(parameter)
                flights[parameter].doubt = None if present[index] else (self._flags, index)
                entry.flight = None
        return flights

    def synchronize(self) -> None:
        if self.is_averaged:
            return
        for parameter, flight in self.close_round().items():
            parameter.grad = flight.land()
        self.is_averaged = True
