#include "common/settings/launchers.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/parse.h"
#include "common/base/util.h"
#include "common/settings/environment.h"

/* Each may have been started by one below it, whose variables it hands on. */
static const struct launcher launchers[] = {
    /* Its count of restarts is no part of the identity, since each host keeps its own. Its
     * LOCAL_RANK is always 0 with --virtual-local-rank. */
    {"torchrun", "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", .local_size = "LOCAL_WORLD_SIZE",
     .machine = "GROUP_RANK", .identity = {"TORCHELASTIC_RUN_ID"}, .ranks_hosts_freely = true},
    {"deepspeed", "CROSS_SIZE", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_SIZE",
     .machine = "CROSS_RANK"},
    {"horovodrun", "HOROVOD_RANK", "HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK",
     "HOROVOD_LOCAL_SIZE",
     .identity = {"HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT"}},
    {"Open MPI's mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE", .identity = {"PMIX_NAMESPACE"},
     .secret = "OMPI_MCA_orte_precondition_transports", .kills_at_once = true},
    {"MVAPICH's mpirun_rsh", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE",
     "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE", .identity = {"MPIRUN_ID"},
     .kills_at_once = true},
    {"mpiexec -pmi-port", "PMI_ID", "PMI_ID", NULL, "MPI_LOCALRANKID", "MPI_LOCALNRANKS",
     .identity = {"I_MPI_HYDRA_UUID"}, .kills_at_once = true},
    {"MPICH's or Intel MPI's mpiexec", "MPI_LOCALNRANKS", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID",
     "MPI_LOCALNRANKS", .identity = {"I_MPI_HYDRA_UUID"}, .socket = "PMI_FD",
     .kills_at_once = true},
    {"Flux", "FLUX_TASK_RANK", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", .identity = {"FLUX_JOB_ID"}},
    {"jsrun", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE",
     "JSM_NAMESPACE_LOCAL_RANK", "JSM_NAMESPACE_LOCAL_SIZE", .identity = {"PMIX_NAMESPACE"}},
    {"PALS's mpiexec", "PALS_RANKID", "PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID",
     "PALS_LOCAL_SIZE", .machine = "PALS_NODEID", .identity = {"PALS_APID"}},
    /* A batch script has Slurm's other variables too, but is not a task among others. */
    {"srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID",
     "SLURM_STEP_TASKS_PER_NODE", .machine = "SLURM_NODEID", .hosts = "SLURM_STEP_NODELIST",
     .identity = {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
    {"a PMI launcher", "PMI_RANK", "PMI_RANK", .size = "PMI_SIZE"},
    {"a PMIx launcher", "PMIX_RANK", "PMIX_RANK", .identity = {"PMIX_NAMESPACE"}},
    {"Kubeflow", "PET_NODE_RANK", "PET_NODE_RANK", "PET_NNODES", .hosts = "PET_MASTER_ADDR"},
    /* Kubeflow's PyTorchJob, Accelerate, Ray and many scripts. */
    {"a PyTorch launcher", "WORLD_SIZE", "RANK", "WORLD_SIZE", .local_size = "LOCAL_WORLD_SIZE"},
};

static const struct launcher *const plain_pytorch = &launchers[COUNT_OF(launchers) - 1];

long launcher_number(char *const *environment, const char *name)
{
    const char *text = environment_lookup(environment, name);
    if (!text || !isdigit((unsigned char)*text))
        return -1;
    return (long)min_u64(strtoull(text, NULL, 10), INT_MAX);
}

static bool is_ignored(char *const *environment, const struct launcher *launcher)
{
    const char *list = environment_lookup(environment, "GRADSUM_IGNORE_LAUNCHER");
    bool all = false;
    if (!list || parse_flag(list, &all))
        return all;
    for (size_t length; *list; list += length + (list[length] == ',')) {
        length = strcspn(list, ",");
        if (length == strlen(launcher->mark) && starts_with(list, launcher->mark))
            return true;
    }
    return false;
}

static bool is_present(char *const *environment, const struct launcher *launcher)
{
    return environment_lookup(environment, launcher->mark) && !is_ignored(environment, launcher);
}

const struct launcher *launcher_after(char *const *environment, const struct launcher *launcher)
{
    for (launcher = launcher ? launcher + 1 : launchers; launcher <= plain_pytorch; launcher++) {
        if (is_present(environment, launcher))
            return launcher;
    }
    return NULL;
}

/* PyTorch's variables may have been copied from another launcher's, or left over, or set by a
 * script that starts several processes in each task. Only the last gives a larger job. */
static bool is_outgrown(char *const *environment, const struct launcher *launcher)
{
    long size = launcher_number(environment, plain_pytorch->size);
    return is_present(environment, plain_pytorch) &&
           environment_lookup(environment, plain_pytorch->rank) && size > 1 &&
           size > launcher_number(environment, launcher->size);
}

const struct launcher *launcher_find(char *const *environment)
{
    const struct launcher *first = launcher_after(environment, NULL);
    return first && is_outgrown(environment, first) ? plain_pytorch : first;
}

void launchers_list(char *const *environment, char *list, size_t size)
{
    size_t used = 0;
    list[0] = '\0';
    for (size_t i = 0; i < COUNT_OF(launchers) && used < size; i++) {
        if (environment_lookup(environment, launchers[i].mark))
            used += (size_t)snprintf(list + used, size - used, "%s,", launchers[i].mark);
    }
}

bool launchers_kill_at_once(char *const *environment)
{
    for (size_t i = 0; i < COUNT_OF(launchers); i++) {
        if (launchers[i].kills_at_once && environment_lookup(environment, launchers[i].mark))
            return true;
    }
    return false;
}

/* One launcher may run inside another, and then counts from 0 again. torchrun counts only the
 * failures on its own host. */
const char *launchers_sign_of_restart(char *const *environment)
{
    static const char *const counts[] = {"GRADSUM_RESTART_COUNT", "SLURM_RESTART_COUNT",
                                         "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        if (launcher_number(environment, counts[i]) > 0)
            return counts[i];
    }
    return NULL;
}
