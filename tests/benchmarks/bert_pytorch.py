"""BERT pretraining in PyTorch, written for speed: the baseline of bert_throughput.py.

Like gradsum-bert, it packs sequences so that no layer works on padding, projects queries, keys and
values in one product, and runs the language-model head on masked positions only.
"""

import time
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from model.cases import Batch, Shape

DROPOUT = 0.1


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


def attend(qkv: Tensor, batch: Packed, dropout: float) -> Tensor:
    """From [tokens, 3, heads, size] to [tokens, heads, size]."""

    def dense(sequences: Tensor) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in sequences.unbind(2))
        mixed = functional.scaled_dot_product_attention(q, k, v, dropout_p=dropout)
        return mixed.transpose(1, 2).flatten(0, 1)

    if not batch.ragged:
        return dense(qkv.view(-1, batch.longest, *qkv.shape[1:]))
    if not qkv.is_cuda:
        return torch.cat([dense(sequence[None]) for sequence in torch.split(qkv, batch.lengths)])
    # The kernel that SDPA picks for nested tensors, without their cost on the host.
    bounds = (batch.offsets, batch.offsets, batch.longest, batch.longest)
    flash = torch.ops.aten._flash_attention_forward
    output: Tensor = flash(*qkv.unbind(1), *bounds, dropout, False, False)[0]
    return output


class Layer(nn.Module):
    def __init__(self, config: Shape, dropout: float) -> None:
        super().__init__()
        hidden, wide = config.hidden_size, config.intermediate_size
        self.heads, self.dropout = config.num_attention_heads, dropout
        self.qkv, self.merge = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.expand, self.shrink = nn.Linear(hidden, wide), nn.Linear(wide, hidden)
        self.norms = nn.ModuleList(nn.LayerNorm(hidden, 1e-12) for _ in range(2))

    def forward(self, x: Tensor, batch: Packed) -> Tensor:
        qkv = self.qkv(x).unflatten(1, (3, self.heads, -1))
        branch = self.merge(attend(qkv, batch, self.dropout).flatten(1))
        x = self.norms[0](x + functional.dropout(branch, self.dropout))
        branch = self.shrink(functional.gelu(self.expand(x)))
        x = self.norms[1](x + functional.dropout(branch, self.dropout))
        return x


class Bert(nn.Module):
    def __init__(self, config: Shape, dropout: float = DROPOUT) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.dropout = dropout
        # Tensor cores want the decoder's width to be a round number.
        self.words = nn.Embedding(-(-config.vocab_size // 64) * 64, hidden)
        self.positions = nn.Embedding(config.max_position_embeddings, hidden)
        self.types = nn.Embedding(2, hidden)
        self.norm = nn.LayerNorm(hidden, 1e-12)
        self.layers = nn.ModuleList(Layer(config, dropout) for _ in range(config.num_hidden_layers))
        self.transform = nn.Sequential(
            nn.Linear(hidden, hidden), nn.GELU(), nn.LayerNorm(hidden, 1e-12)
        )
        self.word_bias = nn.Parameter(torch.zeros(self.words.num_embeddings))
        self.next = nn.Sequential(nn.Linear(hidden, hidden), nn.Tanh(), nn.Linear(hidden, 2))
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, batch: Packed) -> Tensor:
        x = self.words(batch.tokens) + self.positions(batch.positions) + self.types(batch.types)
        x = functional.dropout(self.norm(x), self.dropout)
        for layer in self.layers:
            x = layer(x, batch)
        words = functional.linear(
            self.transform(x[batch.masked]), self.words.weight, self.word_bias
        )
        next_loss = functional.cross_entropy(self.next(x[batch.offsets[:-1]]), batch.next_labels)
        return functional.cross_entropy(words, batch.labels) + next_loss


@dataclass
class Step:
    seconds: float
    loss: float


def train(config: Shape, batches: list[Batch], device: str, compiled: bool) -> list[Step]:
    """One step on each batch. The batches are on the device before any clock starts."""
    torch.manual_seed(0)
    with torch.device(device):
        model = Bert(config)
    if compiled:
        torch.compiler.reset()
        for layer in model.layers:
            layer.compile()
    parameters = list(model.parameters())
    groups = [
        {"params": [p for p in parameters if p.dim() == 2], "weight_decay": 0.01},
        {"params": [p for p in parameters if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-5, eps=1e-6, fused=True)

    steps = []
    for batch in [Packed(batch, device) for batch in batches]:
        start = time.perf_counter()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        value = loss.item()
        steps.append(Step(time.perf_counter() - start, value))
    return steps
