"""Runs tasks in the background, in queues that never wait for each other.

A task may block for as long as another rank likes, so a queue has a thread to itself while it has
tasks. Of the threads that have run out of tasks, the process keeps one.
"""

import collections
import os
import queue
import threading
import traceback
from collections.abc import Callable

Task = Callable[[], object]


class _Threads:
    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._busy = 0
        self._has_spare = False

    def run(self, task: Task) -> None:
        with self._changed:
            self._tasks.put(task)
            self._busy += 1
            had_spare, self._has_spare = self._has_spare, False
        if not had_spare:
            threading.Thread(target=self._serve, name="gradsum", daemon=True).start()

    def _serve(self) -> None:
        while True:
            self._tasks.get()()
            with self._changed:
                self._busy -= 1
                self._changed.notify_all()
                if self._has_spare:
                    return
                self._has_spare = True

    def wait_until_idle(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._busy, seconds)


threads = _Threads()
os.register_at_fork(after_in_child=lambda: _Threads.__init__(threads))


class TaskQueue:
    """Runs its tasks one after another."""

    def __init__(self) -> None:
        self._tasks: collections.deque[Task] = collections.deque()  # the first is running
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    @property
    def is_empty(self) -> bool:
        return not self._tasks

    def put(self, task: Task) -> None:
        if self._thread is threading.current_thread():
            task()  # the task that is running may be about to wait for this one
            return
        with self._changed:
            self._tasks.append(task)
            if len(self._tasks) == 1:
                threads.run(self._drain)

    def _drain(self) -> None:
        self._thread = threading.current_thread()
        while True:
            try:
                self._tasks[0]()
            except Exception:
                traceback.print_exc()
            with self._changed:
                self._tasks.popleft()
                if self.is_empty:
                    self._thread = None
                    self._changed.notify_all()
                    return

    def wait_until_empty(self) -> None:
        if self._thread is not threading.current_thread():
            with self._changed:
                self._changed.wait_for(lambda: self.is_empty)
