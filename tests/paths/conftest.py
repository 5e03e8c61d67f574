import pytest

from cluster.conftest import new_job as new_job
from rigs.sites import TUN


@pytest.fixture
def sitelab(netlab):
    """As netlab, for a test that needs a relay."""
    if not TUN.exists():
        pytest.skip(f"the relay needs {TUN}")
    return netlab
