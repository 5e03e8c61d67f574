"""A tiny BERT and its pretraining examples, made from the Python manual so that nothing needs
downloading."""

import collections
import random
import re
from pydoc_data.topics import topics

import torch
from transformers import BertConfig, BertForPreTraining

VOCABULARY, HALF = 1000, 14
PAD, UNKNOWN, CLS, SEP, MASK = SPECIAL = range(5)
IGNORED = -100


def tiny_bert() -> BertForPreTraining:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = BertConfig.from_dict({"vocab_size": VOCABULARY, "num_hidden_layers": 2, **sizes})
    return BertForPreTraining(config)


class Passages(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    """Pairs of passages with masked words. In half of them, the second follows the first."""

    def __init__(self) -> None:
        words = re.findall(r"[a-z]+", " ".join(topics.values()).lower())
        common = collections.Counter(words).most_common(VOCABULARY - len(SPECIAL))
        ids = {word: i for i, (word, _) in enumerate(common, len(SPECIAL))}
        tokens = [ids.get(word, UNKNOWN) for word in words]
        self.halves = [tokens[i : i + HALF] for i in range(0, len(tokens) - HALF, HALF)]

    def __len__(self) -> int:
        return len(self.halves) - 1

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        is_random = random.random() < 0.5
        second = random.choice(self.halves) if is_random else self.halves[index + 1]
        tokens = torch.tensor([CLS, *self.halves[index], SEP, *second, SEP])
        masked = (torch.rand(len(tokens)) < 0.15) & (tokens > MASK)
        return {
            "input_ids": tokens.masked_fill(masked, MASK),
            "token_type_ids": (torch.arange(len(tokens)) > HALF + 1).long(),
            "labels": tokens.masked_fill(~masked, IGNORED),
            "next_sentence_label": torch.tensor(int(is_random)),
        }
