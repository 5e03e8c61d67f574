"""One sweep of gradsum-bench over allreduces of several sizes, and what it measured."""

import json
import re

from . import Failure, Record
from .cluster import Rates, Shape
from .launch import Launcher
from .methods import Method

FACTOR = 4
LEAST_BYTES, MOST_BYTES = 2**14, 2**30
LONGEST_CROSSING_S = 0.25


def choose_bytes(rates: Rates) -> int:
    """The largest size, which a slow link would otherwise take minutes over."""
    size = MOST_BYTES
    while size > LEAST_BYTES and 8 * size > LONGEST_CROSSING_S * min(rates.workers):
        size //= FACTOR
    return size


def nccl_network(output: str) -> Record | None:
    """From NCCL's log, which names its choice. With sockets on an RDMA fabric it is no rival."""
    names = sorted({*re.findall(r"NCCL INFO Using network (.*\S)", output)})
    return {"names": names, "gpudirect": "/GDRDMA" in output} if names else None


def sweep(launcher: Launcher, method: Method, shape: Shape, device: str, most: int) -> Record:
    least = most
    while least >= LEAST_BYTES * FACTOR and least % (4 * FACTOR) == 0:
        least //= FACTOR
    words = ["gradsum-bench", f"--comm={method.comm}", f"--device={device}", "--json"]
    words += [f"--min-bytes={least}", f"--max-bytes={most}", f"--factor={FACTOR}"]
    words += ["--warmup=2", "--iters=5", "--min-time=0.1"]
    if method.comm == "nccl":
        words = ["env", "NCCL_DEBUG=INFO", "NCCL_DEBUG_SUBSYS=INIT,NET", *words]
    run, output = launcher.run(method, shape, words, "bench")
    try:
        lines = [json.loads(line) for line in re.findall(r'\{"format".*\}', output)]
        sizes = [{key: line[key] for key in ("bytes", "median_s")} for line in lines]
        largest = {size["bytes"]: size["median_s"] for size in sizes}[most]
    except (ValueError, KeyError) as error:
        raise Failure(f"the bench's output is incomplete: {error!r}") from None
    return run | {"sizes": sizes, "largest_s": largest, "nccl_network": nccl_network(output)}
