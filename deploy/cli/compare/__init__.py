"""gradsum compare: one training over allreduce libraries and over gradsum, side by side."""

import sys
from typing import Any

Record = dict[str, Any]  # a part of results.json


class Failure(Exception):
    """Its message is for the user."""


def say(text: str) -> None:
    print(f"gradsum compare: {text}", file=sys.stderr, flush=True)
