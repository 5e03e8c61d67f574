"""The Keras that tf.keras stands for. It is Keras 3, unless TensorFlow's variable asks for 2."""

import importlib
import os
from typing import Any

_IS_LEGACY = os.environ.get("TF_USE_LEGACY_KERAS") in ("true", "True", "1")

keras: Any = importlib.import_module("tf_keras" if _IS_LEGACY else "keras")

if keras.backend.backend() not in ("tensorflow", "torch"):
    raise ImportError(
        f"gradsum.keras does not support the back end {keras.backend.backend()}; set KERAS_BACKEND "
        "to tensorflow or torch"
    )
backend: Any = importlib.import_module(f"gradsum.keras._on_{keras.backend.backend()}")


def is_keras_3(optimizer: object) -> bool:
    """A script may import tf_keras by its name, beside Keras 3."""
    return hasattr(optimizer, "stateless_apply")


def keras_of(optimizer: object) -> Any:
    return importlib.import_module("keras" if is_keras_3(optimizer) else "tf_keras")
