"""Keeps torch.compile out of the backend, which it would otherwise trace like the script's code.

torch.compiler.disable() does the same, but takes seconds to import the compiler.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

import torch

_frames: Any = torch._C._dynamo.eval_frame
_Class = TypeVar("_Class", bound=type)


def function(inner: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        compiler = _frames.set_eval_frame(None)
        try:
            return inner(*arguments, **keywords)
        finally:
            _frames.set_eval_frame(compiler)

    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(call.__code__, _frames._FrameExecStrategy(skip, skip))
    call._torchdynamo_disable = True  # type: ignore[attr-defined]
    return functools.wraps(inner)(call)


def methods(kind: _Class) -> _Class:
    for name, member in list(vars(kind).items()):
        if isinstance(member, FunctionType) and not name.startswith("__"):
            setattr(kind, name, function(member))
    return kind
