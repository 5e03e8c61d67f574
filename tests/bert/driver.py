"""Runs gradsum-bert, makes text for it, and reads what it writes."""

import json
import random
import struct
import subprocess
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
CLS, SEP, MASK = 2, 3, 4
DEADLINE = 1800

Result = subprocess.CompletedProcess[str]
Documents = list[list[list[int]]]


def attempt(*command: object, stdin: bytes = b"") -> Result:
    words = [str(word) for word in command]
    done = subprocess.run(words, input=stdin, capture_output=True, timeout=DEADLINE)
    return Result(words, done.returncode, done.stdout.decode(), done.stderr.decode())


def succeed(*command: object, stdin: bytes = b"") -> Result:
    result = attempt(*command, stdin=stdin)
    assert result.returncode == 0, result.stderr
    return result


def refusal(*command: object, stdin: bytes = b"") -> str:
    """The message of a command that must fail in good order."""
    result = attempt(*command, stdin=stdin)
    assert result.returncode in (1, 2), result.stderr
    assert "Sanitizer" not in result.stderr, result.stderr
    return result.stderr


def tokenize(vocabulary: Path, lines: Sequence[str], *options: str) -> list[list[int]]:
    text = "".join(line + "\n" for line in lines).encode()
    result = succeed("gradsum-bert", "tokenize", "--vocab", vocabulary, *options, stdin=text)
    return [[int(word) for word in line.split()] for line in result.stdout.splitlines()]


def prepare_command(text: Path, output: Path, *options: object) -> list[object]:
    return ["gradsum-bert", "prepare", "--input", text, "--output", output, *options]


def prepare(text: Path, output: Path, *options: object) -> Result:
    return succeed(*prepare_command(text, output, *options))


def train_command(data: Path, output: Path, *options: object) -> list[object]:
    """A small, quick run. Later options win."""
    return [
        *("gradsum-bert", "train", "--data", data, "--output", output, "--device", "cpu"),
        *("--model", "tiny", "--seq-len", 32, "--global-batch", 8, "--steps", 4, *options),
    ]


def job(workers: int, servers: int, procs: int = 1) -> list[object]:
    return ["gradsum", "run", "--workers", workers, "--servers", servers, "--procs", procs, "--"]


def read_metrics(output: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def column(output: Path, name: str) -> list[float]:
    return [line[name] for line in read_metrics(output) if name in line]


def contents(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def write_vocabulary(path: Path, tokens: Sequence[str]) -> Path:
    path.write_text("".join(token + "\n" for token in [*SPECIALS, *tokens]))
    return path


def made_up_text(seed: int, documents: int) -> str:
    """Paragraphs with something to learn: each document uses the words of one topic."""
    syllables = [a + b for a in "bdklmnrst" for b in "aeiou"]
    fixed = random.Random(0)
    topics = [["".join(fixed.choices(syllables, k=2)) for _ in range(12)] for _ in range(8)]
    rng = random.Random(seed)

    def sentence(words: list[str]) -> str:
        return " ".join(rng.choices([*words, "the", "of"], k=rng.randint(3, 9))).capitalize()

    def document(words: list[str]) -> str:
        return " ".join(sentence(words) + "." for _ in range(rng.randint(2, 12)))

    return "\n\n".join(document(rng.choice(topics)) for _ in range(documents)) + "\n"


def read_shard(path: Path) -> Documents:
    """Ids by document and sentence, decoded from the manual's description alone."""
    data = path.read_bytes()
    magic, version, bits, count, document_count = struct.unpack_from("<8sIIQQ", data)
    assert (magic, version) == (b"GSUMTOKS", 1)
    blocks = -(-count // 2048)
    ends = struct.unpack(f"<{document_count}I", data[64 + blocks * (256 * bits + 8) :])
    documents: Documents = []
    for start, end in zip((0, *ends), ends, strict=False):
        documents.append([])
        for bit in range(start * bits, end * bits, bits):
            window = int.from_bytes(data[64 + bit // 8 : 68 + bit // 8], "little")
            token = window >> bit % 8 & (1 << bits) - 1
            if token & 1:
                documents[-1].append([])
            documents[-1][-1].append(token >> 1)
    return documents


@dataclass
class Sample:
    passage: int
    tokens: list[int]
    types: list[int]
    labels: dict[int, int]  # by masked position
    random_next: int

    @property
    def unmasked(self) -> list[int]:
        return [self.labels.get(at, token) for at, token in enumerate(self.tokens)]

    @property
    def parts(self) -> tuple[list[int], list[int]]:
        middle = self.types.index(1) - 1
        return self.unmasked[1:middle], self.unmasked[middle + 1 : -1]


def samples_of(batch: dict[str, Any], whole_words: bool = False) -> list[Sample]:
    masks = list(zip(batch["masked_positions"], batch["masked_labels"], strict=True))
    unused = batch["counted_masks"] - len(masks)
    assert unused == 0 or (whole_words and unused > 0)
    offsets = batch["offsets"]
    return [
        Sample(
            passage=batch["passages"][i],
            tokens=batch["tokens"][start:end],
            types=batch["types"][start:end],
            labels={at - start: label for at, label in masks if start <= at < end},
            random_next=batch["next_labels"][i],
        )
        for i, (start, end) in enumerate(zip(offsets, offsets[1:], strict=False))
    ]


def dump_batches(data: Path, length: int, size: int, *options: object) -> list[list[Sample]]:
    result = succeed("dump_batches", "--data", data, "--seq-len", length, "--size", size, *options)
    whole_words = "--whole-words" in options
    return [samples_of(json.loads(line), whole_words) for line in result.stdout.splitlines()]


def epoch_samples(data: Path, length: int) -> int:
    result = succeed("dump_batches", "--data", data, "--seq-len", length)
    return int(json.loads(result.stdout)["epoch_samples"])


def read_weights(output: Path) -> Sequence[float]:
    """Every tensor of the model, end to end."""
    data = (output / "model.safetensors").read_bytes()
    return array("f", data[8 + int.from_bytes(data[:8], "little") :])
