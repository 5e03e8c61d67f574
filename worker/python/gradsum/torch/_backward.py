"""Waiting inside backward(): at its end, and so that Ctrl-C is heard."""

import functools
import math
from collections.abc import Callable

import torch

from gradsum import _interrupts
from gradsum._negotiation import Waitable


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


def listen_for_interrupts() -> None:
    """On a GPU, backward() ends on a thread of autograd's."""
    if torch.backends.cuda.is_built():
        _interrupts.listen()


def interruptibly(wait_for: Callable[[float], bool], seconds: float = math.inf) -> bool:
    return _interrupts.interruptibly(wait_for, seconds) if is_running() else wait_for(seconds)


def wait(transfer: Waitable) -> None:
    interruptibly(transfer.wait)
