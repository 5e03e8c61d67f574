"""Operations that ranks agree on before they start, so that they may come in any order and have
sizes that only the sender knows.

A rank with an operation that has not started takes part in rounds, on a thread and in a group of
their own. In a round, ranks gather each other's new offers. So all have the same table of offers,
and start the operations that everyone has offered in the same order.
"""

import collections
import json
import math
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol, TypeVar

from gradsum import _host
from gradsum._group import Group, create_group
from gradsum._job import Job, unheard
from gradsum._library import Error

_LONGEST_PAUSE = 0.02
_SECONDS_TO_WARN = 30
_DEFAULT_STALL_TIMEOUT = 1800
_JOIN = "join()"


class Waitable(Protocol):
    def wait(self, seconds: float = ...) -> bool: ...


class Started(NamedTuple):
    transfers: Sequence[Waitable] = ()
    finish: Callable[[], Any] = lambda: None  # makes the result, once they have ended


class Offer(NamedTuple):
    """It travels as JSON."""

    kind: str
    terms: Any = None  # what ranks must give alike
    detail: Any = None  # what this rank has to tell the others
    allows_join: bool = False  # whether it can do without the ranks that have joined


# Is given the group to work in, and each rank's detail. It runs on the negotiator's thread.
Start = Callable[[Group, list[Any]], Started]
StandIn = Callable[[Group, Offer], None]


class Negotiated:
    """An operation in flight. `result` is valid after wait()."""

    def __init__(self, job: Job, kind: str, start: Start) -> None:
        self.name = kind
        self.result: Any = None
        self.details: list[Any] = []  # each rank's, once it has started
        self._job = job
        self._start = start
        self._decided = threading.Event()
        self._started: Started | None = None
        self._failure: str | None = None
        self._lock = threading.Lock()

    def _as_its_caller(self) -> AbstractContextManager[None]:
        """A framework's modes belong to a thread, and others work on the operation."""
        return nullcontext()

    def _finish(self, started: Started) -> Any:
        return started.finish()

    def start(self, group: Group, details: list[Any]) -> None:
        self.details = details
        with self._as_its_caller():
            self._started = self._start(group, details)
        del self._start
        self._decided.set()

    def fail(self, cause: str) -> None:
        self._failure = cause
        self._decided.set()

    def wait(self, seconds: float = math.inf) -> bool:
        """Whether it finished in time."""
        deadline = time.monotonic() + seconds
        if not self._decided.wait(min(seconds, threading.TIMEOUT_MAX)):
            return False
        if self._failure:
            raise self._job.error(self._failure)
        started = self._started
        with self._as_its_caller():
            for transfer in started.transfers if started else ():
                if not transfer.wait(max(deadline - time.monotonic(), 0)):
                    return False
            with self._lock:
                if self._started:
                    self.result, self._started = self._finish(self._started), None
        return True


_Kind = TypeVar("_Kind", bound="Negotiator")
_negotiators: weakref.WeakKeyDictionary[Group, dict[str, Any]] = weakref.WeakKeyDictionary()


class Negotiator:
    def __init__(self, parent: Group, purpose: str) -> None:
        name = f"{purpose} of {parent.name[:50]}"
        self._group = create_group(parent.job, parent.ranks, name, parent.stall_timeout)
        self._changed = threading.Condition()
        self._is_running = False
        self._unnamed: collections.Counter[str | None] = collections.Counter()
        self._pending: dict[str, Negotiated] = {}  # this rank's, by their labels
        self._news: list[tuple[str, Offer]] = []
        self._offers: dict[str, dict[int, Offer]] = {}  # by label, then by rank
        self._stand_in: StandIn | None = None
        parent.before_close.append(self._close)

    @classmethod
    def of(cls: type[_Kind], group: Group, purpose: str) -> _Kind:
        """Each purpose has its own names and its own order."""
        group.job.check_process()
        with group.job.lock:
            if not group.is_open:
                raise Error("cannot start an operation: this process has left the group")
            known: dict[str, _Kind] = _negotiators.setdefault(group, {})
            if purpose not in known:
                known[purpose] = cls(group, purpose)
            return known[purpose]

    def offer(
        self, name: str | None, offer: Offer, operation: Negotiated, origin: str | None = None
    ) -> None:
        """Returns at once. Operations without a name are matched by their order. Those from the
        callbacks of a group, their `origin`, have an order of their own."""
        if name is not None:
            return self._add(f'"{name}"', offer, operation)
        with self._changed:
            self._unnamed[origin] += 1
            label = f"number {self._unnamed[origin]}"
            label += "" if origin is None else f" in the callbacks of group {origin}"
            self._add(label, offer, operation)

    def join(self, stand_in: StandIn) -> Negotiated:
        """Until all ranks have called it, `stand_in` takes this rank's part in their operations.
        The result is the rank that was last."""

        def start(_: Group, __: list[Any]) -> Started:
            self._unnamed.clear()  # the ranks' counts differ by now
            last = list(self._offers[_JOIN])[-1]
            return Started(finish=lambda: last)

        self._stand_in = stand_in
        operation = Negotiated(self._group.job, "the call", start)
        self._add(_JOIN, Offer(operation.name), operation)
        return operation

    def _add(self, label: str, offer: Offer, operation: Negotiated) -> None:
        self._group.job.check_process()
        with self._changed:
            if label in self._pending:
                raise ValueError(f"{label} is in flight already; wait for it, or use another name")
            self._pending[label] = operation
            self._news.append((label, offer))
            self._changed.notify_all()
            if not self._is_running:
                self._is_running = True
                self._group.tasks.put(self._run)

    def _close(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._is_running)
        self._group.close()

    # ---- On the negotiator's thread ----

    def _run(self) -> None:
        try:
            with unheard():
                self._hold_rounds()
        except Exception as error:
            cause = str(error) if isinstance(error, Error) else repr(error)
            if self._group.is_open:
                self._group.job.abort(cause)  # this rank is out of step with the others
            with self._changed:
                for label, operation in self._pending.items():
                    operation.fail(f"{operation.name} {label} failed: {cause}")
                self._pending, self._news, self._is_running = {}, [], False
                self._changed.notify_all()

    def _hold_rounds(self) -> None:
        """A round waits for every rank, so it brings no news only if all wait for different
        operations. Then they look again after a pause."""
        idle, latest_news = 0.0, time.monotonic()
        while True:
            with self._changed:
                if not self._pending:
                    self._is_running = False
                    self._changed.notify_all()
                    return
                self._changed.wait_for(lambda: self._news, min(idle / 4, _LONGEST_PAUSE))
                news, self._news = self._news, []
            heard = _host.allgather_json(self._group, news)
            for rank, offers in enumerate(heard):
                for label, offer in offers:
                    self._offers.setdefault(label, {})[rank] = Offer(*offer)
            if any(heard):
                self._start_those_ready()
                latest_news = time.monotonic()
            earlier, idle = idle, time.monotonic() - latest_news
            self._check_patience(earlier, idle)

    def _start_those_ready(self) -> None:
        joined = self._offers.get(_JOIN, {}).keys()
        for label in sorted(self._offers, key=lambda label: label == _JOIN):
            if len(self._offers[label].keys() | joined) == self._group.size:
                self._start(label, dict(sorted(self._offers[label].items())))
                del self._offers[label]

    def _start(self, label: str, offers: dict[int, Offer]) -> None:
        refusal = _refusal(label, offers, self._group.size)
        with self._changed:
            # Its name is free before its caller can know that it has started.
            operation = self._pending.pop(label) if self._group.rank in offers else None
        if operation and refusal:
            operation.fail(refusal)
        elif operation:
            try:
                operation.start(self._group, [offer.detail for offer in offers.values()])
            except Exception as error:
                operation.fail(f"{operation.name} {label} failed: {error}")
                raise
        elif self._stand_in and not refusal:
            self._stand_in(self._group, next(iter(offers.values())))

    def _check_patience(self, earlier: float, idle: float) -> None:
        if idle > _stall_timeout(self._group):
            raise Error(f"gave up after {idle:.3g} s: {self._describe_wait()}")
        if earlier // _SECONDS_TO_WARN < idle // _SECONDS_TO_WARN and self._group.rank == 0:
            words = f"gradsum: still waiting after {idle:.0f} s: {self._describe_wait()}"
            print(words, file=sys.stderr, flush=True)

    def _describe_wait(self) -> str:
        def describe(label: str, offers: dict[int, Offer]) -> str:
            absent = min(set(range(self._group.size)) - {*offers, *self._offers.get(_JOIN, ())})
            rank, offer = next(iter(offers.items()))
            return f"rank {rank} has submitted {offer.kind} {label}, but rank {absent} has not"

        waits = [describe(*pair) for pair in self._offers.items() if pair[0] != _JOIN]
        return "; ".join(waits[:4])


def _refusal(label: str, offers: dict[int, Offer], size: int) -> str | None:
    """Every rank finds the same one, and the job goes on."""
    (first, model), *others = offers.items()
    for rank, offer in others:
        if (offer.kind, offer.terms) != (model.kind, model.terms):
            return (
                f"rank {first} submitted {label} as {model.kind} of {json.dumps(model.terms)}, "
                f"but rank {rank} as {offer.kind} of {json.dumps(offer.terms)}"
            )
    if len(offers) < size and not model.allows_join:
        absent = min(set(range(size)) - offers.keys())
        return f"{model.kind} {label} needs every rank, but rank {absent} is in join()"
    return None


def _stall_timeout(group: Group) -> float:
    stated = group.job.setting("GRADSUM_STALL_TIMEOUT")
    return group.stall_timeout or float(stated or _DEFAULT_STALL_TIMEOUT)
