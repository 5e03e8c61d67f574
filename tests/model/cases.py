"""Random pretraining batches, in the forms that our programs and Hugging Face's BERT take."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

IGNORED = -100


@dataclass
class Shape:
    """The fields of Hugging Face's BertConfig that a case records."""

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    max_position_embeddings: int = 512
    hidden_act: str = "gelu"


@dataclass
class Batch:
    """Padded to the longest sequence. `labels` is IGNORED where nothing is predicted."""

    tokens: torch.Tensor
    types: torch.Tensor
    present: torch.Tensor
    labels: torch.Tensor
    next_labels: torch.Tensor

    def packed(self) -> list[torch.Tensor]:
        """The arrays that rig/files.c reads."""
        labels = self.labels[self.present]
        positions = (labels != IGNORED).nonzero().flatten()
        return [
            torch.tensor([len(self.tokens), len(positions), 0]),
            self.present.sum(1).cumsum(0),
            self.next_labels,
            self.tokens[self.present],
            self.types[self.present],
            positions,
            labels[positions],
        ]


def random_batch(lengths: list[int], vocab_size: int, seed: int) -> Batch:
    """Word frequencies follow Zipf's law, and 15% of the tokens are masked. Id 0 is padding."""
    generator = torch.Generator().manual_seed(seed)
    shape = (len(lengths), max(lengths))
    length = torch.tensor(lengths)[:, None]
    position = torch.arange(shape[1])
    present = position < length
    words = (vocab_size ** torch.rand(shape, generator=generator)).long().clamp(1, vocab_size - 1)
    lottery = torch.rand(shape, generator=generator).masked_fill(~present, 2)
    masked = lottery.argsort(1).argsort(1) < (0.15 * length).round().clamp(min=1)
    hidden = masked & (torch.rand(shape, generator=generator) < 0.8)
    return Batch(
        tokens=words.masked_fill(hidden, 1) * present,
        types=((2 * position >= length) & present).long(),
        present=present,
        labels=words.masked_fill(~masked, IGNORED),
        next_labels=torch.randint(2, (len(lengths),), generator=generator),
    )


def write_case(path: Path, config: Shape, batches: list[Batch]) -> None:
    header = [
        config.vocab_size,
        config.hidden_size,
        config.num_hidden_layers,
        config.num_attention_heads,
        config.intermediate_size,
        config.max_position_embeddings,
        ["gelu", "gelu_new"].index(config.hidden_act),
        max(batch.tokens.shape[0] for batch in batches),
        max(batch.tokens.shape[1] for batch in batches),
        max(int((batch.labels != IGNORED).sum(1).max()) for batch in batches),
        len(batches),
    ]
    arrays = [torch.tensor(header), *(array for batch in batches for array in batch.packed())]
    torch.cat(arrays).numpy().astype(np.int32).tofile(path)
