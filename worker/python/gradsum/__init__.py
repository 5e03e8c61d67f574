"""gradsum sums gradients across machines, through CPU servers. For PyTorch, see gradsum.torch."""

from gradsum._library import VERSION as __version__
from gradsum._library import Error

__all__ = ["Error", "__version__"]
