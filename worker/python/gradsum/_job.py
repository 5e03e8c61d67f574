"""A context of libgradsum, and its operations.

Python runs signal handlers only on the main thread, between calls into C. So the calls that cannot
be cut short, joining and leaving, run on a thread of the job's own, and waits come in slices.
"""

import ctypes
import math
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable, Mapping

from gradsum._library import OK, PENDING, Error, InitOptions, Interrupted, Options, last_error, lib

WAIT_SLICE = 0.1

Settings = Mapping[str, object]


class Operation:
    """One that has started. Any thread may wait for it."""

    def __init__(self, job: "Job", handle: ctypes.c_void_p) -> None:
        self._job = job
        self._handle = handle
        self._release = lib.gradsum_release  # globals may be gone before this object is

    def __del__(self) -> None:
        if self._job.is_ours():
            self._release(self._handle)

    def is_pending(self) -> bool:
        return bool(lib.gradsum_wait_for(self._handle, 0) == PENDING)

    def wait(self, seconds: float = math.inf) -> bool:
        """Whether it finished in time. It raises Error if it failed."""
        self._job.check_process()
        deadline = time.monotonic() + seconds
        while (status := lib.gradsum_wait_for(self._handle, min(seconds, WAIT_SLICE))) == PENDING:
            seconds = deadline - time.monotonic()
            if seconds <= 0:
                return False
        self._job.forget(self)
        self._job.check(status)
        return True


class Job:
    """The constructor returns once the job has assembled. `settings` override the environment."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._process, self._getpid = os.getpid(), os.getpid
        self._context = ctypes.c_void_p()
        self._lock = threading.RLock()  # keeps calls on the context from following its end
        self._buffers: dict[Operation, object] = {}
        self._chores: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._joined, self._left = threading.Event(), threading.Event()
        self._leaving = False
        self._abandoned = False
        self._failure: str | None = None
        self._reported: set[str] = set()
        self._aborted = False
        self._thread = threading.Thread(target=self._live, name="gradsum", daemon=True)
        self._thread.start()
        self._await_assembly()
        self.rank: int = lib.gradsum_rank(self._context)
        self.size: int = lib.gradsum_size(self._context)
        self.local_rank: int = lib.gradsum_local_rank(self._context)
        self.local_size: int = lib.gradsum_local_size(self._context)

    def _await_assembly(self) -> None:
        try:
            self._joined.wait()
        except BaseException:
            self._abandoned = True
            self._joined.wait()
            self.leave("it was interrupted while joining")
            self._left.wait()
            raise
        if not self._context:
            raise Error(self._failure)

    def _join(self) -> int:
        entries = [os.fsencode(f"{name}={value}") for name, value in self.settings.items()]
        options = InitOptions(
            ctypes.sizeof(InitOptions),
            (ctypes.c_char_p * (len(entries) + 1))(*entries),
            Interrupted(lambda _: self._abandoned),
        )
        return int(lib.gradsum_init(options, self._context))

    def _live(self) -> None:
        if self._join() == OK:
            self._joined.set()
            while self._do_chore():
                pass
            self._failure = None if lib.gradsum_finalize(self._context) == OK else last_error()
            self._buffers.clear()
        else:
            self._failure = last_error()
            self._joined.set()
        self._left.set()

    def _do_chore(self) -> bool:
        chore = self._chores.get()
        try:
            if chore:
                chore()
        except Exception:
            traceback.print_exc()
        return chore is not None

    def is_ours(self) -> bool:
        """False in a forked child, which has the job's memory but none of its threads."""
        return self._getpid() == self._process

    def check_process(self) -> None:
        if not self.is_ours():
            raise Error("a forked child cannot use its parent's job")

    def check(self, status: int) -> None:
        if status != OK:
            message = last_error()
            self._reported.add(message)
            raise Error(message)

    def start(self, name: str, *arguments: object, options: Options, buffers: object) -> Operation:
        """Calls gradsum_NAME(). `buffers` is kept alive for as long as the library uses them."""
        self.check_process()
        handle = ctypes.c_void_p()
        with self._lock:
            if self._leaving:
                raise Error(f"cannot start a {name}: this process has left the job")
            oldest = next(iter(self._buffers), None)
            if oldest and not oldest.is_pending():
                self.forget(oldest)
            # Noted first, since Ctrl-C may come between the call and the next line.
            operation = Operation(self, handle)
            self._buffers[operation] = buffers
            self.check(getattr(lib, f"gradsum_{name}")(self._context, *arguments, options, handle))
        return operation

    def forget(self, operation: Operation) -> None:
        with self._lock:
            self._buffers.pop(operation, None)

    def defer(self, chore: Callable[[], object]) -> None:
        """Runs `chore` on the job's thread, after the chores before it."""
        with self._lock:
            if not self._leaving and threading.current_thread() is not self._thread:
                self._chores.put(chore)
                return
        chore()  # the thread cannot wait for itself

    def leave(self, cause: str | None = None) -> None:
        """Begins to leave. With a cause, the job fails everywhere."""
        if not self.is_ours():
            return
        with self._lock:
            if self._leaving:
                return
            self._leaving = True
            if cause and self._context:
                self._aborted = True
                lib.gradsum_abort(self._context, cause.encode(errors="replace"))
            self._chores.put(None)

    @property
    def is_leaving(self) -> bool:
        return self._leaving

    @property
    def is_over(self) -> bool:
        """It has been left, and there is no failure to tell of."""
        return self._left.is_set() and not self._failure

    def wait_until_left(self) -> None:
        """Waits for all ranks to leave, and raises a failure that the caller has yet to hear of."""
        if not self.is_ours():
            return
        self._left.wait()
        self._thread.join()
        failure, self._failure = self._failure, None
        if failure and failure not in self._reported and not self._aborted:
            raise Error(failure)
