#include "common/settings/placement.h"

#include <assert.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/settings/settings.h"

/* Below PyTorch's 29500, and the ports that Linux hands to outgoing connections. */
enum {
    FIRST_PORT = 20000,
    PORT_PAIRS = 4500,
};

/* The names of a launcher's variables. */
struct launcher {
    const char *name;
    const char *mark; /* set by this launcher alone */
    const char *rank, *size, *local_rank, *local_size;
    const char *machine;     /* without it, ranks must fill one host after another */
    const char *hosts;       /* may be NULL; rank 0 is on the first */
    const char *identity[3]; /* alike in one job's processes, and different in the next */
};

/* Each may have been started by a later one, whose variables it hands on. */
static const struct launcher launchers[] = {
    {"torchrun", "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE",
     .machine = "GROUP_RANK",
     .identity = {"TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT"}},
    {"mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE", .identity = {"PMIX_NAMESPACE"}},
    {"srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID",
     "SLURM_STEP_TASKS_PER_NODE", .machine = "SLURM_NODEID", .hosts = "SLURM_STEP_NODELIST",
     .identity = {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
};

struct task {
    char *const *environment;
    const struct launcher *launcher;
    struct placement *placement;
    long rank, size, local_rank, local_size, machine;
    bool on_one_host;
};

static const char *value_in(const char *entry, const char *name)
{
    size_t length = strlen(name);
    return strncmp(entry, name, length) == 0 && entry[length] == '=' ? entry + length + 1 : NULL;
}

const char *environment_lookup(char *const *environment, const char *name)
{
    for (char *const *entry = environment; entry && *entry; entry++) {
        const char *value = value_in(*entry, name);
        if (value)
            return value[0] ? value : NULL;
    }
    return NULL;
}

const char *placement_lookup(const struct placement *placement, const char *name)
{
    const char *value = NULL;
    for (int i = 0; i < placement->count && !value; i++)
        value = value_in(placement->entries[i], name);
    return value;
}

static const char *text_of(const struct task *task, const char *name)
{
    return name ? environment_lookup(task->environment, name) : NULL;
}

/* The number that starts the value, as in Slurm's "8(x4)", or SETTING_UNSET. */
static long number_of(const struct task *task, const char *name)
{
    const char *text = text_of(task, name);
    return text && *text >= '0' && *text <= '9' ? strtol(text, NULL, 10) : SETTING_UNSET;
}

PRINTF_LIKE(3) static void offer(struct task *task, const char *name, const char *format, ...)
{
    if (text_of(task, name))
        return;
    assert(task->placement->count < PLACEMENT_MOST_ENTRIES);
    char *entry = task->placement->entries[task->placement->count++];
    int used = snprintf(entry, PLACEMENT_ENTRY_SIZE, "%s=", name);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(entry + used, (size_t)(PLACEMENT_ENTRY_SIZE - used), format, arguments);
    va_end(arguments);
}

static bool find_launcher(struct task *task)
{
    if (text_of(task, "DMLC_WORKER_ID") || text_of(task, "BYTEPS_LOCAL_RANK") ||
        text_of(task, "BYTEPS_GLOBAL_RANK"))
        return false;
    for (size_t i = 0; i < COUNT_OF(launchers) && !task->launcher; i++) {
        if (text_of(task, launchers[i].mark))
            task->launcher = &launchers[i];
    }
    return task->launcher != NULL;
}

static enum status read_ranks(struct task *task, struct error *error)
{
    const struct launcher *launcher = task->launcher;
    task->rank = number_of(task, launcher->rank);
    task->local_rank = number_of(task, launcher->local_rank);
    task->local_size = number_of(task, launcher->local_size);
    task->machine = number_of(task, launcher->machine);
    task->on_one_host = task->local_size == task->size;
    if (task->rank < 0 || task->local_rank < 0 || task->local_size < 1)
        return FAIL(error, STATUS_SETTING, "%s is set as by %s, but %s, %s and %s are not",
                    launcher->mark, launcher->name, launcher->rank, launcher->local_rank,
                    launcher->local_size);
    return STATUS_OK;
}

static enum status form_machines(struct task *task, struct error *error)
{
    const char *name = task->launcher->name;
    if (task->size % task->local_size || strchr(text_of(task, task->launcher->local_size), ','))
        return FAIL(error, STATUS_SETTING,
                    "%s has spread %ld processes unevenly; start as many on each host", name,
                    task->size);
    if (task->machine == SETTING_UNSET && task->rank % task->local_size != task->local_rank)
        return FAIL(error, STATUS_SETTING,
                    "%s has made rank %ld local rank %ld of %ld; have it fill one host after "
                    "another, with as many on each",
                    name, task->rank, task->local_rank, task->local_size);
    if (task->machine == SETTING_UNSET)
        task->machine = task->rank / task->local_size;
    long stated = number_of(task, "BYTEPS_LOCAL_SIZE");
    if (task->local_size > 1 && stated != SETTING_UNSET && stated != task->local_size)
        return FAIL(error, STATUS_SETTING,
                    "BYTEPS_LOCAL_SIZE is %ld, but %s has started %ld processes here", stated, name,
                    task->local_size);
    return STATUS_OK;
}

/* FNV-1a. */
static uint64_t hash_identity(const struct task *task)
{
    uint64_t hash = UINT64_C(0xcbf29ce484222325);
    for (size_t i = 0; i < COUNT_OF(task->launcher->identity); i++) {
        const char *text = text_of(task, task->launcher->identity[i]);
        for (size_t at = 0; text && at <= strlen(text); at++)
            hash = (hash ^ (uint8_t)text[at]) * UINT64_C(0x100000001b3);
    }
    return hash;
}

/* Of a list such as "gpu-[03-05,9],cpu1" or "rack[1-2]n[1-8]". */
static void take_first_host(const char *list, char host[SETTING_TEXT_SIZE])
{
    size_t used = 0;
    for (; *list && *list != ',' && used < SETTING_TEXT_SIZE; list++) {
        bool is_range = *list == '[';
        list += is_range;
        int length = is_range ? (int)strcspn(list, "-,]") : 1;
        used += (size_t)snprintf(host + used, SETTING_TEXT_SIZE - used, "%.*s", length, list);
        if (is_range && !(list = strchr(list, ']')))
            return;
    }
}

/* Leaves `host` empty if nothing tells where rank 0 is. */
static void find_first_host(const struct task *task, char host[SETTING_TEXT_SIZE])
{
    const char *stated = task->on_one_host ? "127.0.0.1" : text_of(task, "MASTER_ADDR");
    const char *list = text_of(task, task->launcher->hosts);
    snprintf(host, SETTING_TEXT_SIZE, "%s", stated ? stated : "");
    if (!stated && list)
        take_first_host(list, host);
}

/* Servers could not learn an address that is chosen here, so a job with servers must state one. */
static enum status offer_addresses(struct task *task, struct error *error)
{
    char host[SETTING_TEXT_SIZE];
    find_first_host(task, host);
    int port = FIRST_PORT + 2 * (int)(hash_identity(task) % PORT_PAIRS);
    if (host[0])
        offer(task, "MASTER_ADDR", "%s", host);
    offer(task, "MASTER_PORT", "%d", port + 1);
    if (text_of(task, "DMLC_PS_ROOT_URI") || number_of(task, "DMLC_NUM_SERVER") > 0)
        return STATUS_OK;
    if (!host[0])
        return FAIL(error, STATUS_SETTING,
                    "%s does not say where rank 0 is; set MASTER_ADDR to its host for every rank",
                    task->launcher->name);
    offer(task, "DMLC_PS_ROOT_URI", "%s", host);
    offer(task, "DMLC_PS_ROOT_PORT", "%d", port);
    offer(task, "GRADSUM_HOST_SCHEDULER", "1");
    return STATUS_OK;
}

static void offer_ranks(struct task *task)
{
    offer(task, "DMLC_NUM_WORKER", "%ld", task->size / task->local_size);
    offer(task, "DMLC_WORKER_ID", "%ld", task->machine);
    task->placement->has_siblings = task->local_size > 1;
    if (!task->placement->has_siblings)
        return;
    offer(task, "BYTEPS_LOCAL_SIZE", "%ld", task->local_size);
    offer(task, "BYTEPS_LOCAL_RANK", "%ld", task->local_rank);
    offer(task, "GRADSUM_MACHINE_KEY", "%d-%" PRIx64, (int)getuid(), hash_identity(task));
}

enum status placement_read(char *const *environment, struct placement *placement,
                           struct error *error)
{
    struct task task = {.environment = environment, .placement = placement};
    *placement = (struct placement){0};
    if (!find_launcher(&task))
        return STATUS_OK;
    task.size = number_of(&task, task.launcher->size);
    if (task.size <= 1)
        return STATUS_OK;
    TRY(read_ranks(&task, error));

    long machines = number_of(&task, "DMLC_NUM_WORKER");
    if (machines == task.size) {
        task.machine = task.rank;
        task.local_size = 1;
    } else if (machines == SETTING_UNSET || machines == task.size / task.local_size) {
        TRY(form_machines(&task, error));
    } else {
        return STATUS_OK;
    }
    TRY(offer_addresses(&task, error));
    offer_ranks(&task);
    return STATUS_OK;
}
