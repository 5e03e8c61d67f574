"""BytePS's and Horovod's DistributedOptimizer and DistributedGradientTape.

`gradient_predivide_factor` has no effect, since means are summed in at least float32. Nor have
`num_groups` and `groups`, since gradients are not fused, or the arguments that name a device.
"""

import importlib
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from gradsum._policy import Policy
from gradsum._process_sets import ProcessSet, global_process_set
from gradsum._reductions import Average, Reduction
from gradsum.tensorflow._averaging.averager import Averager
from gradsum.tensorflow._graph import unconverted
from gradsum.tensorflow.compression import Compression, Compressor

Pairs = list[tuple[Any, Any]]  # gradients and their variables


class _Optimizer(tf.__internal__.tracking.DelegatingTrackableMixin, tf.compat.v1.train.Optimizer):
    """To a tf.train.Checkpoint it is the plain one."""

    def __init__(self, plain: Any, name: str | None, use_locking: bool, policy: Policy) -> None:
        super().__init__(plain)
        name = name or f"Distributed{type(plain).__name__}"
        tf.compat.v1.train.Optimizer.__init__(self, use_locking, name)
        self._optimizer = plain
        self._averager = Averager(policy)

    def register_local_var(self, var: Any) -> None:
        """Its gradient stays this rank's own."""
        self._averager.keep_local(var)

    @unconverted
    def compute_gradients(self, *arguments: Any, **options: Any) -> Pairs:
        gradients, variables = _unzip(self._optimizer.compute_gradients(*arguments, **options))
        return list(zip(self._averager.reduce(gradients, variables), variables, strict=True))

    @unconverted
    def apply_gradients(
        self, grads_and_vars: Iterable[Any], global_step: Any = None, *rest: Any, **options: Any
    ) -> Any:
        """It averages those that did not come from compute_gradients(), as from tf.gradients()."""
        gradients, variables = _unzip(grads_and_vars)

        def update(means: Sequence[Any]) -> Any:
            pairs = list(zip(means, variables, strict=True))
            return self._optimizer.apply_gradients(pairs, global_step, *rest, **options)

        def count_pass() -> Any:
            return None if global_step is None else global_step.assign_add(1)

        return self._averager.apply(gradients, variables, update, count_pass)

    def get_slot(self, *arguments: Any, **options: Any) -> Any:
        return self._optimizer.get_slot(*arguments, **options)

    def get_slot_names(self) -> Any:
        return self._optimizer.get_slot_names()

    def variables(self) -> Any:
        return self._optimizer.variables()

    def _create_or_restore_slot_variable(self, *arguments: Any, **options: Any) -> Any:
        return self._optimizer._create_or_restore_slot_variable(*arguments, **options)


def _unzip(pairs: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    listed = list(pairs)
    return [gradient for gradient, _ in listed], [variable for _, variable in listed]


@unconverted
def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: Reduction = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: object = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Returns an optimizer that applies only averaged gradients. It takes one of Keras's, or a
    tf.compat.v1.train.Optimizer."""
    policy = Policy(
        compression,
        op,
        sparse_as_dense,
        backward_passes_per_step,
        average_aggregated_gradients,
        process_set,
        scale_local_gradients,
        gradient_predivide_factor,
    )
    if isinstance(optimizer, _Optimizer):
        raise ValueError("this optimizer averages its gradients already; pass the plain one")
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        return _Optimizer(optimizer, name, use_locking, policy)
    return importlib.import_module("gradsum.keras.optimizer").distribute(optimizer, policy)


class _Tape:
    """In all else it is the tape that it was given."""

    def __init__(self, tape: tf.GradientTape, policy: Policy) -> None:
        self._plain = tape
        self._averager = Averager(policy)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._plain)

    def __enter__(self) -> "_Tape":
        self._plain.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._plain.__exit__(*exception)

    @unconverted
    def register_local_source(self, source: Any) -> None:
        """Its gradient stays this rank's own."""
        self._averager.keep_local(source)

    @unconverted
    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
        use_generic_names: bool = False,
    ) -> Any:
        own = self._plain.gradient(target, sources, output_gradients, unconnected_gradients)
        means = self._averager.reduce(tf.nest.flatten(own), tf.nest.flatten(sources))
        return tf.nest.pack_sequence_as(own, means)


@unconverted
def DistributedGradientTape(
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    sparse_as_dense: bool = False,
    op: Reduction = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: object = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> tf.GradientTape:
    """Returns a tape whose gradient() gives the means over all ranks."""
    if isinstance(gradtape, _Tape):
        raise ValueError("this tape averages its gradients already; pass the plain one")
    if not isinstance(gradtape, tf.GradientTape):
        raise TypeError(f"DistributedGradientTape takes a tf.GradientTape, not {gradtape!r}")
    policy = Policy(
        compression,
        op,
        sparse_as_dense,
        process_set=process_set,
        scales_local_gradients=scale_local_gradients,
        predivide_factor=gradient_predivide_factor,
    )
    return _Tape(gradtape, policy)
