"""gradsum.keras, in place of `byteps.tensorflow.keras` or `horovod.tensorflow.keras`."""

from gradsum.keras import *  # noqa: F403
from gradsum.keras import __all__ as __all__
