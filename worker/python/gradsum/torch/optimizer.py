"""BytePS's DistributedOptimizer."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from gradsum.torch._gradients import Gradients
from gradsum.torch.compression import Compression, Compressor

NamedParameters = Iterable[tuple[str, Tensor]]


class AveragingOptimizer(Optimizer):
    """What DistributedOptimizer() adds to an optimizer's class."""

    _gradients: Gradients
    _plain: Optimizer
    _given_names: dict[Tensor, str]
    _skips_synchronize = False

    def synchronize(self) -> None:
        """Averages the gradients, unless a step's last backward() has."""
        self._gradients.synchronize()

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Within it, step() takes the gradients as they are."""
        self._skips_synchronize = True
        try:
            yield
        finally:
            self._skips_synchronize = False

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._gradients.set_passes(passes)

    def step(self, closure: Callable[[], float] | None = None, **options: Any) -> Any:
        if closure is None and not self._skips_synchronize:
            self.synchronize()
        loss = super().step(closure, **options)
        self._gradients.is_averaged = False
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

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._gradients.is_averaged = False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._gradients.add(self._named_parameters())

    def __reduce__(self) -> tuple[Callable[..., "AveragingOptimizer"], tuple[Any, ...]]:
        """Its class has no name to be found by, and its hooks do not travel with the parameters."""
        self._plain.param_groups, self._plain.state = self.param_groups, self.state
        return _restore, (self._plain, self._named_parameters(), *self._gradients.options)

    def __copy__(self) -> Self:
        """It has the same parameters, and so must not take their hooks."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def _named_parameters(self) -> list[tuple[str, Tensor]]:
        parameters = (p for group in self.param_groups for p in group["params"])
        return [(self._given_names.get(p, f"parameter {i}"), p) for i, p in enumerate(parameters)]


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
    extended._given_names = {p: name for name, p in sorted(pairs, key=lambda pair: pair[0])}
    return extended


def _restore(
    plain: Optimizer, named: NamedParameters, compression: Compressor, passes: int
) -> AveragingOptimizer:
    """Pickles hold this function's name and arguments, so neither may change."""
    extended = extend(plain, AveragingOptimizer, named)
    extended._gradients = Gradients(named, compression, passes, is_copy=True)
    return extended


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: NamedParameters | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
) -> AveragingOptimizer:
    """Returns an optimizer of the same kind that averages gradients over all ranks.

    Each gradient starts as backward() produces it, and those of the first layers go first. With
    several passes to a step, the passes are summed and only the last one communicates.
    """
    extended = extend(optimizer, AveragingOptimizer, named_parameters)
    named = extended._named_parameters()
    extended._gradients = Gradients(named, compression, backward_passes_per_step)
    return extended
