"""How Open MPI is started so that it is at its best where links are the limit."""

from collections.abc import Mapping, Sequence
from pathlib import Path

RING = {"coll_tuned_use_dynamic_rules": "1", "coll_tuned_allreduce_algorithm": "4"}

# Over TCP each step of the ring otherwise waits for a reply, which queues behind other data.
EAGER = {
    f"btl_tcp_{name}": "4194304" for name in ("eager_limit", "rndv_eager_limit", "max_send_size")
}

# Which is best depends on the links, so a comparison tries each. The plainest comes first.
TUNINGS = {
    "ring": RING,
    "ring with eager sends": RING | EAGER,
    "its own choice": {"coll_tuned_allreduce_algorithm": "0"},
}

# Emulated hosts share cores, and have no NIC but a TCP one.
EMULATED = {"pml": "ob1", "btl": "self,vader,tcp", "mpi_yield_when_idle": "1"}


def variables(
    ssh: Sequence[str], emulated: bool, tuning: Mapping[str, str] = RING
) -> dict[str, str]:
    """mpirun hands these to its processes."""
    launch = {
        "plm": "rsh",  # even in a Slurm job, which the agent knows its way in
        "ras": "^slurm",
        "plm_rsh_agent": " ".join(ssh),
        "plm_rsh_no_tree_spawn": "1",
        "orte_leave_session_attached": "1",
        "orte_keep_fqdn_hostnames": "1",
    }
    parameters = launch | dict(tuning) | (EMULATED if emulated else {})
    return {f"OMPI_MCA_{name}": value for name, value in parameters.items()}


def mpirun(hosts: Sequence[str], procs: int, folder: Path) -> list[str]:
    """It writes a host file into `folder`. Left to itself, Open MPI would bind a process to one
    core, where its ring would displace its computing."""
    path = folder / f"mpi-{len(hosts)}x{procs}.hosts"
    path.write_text("".join(f"{host} slots={procs}\n" for host in hosts))
    return ["mpirun", "--allow-run-as-root", "--bind-to", "none", "--hostfile", str(path)]
