"""Batches for pretraining BERT as NumPy arrays, made from the Python manual so that nothing needs
downloading."""

import collections
import re
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import numpy

VOCABULARY, HALF = 1000, 14
LENGTH = 2 * HALF + 3
PAD, UNKNOWN, CLS, SEP, MASK = SPECIAL = range(5)


def batches(size: int, seed: int) -> Iterator[dict[str, Any]]:
    """Pairs of passages with masked words. In half of them, the second follows the first."""
    words = re.findall(r"[a-z]+", " ".join(topics.values()).lower())
    common = collections.Counter(words).most_common(VOCABULARY - len(SPECIAL))
    ids = {word: i for i, (word, _) in enumerate(common, len(SPECIAL))}
    whole = len(words) // HALF * HALF
    halves = numpy.array([ids.get(word, UNKNOWN) for word in words[:whole]]).reshape(-1, HALF)
    random = numpy.random.default_rng(seed)
    while True:
        first, other = random.integers(len(halves) - 1, size=(2, size))
        is_random = random.random(size) < 0.5
        second = numpy.where(is_random, other, first + 1)
        start, separator = numpy.full((size, 1), CLS), numpy.full((size, 1), SEP)
        tokens = numpy.hstack([start, halves[first], separator, halves[second], separator])
        masked = (random.random(tokens.shape) < 0.15) & (tokens > MASK)
        yield {
            "tokens": numpy.where(masked, MASK, tokens).astype("int32"),
            "segments": numpy.tile(numpy.arange(LENGTH) > HALF + 1, (size, 1)).astype("int32"),
            "words": tokens.astype("int32"),
            "weights": (masked / max(masked.mean(), 1e-6)).astype("float32"),  # their mean is 1
            "is_random": is_random.astype("int32"),
        }
