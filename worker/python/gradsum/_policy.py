"""The options that the wrappers for TensorFlow and Keras take."""

import os
from dataclasses import InitVar, dataclass
from typing import Any

from gradsum._process_sets import ProcessSet, global_process_set
from gradsum._reductions import Average, Reduction, Sum


@dataclass(frozen=True)
class Policy:
    compression: Any
    op: Reduction = Average
    sparse_as_dense: bool = False
    passes: int = 1
    averages_passes: bool = False
    process_set: ProcessSet = global_process_set
    scales_local_gradients: bool = True
    predivide_factor: InitVar[float] = 1.0  # has no effect, since means are summed in float32

    def __post_init__(self, predivide_factor: float) -> None:
        if self.op not in (Average, Sum):
            raise ValueError(f"gradients take op=Average or op=Sum, not {self.op!r}")
        if predivide_factor != 1 and self.op != Average:
            raise ValueError("gradient_predivide_factor needs op=Average")
        if not isinstance(self.passes, int) or self.passes < 1:
            raise ValueError(f"backward_passes_per_step must be at least 1, not {self.passes!r}")
        if not hasattr(self.compression, "compress"):
            raise TypeError(f"compression must be like Compression.fp16, not {self.compression!r}")
        if os.environ.get("BYTEPS_ENABLE_ASYNC", "").strip() not in ("", "0"):
            raise ValueError("TensorFlow and Keras train synchronously; unset BYTEPS_ENABLE_ASYNC")

    def __deepcopy__(self, _: object) -> "Policy":
        """A copy of an optimizer must use the process set that was added, not a copy of it."""
        return self
