"""A script written for BytePS, in which only the import has changed. It learns to tell in which
quadrant a point lies.

gradsum run --workers 2 --servers 1 -- python examples/byteps_style.py
"""

import torch
from torch import nn

import gradsum.torch as bps

STEPS = 100


def main() -> None:
    bps.init()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", bps.local_rank())
        torch.cuda.set_device(device)

    torch.manual_seed(bps.rank())
    model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 4)).to(device)
    optimizer = bps.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
        named_parameters=model.named_parameters(),
        compression=bps.Compression.fp16,
    )
    bps.broadcast_parameters(model.state_dict(), root_rank=0)
    bps.broadcast_optimizer_state(optimizer, root_rank=0)

    for step in range(STEPS + 1):
        points = torch.randn(64, 2, device=device)
        quadrants = 2 * (points[:, 0] > 0) + (points[:, 1] > 0)
        loss = nn.functional.cross_entropy(model(points), quadrants)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 25 == 0:
            mean = bps.push_pull(loss.detach(), name="loss")
            if bps.rank() == 0:
                print(f"step {step}: loss {mean:.3f}")


if __name__ == "__main__":
    main()
