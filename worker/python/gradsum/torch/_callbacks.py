"""Runs the callbacks of a group's futures in an order that is the same on every rank.

PyTorch runs a callback on whichever thread comes second: the one that completes the future, or the
one that attaches the callback. Here all run in their group's queue, in the order in which they
were attached. Collectives that they start then have an order of their own, which _transfer keeps
apart from that of the script's.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.futures import Future

from gradsum._group import Group

Callback = Callable[[Future[Any]], Any]

# then() returns this class, and only a future from then() can carry an error to C++. So a subclass
# cannot do this job, and the two methods are replaced. Other futures behave as ever.
_Native: Any = torch._C.Future
_then, _add_done_callback = _Native.then, _Native.add_done_callback
_collect_all: Any = torch._C._collect_all


class _Origin(NamedTuple):
    group: Group
    group_name: str
    devices: list[Any] | None


_origins: weakref.WeakKeyDictionary[Future[Any], _Origin] = weakref.WeakKeyDictionary()
_running = threading.local()


def running_group() -> str | None:
    """The name of the group whose future has called back, if this thread is in such a callback."""
    return getattr(_running, "group_name", None)


def make_future(
    group: Group, group_name: str, device: torch.device, wait: Callable[[], Any]
) -> Future[Any]:
    """Its outcome is that of `wait`, which runs in the group's queue."""
    _Native.then, _Native.add_done_callback = _ordered_then, _ordered_add_done_callback
    torch._C._collect_all = _ordered_collect_all  # type: ignore[assignment]
    origin = _Origin(group, group_name, [device] if device.type == "cuda" else None)
    start: Future[None] = Future(devices=origin.devices)
    future: Future[Any] = _then(start, lambda _: wait())
    _origins[future] = origin
    group.tasks.put(functools.partial(start.set_result, None))
    return future


def _call(group_name: str, future: Future[Any], callback: Callback, _: object) -> Any:
    with contextlib.suppress(RuntimeError):  # the callback may look at the error
        future.wait()  # makes this thread's CUDA streams wait for the value
    earlier, _running.group_name = running_group(), group_name
    try:
        return callback(future)
    finally:
        _running.group_name = earlier


def _attach(method: Callable[..., Any], future: Future[Any], callback: Callback) -> Any:
    origin = _origins.get(future)
    if not origin:
        return method(future, callback)
    start: Future[None] = Future(devices=origin.devices)
    following = method(start, functools.partial(_call, origin.group_name, future, callback))
    if following is not None:
        _origins[following] = origin
    origin.group.tasks.put(lambda: _add_done_callback(future, lambda _: start.set_result(None)))
    return following


def _ordered_then(future: Future[Any], callback: Callback) -> Any:
    return _attach(_then, future, callback)


def _ordered_add_done_callback(future: Future[Any], callback: Callback) -> None:
    _attach(_add_done_callback, future, callback)


def _ordered_collect_all(futures: list[Future[Any]]) -> Any:
    collected = _collect_all(futures)
    if origin := next(filter(None, map(_origins.get, futures)), None):
        _origins[collected] = origin
    return collected
