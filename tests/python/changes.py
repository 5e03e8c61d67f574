"""Things that a script may do to a wrapped model, and random sequences of them.

A Script that plays one rank is wrapped. One that plays all ranks is plain PyTorch, for comparison.
"""

import contextlib
import copy
import pickle
import random

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradsum.torch as bps

WRAPPERS = ["optimizer", "ddp", "cross barrier"]


def noise(shape, *seeds):
    return torch.randn(shape, generator=torch.Generator().manual_seed(hash(seeds))).double()


def make_layer(seed):
    torch.manual_seed(seed)
    return nn.Linear(3, 3, dtype=torch.float64)


class Model(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name  # so that copies that one rank alone has trained leave no trace
        self.add_module(name, nn.ModuleList(make_layer(i) for i in range(3)))

    @property
    def layers(self):
        return self.get_submodule(self.name)

    def forward(self, x, skipped=None, checkpoints=False):
        for i, layer in enumerate([*self.layers, self.layers[0]]):
            if i != skipped:
                x = checkpoint(layer, x, use_reentrant=True) if checkpoints else layer(x)
                x = x.tanh()
        return x.square().mean()


class Script:
    def __init__(self, name, wrapper, passes, frozen, played):
        self.wrapper, self.passes, self.played = wrapper, passes, played
        self.has_edited_groups = False
        self.net = self.model = Model(name).requires_grad_(not frozen)
        self.optimizer = torch.optim.SGD(self.net.parameters(), 0.1, 0.5, weight_decay=0.01)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=4)
        if len(played) > 1:
            return
        options = {"named_parameters": self.net.named_parameters()}
        options |= {"backward_passes_per_step": passes}
        if wrapper == "ddp":
            self.model = bps.parallel.DistributedDataParallel(self.net)
        elif wrapper == "optimizer":
            self.optimizer = bps.DistributedOptimizer(self.optimizer, **options)
        else:
            self.optimizer = bps.cross_barrier.CrossBarrier(self.net, self.optimizer, **options)

    def run(self, actions):
        for name, n in actions:
            getattr(self, name)(n)
        return nn.utils.parameters_to_vector(self.net.parameters()).tolist()

    def pick(self, n):
        parameters = list(self.net.parameters())
        return parameters[n % len(parameters)]

    def mean(self, function):
        return sum(map(function, self.played)) / len(self.played)

    def loss(self, n, skipped=lambda rank: None, **options):
        def of(rank):
            return self.model(noise((2, 3), n, rank).requires_grad_(), skipped(rank), **options)

        return self.mean(of)

    def accumulating(self, really=True):
        has_no_sync = really and hasattr(self.model, "no_sync")
        return self.model.no_sync() if has_no_sync else contextlib.nullcontext()

    def all_passes(self, n, backward):
        self.zero_grad(n)
        for i in range(self.passes):
            with self.accumulating(i < self.passes - 1):
                backward(self.loss(n + i))

    def stepped(self):
        if self.wrapper == "cross barrier":  # whose step() takes the gradients away
            self.net.zero_grad()

    # The actions. Each takes a number, from which it draws its details.

    def backward(self, n):
        self.loss(n).backward()

    def backward_with_checkpoints(self, n):
        self.loss(n, checkpoints=True).backward()

    def backward_without_a_layer(self, n):
        # A pass that reaches no trainable parameter on some rank does not count as the same call.
        skipped = 1 if any(p.requires_grad for p in self.net.layers[0].parameters()) else None
        self.loss(n, lambda rank: skipped if rank <= n % 2 else None).backward()

    def backward_without_sync(self, n):
        with self.accumulating():
            self.backward(n)

    def backward_that_fails(self, n):
        def fail(_):
            raise MemoryError

        x = noise((2, 3), n).requires_grad_().clone()
        x.register_hook(fail)
        with contextlib.suppress(MemoryError):
            self.model(x).backward()
        (self.net if n % 2 else self.optimizer).zero_grad()

    def autograd_grad(self, n):
        if trainable := [p for p in self.net.parameters() if p.requires_grad]:
            for p, grad in zip(
                trainable, torch.autograd.grad(self.loss(n), trainable), strict=True
            ):
                p.grad = grad

    def set_gradient(self, n):
        p = self.pick(n)
        p.grad = self.mean(lambda rank: noise(p.shape, n, rank))

    def add_to_gradient(self, n):
        p = self.pick(n)
        if p.grad is None:
            p.grad = torch.zeros_like(p)
        p.grad.data.add_(self.mean(lambda rank: noise(p.shape, n, rank)))

    def zero_grad(self, n):
        if n % 5 < 4:
            (self.net if n % 2 else self.optimizer).zero_grad(set_to_none=n % 5 < 2)
            if n % 5 < 2:
                return
        for p in self.net.parameters():  # whether a rank holds None or zeros is no matter then
            p.grad = torch.zeros_like(p) if p.grad is None else p.grad
            p.grad.data.zero_()

    def step(self, n):
        self.optimizer.step()
        self.stepped()

    def train(self, n):
        self.all_passes(n, torch.Tensor.backward)
        self.step(n)

    def train_with_closure(self, n):
        self.optimizer.step(lambda: self.all_passes(n, torch.Tensor.backward))
        self.stepped()

    def train_with_clipping(self, n):
        if self.has_edited_groups:  # which backward() cannot see if all else is frozen
            self.optimizer.zero_grad()
        self.all_passes(n - n % 5, torch.Tensor.backward)
        nn.utils.clip_grad_norm_(self.net.parameters(), 0.01)
        self.step(n)

    def train_with_scaler(self, n):
        if not any(p.requires_grad for p in self.net.parameters()):
            return
        poison = torch.inf if n % 2 and 1 in self.played else 1
        self.all_passes(n - n % 5, lambda loss: self.scaler.scale(loss * poison).backward())
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.net.zero_grad()

    def train_with_flat_gradients(self, n):
        self.zero_grad(0)
        parameters = list(self.net.parameters())
        sizes = [p.numel() for p in parameters]
        flat = torch.zeros(sum(sizes), dtype=torch.float64)
        for p, part in zip(parameters, flat.split(sizes), strict=True):
            p.grad = part.view_as(p)
        for i in range(self.passes):
            self.backward(n + i)
        flat.clamp_(-0.01, 0.01)
        self.step(n)

    def train_with_a_new_optimizer(self, n):
        self.all_passes(n, torch.Tensor.backward)
        torch.optim.SGD(self.net.parameters(), 0.2).step()
        self.net.zero_grad()

    def freeze(self, n):
        (self.pick(n) if n % 4 else self.net).requires_grad_(False)

    def unfreeze(self, n):
        (self.pick(n) if n % 2 else self.net).requires_grad_(True)

    def add_layer(self, n):
        self.net.layers.append(layer := make_layer(n))
        if n % 2:
            self.optimizer.add_param_group({"params": layer.parameters(), "lr": 0.05})
        else:
            self.optimizer.param_groups[-1]["params"] += layer.parameters()
            self.has_edited_groups = True

    def replace_weight(self, n):
        layer = self.net.layers[n % 3]
        old, layer.weight = layer.weight, make_layer(n).weight
        for group in self.optimizer.param_groups:
            group["params"] = [layer.weight if p is old else p for p in group["params"]]
        self.has_edited_groups = True

    def go_on_with_a_copy(self, n):
        duplicate = copy.deepcopy if n % 2 else lambda each: pickle.loads(pickle.dumps(each))
        self.net, self.model, self.optimizer = duplicate((self.net, self.model, self.optimizer))
        if self.wrapper == "cross barrier":
            self.wrapper = "optimizer"

    def look_on_rank_0(self, n):
        if 0 in self.played:
            p = self.pick(n)
            assert p.isfinite().all() and (p.grad is None or p.grad.isfinite().all())
            with torch.no_grad():
                copy.deepcopy(self.model)(noise((2, 3), n))

    def change_rate(self, n):
        self.optimizer.param_groups[0]["lr"] *= 0.5

    def change_weight(self, n):
        self.pick(n).data.add_(0.1)


_NAMES = list(vars(Script))
ACTIONS = _NAMES[_NAMES.index("backward") : _NAMES.index("change_weight") + 1]


def draw(seed):
    """A Script's arguments, and its actions."""
    chance = random.Random(seed)
    names = chance.choices(ACTIONS + 2 * ["backward", "step"], k=10)
    setup = f"model{seed}", WRAPPERS[seed % 3], chance.choice([1, 1, 3]), chance.random() < 0.2
    return setup, [(name, chance.randrange(1000)) for name in names]


def stray(seed, actions, kinds):
    """The same actions, but for one that is added, left out or replaced."""
    chance = random.Random(-seed)
    at, other = chance.randrange(len(actions)), (chance.choice(kinds), chance.randrange(1000))
    return actions[:at] + chance.choice([[], [other], [other, actions[at]]]) + actions[at + 1 :]


# It applies what is left over, and shows that the wrapper still works.
ENDING = [("step", 0), ("unfreeze", 0), ("train", 0)]
