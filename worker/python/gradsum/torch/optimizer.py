"""BytePS's and Horovod's DistributedOptimizer."""

import collections
import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import Self

from gradsum._library import Op
from gradsum.torch import _asynchronous, process_sets
from gradsum.torch._averaging import steps
from gradsum.torch._averaging.gradients import Gradients, Policy
from gradsum.torch._averaging.parameters import NamedParameters, no_parameters
from gradsum.torch.compression import Compression, Compressor
from gradsum.torch.horovod import adasum_steps
from gradsum.torch.horovod.operations import Adasum, Reduction
from gradsum.torch.process_sets import ProcessSet, global_process_set

# A script may drop the wrapper, and go on with the optimizer that it gave.
_kept: weakref.WeakKeyDictionary[Optimizer, Gradients] = weakref.WeakKeyDictionary()

_wrappers: weakref.WeakKeyDictionary[Gradients, weakref.ref[Optimizer]]
_wrappers = weakref.WeakKeyDictionary()

T = TypeVar("T")


def share_everything(wrapper: T) -> T:
    """A shallow copy has the same parameters, and so must not take their hooks."""
    twin = object.__new__(type(wrapper))
    vars(twin).update(vars(wrapper))
    return twin


class AveragingOptimizer(Optimizer):
    """What DistributedOptimizer() adds to an optimizer's class."""

    _gradients: Gradients
    _plain: Optimizer
    _named_parameters: Callable[[], NamedParameters]
    _is_asynchronous = False

    def synchronize(self) -> None:
        """Averages the gradients, unless a step's last backward() has."""
        self._gradients.synchronize()

    def skip_synchronize(self) -> contextlib.AbstractContextManager[None]:
        """Has no effect: step() sends only those gradients that differ between ranks."""
        return contextlib.nullcontext()

    @property
    def backward_passes_per_step(self) -> int:
        return self._gradients.options[1]

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self._gradients.set_passes(passes)

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._gradients.set_passes(passes)

    def step(self, *arguments: Any, **options: Any) -> Any:
        if self._is_asynchronous:  # parameters may have been added or thawed
            compression, _, policy = self._gradients.options
            _asynchronous.enroll(self._named_parameters(), compression, policy.get("ranks"))
        step = super().step
        if getattr(step, "hooked", False):
            loss = step(*arguments, **options)
        else:  # a class that never calls Optimizer.__init__() runs no hooks
            (_, *checked), options = steps.before(self, (self, *arguments), options)
            loss = step(*checked, **options)
            steps.after(self)
        self._note_step()
        return loss

    # Or PyTorch would wrap this step too, and run the optimizer's hooks twice.
    step.hooked = True  # type: ignore[attr-defined]

    # A learning-rate scheduler that was made first works on the plain optimizer.

    def _note_step(self) -> None:
        self._plain._opt_called = True  # type: ignore[attr-defined]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._plain.param_groups, self._plain.state = self.param_groups, self.state

    def zero_grad(self, *arguments: Any, **options: Any) -> None:
        self._gradients.finish_failed_pass()
        super().zero_grad(*arguments, **options)
        self._gradients.refresh()
        self._gradients.is_averaged = False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._gradients.refresh()

    def __reduce__(self) -> tuple[Callable[..., "AveragingOptimizer"], tuple[Any, ...]]:
        """Its class has no name to be found by, and its hooks do not travel with the parameters."""
        self._plain.param_groups, self._plain.state = self.param_groups, self.state
        return _restore, (self._plain, self._named_parameters(), *self._gradients.options)

    def __copy__(self) -> Self:
        return share_everything(self)


def _lister(names: dict[Tensor, str], *optimizers: Optimizer) -> Callable[[], NamedParameters]:
    """Lists the parameters of the first optimizer that is still alive."""
    references = [weakref.ref(optimizer) for optimizer in optimizers]

    def named_parameters() -> NamedParameters:
        optimizer = next(filter(None, (reference() for reference in references)), None)
        parameters = steps.parameters_of(optimizer) if optimizer else []
        return [(names.get(p, f"parameter {i}"), p) for i, p in enumerate(parameters)]

    return named_parameters


Extension = TypeVar("Extension", bound=AveragingOptimizer)


def extend(
    optimizer: Optimizer, extension: type[Extension], named: NamedParameters | None
) -> Extension:
    """An optimizer of a subclass of both, which shares the given one's groups and state."""
    if isinstance(optimizer, AveragingOptimizer):
        raise ValueError("this optimizer averages its gradients already; pass the plain one")
    pairs = list(named or ())
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError("named_parameters must be (name, parameter) pairs")
    counts = collections.Counter(name for name, _ in pairs)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"named_parameters has these names more than once: {repeated[:5]}")

    base = type(optimizer)
    extended: Extension = object.__new__(type(base.__name__, (extension, base), {}))
    # A learning-rate scheduler may have put a step() on the instance, bound to the plain optimizer.
    vars(extended).update({k: v for k, v in vars(optimizer).items() if k != "step"})
    extended._plain = optimizer
    names = {p: name for name, p in sorted(pairs, key=lambda pair: pair[0])}
    extended._named_parameters = _lister(names, extended, optimizer)
    steps.watch()
    return extended


def _wrap(
    plain: Optimizer,
    named: NamedParameters | None,
    compression: Compressor,
    passes: int,
    policy: Policy | None,
    *,
    is_copy: bool,
) -> AveragingOptimizer:
    extended = extend(plain, AveragingOptimizer, named)
    source = extended._named_parameters
    if _asynchronous.is_on():
        ranks = (policy or {}).get("ranks")
        _asynchronous.enroll(source(), compression, ranks, is_copy=is_copy)
        source, extended._is_asynchronous = no_parameters, True
    gradients = Gradients(source, compression, passes, policy, is_copy=is_copy)
    extended._gradients = _kept[plain] = gradients
    _wrappers[gradients] = weakref.ref(extended)
    return extended


class AdasumOptimizer(AveragingOptimizer):
    """Each rank steps by its own gradients, and the ranks' changes to the weights are combined."""

    _combiner: adasum_steps.Combiner

    def step(self, *arguments: Any, **options: Any) -> Any:
        with self._combiner.combining(self._named_parameters()):
            return super().step(*arguments, **options)

    step.hooked = True  # type: ignore[attr-defined]

    def __reduce__(self) -> tuple[Callable[..., AveragingOptimizer], tuple[Any, ...]]:
        plain, named, *_ = super().__reduce__()[1]
        return _wrap_for_adasum, (plain, named, self._combiner.compression, self._combiner.ranks)


def _wrap_for_adasum(
    plain: Optimizer,
    named: NamedParameters | None,
    compression: Compressor,
    ranks: Sequence[int] | None,
) -> AveragingOptimizer:
    """Pickles hold this function's name and arguments."""
    extended = extend(plain, AdasumOptimizer, named)
    extended._gradients = Gradients(no_parameters, compression, policy={"ranks": []})
    extended._combiner = adasum_steps.Combiner(compression, ranks)
    return extended


def optimizer_of(gradients: Gradients) -> Optimizer | None:
    """The DistributedOptimizer, or else the plain one that has outlived it."""
    wrapper = _wrappers[gradients]() if gradients in _wrappers else None
    return wrapper or next((plain for plain, each in _kept.items() if each is gradients), None)


def _restore(
    plain: Optimizer,
    named: NamedParameters,
    compression: Compressor,
    passes: int,
    policy: Policy | None = None,
) -> AveragingOptimizer:
    """Pickles hold this function's name and arguments, so it may only gain optional ones."""
    return _wrap(plain, named, compression, passes, policy, is_copy=True)


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: NamedParameters | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    op: Reduction = Op.MEAN,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> AveragingOptimizer:
    """Returns an optimizer of the same kind that averages gradients over all ranks.

    Each gradient starts as backward() produces it, and those of the first layers go first. With
    several passes to a step, the passes are summed and only the last one communicates. A rank
    outside `process_set` trains alone.

    `gradient_predivide_factor` has no effect, since means are summed in at least float32. Nor have
    `num_groups` and `groups`, since gradients are not fused.
    """
    if op not in (Op.MEAN, Op.SUM, Adasum):
        raise ValueError(f"DistributedOptimizer's op is Average, Sum or Adasum, not {op!r}")
    if gradient_predivide_factor != 1 and op != Op.MEAN:
        raise ValueError("gradient_predivide_factor needs op=Average")
    if op is Adasum and _asynchronous.is_on():
        raise ValueError("Adasum combines all ranks' steps at once; unset BYTEPS_ENABLE_ASYNC")
    process_sets.check_added(process_set)
    policy = Policy(sums=op == Op.SUM, sparse_as_dense=sparse_as_dense)
    if process_set.process_set_id != 0:
        policy["ranks"] = process_set.given_ranks
    if op is not Adasum:
        passes = backward_passes_per_step
        return _wrap(optimizer, named_parameters, compression, passes, policy, is_copy=False)
    extended = _wrap_for_adasum(optimizer, named_parameters, compression, policy.get("ranks"))
    extended.set_backward_passes_per_step(backward_passes_per_step)
    return extended
