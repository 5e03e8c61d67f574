"""This process's place in a job, from joining it to leaving it.

Python runs signal handlers only on the main thread, between calls into C. So the calls that cannot
be cut short, such as joining and leaving, run on other threads, and waits come in slices.
"""

import contextlib
import contextvars
import ctypes
import os
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from gradsum._library import (
    OK,
    REGROUPED,
    Error,
    InitOptions,
    Interrupted,
    Regrouped,
    Way,
    last_error,
    lib,
)
from gradsum._tasks import threads

if TYPE_CHECKING:
    from gradsum._group import Group

WAIT_SLICE = 0.1

Settings = Mapping[str, object]

_ADVICE = "Only a function under gradsum.torch.elastic.run goes on by itself after that"

_is_unheard = contextvars.ContextVar("is_unheard", default=False)


@contextlib.contextmanager
def unheard() -> Iterator[None]:
    """For work in the background. If its errors never reach the script, leaving tells of them."""
    token = _is_unheard.set(True)
    try:
        yield
    finally:
        _is_unheard.reset(token)


class Job:
    """The constructor returns once the job has assembled. `settings` override the environment."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.context = ctypes.c_void_p()
        self.lock = threading.RLock()  # keeps calls on any of its contexts from following its end
        self.groups: set[Group] = set()  # that are open, or still have operations
        self._process, self._getpid = os.getpid(), os.getpid
        self._departure: int | None = None
        self.is_leaving = False
        self.is_detached = False
        self.is_awaited = False  # it is a newcomer, and the others wait for it in elastic.run()
        self._known_failure: str | None = None
        self._join()
        self.rank: int = lib.gradsum_rank(self.context)
        self.size: int = lib.gradsum_size(self.context)
        self.min_size: int = lib.gradsum_min_size(self.context)  # 0 unless it is elastic
        self.max_staleness: int = lib.gradsum_max_staleness(self.context)  # 0 if it is synchronous
        self.local_rank: int = lib.gradsum_local_rank(self.context)
        self.local_size: int = lib.gradsum_local_size(self.context)

    def _join(self) -> None:
        interrupted, done = threading.Event(), threading.Event()
        entries = [os.fsencode(f"{name}={value}") for name, value in self.settings.items()]
        options = InitOptions(
            ctypes.sizeof(InitOptions),
            (ctypes.c_char_p * (len(entries) + 1))(*entries),
            Interrupted(lambda _: interrupted.is_set()),
        )

        def join() -> None:
            if lib.gradsum_init(options, self.context) == OK:
                self._departure = lib.gradsum_departure_create(self.context)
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
        if self.is_detached:
            raise Error("this process is exiting")

    def failure(self, message: str) -> Error:
        """The job's failure, for the script. Leaving will not tell of it again."""
        self._known_failure = message
        return Error(message)

    def error(self, message: str) -> Error:
        """For a cause that may or may not have ended the job."""
        with self.lock:
            status = None if self.is_leaving else lib.gradsum_check(self.context)
        if status == REGROUPED:
            return Regrouped(message if _ADVICE in message else f"{message}. {_ADVICE}")
        return Error(message) if status == OK or _is_unheard.get() else self.failure(message)

    def latest_error(self) -> Error:
        """That of this thread's last call."""
        return self.error(last_error())

    def abort(self, cause: str) -> None:
        """Fails the job everywhere, of which the script has yet to hear. A regrouping puts the
        ranks back in step, so then it does nothing."""
        with self.lock:
            if not self.is_leaving and not self.has_regrouped:
                lib.gradsum_abort(self.context, cause.encode(errors="replace"))

    def call(self, name: str, *arguments: object) -> None:
        """Calls gradsum_NAME(), which needs a context of this job's."""
        self.check_process()
        with self.lock:
            self._check_usable()
            if getattr(lib, f"gradsum_{name}")(*arguments) != OK:
                raise self.latest_error()

    def _check_usable(self) -> None:
        self.check_process()
        self.check_attached()
        if self.is_leaving:
            raise Error(self._known_failure or "this process has left the job")

    def check(self) -> None:
        """Raises if the job has failed or regrouped."""
        with self.lock:
            self.call("check", self.context)

    @property
    def has_regrouped(self) -> bool:
        with self.lock:
            return not self.is_leaving and lib.gradsum_check(self.context) == REGROUPED

    def setting(self, name: str) -> str:
        return str(self.settings.get(name) or os.environ.get(name, "")).strip()

    def commit(self) -> None:
        """Returns on every rank that stays in the job, or raises on every one. It cannot be taken
        back, so the machine gives up if a signal's handler raises meanwhile."""
        self._check_usable()
        done, failures = threading.Event(), []

        def commit() -> None:
            if lib.gradsum_commit(self.context) != OK:
                failures.append(last_error())
            done.set()

        threads.run(commit)
        try:
            while not done.wait(WAIT_SLICE):
                pass
        except BaseException:
            cause = "it was interrupted in a commit"
            lib.gradsum_abort_machine(self.context, cause.encode())
            done.wait()
            self.leave_after_crash(cause)
            raise
        if failures:
            raise self.error(failures[0])

    def regroup(self) -> None:
        """Takes the new ranks, after Regrouped was raised. All groups so far are then retired."""
        with self.lock:
            retired, self.groups = self.groups, set()
            for group in retired:
                group.retire()
        for group in retired:
            group.tasks.wait_until_empty()
        with self.lock:
            try:
                self.call("regroup", self.context)
            finally:
                self.plan_departure(Way.FINALIZE)
            self.rank, self.size = lib.gradsum_rank(self.context), lib.gradsum_size(self.context)

    def plan_departure(self, way: Way) -> None:
        with self.lock:
            if not self.is_leaving:
                lib.gradsum_departure_plan(self._departure, self.context, way)

    def leave_after_crash(self, cause: str) -> None:
        """An elastic job goes on without this machine. Any other fails everywhere."""
        if self.min_size and self.is_ours():
            self.plan_departure(Way.GIVE_UP)
        self.leave(cause)

    def ignore_failure_at_exit(self) -> None:
        lib.gradsum_departure_take_failure(self._departure)

    def leave(self, cause: str | None = None) -> None:
        """Begins to leave. With a cause, the job fails everywhere."""
        if not self.is_ours():
            return
        with self.lock:
            self.is_leaving = True
            self._known_failure = cause = self._known_failure or cause
            lib.gradsum_departure_begin(self._departure, cause and cause.encode(errors="replace"))

    def leave_if_failed(self) -> None:
        """So that the ranks can make another."""
        if not self.is_ours():
            return
        with self.lock:
            if not self.is_leaving and lib.gradsum_check(self.context) != OK:
                self.leave(last_error())

    def detach(self) -> None:
        """Lets the job outlive Python. Operations go on, but waits for them end."""
        with self.lock:
            self.is_detached = True
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # and so the operations' buffers
            if self._known_failure:
                self.leave()

    @property
    def is_over(self) -> bool:
        return bool(lib.gradsum_departure_wait(self._departure, 0))

    def wait_until_left(self) -> None:
        """Waits for all ranks to leave, and raises a failure that the caller has yet to hear of."""
        if not self.is_ours():
            return
        while not lib.gradsum_departure_wait(self._departure, WAIT_SLICE):
            pass
        for group in list(self.groups):
            group.tasks.wait_until_empty()
        failure = lib.gradsum_departure_take_failure(self._departure)
        if failure and not self._known_failure:
            raise self.failure(failure.decode(errors="replace"))
