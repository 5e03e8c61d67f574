"""Trains and scores Hugging Face's BertForPreTraining on the batches that gradsum-bert sees."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer, BertForPreTraining

from bert.driver import Sample


def load(folder: Path) -> Any:
    loaded: Any = BertForPreTraining.from_pretrained(folder, output_loading_info=True)
    model, report = loaded
    assert not any(report.values()), report
    return model


def ids_of(folder: Path | str, lines: Sequence[str]) -> list[list[int]]:
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    return list(tokenizer(list(lines), add_special_tokens=False)["input_ids"])


def padded(rows: Sequence[list[int]]) -> torch.Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True)


def losses(model: Any, batch: Sequence[Sample]) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean masked-LM and next-sentence losses."""
    hidden = model.bert(
        input_ids=padded([sample.tokens for sample in batch]),
        token_type_ids=padded([sample.types for sample in batch]),
        attention_mask=padded([[1] * len(sample.tokens) for sample in batch]),
    )
    masks = [(row, *mask) for row, sample in enumerate(batch) for mask in sample.labels.items()]
    rows, positions, labels = torch.tensor(masks).T
    words, order = model.cls(hidden.last_hidden_state[rows, positions], hidden.pooler_output)
    next_labels = torch.tensor([sample.random_next for sample in batch])
    following = cross_entropy(order, next_labels) if next_labels.min() >= 0 else torch.zeros(())
    return cross_entropy(words, labels), following


def evaluate(model: Any, batch: Sequence[Sample]) -> tuple[float, float]:
    """As losses(), without dropout and a few samples at a time."""
    masked = following = 0.0
    for start in range(0, len(batch), 64):
        part = batch[start : start + 64]
        with torch.no_grad():
            means = losses(model.eval(), part)
        masked += float(means[0]) * sum(len(sample.labels) for sample in part)
        following += float(means[1]) * len(part)
    return masked / sum(len(sample.labels) for sample in batch), following / len(batch)


def train(
    model: Any,
    batches: Sequence[Sequence[Sample]],
    rates: Sequence[float],
    weight_decay: float = 0.01,
    clip_norm: float = 1.0,
    clips_late: bool = False,
) -> dict[str, list[float]]:
    """Returns columns named as in metrics.jsonl. `clips_late` goes by the previous step's norm."""
    torch.manual_seed(0)
    weights = list(model.train().parameters())
    groups = [
        {"params": [w for w in weights if w.ndim == 2], "weight_decay": weight_decay},
        {"params": [w for w in weights if w.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, eps=1e-6)
    history: dict[str, list[float]] = {"mlm_loss": [], "loss": [], "gradient_norm": []}
    for batch, rate in zip(batches, rates, strict=True):
        masked, following = losses(model, batch)
        optimizer.zero_grad()
        torch.autograd.backward(masked + following)
        norm = torch.nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None])
        previous = torch.tensor([0.0, *history["gradient_norm"]][-1])
        torch.nn.utils.clip_grads_with_norm_(weights, clip_norm, previous if clips_late else norm)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        for name, value in zip(history, (masked, masked + following, norm), strict=True):
            history[name].append(value.item())
    return history
