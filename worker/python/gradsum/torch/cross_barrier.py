"""BytePS's CrossBarrier: the next forward pass begins while gradients are still on their way.

Updates run on the training thread, where they cannot race with it: in step() for the gradients that
have returned by then, and for the others just before the module that needs them.
"""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from gradsum._library import Error
from gradsum.torch import ops
from gradsum.torch._gradients import Flight, Gradients
from gradsum.torch.compression import Compression, Compressor
from gradsum.torch.optimizer import AveragingOptimizer, NamedParameters, extend


class _LateGradients(Gradients):
    """Takes each gradient from its parameter as it leaves, out of reach of zero_grad()."""

    def __init__(self, named: NamedParameters, compression: Compressor, passes: int) -> None:
        super().__init__(named, compression, passes)
        # The updates still to make, each with its group's options as they were at step().
        self.owed: dict[Tensor, tuple[Flight, dict[str, Any]]] = {}

    def _before(self, parameter: Tensor) -> None:
        if parameter in self.owed:
            raise Error(
                f'"{self._entries[parameter].name}" was used before its update, outside the '
                "forward() of its module; call the optimizer's synchronize() before that use"
            )
        super()._before(parameter)

    def _send(self, parameter: Tensor) -> Flight:
        flight = super()._send(parameter)
        parameter.grad = None
        return flight

    def _end_last_pass(self) -> None:
        pass

    @property
    def has_begun(self) -> bool:
        return self._passes_done > 0 or self._pass_end is not None


class CrossingOptimizer(AveragingOptimizer):
    """What CrossBarrier() adds to an optimizer's class."""

    _gradients: _LateGradients
    _model: Module
    _steps_left: int
    _called: set[Module]
    _needs: dict[Module, list[Tensor]]

    def step(self, closure: Callable[[], float] | None = None, **options: Any) -> Any:
        if closure or options:
            raise ValueError("CrossBarrier's step() takes no closure and no options")
        owed = self._gradients.owed
        self._update(owed)
        if self._gradients.is_averaged:
            self._gradients.is_averaged = False
            self._step_plainly(self.param_groups)
        else:
            flights = self._gradients.close_round()
            for group in self.param_groups:
                frozen = copy.deepcopy({k: v for k, v in group.items() if k != "params"})
                owed |= {p: (flights[p], frozen) for p in group["params"] if p in flights}
        self._plan_waits()
        self._note_step()
        self._steps_left -= 1
        is_last = self._steps_left <= 0
        self._update(p for p, (flight, _) in owed.items() if is_last or ops.poll(flight.handle))

    step.hooked = True  # type: ignore[attr-defined]

    def synchronize(self) -> None:
        """After step(), it finishes all updates. Between backward() and step(), it waits for the
        averaged gradients and puts them in `.grad`, for clipping."""
        self._update(self._gradients.owed)
        if self._gradients.has_begun:
            self._gradients.synchronize()

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler reads this just before it looks for infinities in all the gradients."""
        self.synchronize()
        return False

    def state_dict(self) -> dict[str, Any]:
        self._update(self._gradients.owed)
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._update(self._gradients.owed)
        super().load_state_dict(state_dict)

    def _step_plainly(self, groups: list[dict[str, Any]]) -> None:
        self._plain.param_groups, self._plain.state = groups, self.state
        type(self._plain).step(self._plain)
        self._plain.param_groups = self.param_groups

    def _update(self, parameters: Iterable[Tensor]) -> None:
        owed = self._gradients.owed
        due = [p for p in parameters if p in owed]
        if not due:
            return
        groups: dict[int, dict[str, Any]] = {}
        accumulated = [p.grad for p in due]
        # The caller may be a forward pass under autocast or inference mode.
        with torch.inference_mode(False), torch.autocast(due[0].device.type, enabled=False):
            for parameter in due:
                flight, options = owed.pop(parameter)
                parameter.grad = flight.land()
                groups.setdefault(id(options), options | {"params": []})["params"].append(parameter)
            self._step_plainly(list(groups.values()))
        for parameter, gradient in zip(due, accumulated, strict=True):
            parameter.grad = gradient

    def _plan_waits(self) -> None:
        """A module waits for its own parameters, and for those of the modules in it that were not
        called in the last step: attention, for one, uses its projection's weights directly."""

        def uncalled_parameters(module: Module) -> list[Tensor]:
            inner = (child for child in module.children() if child not in self._called)
            own: list[Tensor] = list(module.parameters(recurse=False))
            return own + [p for child in inner for p in uncalled_parameters(child)]

        self._needs = {module: uncalled_parameters(module) for module in self._called}
        inside = set(self._model.parameters())
        self._update(p for p in self._gradients.owed if p not in inside)
        self._called = set()

    def _before_forward(self, module: Module) -> None:
        if not module.training and not torch.is_grad_enabled():
            self._update(self._gradients.owed)  # evaluation may take other paths than training
            return
        self._called.add(module)
        self._update(dict.fromkeys(self._needs.get(module, module.parameters())))


class _ModuleHook:
    """Calls the optimizer, but does nothing in a copy of the model."""

    def __init__(self, action: Callable[[Module], None] | None = None) -> None:
        self._action = action

    def __call__(self, module: Module, *_: object) -> None:
        if self._action:
            self._action(module)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _ModuleHook, ()


def _update_within(optimizer: CrossingOptimizer, module: Module) -> None:
    optimizer._update(module.parameters())


def CrossBarrier(
    model: Module,
    optimizer: Optimizer,
    named_parameters: NamedParameters | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    num_steps: int = 10**6,
) -> CrossingOptimizer:
    """As DistributedOptimizer(), but step() does not wait, until step number `num_steps`.

    It suits any optimizer that updates each parameter from that parameter's gradient alone.
    """
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("CrossBarrier cannot use LBFGS, which needs all gradients at once")
    extended = extend(optimizer, CrossingOptimizer, named_parameters or model.named_parameters())
    named = extended._named_parameters()
    extended._gradients = _LateGradients(named, compression, backward_passes_per_step)
    extended._model, extended._steps_left = model, num_steps
    extended._called, extended._needs = set(), {}
    before_access = _ModuleHook(functools.partial(_update_within, extended))
    for module in model.modules():
        module.register_forward_pre_hook(_ModuleHook(extended._before_forward), prepend=True)
        module.register_state_dict_pre_hook(before_access)
        module.register_load_state_dict_pre_hook(before_access)
    return extended
