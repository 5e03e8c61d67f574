#include "common/settings/placement.h"

#include <assert.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/parse.h"
#include "common/settings/values.h"

/* Below PyTorch's 29500, and the ports that Linux hands to outgoing connections. */
enum {
    FIRST_PORT = 20000,
    PORT_PAIRS = 4500,
};

struct task {
    char *const *environment;
    const struct launcher *launcher;
    struct placement *placement;
    long stated_machines; /* DMLC_NUM_WORKER */
    long rank, size, local_rank, local_size, machine;
    bool on_one_host;
};

const char *placement_lookup(const struct placement *placement, const char *name)
{
    const char *value = NULL;
    for (int i = 0; i < placement->count && !value; i++)
        value = environment_value(placement->entries[i], name);
    return value;
}

static const char *text_of(const struct task *task, const char *name)
{
    return environment_lookup(task->environment, name);
}

static long number_of(const struct task *task, const char *name)
{
    return launcher_number(task->environment, name);
}

static bool is_on(const struct task *task, const char *name)
{
    bool value = false;
    return text_of(task, name) && parse_flag(text_of(task, name), &value) && value;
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

/* ---- Ranks ---- */

static void read_ranks(struct task *task)
{
    const struct launcher *launcher = task->launcher;
    task->rank = number_of(task, launcher->rank);
    task->size = number_of(task, launcher->size);
    task->local_size =
        text_of(task, launcher->local_size) ? number_of(task, launcher->local_size) : 1;
    task->local_rank = number_of(task, launcher->local_rank);
    task->machine =
        text_of(task, launcher->local_size) ? number_of(task, launcher->machine) : task->rank;
    if (task->size == SETTING_UNSET && task->stated_machines > 0)
        task->size = task->stated_machines * task->local_size;
    if (task->local_rank == SETTING_UNSET && task->local_size > 0)
        task->local_rank = task->rank % task->local_size;
    task->on_one_host = task->local_size == task->size;
}

/* Scripts write 0 or -1 for a process that is alone. A size that is no number could be any. */
static bool is_alone(const struct task *task)
{
    const char *size = text_of(task, task->launcher->size);
    return task->size <= 1 && task->rank <= 0 && task->local_size <= 1 &&
           (!size || parse_integer(size, &(int64_t){0}));
}

/* A scheduler counts its nodes, so there a process in the wrong place cannot go unnoticed. */
static bool states_scheduler(const struct task *task)
{
    return task->stated_machines > 1 || is_on(task, "BYTEPS_FORCE_DISTRIBUTED");
}

/* The first variable that gives this process a rank, or NULL. */
static const char *stated_rank(const struct task *task)
{
    static const char *const names[] = {"BYTEPS_LOCAL_RANK", "BYTEPS_GLOBAL_RANK",
                                        "DMLC_WORKER_ID"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (text_of(task, names[i]))
            return names[i];
    }
    return NULL;
}

/* BytePS's variables come before a launcher's, unless they would divide its processes into jobs. */
static enum status yield_to(const struct task *task, const char *name, struct error *error)
{
    long here = text_of(task, task->launcher->local_size) ? task->local_size : task->size;
    task->placement->has_siblings = text_of(task, "BYTEPS_LOCAL_RANK") && here > 1 &&
                                    number_of(task, "BYTEPS_LOCAL_SIZE") == here;
    if (states_scheduler(task) || (task->placement->has_siblings && here == task->size))
        return STATUS_OK;
    return FAIL(error, STATUS_SETTING,
                "%s has started several processes, as %s shows, but %s=%.20s would make separate "
                "jobs of them; unset it, or set GRADSUM_IGNORE_LAUNCHER=1 if that is meant",
                task->launcher->name, task->launcher->mark, name, text_of(task, name));
}

/* A launcher of one process may run in each task of another, or have left its variables there. */
static enum status check_alone(const struct task *task, struct error *error)
{
    struct task outer = *task;
    while ((outer.launcher = launcher_after(task->environment, outer.launcher))) {
        read_ranks(&outer);
        if (outer.rank != SETTING_UNSET && !is_alone(&outer) && !states_scheduler(task))
            return FAIL(error, STATUS_SETTING,
                        "%s has started several processes, but %s would make separate jobs of "
                        "them; have it form one job, unset %s if that is left over, or set "
                        "GRADSUM_IGNORE_LAUNCHER=1 if it is meant",
                        outer.launcher->name, task->launcher->name, task->launcher->mark);
    }
    return STATUS_OK;
}

static enum status check_ranks(const struct task *task, struct error *error)
{
    const struct launcher *launcher = task->launcher;
    if (task->size == SETTING_UNSET && text_of(task, launcher->size))
        return FAIL(error, STATUS_SETTING, "%s takes a number of processes, not '%.20s'",
                    launcher->size, text_of(task, launcher->size));
    if (task->size == SETTING_UNSET)
        return FAIL(error, STATUS_SETTING,
                    "%s has set %s, but does not say how many processes it has started; set "
                    "DMLC_NUM_WORKER to the number of %s",
                    launcher->name, launcher->mark, launcher->local_size ? "hosts" : "processes");
    const char *wrong = task->local_size < 1 ? launcher->local_size : launcher->rank;
    if (task->rank < 0 || task->rank >= task->size || task->local_size < 1)
        return FAIL(error, STATUS_SETTING,
                    "%s is set as by %s, but %s is missing or wrong; for a job of this process "
                    "alone, set GRADSUM_IGNORE_LAUNCHER=1",
                    launcher->mark, launcher->name, wrong);
    return STATUS_OK;
}

static enum status form_machines(struct task *task, struct error *error)
{
    const char *name = task->launcher->name;
    const char *local_sizes = text_of(task, task->launcher->local_size);
    if (task->size % task->local_size || (local_sizes && strchr(local_sizes, ',')))
        return FAIL(error, STATUS_SETTING,
                    "%s has spread %ld processes unevenly; start as many on each host, or set "
                    "DMLC_NUM_WORKER=%ld so that each counts as a machine",
                    name, task->size, task->size);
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

/* ---- Addresses ---- */

/* FNV-1a. */
static uint64_t hash_more(uint64_t hash, const char *text)
{
    for (size_t at = 0; text && at <= strlen(text); at++)
        hash = (hash ^ (uint8_t)text[at]) * UINT64_C(0x100000001b3);
    return hash;
}

/* Where a launcher gives its jobs no id, its own process tells apart those on one host. */
static pid_t launcher_process(const struct task *task)
{
    struct ucred peer = {0};
    getsockopt((int)number_of(task, task->launcher->socket), SOL_SOCKET, SO_PEERCRED, &peer,
               &(socklen_t){sizeof peer});
    return peer.pid;
}

static uint64_t hash_identity(const struct task *task)
{
    uint64_t hash = hash_more(UINT64_C(0xcbf29ce484222325), text_of(task, "MASTER_PORT"));
    for (size_t i = 0; i < COUNT_OF(task->launcher->identity); i++)
        hash = hash_more(hash, text_of(task, task->launcher->identity[i]));
    return hash + (task->on_one_host ? (uint64_t)launcher_process(task) : 0);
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

/* For a job whose every node the launcher has started. */
static void offer_secret(struct task *task)
{
    if (text_of(task, "GRADSUM_SECRET") || text_of(task, "GRADSUM_SECRET_FILE"))
        return;
    const char *secret = text_of(task, task->launcher->secret);
    if (secret)
        offer(task, "GRADSUM_SECRET", "%s", secret);
    /* The second came with PyTorch 2.2, as did the store's present protocol. */
    else if (is_on(task, "TORCHELASTIC_USE_AGENT_STORE") &&
             text_of(task, "TORCH_NCCL_ASYNC_ERROR_HANDLING"))
        offer(task, "GRADSUM_SECRET_FROM_STORE", "1");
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
                    "%s has set %s, but does not say where rank 0 is; set MASTER_ADDR to its host "
                    "for every rank",
                    task->launcher->name, task->launcher->rank);
    offer(task, "DMLC_PS_ROOT_URI", "%s", host);
    offer(task, "DMLC_PS_ROOT_PORT", "%d", port);
    offer(task, "GRADSUM_HOST_SCHEDULER", "1");
    offer(task, "GRADSUM_JOB_NAME", "%016" PRIx64, hash_identity(task));
    offer_secret(task);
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
    struct task task = {environment, launcher_find(environment), placement,
                        .stated_machines = launcher_number(environment, "DMLC_NUM_WORKER")};
    *placement = (struct placement){0};
    if (!task.launcher)
        return STATUS_OK;
    read_ranks(&task);
    long machines = task.stated_machines;
    if (is_alone(&task) || (task.rank == SETTING_UNSET && machines != SETTING_UNSET))
        return check_alone(&task, error);
    if (stated_rank(&task))
        return yield_to(&task, stated_rank(&task), error);
    bool fits = machines == task.size || machines * task.local_size == task.size;
    if (machines != SETTING_UNSET && (!fits || task.rank >= task.size))
        return yield_to(&task, "DMLC_NUM_WORKER", error);

    TRY(check_ranks(&task, error));
    placement->rank = task.rank;
    placement->size = task.size;
    if (machines == task.size) {
        task.machine = task.rank;
        task.local_size = 1;
    } else {
        TRY(form_machines(&task, error));
    }
    TRY(offer_addresses(&task, error));
    offer_ranks(&task);
    return STATUS_OK;
}
