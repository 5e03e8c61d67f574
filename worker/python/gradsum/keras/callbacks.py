"""BytePS's and Horovod's callbacks. The arguments that name a device have no effect."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import numpy

from gradsum import _agreement, _membership
from gradsum.keras._version import backend, is_keras_3, keras, keras_of
from gradsum.keras.optimizer import averager_of

Logs = dict[str, Any] | None

_Callback: Any = keras.callbacks.Callback


class _ForEitherKeras(_Callback):
    """Keras 2 asks these questions, also of a callback that was made for Keras 3."""

    _supports_tf_logs = True

    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    _implements_predict_batch_hooks = _implements_test_batch_hooks


def _variables_of(optimizer: Any) -> list[Any]:
    variables = getattr(optimizer, "variables", ())  # a model may have no optimizer
    return list(variables() if inspect.ismethod(variables) else variables)


class BroadcastGlobalVariablesCallback(_ForEitherKeras):
    """Gives every rank the root's weights and optimizer state before the first step. Where Keras 2
    makes some of them during that step, it does so again after it.

    It also ends the job if the weights drift apart because nothing averages their gradients.
    """

    def __init__(self, root_rank: int, device: str = "", local_variables: Any = None) -> None:
        super().__init__()
        self.root_rank = root_rank
        self.broadcast_done = False
        self._local = [local_variables] if hasattr(local_variables, "assign") else local_variables
        self._local = list(self._local or ())
        self._schedule = _agreement.Schedule()
        self._unaveraged: list[Any] | None = None  # so far in this fit()

    def register_local_var(self, var: Any) -> None:
        self._local.append(var)

    def _shared(self, variables: Iterable[Any]) -> list[Any]:
        local = set(map(id, self._local))
        return [variable for variable in variables if id(variable) not in local]

    def _state(self) -> tuple[list[Any], list[Any]]:
        """Random generators are left out, so that ranks keep their own dropout."""
        if not self.model.built:
            return [], []
        return self._shared(self.model.weights), _variables_of(self.model.optimizer)

    def _await_broadcast(self, awaits: bool) -> None:
        if averager := averager_of(self.model.optimizer):
            averager.awaits_broadcast = awaits

    def on_train_begin(self, logs: Logs = None) -> None:
        self._schedule, self._unaveraged = _agreement.Schedule(), None
        backend.watch(self.model.trainable_weights if self.model.built else ())
        if self.broadcast_done:
            return
        optimizer, parts = self.model.optimizer, self._state()
        is_complete = is_keras_3(optimizer) and optimizer.built and self.model.built
        reports = backend.exchange("the start of fit()", [is_complete, *map(len, parts)])
        completes, *counts = zip(*reports, strict=True)
        self.broadcast_done = all(completes)
        for part, each in zip(parts, counts, strict=True):
            if self.broadcast_done or len(set(each)) == 1:
                backend.broadcast_variables(part, self.root_rank)
        self._await_broadcast(not self.broadcast_done)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if not self.broadcast_done:
            for part in self._state():
                backend.broadcast_variables(part, self.root_rank)
            self.broadcast_done = True
            self._await_broadcast(False)
        else:
            self._check_weights()

    def _check_weights(self) -> None:
        if self._unaveraged is None:
            self._unaveraged = self._shared(self.model.trainable_weights)
        self._unaveraged = left = [v for v in self._unaveraged if not backend.is_wrapped(v)]
        size = sum(4 * int(numpy.prod(each.shape)) for each in left)
        if left and self._schedule.count_step(_membership.current_group(), size):
            backend.compare(left)


class MetricAverageCallback(_ForEitherKeras):
    """Puts the mean over all ranks in place of each metric, at the end of an epoch. List it before
    the callbacks that read them."""

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        """A metric that only some ranks have, as when one validates, is the mean over those."""
        arrays = {name: _as_array(value) for name, value in (logs or {}).items()}
        own = {name: array.tolist() for name, array in arrays.items() if array.dtype.kind in "biuf"}
        everyones = backend.exchange("the end of an epoch", own)
        for name in own if logs else ():
            mean = numpy.mean([each[name] for each in everyones if name in each], axis=0)
            logs[name] = mean if mean.ndim else float(mean)  # type: ignore[index]


def _as_array(value: Any) -> Any:
    return numpy.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


class _LearningRateCallback(_ForEitherKeras):
    def __init__(
        self,
        initial_lr: float | None = None,
        multiplier: float | Callable[[float], float] | None = None,
        start_epoch: int = 0,
        end_epoch: int | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if multiplier is None:
            raise TypeError("a learning-rate schedule needs a multiplier")
        self.initial_lr = initial_lr
        self.multiplier = multiplier if callable(multiplier) else lambda _: multiplier
        self.start_epoch, self.end_epoch = start_epoch, end_epoch
        self.staircase = staircase or not callable(multiplier)
        self.momentum_correction = momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self.current_epoch = 0

    @property
    def _optimizer(self) -> Any:
        return getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)

    def _rate(self) -> float:
        rate = self._optimizer.learning_rate
        if not hasattr(rate, "assign"):
            raise ValueError(f"{type(self).__name__} needs an optimizer with a fixed learning rate")
        if is_keras_3(self._optimizer):
            return float(rate.numpy())
        return float(keras_of(self._optimizer).backend.get_value(rate))

    def _set_rate(self, rate: float) -> None:
        """Keras's momentum holds earlier steps at their own rates, unless it is corrected."""
        optimizer, earlier = self._optimizer, self._rate()
        if is_keras_3(optimizer):
            optimizer.learning_rate.assign(rate)
        else:
            keras_of(optimizer).backend.set_value(optimizer.learning_rate, rate)
        if self.momentum_correction and earlier and hasattr(optimizer, "momentum"):
            backend.scale(_momenta(optimizer), rate / earlier)

    def on_train_begin(self, logs: Logs = None) -> None:
        rate = self._rate()
        self.initial_lr = rate if self.initial_lr is None else self.initial_lr
        self.steps_per_epoch = self.steps_per_epoch or self.params.get("steps")
        if not self.staircase and not self.steps_per_epoch:
            raise ValueError(f"give {type(self).__name__} or fit() the steps_per_epoch")

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.current_epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        epoch: float = self.current_epoch
        is_over = self.end_epoch is not None and epoch >= self.end_epoch
        if epoch < self.start_epoch or is_over or (self.staircase and batch):
            return
        if not self.staircase:
            epoch += batch / (self.steps_per_epoch or 1)
        self._set_rate((self.initial_lr or 0) * self.multiplier(epoch))

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()


def _momenta(optimizer: Any) -> list[Any]:
    """Those of SGD and of RMSprop."""
    if hasattr(optimizer, "get_slot_names"):
        return [v for v in _variables_of(optimizer) if v.name.endswith("/momentum:0")]
    momenta = getattr(optimizer, "momentums", None) or getattr(optimizer, "_momentums", None)
    return [each for each in momenta or () if each is not None]


class LearningRateScheduleCallback(_LearningRateCallback):
    """Sets the learning rate to `initial_lr * multiplier(epoch)`, from `start_epoch` until before
    `end_epoch`. With `staircase=False` it does so for every batch, at fractions of an epoch.

    Horovod's arguments begin with `initial_lr`, and BytePS's with `multiplier`.
    """

    _BYTEPS_ORDER = (
        "multiplier",
        "start_epoch",
        "end_epoch",
        "staircase",
        "momentum_correction",
        "steps_per_epoch",
        "initial_lr",
    )

    def __init__(self, *arguments: Any, **options: Any) -> None:
        is_horovod = "multiplier" in options or any(map(callable, arguments[1:2]))
        is_horovod |= len(arguments) > 1 and isinstance(arguments[1], float)
        is_byteps = len(arguments) < 2 or callable(arguments[0]) or "initial_lr" in options
        if is_horovod:
            super().__init__(*arguments, **options)
        elif is_byteps:
            super().__init__(**dict(zip(self._BYTEPS_ORDER, arguments, strict=False)), **options)
        else:
            raise TypeError(
                "these arguments may be in BytePS's order or in Horovod's; give initial_lr, "
                "multiplier and start_epoch by their names"
            )


class LearningRateWarmupCallback(_LearningRateCallback):
    """Raises the learning rate from `initial_lr / size()` to `initial_lr`, batch by batch.

    Horovod's arguments begin with `initial_lr`, and BytePS's with `warmup_epochs`, an integer.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        order = ["warmup_epochs", "momentum_correction", "steps_per_epoch", "verbose"]
        begins_with_rate = "warmup_epochs" in options or (
            "initial_lr" not in options and arguments and not isinstance(arguments[0], int)
        )
        order.insert(0 if begins_with_rate else len(order), "initial_lr")
        self._configure(**dict(zip(order, arguments, strict=False)), **options)

    def _configure(
        self,
        initial_lr: float | None = None,
        warmup_epochs: int = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            done = min((epoch + 1 / (self.steps_per_epoch or 1)) / warmup_epochs, 1)
            return (1 + done * (_membership.size() - 1)) / _membership.size()

        options = 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        super().__init__(initial_lr, multiplier, *options)
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if epoch + 1 == self.end_epoch and self.verbose and _membership.rank() == 0:
            print(f"\nEpoch {epoch + 1}: the warm-up has reached a rate of {self._rate():g}.")
