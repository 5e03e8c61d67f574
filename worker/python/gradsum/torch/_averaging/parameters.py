"""The parameters that a wrapper has at present, and the hooks through which it hears of them."""

import itertools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

NamedParameters = Iterable[tuple[str, Tensor]]


def no_parameters() -> NamedParameters:
    """The source of a wrapper whose ranks each step by their own gradients."""
    return []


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


# By the parameter's id(). A link is held only by its parameter's hooks, and beside its parameter.
_links: weakref.WeakValueDictionary[int, _Link] = weakref.WeakValueDictionary()


def owner_of(parameter: Tensor) -> Owner | None:
    link = _links.get(id(parameter))
    return link.owner() if link else None


def was_ever_wrapped(parameter: Tensor) -> bool:
    return id(parameter) in _links


def label(name: str, tensor: Tensor) -> str:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return f"{name} ({dtype}{list(tensor.shape)} on {tensor.device.type})"


@dataclass
class Entry:
    link: _Link
    name: str
    label: str  # what ranks must agree on


class Parameters:
    """`entries` has those that the owner has not lost to another, in the order of their names."""

    def __init__(self, owner: Owner, source: Callable[[], NamedParameters]) -> None:
        self._owner = weakref.ref(owner)
        self._source = source
        self._known: dict[Tensor, Entry] = {}
        self._facts: object = None  # what those were made from
        self._owned: list[bool] | None = None  # for each of those
        self.entries: dict[Tensor, Entry] = {}

    def refresh(self) -> None:
        named = list(self._source())
        facts = [(name, id(p), p.shape, p.dtype, p.device) for name, p in named]
        if facts != self._facts:
            self._facts, self._owned = facts, None
            self._follow(sorted(named, key=lambda pair: pair[0]))
        for entry in self._known.values():
            if entry.link.owner() is None:
                entry.link.owner = self._owner
        owned = [entry.link.owner is self._owner for entry in self._known.values()]
        if owned != self._owned:
            self._owned = owned
            self.entries = dict(itertools.compress(self._known.items(), owned))

    def _follow(self, named: NamedParameters) -> None:
        earlier, self._known = self._known, {}
        for name, parameter in named:
            if parameter not in self._known:
                entry = earlier.pop(parameter, None)
                link = entry.link if entry else self._take(parameter)
                link.hook(parameter)
                self._known[parameter] = Entry(link, name, label(name, parameter))
        for gone in earlier.values():
            if gone.link.owner is self._owner:
                gone.link.owner = lambda: None

    def _take(self, parameter: Tensor) -> _Link:
        link = _links.setdefault(id(parameter), _Link(parameter))
        link.owner = self._owner
        return link
