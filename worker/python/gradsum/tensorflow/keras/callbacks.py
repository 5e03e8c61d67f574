"""gradsum.keras.callbacks, under its other name."""

from gradsum.keras.callbacks import *  # noqa: F403
