#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/launch/gpus.h"
#include "common/net/socket.h"
#include "common/net/verbs/memlock.h"
#include "common/net/verbs/ports.h"
#include "deploy/cli/doctor/doctor.h"

/* Less than this is a distribution's default, which not even the rings are sure to fit in. */
#define LEAST_LOCKED_BYTES (64 * MIB)

enum {
    SPARE_FILES = 64
};

enum verdict {
    FINE,
    NOTE,    /* worth knowing, but no obstacle with these settings */
    PROBLEM, /* a job would fail */
};

struct visit {
    const struct settings *settings;
    char host[64];
    bool wants_rdma;
    int problems;
};

PRINTF_LIKE(3)
static void report(struct visit *visit, enum verdict verdict, const char *format, ...)
{
    static const char *const words[] = {"ok", "note", "PROBLEM"};
    char text[1200];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    printf("%-8s %s: %s\n", words[verdict], visit->host, text);
    visit->problems += verdict == PROBLEM;
}

static void report_port(struct visit *visit, const struct port *port, const struct ports *chosen)
{
    if (port->problem[0]) {
        report(visit, NOTE, "%s cannot be used: %s", port->name, port->problem);
        return;
    }
    bool is_chosen = ports_have(chosen, port);
    char words[160];
    port_describe(port, words, sizeof words);
    report(visit, is_chosen ? FINE : NOTE, "%s is active: %s; %s", port->name, words,
           is_chosen ? "chosen" : "not chosen, which GRADSUM_RDMA_DEVICES can change");
}

static void check_rdma(struct visit *visit)
{
    const struct settings *settings = visit->settings;
    struct ports all = {.count = 0};
    struct ports chosen = {.count = 0};
    struct error error;
    char address[ADDRESS_SIZE] = "";
    if (address_of_node(settings, address, &error) != STATUS_OK)
        report(visit, PROBLEM, "%s", error.message);

    struct gpu_paths gpus;
    pci_find_gpus(settings, &gpus);
    enum status status = ports_find(&all, settings, address, &error);
    if (status == STATUS_OK)
        status = ports_choose(&all, settings, &gpus, &chosen, &error);
    for (uint32_t i = 0; i < all.count; i++)
        report_port(visit, &all.items[i], &chosen);
    if (status != STATUS_OK)
        report(visit, visit->wants_rdma ? PROBLEM : NOTE, "for RDMA, it %s", error.message);
    else if (!settings_allow_rdma(settings))
        report(visit, NOTE,
               "jobs use TCP although RDMA is at hand; unset DMLC_ENABLE_RDMA and NCCL_IB_DISABLE");
}

/* gradsum raises its soft limits itself, so the hard ones count. */
static uint64_t hard_limit(int resource)
{
    struct rlimit limit = {0};
    getrlimit(resource, &limit);
    return limit.rlim_max;
}

static void check_locked_memory(struct visit *visit)
{
    uint64_t limit = memlock_raise_limit();
    bool stops_jobs = visit->wants_rdma && limit < LEAST_LOCKED_BYTES;
    if (limit == MEMLOCK_UNLIMITED)
        report(visit, FINE, "locked memory is unlimited");
    else
        report(visit, stops_jobs ? PROBLEM : NOTE,
               "locked memory is limited to %" PRIu64 " KiB, and RDMA locks its rings and the "
               "gradients; " MEMLOCK_REMEDY,
               limit / KIB);
}

/* A server has the most sockets: one from each machine, for every lane. */
static void check_files(struct visit *visit)
{
    const struct settings *settings = visit->settings;
    uint64_t lanes = 2 * (uint64_t)settings->local_size * max_u64(settings->lanes, 1) + 1;
    uint64_t needed = lanes * (uint64_t)settings->machine_count + SPARE_FILES;
    uint64_t limit = hard_limit(RLIMIT_NOFILE);
    report(visit, limit < needed ? PROBLEM : FINE,
           "open files are limited to %" PRIu64 ", and this job needs about %" PRIu64 "%s", limit,
           needed, limit < needed ? "; raise `ulimit -n` (systemd: LimitNOFILE)" : "");
}

static void check_gpus(struct visit *visit)
{
    struct gpus gpus;
    gpus_find(&gpus);
    for (int i = 0; i < gpus.count; i++)
        report(visit, FINE, "GPU %d is at %s", i, gpus.bus_ids[i]);
    if (gpus.count == 0)
        report(visit, NOTE,
               "no GPU is visible, which suits a server; on a worker, check nvidia-smi and "
               "CUDA_VISIBLE_DEVICES");
}

int doctor_check_host(const struct settings *settings)
{
    struct visit visit = {settings, .wants_rdma = settings_require_rdma(settings)};
    gethostname(visit.host, sizeof visit.host - 1);
    check_gpus(&visit);
    check_rdma(&visit);
    check_locked_memory(&visit);
    check_files(&visit);
    return visit.problems;
}
