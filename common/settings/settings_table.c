#include "common/settings/settings_table.h"

#include <stdio.h>

#include "common/settings/values.h"

#define FIELD(type, member)                                      \
    .kind = (type), .offset = offsetof(struct settings, member), \
    .size = sizeof(((struct settings *)0)->member)
#define RANGE(low, high) .min = (low), .max = (high)

enum {
    MAX_PORT = 65535,
    MAX_STEP = 1000000000,
    MAX_SECONDS = 30 * 24 * 3600,
};

const char *const worker_share_names[] = {"cpu", "nccl", NULL};
const char *const encryption_names[] = {"auto", "1", "0", NULL};
static const char *const roles[] = {"worker", "server", "scheduler", NULL};
static const char *const levels[] = {"trace", "debug", "info", "warning", "error", "fatal", NULL};
static const char *const off[] = {"0", NULL};
static const char *const transports[] = {"0", "1", "zmq", "ibverbs", NULL};
static const char *const hostings[] = {"0", "1", "auto", NULL};
static const char *const verbosities[] = {"0", "1", "2", NULL};
static const char *const one[] = {"1", NULL};

const struct setting settings_table[] = {
    {"DMLC_ROLE", "What `gradsum launch` becomes. It must not contradict the program.",
     FIELD(SETTING_CHOICE, role), .choices = roles, .may_be_unset = true, .section = "The job"},
    {"DMLC_NUM_WORKER",
     "Worker machines, not GPUs. Every role of a job that has a scheduler needs it.",
     FIELD(SETTING_INTEGER, machine_count), RANGE(1, MAX_MACHINES), .fallback = "1"},
    {"GRADSUM_MIN_WORKERS",
     "Makes the job [elastic](../guides/elastic.md): it goes on while so many worker machines "
     "remain, "
     "and takes replacements.",
     FIELD(SETTING_INTEGER, min_machines), RANGE(1, MAX_MACHINES), .may_be_unset = true},
    {"DMLC_NUM_SERVER",
     "Server processes to wait for, those on workers' machines included. With a secret, more may "
     "join.",
     FIELD(SETTING_INTEGER, server_count), RANGE(0, MAX_SERVERS), .fallback = "0"},
    {"DMLC_WORKER_ID", "This machine's index. Without it, the scheduler assigns one.",
     FIELD(SETTING_INTEGER, machine), RANGE(0, MAX_MACHINES - 1), .may_be_unset = true,
     .workers_only = true},
    {"BYTEPS_LOCAL_SIZE", "Processes on each machine. `gradsum-worker`'s default is one per GPU.",
     FIELD(SETTING_INTEGER, local_size), RANGE(1, MAX_LOCAL_SIZE), .fallback = "1",
     .workers_only = true},
    {"BYTEPS_LOCAL_RANK", "This process's index on its machine. `gradsum-worker` sets it.",
     FIELD(SETTING_INTEGER, local_rank), RANGE(0, MAX_LOCAL_SIZE - 1), .fallback = "0",
     .workers_only = true},
    {"BYTEPS_GLOBAL_RANK", "Overrides the rank, which is machine × local size + local rank.",
     FIELD(SETTING_INTEGER, global_rank), RANGE(0, (MAX_MACHINES * MAX_LOCAL_SIZE) - 1),
     .may_be_unset = true, .workers_only = true},
    {"BYTEPS_FORCE_DISTRIBUTED",
     "Sends a job of one machine through its servers. Set it for every role.",
     FIELD(SETTING_FLAG, force_distributed), .fallback = "0"},
    {"BYTEPS_ENABLE_ASYNC",
     "The trainer and the PyTorch wrappers train "
     "[asynchronously](../guides/slow-links.md#asynchronous-training), on all workers if any has "
     "it.",
     FIELD(SETTING_FLAG, is_asynchronous), .fallback = "0", .workers_only = true},
    {"GRADSUM_MAX_STALENESS",
     "How many steps a rank may then make that the others have yet to get.",
     FIELD(SETTING_INTEGER, max_staleness), RANGE(1, MAX_STALENESS), .fallback = "4",
     .workers_only = true},
    {"GRADSUM_MACHINE_KEY",
     "A token by which a machine's processes find each other. `gradsum-worker` sets it.",
     FIELD(SETTING_TEXT, machine_key), .workers_only = true},
    {"GRADSUM_RESTART_COUNT",
     "How often the job has been started again. A node with another count than the scheduler's is "
     "turned away. `gradsum run` sets it.",
     FIELD(SETTING_INTEGER, restart_count), RANGE(0, MAX_RESTARTS), .may_be_unset = true},
    {"GRADSUM_JOB_NAME",
     "A node with another name than the scheduler's is turned away. Under a launcher it follows "
     "from the launcher's job id.",
     FIELD(SETTING_TEXT, job_name)},
    {"GRADSUM_IGNORE_LAUNCHER",
     "With 1, a process takes no rank from [its launcher](../guides/clusters.md#launchers), so "
     "each task can be a job of its own. `gradsum run` lists here the variables of the launchers "
     "around it.",
     .kind = SETTING_ACCEPTED},

    {"DMLC_PS_ROOT_URI", "The scheduler's name or address.", FIELD(SETTING_HOST, scheduler_host),
     .section = "Addresses"},
    {"DMLC_PS_ROOT_PORT", "The scheduler's port.", FIELD(SETTING_INTEGER, scheduler_port),
     RANGE(1, MAX_PORT)},
    {"GRADSUM_HOST_SCHEDULER",
     "With 1, worker 0 hosts the scheduler at that address, in place of a daemon. With `auto`, the "
     "worker that has the address does, unless a daemon has the port. That is the default of "
     "PyTorch's backend, and what 1 means under torchrun.",
     FIELD(SETTING_CHOICE, hosting), .choices = hostings, .fallback = "0"},
    {"DMLC_USE_KUBERNETES", "The scheduler's name is a service, not an address of its own.",
     FIELD(SETTING_FLAG, kubernetes), .fallback = "0"},
    {"DMLC_NODE_HOST", "The address to advertise. By default, the one that reached the scheduler.",
     FIELD(SETTING_HOST, node_host)},
    {"DMLC_INTERFACE", "The interface whose address to advertise, unless `DMLC_NODE_HOST` is set.",
     FIELD(SETTING_TEXT, interface)},
    {"DMLC_PORT", "The port on which this node listens for data; 0 for a free one.",
     FIELD(SETTING_INTEGER, node_port), RANGE(0, MAX_PORT), .fallback = "0"},
    {"GRADSUM_DEPUTY_PORT",
     "The port on which a worker machine can [take over from the "
     "scheduler](../guides/failures.md#the-scheduler-is-replaced); "
     "0 for a free one.",
     FIELD(SETTING_INTEGER, deputy_port), RANGE(0, MAX_PORT), .fallback = "0",
     .workers_only = true},
    {"GRADSUM_LINK",
     "Names this node's network link: nodes with equal names share its bandwidth. By default, "
     "nodes with the same boot id and network namespace do.",
     FIELD(SETTING_TEXT, link)},

    {"GRADSUM_SECRET",
     "Only nodes that have it can [take part in the job](../guides/security.md). Set it alike for "
     "every role. `gradsum run` makes one.",
     FIELD(SETTING_SECRET, secret), .section = "Security"},
    {"GRADSUM_SECRET_FILE", "A file that holds the secret, in place of `GRADSUM_SECRET`.",
     FIELD(SETTING_TEXT, secret_file)},
    {"GRADSUM_ENCRYPT",
     "Whether tensors are [encrypted](../guides/security.md#encryption) on TCP, which needs a "
     "secret. With `auto` they are where either end's address is globally routable. Set it alike "
     "for every role.",
     FIELD(SETTING_CHOICE, encryption), .choices = encryption_names, .fallback = "auto"},
    {"GRADSUM_MACHINE_SECRET",
     "The secret of a job that has no other, for as long as it is one machine without servers. "
     "`gradsum-worker` sets it.",
     FIELD(SETTING_SECRET, machine_secret), .workers_only = true},
    {"GRADSUM_SECRET_FROM_STORE",
     "Workers that have no secret agree on one through PyTorch's store. It is on under torchrun, "
     "unless `DMLC_PS_ROOT_URI` is set.",
     FIELD(SETTING_FLAG, secret_from_store), .fallback = "0", .workers_only = true},
    {"MASTER_ADDR", "Rank 0's host, where PyTorch's store is.", FIELD(SETTING_TEXT, store_host),
     .workers_only = true},
    {"MASTER_PORT", "The port of PyTorch's store.", FIELD(SETTING_TEXT, store_port),
     .workers_only = true},

    {"DMLC_ENABLE_RDMA",
     "1 or `ibverbs` insists on [RDMA](../guides/rdma.md), and 0 on TCP. By default, a job on "
     "several hosts uses RDMA if that works.",
     FIELD(SETTING_CHOICE, transport), .choices = transports, .may_be_unset = true,
     .section = "Transports"},
    {"GRADSUM_RDMA_DEVICES",
     "The devices or ports to use, such as `mlx5_0,mlx5_2:1`. By default, the fastest active ones.",
     FIELD(SETTING_TEXT, rdma_devices)},
    {"GRADSUM_RDMA_GID_INDEX",
     "The GID to use. By default, RoCE takes the v2 GID of the port's IP address.",
     FIELD(SETTING_INTEGER, rdma_gid_index), RANGE(0, 255), .may_be_unset = true},
    {"GRADSUM_RDMA_TRAFFIC_CLASS", "The traffic class of RoCE packets: four times the DSCP.",
     FIELD(SETTING_INTEGER, rdma_traffic_class), RANGE(0, 255), .fallback = "0",
     .nccl_name = "NCCL_IB_TC"},
    {"GRADSUM_RDMA_SERVICE_LEVEL", "The InfiniBand service level, or RoCE's VLAN priority.",
     FIELD(SETTING_INTEGER, rdma_service_level), RANGE(0, 15), .fallback = "0",
     .nccl_name = "NCCL_IB_SL"},
    {"GRADSUM_RDMA_PKEY_INDEX", "Which of a port's InfiniBand partition keys to use.",
     FIELD(SETTING_INTEGER, rdma_pkey_index), RANGE(0, 4095), .fallback = "0",
     .nccl_name = "NCCL_IB_PKEY"},
    {"GRADSUM_RDMA_ACK_TIMEOUT",
     "How long a NIC waits before it sends a packet again. After seven tries the connection is "
     "made anew.",
     FIELD(SETTING_SECONDS, rdma_ack_timeout), RANGE(0.001, 60), .fallback = "1"},
    {"BYTEPS_ENABLE_IPC",
     "Whether a worker reaches servers and ranks on its own machine through shared memory.",
     FIELD(SETTING_FLAG, ipc), .fallback = "1"},

    {"NCCL_IB_HCA", "The RDMA ports to choose from, unless `GRADSUM_RDMA_DEVICES` is set.",
     FIELD(SETTING_TEXT, nccl.devices), .is_nccls = true, .section = "NCCL's settings"},
    {"NCCL_IB_GID_INDEX", "The GID to use on RoCE, unless `GRADSUM_RDMA_GID_INDEX` is set.",
     FIELD(SETTING_INTEGER, nccl.gid_index), RANGE(0, 255), .may_be_unset = true, .is_nccls = true},
    {"NCCL_IB_TIMEOUT", "N stands for 4.096 µs × 2^N, unless `GRADSUM_RDMA_ACK_TIMEOUT` is set.",
     FIELD(SETTING_INTEGER, nccl.timeout), RANGE(1, 31), .may_be_unset = true, .is_nccls = true},
    {"NCCL_IB_DISABLE", "With 1 the job uses TCP, unless `DMLC_ENABLE_RDMA` is set.",
     FIELD(SETTING_FLAG, nccl.disables_rdma), .fallback = "0", .is_nccls = true},
    {"NCCL_SOCKET_IFNAME",
     "The interfaces whose address to advertise, unless `DMLC_NODE_HOST` or `DMLC_INTERFACE` is "
     "set, or the job is on loopback.",
     FIELD(SETTING_TEXT, nccl.interfaces), .is_nccls = true},

    {"GRADSUM_TIMEOUT", "Silence after which a node counts as dead.",
     FIELD(SETTING_SECONDS, timeout), RANGE(0.01, MAX_SECONDS), .fallback = "30",
     .alias = "PS_HEARTBEAT_TIMEOUT", .section = "Deadlines"},
    {"PS_HEARTBEAT_INTERVAL",
     "Time between heartbeats; 0 for a quarter of the timeout, up to one second.",
     FIELD(SETTING_SECONDS, heartbeat_interval), RANGE(0, MAX_SECONDS), .fallback = "0"},
    {"GRADSUM_JOIN_TIMEOUT", "How long to wait for the job to assemble.",
     FIELD(SETTING_SECONDS, join_timeout), RANGE(0.01, MAX_SECONDS), .fallback = "600"},
    {"GRADSUM_STALL_TIMEOUT", "How long a pending operation may go without progress.",
     FIELD(SETTING_SECONDS, stall_timeout), RANGE(0.01, MAX_SECONDS), .fallback = "1800"},
    {"GRADSUM_STOP_TIMEOUT",
     "How long `gradsum run` and `gradsum-worker` leave a command to save its work, from SIGTERM "
     "to SIGKILL.",
     FIELD(SETTING_SECONDS, stop_timeout), RANGE(0.01, MAX_SECONDS), .fallback = "60"},

    {"GRADSUM_WINDOW_BYTES",
     "How far a machine may send past its oldest unanswered chunk. By default it follows the "
     "link's measured rate.",
     FIELD(SETTING_BYTES, window_bytes), RANGE(16 * KIB, 256 * MIB), .section = "Tuning"},
    {"GRADSUM_CHUNK_BYTES", "The piece that one server sums. By default it follows the window.",
     FIELD(SETTING_BYTES, chunk_bytes), RANGE(KIB, 4 * MIB)},
    {"BYTEPS_PARTITION_BYTES",
     "The piece of a tensor that is scheduled as a whole. By default it follows the window.",
     FIELD(SETTING_BYTES, partition_bytes), RANGE(4 * KIB, 256 * MIB)},
    {"BYTEPS_SCHEDULING_CREDIT",
     "Partitions of named tensors in flight; 0 lets gradsum choose. Priority is always on.",
     FIELD(SETTING_INTEGER, credit), RANGE(0, 64), .fallback = "0"},
    {"GRADSUM_LANES", "Parallel streams of each process; 0 to follow the link's measured rate.",
     FIELD(SETTING_INTEGER, lanes), RANGE(0, MAX_LANES), .fallback = "0"},
    {"GRADSUM_WORKER_SHARE",
     "What sums the workers' own share of a GPU tensor: their CPUs, as by default, or "
     "[NCCL](../guides/gpu.md#sharing-the-work-with-nccl).",
     FIELD(SETTING_CHOICE, worker_share), .choices = worker_share_names, .may_be_unset = true,
     .workers_only = true},
    {"GRADSUM_TCP_CONGESTION",
     "TCP's congestion control for data. By default the system's, but CUBIC or Reno in place of "
     "BBR. On a [long path](../guides/long-paths.md) it is BBR, where the system allows that.",
     FIELD(SETTING_TEXT, congestion)},
    {"BYTEPS_SERVER_ENGINE_THREAD",
     "The most threads that a server sums with. By default 4, or one for each 8 Gbit/s of its link "
     "if it has the cores.",
     FIELD(SETTING_INTEGER, engine_threads), RANGE(1, 256)},
    {"BYTEPS_ENABLE_MIXED_MODE", "Not needed: shares always follow the links.",
     .kind = SETTING_ACCEPTED},

    {"NVIDIA_VISIBLE_DEVICES",
     "If it is a list, `gradsum-worker` starts no more processes than it has items.",
     .kind = SETTING_ACCEPTED, .section = "GPUs and cores"},
    {"CUDA_VISIBLE_DEVICES", "The GPUs for which `gradsum-worker` starts a process each.",
     .kind = SETTING_ACCEPTED},
    {"GRADSUM_MODULE_PATH", "Where to look first for run-time modules.", .kind = SETTING_ACCEPTED},
    {"BYTEPS_NUMA_ON", "Whether `gradsum-worker` pins processes to cores.",
     FIELD(SETTING_FLAG, pin), .fallback = "1", .workers_only = true},
    {"BYTEPS_VISIBLE_CPU_CORES",
     "The cores of each local rank. By default, a share of those nearest to its GPU.",
     FIELD(SETTING_CORES, cores_by_rank), RANGE(1, MAX_LOCAL_SIZE), .workers_only = true},
    {"BYTEPS_CPU_BLACKLIST", "Cores to which no process is pinned.",
     FIELD(SETTING_CORES, avoided_cores), RANGE(1, 1), .workers_only = true},

    {"BYTEPS_LOG_LEVEL", "The least severe lines to print.", FIELD(SETTING_CHOICE, log_level),
     .choices = levels, .fallback = "warning", .section = "The log"},
    {"BYTEPS_LOG_HIDE_TIME", "Leaves the time out of each line.", FIELD(SETTING_FLAG, hide_time),
     .fallback = "0"},
    {"PS_VERBOSE", "1 prints `info` lines too, and 2 also `debug` lines.",
     FIELD(SETTING_CHOICE, verbosity), .choices = verbosities, .fallback = "0"},

    {"BYTEPS_TRACE_ON", "Each rank writes a [trace](../guides/observing.md#traces) of some steps.",
     FIELD(SETTING_FLAG, trace), .fallback = "0", .workers_only = true, .section = "Traces"},
    {"BYTEPS_TRACE_DIR", "Rank R writes `R/comm.json` in this folder.",
     FIELD(SETTING_TEXT, trace_folder), .fallback = "trace", .workers_only = true},
    {"BYTEPS_TRACE_START_STEP", "The first step to trace. Steps count from 1.",
     FIELD(SETTING_INTEGER, trace_first_step), RANGE(0, MAX_STEP), .fallback = "10",
     .workers_only = true},
    {"BYTEPS_TRACE_END_STEP", "The last step to trace.", FIELD(SETTING_INTEGER, trace_last_step),
     RANGE(1, MAX_STEP), .fallback = "20", .workers_only = true},

    {"DMLC_ENABLE_UCX", "UCX is not supported; unset it, and set DMLC_ENABLE_RDMA=1 for RDMA.",
     .kind = SETTING_REFUSED, .choices = off, .section = "Refused"},
    {"DMLC_GROUP_SIZE", "Groups of instances are not supported.", .kind = SETTING_REFUSED,
     .choices = one},
    {0},
};

static void describe_choices(const char *const *choices, char *text, size_t size)
{
    size_t used = 0;
    for (int i = 0; choices[i] && used < size; i++) {
        const char *joint = choices[i + 1] ? ", " : " or ";
        used += (size_t)snprintf(text + used, size - used, "%s%s", i ? joint : "", choices[i]);
    }
}

void setting_describe(const struct setting *setting, char *text, size_t size)
{
    switch (setting->kind) {
    case SETTING_FLAG:
        snprintf(text, size, "0 or 1");
        break;
    case SETTING_INTEGER:
        snprintf(text, size, "a whole number from %.0f to %.0f", setting->min, setting->max);
        break;
    case SETTING_SECONDS:
        snprintf(text, size, "seconds, from %g to %.0f", setting->min, setting->max);
        break;
    case SETTING_BYTES:
        snprintf(text, size, "a size from %.0fK to %.0fM", setting->min / KIB, setting->max / MIB);
        break;
    case SETTING_TEXT:
        snprintf(text, size, "text of up to %zu bytes", setting->size - 1);
        break;
    case SETTING_HOST:
        snprintf(text, size, "a host's name or address, of up to %zu bytes", setting->size - 1);
        break;
    case SETTING_CORES:
        snprintf(text, size, "%s",
                 setting->max > 1 ? "lists of cores such as 0-3,8:4-7,9"
                                  : "a list of cores such as 0-3,8");
        break;
    case SETTING_SECRET:
        snprintf(text, size, "a secret of 1 to %d bytes", MAX_SECRET_BYTES);
        break;
    case SETTING_CHOICE:
    case SETTING_REFUSED:
        describe_choices(setting->choices, text, size);
        break;
    case SETTING_ACCEPTED:
        snprintf(text, size, "text");
        break;
    }
}
