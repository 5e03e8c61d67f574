/* The settings of a process, and what follows from them. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/base/log.h"
#include "common/settings/secret.h"

enum role {
    ROLE_WORKER,
    ROLE_SERVER,
    ROLE_SCHEDULER,
};

/* What sums the workers' own share of a GPU tensor. */
enum worker_share {
    WORKER_SHARE_CPU,
    WORKER_SHARE_NCCL,
    WORKER_SHARE_COUNT,
};

extern const char *const worker_share_names[]; /* ends with NULL */

/* Which TCP data connections are encrypted. */
enum encryption {
    ENCRYPTION_AUTO, /* those with a globally routable address */
    ENCRYPTION_ON,
    ENCRYPTION_OFF,
    ENCRYPTION_COUNT,
};

extern const char *const encryption_names[]; /* ends with NULL */

enum {
    SETTING_UNSET = -1,
    SETTING_TEXT_SIZE = 256,
    SETTING_LIST_SIZE = 2048,
    MAX_MACHINES = 4096,
    MAX_SERVERS = 4096,
    MAX_LOCAL_SIZE = 64,
    MAX_LANES = 16,
    MAX_STALENESS = 1024,
    MAX_RESTARTS = 1000000,
};

/* A NIC counts its ACK timeout as this many seconds times a power of two. */
#define RDMA_TIMEOUT_UNIT 4.096e-6

/* Who runs the scheduler of a job that crosses a network. */
enum hosting {
    HOSTING_DAEMON,
    HOSTING_WORKER_0,
    HOSTING_AUTO, /* the worker machine that has its address, unless a daemon has the port */
};

/* Texts are empty when unset. A size or count of 0 means "choose from the measured rate". */
struct settings {
    int role;               /* DMLC_ROLE: an enum role, or SETTING_UNSET */
    int machine_count;      /* DMLC_NUM_WORKER */
    int min_machines;       /* GRADSUM_MIN_WORKERS, or SETTING_UNSET */
    int server_count;       /* DMLC_NUM_SERVER */
    int machine;            /* DMLC_WORKER_ID, or SETTING_UNSET for the scheduler to assign one */
    int local_rank;         /* BYTEPS_LOCAL_RANK */
    int local_size;         /* BYTEPS_LOCAL_SIZE */
    int global_rank;        /* BYTEPS_GLOBAL_RANK, or SETTING_UNSET */
    int restart_count;      /* GRADSUM_RESTART_COUNT, or SETTING_UNSET */
    bool force_distributed; /* BYTEPS_FORCE_DISTRIBUTED */
    bool is_asynchronous;   /* BYTEPS_ENABLE_ASYNC */
    int max_staleness;      /* GRADSUM_MAX_STALENESS */

    char scheduler_host[SETTING_TEXT_SIZE]; /* DMLC_PS_ROOT_URI */
    int scheduler_port;                     /* DMLC_PS_ROOT_PORT */
    int hosting;                            /* GRADSUM_HOST_SCHEDULER: an enum hosting */
    bool kubernetes;                        /* DMLC_USE_KUBERNETES */
    char node_host[SETTING_TEXT_SIZE];      /* DMLC_NODE_HOST */
    char interface[SETTING_TEXT_SIZE];      /* DMLC_INTERFACE */
    int node_port;                          /* DMLC_PORT; 0 for a free one */
    int deputy_port;                        /* GRADSUM_DEPUTY_PORT; the same */
    char link[SETTING_TEXT_SIZE];           /* GRADSUM_LINK */
    char machine_key[SETTING_TEXT_SIZE];    /* GRADSUM_MACHINE_KEY */
    char job_name[SETTING_TEXT_SIZE];       /* GRADSUM_JOB_NAME */

    struct secret secret;                /* GRADSUM_SECRET, or what the file holds */
    char secret_file[SETTING_LIST_SIZE]; /* GRADSUM_SECRET_FILE */
    struct secret machine_secret;        /* GRADSUM_MACHINE_SECRET */
    bool secret_from_store;              /* GRADSUM_SECRET_FROM_STORE */
    int encryption;                      /* GRADSUM_ENCRYPT: an enum encryption */
    char store_host[SETTING_TEXT_SIZE];  /* MASTER_ADDR */
    char store_port[SETTING_TEXT_SIZE];  /* MASTER_PORT */

    double timeout;            /* GRADSUM_TIMEOUT, or PS_HEARTBEAT_TIMEOUT */
    double heartbeat_interval; /* PS_HEARTBEAT_INTERVAL */
    double join_timeout;       /* GRADSUM_JOIN_TIMEOUT */
    double stall_timeout;      /* GRADSUM_STALL_TIMEOUT */
    double stop_timeout;       /* GRADSUM_STOP_TIMEOUT */

    uint64_t window_bytes;              /* GRADSUM_WINDOW_BYTES */
    uint64_t chunk_bytes;               /* GRADSUM_CHUNK_BYTES */
    uint64_t partition_bytes;           /* BYTEPS_PARTITION_BYTES */
    int credit;                         /* BYTEPS_SCHEDULING_CREDIT */
    int lanes;                          /* GRADSUM_LANES */
    int worker_share;                   /* GRADSUM_WORKER_SHARE, or SETTING_UNSET */
    int engine_threads;                 /* BYTEPS_SERVER_ENGINE_THREAD */
    char congestion[SETTING_TEXT_SIZE]; /* GRADSUM_TCP_CONGESTION */

    int transport;                        /* DMLC_ENABLE_RDMA: odd for RDMA, or SETTING_UNSET */
    char rdma_devices[SETTING_TEXT_SIZE]; /* GRADSUM_RDMA_DEVICES */
    int rdma_gid_index;                   /* GRADSUM_RDMA_GID_INDEX, or SETTING_UNSET */
    int rdma_traffic_class;               /* GRADSUM_RDMA_TRAFFIC_CLASS */
    int rdma_service_level;               /* GRADSUM_RDMA_SERVICE_LEVEL */
    int rdma_pkey_index;                  /* GRADSUM_RDMA_PKEY_INDEX */
    double rdma_ack_timeout;              /* GRADSUM_RDMA_ACK_TIMEOUT */
    bool ipc;                             /* BYTEPS_ENABLE_IPC */

    struct {
        char devices[SETTING_LIST_SIZE];    /* NCCL_IB_HCA */
        int gid_index;                      /* NCCL_IB_GID_INDEX, or SETTING_UNSET */
        int timeout;                        /* NCCL_IB_TIMEOUT, or SETTING_UNSET */
        bool disables_rdma;                 /* NCCL_IB_DISABLE */
        char interfaces[SETTING_LIST_SIZE]; /* NCCL_SOCKET_IFNAME */
    } nccl;

    int log_level;  /* BYTEPS_LOG_LEVEL: an enum log_level */
    bool hide_time; /* BYTEPS_LOG_HIDE_TIME */
    int verbosity;  /* PS_VERBOSE */

    bool trace;                           /* BYTEPS_TRACE_ON */
    char trace_folder[SETTING_LIST_SIZE]; /* BYTEPS_TRACE_DIR */
    int trace_first_step;                 /* BYTEPS_TRACE_START_STEP */
    int trace_last_step;                  /* BYTEPS_TRACE_END_STEP */

    bool pin;                              /* BYTEPS_NUMA_ON */
    char cores_by_rank[SETTING_LIST_SIZE]; /* BYTEPS_VISIBLE_CPU_CORES */
    char avoided_cores[SETTING_LIST_SIZE]; /* BYTEPS_CPU_BLACKLIST */
};

/* Whether the job crosses a network, and so has a scheduler on a TCP port. */
static inline bool settings_distributed(const struct settings *settings)
{
    return settings->machine_count > 1 || settings->force_distributed;
}

/* Which of the job's attempts this is, from 1; or 0 if that is not known. */
static inline uint32_t settings_attempt(const struct settings *settings)
{
    return (uint32_t)(settings->restart_count - SETTING_UNSET);
}

static inline bool settings_require_rdma(const struct settings *settings)
{
    return settings->transport % 2 == 1;
}

static inline bool settings_allow_rdma(const struct settings *settings)
{
    return settings->transport % 2 != 0;
}

/* This worker's machine, or SETTING_UNSET if the scheduler is to assign one. */
static inline int settings_machine(const struct settings *settings)
{
    if (settings->global_rank != SETTING_UNSET)
        return settings->global_rank / settings->local_size;
    return settings->machine_count == 1 ? 0 : settings->machine;
}

/* Whether this worker is sure to be the one to run the job's scheduler. */
static inline bool settings_hosts_scheduler(const struct settings *settings)
{
    return (settings->hosting == HOSTING_WORKER_0 || !settings_distributed(settings)) &&
           settings_machine(settings) == 0 && settings->local_rank == 0;
}
