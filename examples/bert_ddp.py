"""Pretrains Hugging Face's BERT under stock DistributedDataParallel.

torchrun --nproc-per-node 2 examples/bert_ddp.py
"""

import os

import torch
import torch.distributed as dist
from bert_data import Passages, tiny_bert
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import gradsum.torch  # noqa: F401 (it registers the backend)

STEPS = 40


def main() -> None:
    dist.init_process_group("gradsum")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)

    model = DistributedDataParallel(torch.nn.Module.to(tiny_bert(), device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    data = Passages()
    loader = DataLoader(data, batch_size=16, sampler=DistributedSampler(data))

    for step, batch in zip(range(STEPS + 1), loader, strict=False):
        loss = model(**{name: tensor.to(device) for name, tensor in batch.items()}).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {mean:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
