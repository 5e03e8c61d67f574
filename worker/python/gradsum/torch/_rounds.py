"""The background rounds of asynchronous training.

A thread sums whatever changes in weights the ranks have made since the last round, zeros included.
It touches no parameter: the script's thread hands changes in, and takes those of the others out.
All vectors are in host memory, so no GPU ever waits for another rank.
"""

import enum
import threading
import time
from collections.abc import Callable

import torch
from torch import Tensor

from gradsum._group import Group, create_group
from gradsum._job import WAIT_SLICE, unheard
from gradsum._library import Error, Op
from gradsum.torch import _transfer
from gradsum.torch.compression import Compressor, wire_of

# A rank with no news joins a vote after a share of the time since the last round.
_PATIENCE_SHARE, _LEAST_PATIENCE, _MOST_PATIENCE = 0.125, 0.002, 0.05


class Stage(enum.IntEnum):
    TRAINING = 0
    JOINING = 1  # it makes no more steps, and waits for the others
    LEAVING = 2  # the others go on without it


class Rounds:
    """They end once every rank is JOINING, or this one is LEAVING."""

    def __init__(self, group: Group, compression: Compressor, form: Tensor) -> None:
        """`form` has the size and the type of a change."""
        self.group = group
        self._compression, self._form = compression, form
        self._changed = threading.Condition()
        self._stage = Stage.TRAINING
        self._unsent: Tensor | None = None
        self._arrived: Tensor | None = None  # the others' changes
        self._unsent_steps = self._unmerged_steps = 0
        self.first_digest = 0  # of the weights that this rank's first step began with
        self.has_summed = self._has_ended = False
        self._failure: Exception | None = None
        threading.Thread(target=self._run, name="gradsum rounds", daemon=True).start()

    # ---- For the script's thread ----

    def give(self, change: Tensor) -> None:
        """Hands in a step, and waits until the rank may make another."""
        with self._changed:
            self._unsent = change if self._unsent is None else self._unsent.add_(change)
            self._unsent_steps += 1
            self._unmerged_steps += 1
            self._changed.notify_all()
            self._await(lambda: self._unmerged_steps < self.group.job.max_staleness)

    def take(self) -> Tensor | None:
        """The other ranks' changes since the last call."""
        with self._changed:
            arrived, self._arrived = self._arrived, None
            return arrived

    def announce(self, stage: Stage) -> None:
        with self._changed:
            self._stage = max(self._stage, stage)
            self._changed.notify_all()

    def await_end(self) -> None:
        with self._changed:
            self._await(lambda: False)

    def _await(self, condition: Callable[[], bool]) -> None:
        while not (self._has_ended or condition()):
            self._changed.wait(WAIT_SLICE)
        if self._failure:
            raise self.group.job.error(str(self._failure)) from self._failure

    # ---- The thread ----

    def _run(self) -> None:
        try:
            with unheard():
                self._serve()
        except Exception as error:
            self._failure = error
            with self.group.job.lock:
                if self.group.is_open:  # or else the job has regrouped, and goes on
                    self.group.job.abort(f"asynchronous training failed: {error}")
        if self._stage == Stage.LEAVING:
            self.group.close()
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def _serve(self) -> None:
        latest_round, is_awaited = time.monotonic(), False
        while True:
            # Once ranks wait for it, one that hangs must come to be missed by the stall timeout.
            patience = max((time.monotonic() - latest_round) * _PATIENCE_SHARE, _LEAST_PATIENCE)
            stages, is_wanted = self._vote(
                patience if is_awaited else min(patience, _MOST_PATIENCE)
            )
            is_awaited = Stage.JOINING in stages
            if is_wanted:
                self._sum_changes()
                self.has_summed, latest_round = True, time.monotonic()
            if stages[self.group.rank] == Stage.LEAVING:
                return
            if Stage.LEAVING in stages:
                self._go_on_among(stages)
            if Stage.TRAINING not in stages:
                return

    def _wants_round(self) -> bool:
        """At half of its staleness, a rank can make the other steps while the round travels."""
        enough = 1 if self._stage else (self.group.job.max_staleness + 1) // 2
        return self._unsent_steps >= enough

    def _vote(self, patience: float) -> tuple[list[int], bool]:
        """Returns each rank's stage, and whether any wants a round."""
        with self._changed:
            self._changed.wait_for(lambda: self._stage or self._wants_round(), patience)
            own = torch.tensor([self._stage, self._wants_round(), self.first_digest], device="cpu")
        votes = own.new_empty(self.group.size, len(own))
        _transfer.allgather(self.group, own, votes).wait()
        stages, wishes, digests = votes.T.tolist()
        if len(set(digests) - {0}) > 1:
            raise Error(
                "the ranks began with different weights; give all the same ones before their first "
                "step, as broadcast_parameters() does"
            )
        return stages, any(wishes)

    def _sum_changes(self) -> None:
        with self._changed:
            own, self._unsent = self._unsent, None
            steps, self._unsent_steps = self._unsent_steps, 0
        own = torch.zeros_like(self._form, device="cpu") if own is None else own
        sent, context = self._compression.compress(own)
        total, wire = torch.empty_like(sent), wire_of(self._compression)
        _transfer.allreduce(self.group, sent, total, Op.SUM, wire=wire).wait()
        others = self._compression.decompress(total, context).sub_(own)
        with self._changed:
            self._arrived = others if self._arrived is None else self._arrived.add_(others)
            self._unmerged_steps -= steps
            self._changed.notify_all()

    def _go_on_among(self, stages: list[int]) -> None:
        earlier = self.group
        pairs = zip(earlier.ranks, stages, strict=True)
        staying = [rank for rank, stage in pairs if stage != Stage.LEAVING]
        self.group = create_group(earlier.job, staying, earlier.name)
        earlier.close()
