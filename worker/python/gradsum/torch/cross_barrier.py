"""BytePS's CrossBarrier: the next forward pass begins while gradients are still on their way.

Updates run on the training thread, where they cannot race with it: in step() for the gradients that
have returned by then, and for the others just before the module or function that needs them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.nn import Module
from torch.optim import Optimizer

import gradsum.torch
from gradsum.torch import _asynchronous
from gradsum.torch._averaging.late import Groups, LateGradients
from gradsum.torch._averaging.parameters import NamedParameters
from gradsum.torch._averaging.place import stepped_by
from gradsum.torch.compression import Compression, Compressor
from gradsum.torch.optimizer import AveragingOptimizer, DistributedOptimizer, extend


def __getattr__(name: str) -> Any:
    """As in BytePS, this module also offers the whole API."""
    if name == "__all__":
        return [*gradsum.torch.__all__, "CrossBarrier"]
    if name in getattr(gradsum.torch, "__all__", ()):
        return getattr(gradsum.torch, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


class CrossingOptimizer(AveragingOptimizer):
    """What CrossBarrier() adds to an optimizer's class."""

    _gradients: LateGradients
    _steps_left: int
    _called: set[Module]
    _needs: dict[Module, list[Tensor]]

    @_disable_dynamo
    def step(self, closure: Callable[[], float] | None = None, **options: Any) -> Any:
        if options:
            raise ValueError("CrossBarrier's step() takes no options")
        with torch.enable_grad():
            loss = closure() if closure else None
        self._gradients.step(self.param_groups, stepped_by(self))
        self._plan_waits()
        self._note_step()
        self._steps_left -= 1
        is_last = self._steps_left <= 0
        self._gradients.update(self._gradients.owed if is_last else self._gradients.ready())
        return loss

    step.hooked = True  # type: ignore[attr-defined]

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """A scale would not last until the updates, so GradScaler must remove it itself."""
        return False

    @property
    def state(self) -> Any:
        self._finish_updates()
        return vars(self)["state"]

    @state.setter
    def state(self, state: Any) -> None:
        vars(self)["state"] = state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._finish_updates()
        super().load_state_dict(state_dict)

    def _finish_updates(self) -> None:
        self._gradients.update(self._gradients.owed)

    def _step_plainly(self, groups: Groups) -> None:
        self._plain.param_groups, self._plain.state = groups, vars(self)["state"]
        try:
            type(self._plain).step(self._plain)
        finally:
            self._plain.param_groups = self.param_groups

    def _plan_waits(self) -> None:
        """A module waits for its own parameters, and for those of the modules in it that were not
        called in the last step: attention, for one, uses its projection's weights directly."""

        def uncalled_parameters(module: Module) -> list[Tensor]:
            inner = (child for child in module.children() if child not in self._called)
            own: list[Tensor] = list(module.parameters(recurse=False))
            return own + [p for child in inner for p in uncalled_parameters(child)]

        self._needs = {module: uncalled_parameters(module) for module in self._called}
        self._called = set()

    def _before_forward(self, module: Module) -> None:
        """A parameter's guard would update it alone, and does not see C++ extensions."""
        if not module.training and not torch.is_grad_enabled():
            self._finish_updates()  # evaluation may take other paths than training
            return
        self._called.add(module)
        self._gradients.update(self._needs.get(module, module.parameters()))


class _ModuleHook:
    """Calls the optimizer, but does nothing in a copy of the model."""

    def __init__(self, action: Callable[[Module], None] | None = None) -> None:
        self._action = action

    def __call__(self, module: Module, *_: object) -> None:
        if self._action:
            self._action(module)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _ModuleHook, ()


def CrossBarrier(
    model: Module,
    optimizer: Optimizer,
    named_parameters: NamedParameters | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    num_steps: int = 10**6,
) -> AveragingOptimizer:
    """As DistributedOptimizer(), but step() does not wait, until step number `num_steps`.

    It suits any optimizer that updates each parameter from that parameter's gradient alone.
    """
    named = named_parameters or model.named_parameters()
    if _asynchronous.is_on():  # there is no barrier to cross
        return DistributedOptimizer(optimizer, named, compression, backward_passes_per_step)
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("CrossBarrier cannot use LBFGS, which needs all gradients at once")
    extended = extend(optimizer, CrossingOptimizer, named)
    extended._gradients = LateGradients(
        extended._named_parameters, compression, backward_passes_per_step, extended._step_plainly
    )
    extended._steps_left, extended._called, extended._needs = num_steps, set(), {}
    before_forward = _ModuleHook(torch.compiler.disable(extended._before_forward))
    for module in model.modules():
        module.register_forward_pre_hook(before_forward, prepend=True)
    return extended
