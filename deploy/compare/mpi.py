"""How Open MPI is started so that it is at its best where links are the limit."""

import shlex
from collections.abc import Sequence

RING = {"coll_tuned_use_dynamic_rules": "1", "coll_tuned_allreduce_algorithm": "4"}

# Emulated hosts share cores, and have no NIC but a TCP one.
EMULATED = {"pml": "ob1", "btl": "self,vader,tcp", "mpi_yield_when_idle": "1"}


def variables(ssh: Sequence[str], emulated: bool) -> dict[str, str]:
    """mpirun hands these to its processes."""
    launch = {"plm_rsh_agent": shlex.join(ssh), "plm_rsh_no_tree_spawn": "1"}
    parameters = launch | RING | (EMULATED if emulated else {})
    return {f"OMPI_MCA_{name}": value for name, value in parameters.items()}


def mpirun(hosts: Sequence[str], procs: int) -> list[str]:
    """Open MPI would bind a process to one core, where its ring would displace its computing."""
    slots = ",".join(f"{host}:{procs}" for host in hosts)
    return ["mpirun", "--allow-run-as-root", "--bind-to", "none", "--host", slots]
