"""BERT pretraining in PyTorch, written for speed: the baseline of bert_throughput.py.

Like gradsum-bert, it packs sequences so that no layer works on padding, projects queries, keys and
values in one product, and runs the language-model head on masked positions only.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from model.cases import Batch, Shape

DROPOUT = 0.1


@dataclass(frozen=True)
class Tuning:
    """Departures from the usual operations, which are faster on some CPUs."""

    onednn: bool = False  # for linear layers, instead of the BLAS that PyTorch was built with
    short_draws: bool = False  # dropout from 16 random bits for each value, as in gradsum-bert
    plain_attention: bool = False  # two products and a softmax, instead of SDPA


USUAL = Tuning()
TUNED = Tuning(onednn=torch.backends.mkldnn.is_available(), short_draws=True, plain_attention=True)


class OneDnnLinear(torch.autograd.Function):
    """PyTorch has oneDNN's fp32 product, but uses it only in compiled inference."""

    @staticmethod
    def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        output: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return output

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return OneDnnLinear.product(x, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight = context.saved_tensors
        product = OneDnnLinear.product
        return product(gradient, weight.T), product(gradient.T, x.T), gradient.sum(0)


@dataclass(frozen=True)
class Operations:
    dropout: float
    tuning: Tuning

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        function: Any = OneDnnLinear.apply if self.tuning.onednn else functional.linear
        output: Tensor = function(x, weight, bias)
        return output

    def project(self, x: Tensor, layer: nn.Linear) -> Tensor:
        return self.linear(x, layer.weight, layer.bias)

    def drop(self, x: Tensor) -> Tensor:
        if not self.tuning.short_draws:
            return functional.dropout(x, self.dropout)
        bits = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        draws = bits.view(torch.int16)[: x.numel()].view(x.shape).float()
        return x * draws.ge_(round(self.dropout * 2**16) - 2**15).mul_(1 / (1 - self.dropout))

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if not self.tuning.plain_attention:
            return functional.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout)
        scores: Tensor = q * q.shape[-1] ** -0.5 @ k.mT
        return self.drop(scores.softmax(-1)) @ v


class Packed:
    """A batch on the device, without its padding."""

    def __init__(self, batch: Batch, device: str) -> None:
        _, ends, *arrays = (array.to(device) for array in batch.packed())
        self.next_labels, self.tokens, self.types, self.masked, self.labels = arrays
        self.offsets = functional.pad(ends, (1, 0)).int()
        self.positions = batch.present.nonzero()[:, 1].to(device)
        self.lengths: list[int] = batch.present.sum(1).tolist()
        self.longest = max(self.lengths)
        self.ragged = min(self.lengths) < self.longest


def attend(qkv: Tensor, batch: Packed, ops: Operations) -> Tensor:
    """From [tokens, 3, heads, size] to [tokens, heads, size]."""

    def dense(sequences: Tensor) -> Tensor:
        mixed = ops.attend(*(part.transpose(1, 2) for part in sequences.unbind(2)))
        return mixed.transpose(1, 2).flatten(0, 1)

    if not batch.ragged:
        return dense(qkv.view(-1, batch.longest, *qkv.shape[1:]))
    if qkv.is_cpu:
        return torch.cat([dense(sequence[None]) for sequence in torch.split(qkv, batch.lengths)])
    # The kernel that SDPA picks for nested tensors, without their cost on the host.
    bounds = (batch.offsets, batch.offsets, batch.longest, batch.longest)
    flash = torch.ops.aten._flash_attention_forward
    output: Tensor = flash(*qkv.unbind(1), *bounds, ops.dropout, False, False)[0]
    return output


class Layer(nn.Module):
    def __init__(self, config: Shape, ops: Operations) -> None:
        super().__init__()
        hidden, wide = config.hidden_size, config.intermediate_size
        self.heads, self.ops = config.num_attention_heads, ops
        self.qkv, self.merge = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.expand, self.shrink = nn.Linear(hidden, wide), nn.Linear(wide, hidden)
        self.norms = nn.ModuleList(nn.LayerNorm(hidden, 1e-12) for _ in range(2))

    def forward(self, x: Tensor, batch: Packed) -> Tensor:
        ops = self.ops
        qkv = ops.project(x, self.qkv).unflatten(1, (3, self.heads, -1))
        branch = ops.project(attend(qkv, batch, ops).flatten(1), self.merge)
        x = self.norms[0](x + ops.drop(branch))
        branch = ops.project(functional.gelu(ops.project(x, self.expand)), self.shrink)
        x = self.norms[1](x + ops.drop(branch))
        return x


class Bert(nn.Module):
    def __init__(self, config: Shape, dropout: float = DROPOUT, tuning: Tuning = USUAL) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.ops = Operations(dropout, tuning)
        # Tensor cores want the decoder's width to be a round number.
        self.words = nn.Embedding(-(-config.vocab_size // 64) * 64, hidden)
        self.positions = nn.Embedding(config.max_position_embeddings, hidden)
        self.types = nn.Embedding(2, hidden)
        self.norm = nn.LayerNorm(hidden, 1e-12)
        self.layers = nn.ModuleList(
            Layer(config, self.ops) for _ in range(config.num_hidden_layers)
        )
        self.transform = nn.Sequential(
            nn.Linear(hidden, hidden), nn.GELU(), nn.LayerNorm(hidden, 1e-12)
        )
        self.word_bias = nn.Parameter(torch.zeros(self.words.num_embeddings))
        self.next = nn.Sequential(nn.Linear(hidden, hidden), nn.Tanh(), nn.Linear(hidden, 2))
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, batch: Packed) -> Tensor:
        x = self.embed(batch)
        for layer in self.layers:
            x = layer(x, batch)
        return self.score(x, batch)

    def compile_parts(self, whole: bool, backend: Any = "inductor") -> None:
        """The layers share one compiled program, which saves minutes over compiling them as one.
        With `whole`, the rest is compiled too, and a fall back to eager code is an error."""
        for layer in self.layers:
            layer.compile(fullgraph=whole, backend=backend)
        if whole:
            for name in "embed", "score":
                setattr(
                    self, name, torch.compile(getattr(self, name), fullgraph=True, backend=backend)
                )

    def embed(self, batch: Packed) -> Tensor:
        x = self.words(batch.tokens) + self.positions(batch.positions) + self.types(batch.types)
        return self.ops.drop(self.norm(x))

    def score(self, x: Tensor, batch: Packed) -> Tensor:
        words = self.ops.linear(self.transform(x[batch.masked]), self.words.weight, self.word_bias)
        next_loss = functional.cross_entropy(self.next(x[batch.offsets[:-1]]), batch.next_labels)
        return functional.cross_entropy(words, batch.labels) + next_loss


@dataclass
class Step:
    seconds: float
    loss: float


def train(
    config: Shape, batches: list[Batch], device: str, tuning: Tuning, compiled: bool = False
) -> Iterator[Step]:
    """One step on each batch. The batches are on the device before any clock starts."""
    torch.manual_seed(0)
    with torch.device(device):
        model = Bert(config, tuning=tuning)
    if compiled:
        torch.compiler.reset()
        model.compile_parts(whole=device == "cuda")
    parameters = list(model.parameters())
    groups = [
        {"params": [p for p in parameters if p.dim() == 2], "weight_decay": 0.01},
        {"params": [p for p in parameters if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-5, eps=1e-6, fused=True)

    for batch in [Packed(batch, device) for batch in batches]:
        start = time.perf_counter()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        value = loss.item()
        yield Step(time.perf_counter() - start, value)
