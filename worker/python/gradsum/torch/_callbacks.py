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

from gradsum._job import WAIT_SLICE
from gradsum._tasks import TaskQueue, threads

Callback = Callable[[Future[Any]], Any]

# then() returns this class, and only a future from then() can carry an error to C++. So a subclass
# cannot do this job, and its methods are replaced. Other futures' callbacks run as ever.
_Native: Any = torch._C.Future
_then, _add_done_callback, _wait = _Native.then, _Native.add_done_callback, _Native.wait
_collect_all: Any = torch._C._collect_all


class Queue(NamedTuple):
    tasks: TaskQueue
    group_name: str


class _Origin(NamedTuple):
    queue: Queue
    devices: list[Any] | None


_origins: weakref.WeakKeyDictionary[Future[Any], _Origin] = weakref.WeakKeyDictionary()
_running = threading.local()


def running_group() -> str | None:
    """The name of the group whose future has called back, if this thread is in such a callback."""
    return getattr(_running, "group_name", None)


class Promise:
    """A future whose outcome is that of `wait`. That runs in the queue, or without one on a thread
    of its own, unless complete() comes first."""

    def __init__(self, queue: Queue | None, device: torch.device, wait: Callable[[], Any]) -> None:
        devices: list[Any] | None = [device] if device.type == "cuda" else None
        self._start: Future[None] = Future(devices=devices)
        self._lock = threading.RLock()
        self.future: Future[Any] = _then(self._start, lambda _: wait())
        _Native.wait = _interruptible_wait
        if queue:
            _Native.then, _Native.add_done_callback = _ordered_then, _ordered_add_done_callback
            torch._C._collect_all = _ordered_collect_all  # type: ignore[assignment]
            _origins[self.future] = _Origin(queue, devices)
        (queue.tasks.put if queue else threads.run)(self.complete)

    def complete(self) -> None:
        if self.future.done():  # one of its callbacks may hold the lock
            return
        with self._lock:
            if not self._start.done():
                self._start.set_result(None)


def _interruptible_wait(future: Future[Any]) -> Any:
    """PyTorch's own does not heed Ctrl-C."""
    if not future.done() and threading.current_thread() is threading.main_thread():
        ended = threading.Event()
        _add_done_callback(future, lambda _: ended.set())
        while not future.done():  # an earlier callback may hold that one up
            ended.wait(WAIT_SLICE)
    return _wait(future)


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
    tasks, group_name = origin.queue
    following = method(start, functools.partial(_call, group_name, future, callback))
    if following is not None:
        _origins[following] = origin
    tasks.put(lambda: _add_done_callback(future, lambda _: start.set_result(None)))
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
