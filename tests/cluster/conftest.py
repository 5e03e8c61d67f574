import contextlib
import functools

import pytest

from cluster.jobs import make_job


@pytest.fixture
def new_job():
    """new_job(workers, servers, procs, **variables) gives a Job that ends with the test."""
    with contextlib.ExitStack() as cleanup:
        yield functools.partial(make_job, cleanup)
