/* What `--comm mpi` does before the job is joined. */
#pragma once

#include "common/base/status.h"

/* Starts MPI, and sets the variables that make mpirun's processes a gradsum job. */
enum status mpi_launch(struct error *error);
