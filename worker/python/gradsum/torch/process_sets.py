"""Horovod's init() and process sets, for PyTorch."""

from collections.abc import Sequence
from typing import Any

from gradsum._process_sets import ProcessSet as ProcessSet
from gradsum._process_sets import add_process_set as add_process_set
from gradsum._process_sets import added_sets as added_sets
from gradsum._process_sets import check_added as check_added
from gradsum._process_sets import global_process_set as global_process_set
from gradsum._process_sets import group_of as group_of
from gradsum._process_sets import init_with
from gradsum._process_sets import position_of as position_of
from gradsum._process_sets import remove_process_set as remove_process_set
from gradsum._process_sets import subgroup as subgroup
from gradsum.torch import ops


def init(
    comm: Any = None, process_sets: Sequence[ProcessSet] | str | None = None, *, lazy: bool = True
) -> None:
    """Joins the job that BytePS's variables describe, or else that of torchrun, srun or mpirun.
    With neither, the job is this process alone. `comm` may only name all ranks, as a list or as an
    MPI communicator. Sets can always be added later, and BytePS's `lazy` has no effect."""
    init_with(ops.init, comm, process_sets)
