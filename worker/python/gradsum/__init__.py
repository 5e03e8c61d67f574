"""gradsum sums gradients across machines, through CPU servers. For PyTorch, see gradsum.torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradsum._library import VERSION as __version__
    from gradsum._library import Error

__all__ = ["Error", "__version__"]


def __getattr__(name: str) -> Any:
    """Every `import torch` imports this package, so the library is loaded only when it is used."""
    if name not in __all__:
        raise AttributeError(f"module 'gradsum' has no attribute {name!r}")
    library = importlib.import_module("gradsum._library")
    return library.Error if name == "Error" else library.VERSION
