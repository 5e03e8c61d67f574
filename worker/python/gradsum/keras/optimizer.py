"""BytePS's and Horovod's DistributedOptimizer and load_model(), for Keras.

An optimizer is changed in place, and keeps its class. So it keeps its state too, and a saved model
opens without gradsum.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from gradsum._policy import Policy
from gradsum._process_sets import ProcessSet, global_process_set
from gradsum._reductions import Average, Reduction
from gradsum.keras._version import backend, is_keras_3, keras, keras_of

Optimizer = TypeVar("Optimizer")
Method = Callable[..., Any]

_STATE = "_gradsum"


@dataclass
class _State:
    averager: Any
    is_applying: bool = False  # the optimizer's methods call each other


def _innermost(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def _state_of(optimizer: Any) -> _State | None:
    return getattr(_innermost(optimizer), _STATE, None)


def averager_of(optimizer: Any) -> Any:
    """None unless it is distributed."""
    return (state := _state_of(optimizer)) and state.averager


def _averaging(
    optimizer: Any, gradients: Sequence[Any], variables: Sequence[Any], update: Method
) -> Any:
    state = _state_of(optimizer)
    if not state or state.is_applying:
        return update(gradients)
    if state.averager.policy.passes > 1 and is_keras_3(optimizer) and not optimizer.built:
        optimizer.build(variables)  # a graph cannot make variables in a branch
    state.is_applying = True
    try:
        return state.averager.apply(
            gradients, variables, update, lambda: optimizer.iterations.assign_add(1)
        )
    finally:
        state.is_applying = False


@backend.unconverted
def _apply(plain: Method, optimizer: Any, grads: Any, trainable_variables: Any = None) -> None:
    """For Keras 3."""
    given = None if trainable_variables is None else list(trainable_variables)
    variables = optimizer._trainable_variables if given is None else given
    if len(variables) != len(grads):
        plain(optimizer, grads, given)  # it has the words for that
    else:
        _averaging(optimizer, grads, variables, lambda means: plain(optimizer, means, given))


@backend.unconverted
def _apply_gradients(
    plain: Method, optimizer: Any, grads_and_vars: Iterable[Any], *rest: Any, **options: Any
) -> Any:
    pairs = list(grads_and_vars)
    variables = [variable for _, variable in pairs]

    def update(means: Sequence[Any]) -> Any:
        return plain(optimizer, list(zip(means, variables, strict=True)), *rest, **options)

    result = _averaging(optimizer, [gradient for gradient, _ in pairs], variables, update)
    return optimizer.iterations if is_keras_3(optimizer) else result


@backend.unconverted
def _compute_gradients(plain: Method, optimizer: Any, *arguments: Any, **options: Any) -> Any:
    """For Keras 2, as is the next."""
    pairs = list(plain(optimizer, *arguments, **options))
    variables = [variable for _, variable in pairs]
    means = averager_of(optimizer).reduce([gradient for gradient, _ in pairs], variables)
    return list(zip(means, variables, strict=True))


@backend.unconverted
def _get_gradients(plain: Method, optimizer: Any, loss: Any, params: Sequence[Any]) -> Any:
    return averager_of(optimizer).reduce(plain(optimizer, loss, params), params)


def _register_local_var(optimizer: Any, var: Any) -> None:
    """Its gradient stays this rank's own."""
    averager_of(optimizer).keep_local(var)


_UPDATES: dict[str, Method] = {"apply": _apply, "apply_gradients": _apply_gradients}
_COMPUTATIONS: dict[str, Method] = {
    "compute_gradients": _compute_gradients,
    "_compute_gradients": _compute_gradients,
    "get_gradients": _get_gradients,
}


@functools.cache
def _average_before_scaling(scaler: type) -> None:
    """Ranks skip a step together only if they look for infinities in the same gradients. It is
    done for the class, since compile() may itself put a scaler around an optimizer."""
    for name, wrapper in _UPDATES.items():
        if plain := getattr(scaler, name, None):
            setattr(scaler, name, _as_method(wrapper, plain))


def _as_method(wrapper: Method, plain: Method) -> Method:
    @functools.wraps(plain)
    def method(optimizer: Any, *arguments: Any, **options: Any) -> Any:
        if _state_of(optimizer):
            return wrapper(plain, optimizer, *arguments, **options)
        return plain(optimizer, *arguments, **options)

    return method


@functools.cache
def _leave_xla_to_the_script(model: Any) -> None:
    """On a GPU, Keras 3's default is to compile the whole step, which cannot hold the sums."""
    resolve = model._resolve_auto_jit_compile

    def resolve_unless_distributed(self: Any) -> bool:
        return not _state_of(getattr(self, "optimizer", None)) and bool(resolve(self))

    model._resolve_auto_jit_compile = resolve_unless_distributed


def _adapt_keras(optimizer: Any) -> None:
    version = keras_of(optimizer)
    if is_keras_3(optimizer):
        _average_before_scaling(version.optimizers.LossScaleOptimizer)
        _leave_xla_to_the_script(version.Model)
    else:
        for scaler in version.mixed_precision.LossScaleOptimizer.__subclasses__():
            _average_before_scaling(scaler)


def distribute(optimizer: Optimizer, policy: Policy) -> Optimizer:
    if isinstance(optimizer, type) or not hasattr(optimizer, "apply_gradients"):
        raise TypeError(f"DistributedOptimizer takes an optimizer object, not {optimizer!r}")
    if _state_of(optimizer):
        raise ValueError("this optimizer averages its gradients already")
    inner = _innermost(optimizer)
    if policy.passes > 1 and getattr(inner, "gradient_accumulation_steps", None):
        raise ValueError("give backward_passes_per_step or gradient_accumulation_steps, not both")
    _adapt_keras(inner)
    # Keras would track these as its own if they were assigned. Unlike closures, they can be copied.
    vars(inner)[_STATE] = _State(backend.Averager(policy))
    for name, wrapper in (_UPDATES | _COMPUTATIONS).items():
        if plain := getattr(type(inner), name, None):
            vars(inner)[name] = functools.partial(wrapper, plain, inner)
    vars(optimizer)["register_local_var"] = functools.partial(_register_local_var, optimizer)
    return optimizer


def DistributedOptimizer(
    optimizer: Optimizer,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = backend.plugin.Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: Reduction = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: object = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Optimizer:
    """Makes the optimizer average its gradients before it clips or applies them, and returns it."""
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
    return distribute(optimizer, policy)


def load_model(
    filepath: Any,
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: Any = backend.plugin.Compression.none,
    legacy_opts: bool = False,
) -> Any:
    """Loads a model, and makes its optimizer a DistributedOptimizer with the state that it had."""
    objects = {each.__name__: each for each in custom_optimizers or ()} | (custom_objects or {})
    model = keras.models.load_model(filepath, custom_objects=objects)
    if (optimizer := getattr(model, "optimizer", None)) is not None:
        distribute(optimizer, Policy(compression))
        if is_keras_3(optimizer):
            model.jit_compile = False  # Keras may have chosen it while the optimizer was plain
    return model
