"""What all tests share: the build folder, its programs on PATH, and no job in the environment."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from rigs.lab import SSHD, Lab, why_unavailable
from rigs.programs import BUILD, ROOT, put_on_path

JOB_PREFIXES = ("DMLC_", "BYTEPS_", "GRADSUM_", "PS_")
KEPT_PREFIXES = ("GRADSUM_BUILD", "GRADSUM_MODULE_PATH", "GRADSUM_TEST_")


def pytest_configure() -> None:
    for name in list(os.environ):
        if name.startswith(JOB_PREFIXES) and not name.startswith(KEPT_PREFIXES):
            del os.environ[name]
    put_on_path()
    # A script's background job ignores SIGINT, and so would every program that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def build() -> Path:
    """The build folder. Without one, tests would silently try an installed gradsum."""
    if not (BUILD / "build.ninja").exists():
        pytest.exit(f"{BUILD} holds no build; use tests/run, or set GRADSUM_BUILD", returncode=2)
    return BUILD


@pytest.fixture(autouse=True)
def races(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    """A process that is killed has no exit status to tell of a race, so reports go to files."""
    if not (options := os.environ.get("TSAN_OPTIONS")):
        yield
        return
    folder = tmp_path_factory.mktemp("races")
    os.environ["TSAN_OPTIONS"] = f"{options}:log_path='{folder}/race'"
    yield
    os.environ["TSAN_OPTIONS"] = options
    if reports := [file.read_text() for file in folder.iterdir()]:
        pytest.fail("".join(reports), pytrace=False)


@pytest.fixture(scope="session")
def shared_data() -> Path:
    """Corpora that are not part of the project."""
    folder = Path(os.environ.get("GRADSUM_TEST_DATA") or ROOT.parent / "shared" / "data")
    if not folder.is_dir():
        pytest.skip(f"there are no corpora in {folder}; GRADSUM_TEST_DATA can name another folder")
    return folder


@pytest.fixture
def gpu_doubles(build: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """Programs started by this test load GPU modules that run on the CPU (see gpu/README.md)."""
    if not (build / "tests/gpu/libgpu_doubles.so").exists():
        pytest.skip("the build found no CUDA toolkit, whose headers the GPU doubles need")
    monkeypatch.setenv("GRADSUM_MODULE_PATH", str(build / "tests/gpu/modules"))


@pytest.fixture
def netlab() -> Iterator[Callable[..., Lab]]:
    """netlab(hosts=7, rate="400mbit") gives a Lab that lasts until the test ends."""
    if reason := why_unavailable():
        pytest.skip(reason)
    with contextlib.ExitStack() as labs:
        yield lambda hosts, rate="none": labs.enter_context(Lab(hosts, rate))


@pytest.fixture
def sshd_lab(netlab: Callable[..., Lab]) -> Callable[..., tuple[Lab, list[str]]]:
    """As netlab, with sshd on every host. It also gives the ssh command that logs in there."""
    if not SSHD.exists():
        pytest.skip("openssh-server is missing; tests/run leaves it out, as it starts a service")
    return lambda **options: (lab := netlab(**options), lab.start_sshd())
