"""Where the build folder and its programs are."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("GRADSUM_BUILD") or ROOT / "build").resolve()

COMMAND_FOLDERS = (
    "deploy/cli",
    "scheduler",
    "server",
    "worker/daemon",
    "worker/apps/bench",
    "worker/apps/bert",
)


def put_on_path() -> None:
    """Puts the commands and the test programs first on PATH, and the package on PYTHONPATH."""
    folders = [str(BUILD / folder) for folder in COMMAND_FOLDERS]
    # Meson keeps objects in folders named *.p.
    folders += sorted(each for each, _, _ in os.walk(BUILD / "tests") if not each.endswith(".p"))
    os.environ["PATH"] = os.pathsep.join([*folders, os.environ["PATH"]])
    packages = [str(ROOT / "worker/python"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, packages))
    os.environ["GRADSUM_BUILD"] = str(BUILD)
