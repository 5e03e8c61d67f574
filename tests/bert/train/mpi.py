"""Open MPI's launcher, on loopback."""

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
MPIRUN += ["--mca", "oob_tcp_if_include", "lo", "--mca", "pml", "ob1", "--mca", "btl", "self,vader"]
MPIRUN += ["-x", "DMLC_PS_ROOT_URI=127.0.0.1"]
