"""Rank 0 hears from every other rank through PyTorch's store, and replies to them all.

The store may hold keys from an earlier group or attempt. So ranks answer a request that is new each
time, and collect the reply under a key that is new too.
"""

import contextlib
import json
import secrets
import time
from collections.abc import Iterator
from typing import Any

from torch._C._distributed_c10d import Store

from gradsum._library import Error


class RollCall:
    def __init__(self, store: Store, rank: int, size: int) -> None:
        self._store = store
        self._rank = rank
        self._token = secrets.token_hex(16)
        self._keys = {other: f"{self._token}/{other}" for other in range(1, size)}
        self._reply_keys: list[str] = []

    def call(self, seconds: float) -> list[int]:
        """For rank 0. Returns the ranks that have not answered in time."""
        self._store.set("request", self._token)
        if self._wait_for(list(self._keys.values()), seconds):
            return []
        return [rank for rank, key in self._keys.items() if not self._store.check([key])]

    def answers(self) -> list[Any]:
        """Those that have come, in the order of their ranks."""
        keys = [key for key in self._keys.values() if self._store.check([key])]
        pairs = [json.loads(self._take(key)) for key in keys]
        self._reply_keys = [reply_key for reply_key, _ in pairs]
        return [answer for _, answer in pairs]

    def reply(self, value: object) -> None:
        """To those whose answers were taken."""
        self._store.set("request", "")
        for key in self._reply_keys:
            self._store.set(key, json.dumps(value))

    def wait_until_read(self, seconds: float) -> None:
        for _ in _polls(seconds):
            if not any(self._store.check([key]) for key in self._reply_keys):
                return

    def answer(self, value: object, seconds: float) -> Any:
        """For the other ranks. Returns the reply, or None if none came in time."""
        store, answered = self._store, ""
        for _ in _polls(seconds):
            if store.check([self._token]):
                return json.loads(self._take(self._token))
            request = store.get("request").decode() if store.check(["request"]) else ""
            if request not in ("", answered):
                store.set(f"{request}/{self._rank}", json.dumps([self._token, value]))
                answered = request
        return None

    def _wait_for(self, keys: list[str], seconds: float) -> bool:
        return not keys or any(self._store.check(keys) for _ in _polls(seconds))

    def _take(self, key: str) -> bytes:
        value = self._store.get(key)
        with contextlib.suppress(RuntimeError):  # a script's own store need not delete
            self._store.delete_key(key)
        return value


def _polls(seconds: float) -> Iterator[None]:
    """The store's own waits do not heed Ctrl-C."""
    start = time.monotonic()
    yield
    while (waited := time.monotonic() - start) < seconds:
        time.sleep(min(0.002 + waited / 10, 0.2))
        yield


def monitored_barrier(store: Store, rank: int, size: int, seconds: float, names_all: bool) -> None:
    """Names the ranks that are late, in the words that scripts know from Gloo. No operation is left
    unfinished then, so the job goes on."""
    roll_call = RollCall(store, rank, size)
    if rank == 0:
        late = roll_call.call(seconds)[: None if names_all else 1]
        who = f"{'Ranks' if names_all else 'Rank'} {', '.join(map(str, late))}"
        cause = f"{who} failed to pass monitoredBarrier in {seconds * 1000:.0f} ms"
        failure = f"Rank 0 timed out in monitoredBarrier. {cause}" if late else ""
        roll_call.answers()
        roll_call.reply(failure)
        roll_call.wait_until_read(seconds)
    else:
        # Rank 0 may begin a whole timeout later, and then wait as long for another rank.
        reply = roll_call.answer(None, 2 * seconds)
        failure = reply != "" and (
            f"Rank {rank} successfully reached monitoredBarrier, but received errors while waiting "
            f"for send/recv from rank 0: {reply or 'it did not reply in time'}"
        )
    if failure:
        raise Error(failure)
