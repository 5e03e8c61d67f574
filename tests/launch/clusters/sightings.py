"""What a running job shows of itself."""

import contextlib
import json
from pathlib import Path

BENCH = ["gradsum-bench", "--bytes", "64K", "--iters", "2", "--json"]

# Each rank prints its place, and the sum of all ranks.
TORCH_BACKEND = """
import os, torch, torch.distributed as dist, gradsum.torch
dist.init_process_group("gradsum")
dist.all_reduce(total := torch.tensor([dist.get_rank()]))
os.write(1, f"{dist.get_rank()} {os.environ['LOCAL_RANK']} {total.item()}\\n".encode())
"""
BYTEPS_CALLS = """
import os, torch, gradsum.torch as bps
bps.init()
total = bps.push_pull(torch.tensor([bps.rank()]), average=False, name="ranks")
os.write(1, f"{bps.rank()} {bps.local_rank()} {total.item()}\\n".encode())
"""
TWO_BY_TWO = ["0 0 6", "1 1 6", "2 0 6", "3 1 6"]


def bench_shape(output: str) -> tuple[int, int]:
    """The ranks in all and on each machine, of a run of BENCH whose sums were right."""
    (result,) = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    assert result["verified"]
    return result["ranks"], result["local_size"]


def checkpoints(model: Path) -> list[int]:
    return sorted(int(each.name.split("-")[1]) for each in model.glob("checkpoint-*"))


def from_proc(pids: list[int], name: str) -> list[str]:
    """The entries of each process's cmdline or environ."""
    entries = []
    for pid in pids:
        with contextlib.suppress(OSError):
            entries += Path(f"/proc/{pid}/{name}").read_text(errors="replace").split("\0")
    return entries
