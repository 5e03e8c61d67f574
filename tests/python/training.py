"""Ten SGD steps through each wrapper, compared with one process on the joined batch."""

import contextlib
import functools
import itertools
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import gradsum.torch as bps
from python import ranks

STEPS = 10
POISONED_STEP = 4


@dataclass(frozen=True)
class Recipe:
    passes: int = 1
    unused: bool = False
    scaled: bool = False
    forks: bool = False
    checkpoints: bool = False
    optimizer: object = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01)
    error: float = 1e-5


RECIPES = {
    "plain": Recipe(),
    "accumulation": Recipe(passes=3),
    "unused parameters": Recipe(unused=True, passes=2),
    "GradScaler": Recipe(scaled=True, error=3e-3),
    "forking loaders": Recipe(forks=True),
}
BYTEPS_RECIPES = {
    "reentrant checkpoints": Recipe(checkpoints=True, passes=2),
    "another optimizer": Recipe(optimizer=functools.partial(torch.optim.NAdam, eps=1e-3)),
}


class Model(nn.Module):
    """The output layer is tied to the embedding, and attention uses a child's weights directly."""

    def __init__(self, recipe, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.recipe = recipe
        self.embedding = nn.Embedding(11, 8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.hidden = nn.Linear(8, 8)
        self.output = nn.Linear(8, 11)
        self.output.weight = self.embedding.weight
        if recipe.unused:
            self.sometimes, self.never = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, tokens, takes_detour):
        x = self.embedding(tokens)
        x = x + self.attention(x, x, x)[0]
        if self.recipe.unused and takes_detour:
            x = self.sometimes(x)
        for layer in self.hidden, self.hidden, self.output:
            x = x.tanh()
            x = checkpoint(layer, x, use_reentrant=True) if self.recipe.checkpoints else layer(x)
        return x


def batch(step, part, rank):
    generator = torch.Generator().manual_seed(1000 * step + 10 * part + rank)
    return torch.randint(11, (2, 4, 5), generator=generator)


def train(model, optimizer, recipe, device, played, no_sync=contextlib.nullcontext):
    """`played` are the ranks whose batches this process takes."""
    scaler = torch.amp.GradScaler(device, init_scale=1024, enabled=recipe.scaled)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    turns = [(part, rank) for part in range(recipe.passes) for rank in played]
    batches = [[batch(step, *turn) for turn in turns] for step in range(STEPS)]
    forking = {"num_workers": 1, "multiprocessing_context": "fork"} if recipe.forks else {}
    epochs = (DataLoader(half, None, **forking) for half in (batches[:5], batches[5:]))
    for step, parts in enumerate(itertools.chain.from_iterable(epochs)):
        optimizer.zero_grad()
        for (part, rank), (tokens, labels) in zip(turns, parts, strict=True):
            with no_sync() if part < recipe.passes - 1 else contextlib.nullcontext():
                with torch.autocast(device, torch.float16, enabled=recipe.scaled):
                    logits = model(tokens.to(device), rank == 1 and step % 3 == 1)
                    loss = nn.functional.cross_entropy(logits.mT, labels.to(device))
                if recipe.scaled and (step, rank) == (POISONED_STEP, 1):
                    loss = loss * torch.inf
                scaler.scale(loss / len(turns)).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
    assert scaler.get_scale() == (512 if recipe.scaled else 1)


def stock_ddp(model, recipe):
    wrapped = DistributedDataParallel(
        model, find_unused_parameters=recipe.unused, bucket_cap_mb=1e-3
    )
    return wrapped, recipe.optimizer(model.parameters()), wrapped.no_sync


def hooked_ddp(state, model, recipe):
    wrapped, optimizer, no_sync = stock_ddp(model, recipe)
    wrapped.register_comm_hook(state, bps.allreduce_hook)
    return wrapped, optimizer, no_sync


def byteps_ddp(model, recipe):
    wrapped = bps.parallel.DistributedDataParallel(model)
    return wrapped, recipe.optimizer(model.parameters()), wrapped.no_sync


def distributed_optimizer(model, recipe):
    bps.broadcast_parameters(model.state_dict(), root_rank=0)
    named = list(model.named_parameters())[:: -1 if bps.rank() else 1]
    plain = recipe.optimizer(p for _, p in named)
    optimizer = bps.DistributedOptimizer(plain, named, backward_passes_per_step=recipe.passes)
    assert isinstance(optimizer, type(plain))
    return model, optimizer, contextlib.nullcontext


def cross_barrier(model, recipe):
    bps.broadcast_parameters(model.named_parameters(), root_rank=0)
    optimizer = bps.cross_barrier.CrossBarrier(
        model, recipe.optimizer(model.parameters()), backward_passes_per_step=recipe.passes
    )
    return model, optimizer, contextlib.nullcontext


@functools.cache
def train_alone(recipe, device, size):
    model = Model(recipe, seed=0).to(device)
    train(model, recipe.optimizer(model.parameters()), recipe, device, range(size))
    return model.state_dict()


def compare(wrap, recipes, device, rank, size):
    for name, recipe in recipes.items():
        alone = train_alone(replace(recipe, forks=False), device, size)
        model = Model(recipe, seed=rank).to(device)
        wrapped, optimizer, no_sync = wrap(model, recipe)
        train(wrapped, optimizer, recipe, device, [rank], no_sync)
        torch.testing.assert_close(
            model.state_dict(), alone, rtol=0, atol=recipe.error,
            msg=lambda text, name=name: f"{wrap}, {name}: {text}",
        )  # fmt: skip


def check_wrappers(device):
    rank, size = ranks.join()
    compare(stock_ddp, RECIPES, device, rank, size)
    bps.init()
    for wrap in byteps_ddp, distributed_optimizer, cross_barrier:
        compare(wrap, RECIPES | BYTEPS_RECIPES, device, rank, size)


def check_hook(device, backend="gloo"):
    rank, size = ranks.join(backend)
    compare(functools.partial(hooked_ddp, bps.HookState()), RECIPES, device, rank, size)
    narrow = bps.HookState(compression=bps.Compression.fp16)
    compare(functools.partial(hooked_ddp, narrow), {"fp16": Recipe(error=3e-3)}, device, rank, size)
    dist.destroy_process_group()
