"""The one job that the environment describes. A process group and the BytePS calls share it, since
its scheduler and servers serve one job."""

from collections.abc import Callable

from gradsum import _lifetime
from gradsum._job import Job


class _World:
    def __init__(self) -> None:
        self._job: Job | None = None
        self._users: set[str] = set()

    @property
    def is_in_use(self) -> bool:
        return bool(self._users)

    @property
    def latest_job(self) -> Job | None:
        return self._job

    def job_of(self, user: str) -> Job | None:
        return self._job if user in self._users and self._job and self._job.is_ours() else None

    def acquire(self, user: str, join: Callable[[], Job]) -> Job:
        if not self._job or not self._job.is_ours() or self._job.is_leaving:
            if self._job:
                self._job.wait_until_left()  # its ports may be needed again
            self._job, self._users = join(), set()
        self._users.add(user)
        return self._job

    def release(self, user: str) -> None:
        """The last user begins to leave the job."""
        self._users.discard(user)
        if self._job and not self._users:
            _lifetime.leave(self._job)


world = _World()
