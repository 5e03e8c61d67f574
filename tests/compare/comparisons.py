"""Runs gradsum compare, and reads what it wrote."""

import json
import subprocess
from pathlib import Path
from typing import Any

QUICK = ["--model", "tiny", "--seq-len", "16", "--steps", "1", "--warmup", "1"]
PNG = b"\x89PNG"


def written(folder: Path = Path("comparison")) -> tuple[str, Any]:
    """The table and the results, whose plots must be there too."""
    results = json.loads((folder / "results.json").read_text())
    names = ["throughput.png", "scaling.png"] * bool(results["runs"])
    for name in names + ["allreduce.png"] * bool(results["benches"]):
        assert (folder / name).read_bytes().startswith(PNG)
    return (folder / "table.md").read_text(), results


def compare(*words: str | Path) -> tuple[str, Any]:
    done = subprocess.run(words, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    text, results = written()
    assert text == done.stdout
    return text, results


def methods_of(results: Any) -> list[tuple[str, str, int, int]]:
    return [(run["comm"], run["wire"], run["workers"], run["servers"]) for run in results["runs"]]
