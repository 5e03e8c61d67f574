"""Waiting inside backward(): at its end, and so that Ctrl-C is heard."""

import contextlib
import functools
import math
import os
import signal
import threading
from collections.abc import Callable

import torch

from gradsum._job import WAIT_SLICE
from gradsum.torch._negotiation import Waitable


def is_running() -> bool:
    return torch._C._current_graph_task_id() != -1


def at_end(callback: Callable[[], None]) -> None:
    """Calls back when the running backward pass ends, after the callbacks queued before."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def at_outermost_end(callback: Callable[[], None]) -> None:
    """As at_end(), but past the inner passes that reentrant checkpointing runs. If the pass fails,
    the callback is dropped at once: it is kept in no cycle."""
    at_end(functools.partial(_arrive, callback))


def _arrive(callback: Callable[[], None]) -> None:
    hooks: list[torch.utils.hooks.RemovableHandle] = []

    def move_out(_: object) -> None:
        while hooks:
            hooks.pop().remove()
        at_outermost_end(callback)

    outer = torch._C._current_autograd_node()
    following = [node for node, _ in outer.next_functions if node] if outer else []
    hooks.extend(node.register_prehook(move_out) for node in following)
    if not following:
        callback()


class _Interrupts:
    """On a GPU, backward() ends on a thread of autograd's, while the main thread, which alone runs
    signal handlers, is stuck in C++. Python's wakeup descriptor shows that Ctrl-C was pressed."""

    def __init__(self) -> None:
        self._reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        earlier = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        if earlier != -1:
            signal.set_wakeup_fd(earlier)

    def take(self) -> bool:
        with contextlib.suppress(BlockingIOError):
            pressed = signal.SIGINT in os.read(self._reader, 65536)
            return pressed and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        return False


_interrupts = functools.cache(_Interrupts)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def listen_for_interrupts() -> None:
    if _on_main_thread() and torch.backends.cuda.is_built():
        _interrupts()


def interruptibly(wait_for: Callable[[float], bool], seconds: float = math.inf) -> bool:
    if _on_main_thread() or not is_running() or not _interrupts.cache_info().currsize:
        return wait_for(seconds)
    _interrupts().take()  # an earlier one, which may have been handled
    while not wait_for(min(seconds, WAIT_SLICE)):
        if _interrupts().take():
            raise KeyboardInterrupt
        if (seconds := seconds - WAIT_SLICE) <= 0:
            return False
    return True


def wait(transfer: Waitable) -> None:
    interruptibly(transfer.wait)
