"""Prints the folder that holds a model's files from the Hugging Face hub, for locate.c.

The arguments are the model's name and, if those are wanted too, "weights". huggingface_hub sets the
deadlines, keeps the cache, and reads HF_TOKEN, HF_HUB_OFFLINE and its other variables.
"""

import sys
from pathlib import Path

from huggingface_hub import snapshot_download

WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
SHARDS = "model-*-of-*.safetensors"
SMALL_FILES = [
    "config.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "vocab.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "adapter_config.json",
]


def main(name: str, *weights: str) -> None:
    files = [*SMALL_FILES, WEIGHTS] if weights else SMALL_FILES
    folder = snapshot_download(name, allow_patterns=files)
    if weights and not Path(folder, WEIGHTS).exists():
        folder = snapshot_download(name, allow_patterns=[*SMALL_FILES, INDEX, SHARDS])
        if not Path(folder, INDEX).exists():
            sys.exit(f"it has no {WEIGHTS}; load it with Transformers, and save it in a folder")
    print(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
