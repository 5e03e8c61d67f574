"""Ctrl-C for a wait on a framework's thread, while the main thread, which alone runs signal
handlers, is stuck in C++. Python's wakeup descriptor shows that it was pressed."""

import contextlib
import math
import os
import signal
import threading
from collections.abc import Callable

from gradsum._job import WAIT_SLICE

_reader: int | None = None
_presses = 0
_lock = threading.Lock()


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def listen() -> None:
    global _reader
    if _reader is None and on_main_thread():
        _reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        earlier = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        if earlier != -1:
            signal.set_wakeup_fd(earlier)


def _count_presses(reader: int) -> int:
    """Several threads may be waiting, and each must hear."""
    global _presses
    with _lock:
        with contextlib.suppress(BlockingIOError):
            pressed = signal.SIGINT in os.read(reader, 65536)
            _presses += pressed and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        return _presses


def interruptibly(wait_for: Callable[[float], bool], seconds: float = math.inf) -> bool:
    if on_main_thread() or _reader is None:
        return wait_for(seconds)
    earlier = _count_presses(_reader)  # which may have been handled
    while not wait_for(min(seconds, WAIT_SLICE)):
        if _count_presses(_reader) > earlier:
            raise KeyboardInterrupt
        if (seconds := seconds - WAIT_SLICE) <= 0:
            return False
    return True
