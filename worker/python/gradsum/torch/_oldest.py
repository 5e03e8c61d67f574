"""Refuses a PyTorch that is older than pyproject.toml allows. pip checks that only for the extra.

Before 2.7, C++ drops the work that Python returns to it, and DDP then waits for ever. In 2.7, a
pipeline waits only for the last of a batch of receives.
"""

import torch

if torch.__version__ < "2.8.dev0":
    raise ImportError(f"gradsum.torch needs PyTorch 2.8 or later, but this is {torch.__version__}")
