"""Calls a training function again, from its last commit, whenever the job has regrouped."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from gradsum._library import Error, Regrouped
from gradsum.torch import _json, _owed, ops, process_sets
from gradsum.torch._averaging import agreement, gradients
from gradsum.torch.elastic import _commits, sampler
from gradsum.torch.elastic.state import State

S = TypeVar("S", bound=State)
P = ParamSpec("P")
R = TypeVar("R")


def run(func: Callable[Concatenate[S, P], R]) -> Callable[Concatenate[S, P], R]:
    """Decorates a function whose first argument is a State. Every call begins with rank 0's state.
    A rank that joins just as the function has ended gets the final state, and None as a result."""

    @functools.wraps(func)
    def call(state: S, /, *arguments: P.args, **keywords: P.kwargs) -> Any:
        job = ops.current_group().job
        job.is_awaited = False
        if job.min_size and job.rank == 0:
            sampler.warn_of_fixed_samplers()
        name = getattr(func, "__qualname__", "")
        with _commits.leaving_on_sigterm(job):
            return _Run(state, name, lambda: func(state, *arguments, **keywords)).finish()

    return call


class _Run:
    def __init__(self, state: State, name: str, train: Callable[[], Any]) -> None:
        self._state, self._name, self._train = state, name, train
        self._has_state = ops.rank() == 0
        self._is_done = False
        self._result: Any = None
        # The function makes again what it has made, and a newcomer has only these.
        self._process_sets = process_sets.added_sets()
        self._namesakes = gradients.namesakes().copy()

    def finish(self) -> Any:
        self._state.save()  # the script may have loaded a checkpoint into it
        has_regrouped = False
        while True:
            try:
                if has_regrouped:
                    self._start_over()
                self._attempt()
                return self._result
            except Regrouped:
                has_regrouped = True

    def _start_over(self) -> None:
        ops.regroup()
        self._state.restore()
        for each in process_sets.added_sets():
            if each not in self._process_sets:
                process_sets.remove_process_set(each)
        gradients.namesakes().update(self._namesakes)
        self._state.on_reset()

    def _attempt(self) -> None:
        group = ops.current_group()
        own = [self._has_state, self._is_done, self._name]
        has_state, is_done, name = _json.allgather(group, own)[0]
        if not has_state:
            agreement.fail(group, "rank 0 was lost before it had given its state to the others")
        if name != self._name and group.job.min_size:
            raise Error(
                f"this rank has come to {self._name}(), but the job is in {name}(). A replacement "
                "starts at the top of the script, so put only one function under elastic.run"
            )
        self._state.sync()
        _owed.check_received()
        _commits.commit(functools.partial(self._keep, is_done, self._result))
        if not is_done:
            _commits.commit(functools.partial(self._keep, True, self._train()))

    def _keep(self, is_done: bool, result: Any) -> None:
        self._state.save()
        self._has_state, self._is_done, self._result = True, is_done, result
