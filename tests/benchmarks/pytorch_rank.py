"""pytorch_rank.py BACKEND TASK ITERATIONS: one rank of pytorch_links.py's jobs.

An iteration lasts from a barrier until the slowest rank has finished. Rank 0 prints the median.
"""

import copy
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import gradsum.torch  # noqa: F401

WARM_UPS = 2  # DDP rearranges its buckets after the first step

Task = tuple[Callable[[], object], Callable[[], bool]]  # an iteration, and a check of it


def allreduce(group: dist.ProcessGroup | None = None) -> Task:
    size = dist.get_world_size()
    pattern = torch.arange(16 << 20, dtype=torch.int32).remainder_(1009).float()
    tensor = pattern + dist.get_rank()

    def check() -> bool:
        right = torch.equal(tensor, pattern * size + sum(range(size)))
        torch.add(pattern, dist.get_rank(), out=tensor)
        return right

    return lambda: dist.all_reduce(tensor, group=group), check


def second_group() -> Task:
    return allreduce(dist.new_group())


def bert() -> Task:
    from transformers import BertConfig, BertForPreTraining

    mini = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
    config = BertConfig.from_dict({"num_hidden_layers": 4, **mini})
    model = torch.nn.parallel.DistributedDataParallel(BertForPreTraining(config))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    torch.manual_seed(dist.get_rank())

    def step() -> None:
        tokens = torch.randint(config.vocab_size, (1, 32))
        optimizer.zero_grad()
        model(tokens, labels=tokens, next_sentence_label=tokens[:, 0] % 2).loss.backward()
        optimizer.step()

    def check() -> bool:
        sums = torch.stack([parameter.detach().sum() for parameter in model.parameters()])
        dist.broadcast(first := sums.clone(), 0)
        return torch.equal(first, sums)

    return step, check


def fsdp() -> Task:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(12)))
    alone = copy.deepcopy(model)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in *model, model:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    inputs = torch.randn(dist.get_world_size(), 512)

    def step() -> None:
        optimizer.zero_grad()
        model(inputs[dist.get_rank()]).sum().backward()
        optimizer.step()

    def check() -> bool:
        """One process takes the same step."""
        alone.zero_grad()
        alone(inputs).sum(1).mean().backward()
        torch.optim.SGD(alone.parameters(), lr=1e-4).step()
        shard: Any = next(model.parameters()).grad
        whole: Any = next(alone.parameters()).grad
        wanted = whole.chunk(dist.get_world_size())[dist.get_rank()]
        return bool((shard.to_local() - wanted).norm() < 1e-3 * wanted.norm())

    return step, check


def main() -> None:
    backend, task, iterations = sys.argv[1:]
    dist.init_process_group(backend)
    tasks = {"allreduce": allreduce, "group": second_group, "bert": bert, "fsdp": fsdp}
    iterate, check = tasks[task]()
    times = []
    for _ in range(WARM_UPS + int(iterations)):
        dist.barrier()
        start = time.perf_counter()
        iterate()
        dist.all_reduce(seconds := torch.tensor(time.perf_counter() - start), dist.ReduceOp.MAX)
        times.append(seconds.item())
        if not check():
            sys.exit(f"rank {dist.get_rank()} has a wrong result")
    if dist.get_rank() == 0:
        print(json.dumps({"median_s": statistics.median(times[WARM_UPS:])}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
