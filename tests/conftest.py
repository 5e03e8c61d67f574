"""What all tests share: the build folder, its programs on PATH, and no job in the environment."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("GRADSUM_BUILD") or ROOT / "build").resolve()

JOB_PREFIXES = ("DMLC_", "BYTEPS_", "GRADSUM_", "PS_")
KEPT_PREFIXES = ("GRADSUM_BUILD", "GRADSUM_MODULE_PATH", "GRADSUM_TEST_")
COMMAND_FOLDERS = ("deploy", "scheduler", "server", "worker/daemon", "worker/bench", "worker/bert")


def program_folders() -> list[Path]:
    """Where the commands and the test programs are. Meson keeps objects in folders named *.p."""
    tests = [Path(folder) for folder, _, _ in os.walk(BUILD / "tests")]
    return [BUILD / folder for folder in COMMAND_FOLDERS] + sorted(
        folder for folder in tests if folder.suffix != ".p"
    )


def pytest_configure() -> None:
    for name in list(os.environ):
        if name.startswith(JOB_PREFIXES) and not name.startswith(KEPT_PREFIXES):
            del os.environ[name]
    os.environ["GRADSUM_BUILD"] = str(BUILD)
    os.environ["PATH"] = os.pathsep.join([*map(str, program_folders()), os.environ["PATH"]])


@pytest.fixture(scope="session", autouse=True)
def build() -> Path:
    """The build folder. Without one, tests would silently try an installed gradsum."""
    if not (BUILD / "build.ninja").exists():
        pytest.exit(f"{BUILD} holds no build; use tests/run, or set GRADSUM_BUILD", returncode=2)
    return BUILD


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
