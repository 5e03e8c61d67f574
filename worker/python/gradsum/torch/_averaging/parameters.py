"""The parameters that a wrapper has at present, and the hooks through which it hears of them."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

NamedParameters = Iterable[tuple[str, Tensor]]


class Owner(Protocol):
    def before_accumulation(self, parameter: Tensor) -> None: ...

    def after_accumulation(self, parameter: Tensor) -> None: ...


class _Link:
    """A parameter reports only to the wrapper that took it last, since two must not send one
    gradient at once. The link keeps neither alive."""

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = weakref.ref(parameter)
        self._is_hooked = False
        self.owner: Callable[[], Owner | None] = lambda: None

    def hook(self, parameter: Tensor) -> None:
        """A frozen parameter is hooked too, so that nothing has to notice when it thaws."""
        can_learn = parameter.is_floating_point() or parameter.is_complex()
        if self._is_hooked or not can_learn or not parameter.is_leaf or parameter.is_inference():
            return
        self._is_hooked, was_trainable = True, parameter.requires_grad
        parameter.requires_grad_(True)
        parameter.register_hook(self._before)
        parameter.register_post_accumulate_grad_hook(self._after)
        parameter.requires_grad_(was_trainable)

    def _before(self, _: Tensor) -> None:
        if (owner := self.owner()) and (parameter := self._parameter()) is not None:
            owner.before_accumulation(parameter)

    def _after(self, parameter: Tensor) -> None:
        if owner := self.owner():
            owner.after_accumulation(parameter)


_links = WeakTensorKeyDictionary()


def owner_of(parameter: Tensor) -> Owner | None:
    link: _Link | None = _links.get(parameter)
    return link.owner() if link else None


def label(name: str, tensor: Tensor) -> str:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return f"{name} ({dtype}{list(tensor.shape)} on {tensor.device.type})"


@dataclass
class Entry:
    link: _Link
    name: str = ""
    label: str = ""  # what ranks must agree on
    facts: object = None  # what the label was made from


class Parameters:
    """`entries` has those that the owner has not lost to another, in the order of their names."""

    def __init__(self, owner: Owner, source: Callable[[], NamedParameters]) -> None:
        self._owner = weakref.ref(owner)
        self._source = source
        self._known: dict[Tensor, Entry] = {}
        self.entries: dict[Tensor, Entry] = {}

    def refresh(self) -> None:
        named = sorted(self._source(), key=lambda pair: pair[0])
        earlier, self._known = self._known, {}
        for name, parameter in named:
            if parameter not in self._known:
                entry = earlier.pop(parameter, None) or self._take(parameter)
                self._known[parameter] = self._update(entry, name, parameter)
        for gone in earlier.values():
            if gone.link.owner is self._owner:
                gone.link.owner = lambda: None
        self.entries = {p: e for p, e in self._known.items() if e.link.owner is self._owner}

    def _take(self, parameter: Tensor) -> Entry:
        link = _links[parameter] = _links.get(parameter) or _Link(parameter)
        link.owner = self._owner
        return Entry(link)

    def _update(self, entry: Entry, name: str, parameter: Tensor) -> Entry:
        if entry.link.owner() is None:
            entry.link.owner = self._owner
        facts = name, parameter.shape, parameter.dtype, parameter.device
        if facts != entry.facts:
            entry.name, entry.label, entry.facts = name, label(name, parameter), facts
            entry.link.hook(parameter)
        return entry
