"""A context of libgradsum, and its operations.

Python runs signal handlers only on the main thread, between calls into C. So the calls that cannot
be cut short, joining and leaving, run on other threads, and waits come in slices.
"""

import ctypes
import math
import os
import threading
import time
from collections.abc import Mapping

from gradsum._library import OK, PENDING, Error, InitOptions, Interrupted, Options, last_error, lib
from gradsum._tasks import TaskQueue, threads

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
            self._job.check_attached()
        self._job.forget(self)
        if status != OK:
            raise self._job.failure(last_error())
        return True


class Job:
    """The constructor returns once the job has assembled. `settings` override the environment."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.tasks = TaskQueue()
        self._process, self._getpid = os.getpid(), os.getpid
        self._context = ctypes.c_void_p()
        self._departure: int | None = None
        self._lock = threading.RLock()  # keeps calls on the context from following its end
        self._buffers: dict[Operation, object] = {}
        self._leaving = False
        self._detached = False
        self._known_failure: str | None = None
        self._join()
        self.rank: int = lib.gradsum_rank(self._context)
        self.size: int = lib.gradsum_size(self._context)
        self.local_rank: int = lib.gradsum_local_rank(self._context)
        self.local_size: int = lib.gradsum_local_size(self._context)

    def _join(self) -> None:
        interrupted, done = threading.Event(), threading.Event()
        entries = [os.fsencode(f"{name}={value}") for name, value in self.settings.items()]
        options = InitOptions(
            ctypes.sizeof(InitOptions),
            (ctypes.c_char_p * (len(entries) + 1))(*entries),
            Interrupted(lambda _: interrupted.is_set()),
        )

        def join() -> None:
            if lib.gradsum_init(options, self._context) == OK:
                self._departure = lib.gradsum_departure_create(self._context)
            else:
                self._known_failure = last_error()
            done.set()

        threads.run(join)
        try:
            done.wait()
        except BaseException:
            interrupted.set()
            done.wait()
            if self._departure:
                self.leave("it was interrupted while joining")
                self.wait_until_left()
            raise
        if not self._departure:
            raise Error(self._known_failure or "out of memory while joining the job")

    def is_ours(self) -> bool:
        """False in a forked child, which has the job's memory but none of its threads."""
        return self._getpid() == self._process

    def check_process(self) -> None:
        if not self.is_ours():
            raise Error("a forked child cannot use its parent's job")

    def check_attached(self) -> None:
        if self._detached:
            raise Error("this process is exiting")

    def failure(self, message: str) -> Error:
        """The job's failure, for the script. Leaving will not tell of it again."""
        self._known_failure = message
        return Error(message)

    def start(self, name: str, *arguments: object, options: Options, buffers: object) -> Operation:
        """Calls gradsum_NAME(). `buffers` is kept alive for as long as the library uses them."""
        self.check_process()
        handle = ctypes.c_void_p()
        with self._lock:
            self.check_attached()
            if self._leaving:
                raise Error(f"cannot start a {name}: this process has left the job")
            oldest = next(iter(self._buffers), None)
            if oldest and not oldest.is_pending():
                self.forget(oldest)
            # Noted first, since Ctrl-C may come between the call and the next line.
            operation = Operation(self, handle)
            self._buffers[operation] = buffers
            if getattr(lib, f"gradsum_{name}")(self._context, *arguments, options, handle) != OK:
                message = last_error()
                goes_on = lib.gradsum_check(self._context) == OK
                raise Error(message) if goes_on else self.failure(message)
        return operation

    def forget(self, operation: Operation) -> None:
        with self._lock:
            self._buffers.pop(operation, None)

    def leave(self, cause: str | None = None) -> None:
        """Begins to leave. With a cause, the job fails everywhere."""
        if not self.is_ours():
            return
        with self._lock:
            self._leaving = True
            cause = cause or self._known_failure
            lib.gradsum_departure_begin(self._departure, cause and cause.encode(errors="replace"))

    def detach(self) -> None:
        """Lets the job outlive Python. Operations go on, but waits for them end."""
        with self._lock:
            self._detached = True
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # and so the operations' buffers
            if self._known_failure:
                self.leave()

    @property
    def is_leaving(self) -> bool:
        return self._leaving

    @property
    def is_over(self) -> bool:
        return bool(lib.gradsum_departure_wait(self._departure, 0))

    def wait_until_left(self) -> None:
        """Waits for all ranks to leave, and raises a failure that the caller has yet to hear of."""
        if not self.is_ours():
            return
        while not lib.gradsum_departure_wait(self._departure, WAIT_SLICE):
            pass
        self.tasks.wait_until_empty()
        self._buffers.clear()
        failure = lib.gradsum_departure_take_failure(self._departure)
        if failure and not self._known_failure:
            raise self.failure(failure.decode(errors="replace"))
