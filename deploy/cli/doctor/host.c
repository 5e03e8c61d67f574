#include <ifaddrs.h>
#include <inttypes.h>
#include <netdb.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/launch/gpus.h"
#include "common/net/encryption.h"
#include "common/net/socket.h"
#include "common/net/verbs/memlock.h"
#include "common/net/verbs/ports.h"
#include "deploy/cli/doctor/doctor.h"

/* Less than this is a distribution's default, which not even the rings are sure to fit in. */
#define LEAST_LOCKED_BYTES (64 * MIB)

enum {
    SPARE_FILES = 64
};

void doctor_report(struct visit *visit, enum verdict verdict, const char *format, ...)
{
    static const char *const words[] = {"ok", "note", "PROBLEM"};
    char text[1200], host[64] = "";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    gethostname(host, sizeof host - 1);
    printf("%-8s %s: %s\n", words[verdict], host, text);
    visit->problems += verdict == PROBLEM;
}

static void report_port(struct visit *visit, const struct port *port, const struct ports *chosen)
{
    if (port->problem[0]) {
        doctor_report(visit, NOTE, "%s cannot be used: %s", port->name, port->problem);
        return;
    }
    bool is_chosen = ports_have(chosen, port);
    char words[160];
    port_describe(port, words, sizeof words);
    doctor_report(visit, is_chosen ? FINE : NOTE, "%s is active: %s; %s", port->name, words,
                  is_chosen ? "chosen" : "not chosen, which GRADSUM_RDMA_DEVICES can change");
}

/* Returns whether jobs can use RDMA. The ports are those of the whole machine. */
static bool check_rdma(struct visit *visit, const char *address)
{
    struct settings settings = *visit->settings;
    struct ports all = {.count = 0};
    struct ports chosen = {.count = 0};
    struct error error;
    struct gpu_paths gpus;
    settings.local_size = 1;
    pci_find_gpus(&settings, &gpus);
    enum status status = ports_find(&all, &settings, address, &error);
    if (status == STATUS_OK)
        status = ports_choose(&all, &settings, &gpus, &chosen, &error);
    if (status == STATUS_OK)
        status = encryption_check_rdma(&settings, address, &error);
    for (uint32_t i = 0; i < all.count; i++)
        report_port(visit, &all.items[i], &chosen);
    if (status != STATUS_OK)
        doctor_report(visit, settings_require_rdma(&settings) ? PROBLEM : NOTE, "for RDMA, it %s",
                      error.message);
    else if (!settings_allow_rdma(&settings))
        doctor_report(
            visit, NOTE,
            "jobs use TCP although RDMA is at hand; unset DMLC_ENABLE_RDMA and NCCL_IB_DISABLE");
    if (status != STATUS_OK || !settings_allow_rdma(&settings))
        return false;
    for (uint32_t i = 0; i < chosen.count; i++)
        visit->rate += (uint64_t)(chosen.items[i].gigabits * 1e9 / 8);
    return true;
}

/* 0 for one that is down or does not say, as a virtual machine's may not. */
static uint64_t rate_of_interface(const char *name)
{
    char path[128], text[32] = "";
    snprintf(path, sizeof path, "/sys/class/net/%s/speed", name);
    FILE *file = fopen(path, "re");
    if (file) {
        text[fread(text, 1, sizeof text - 1, file)] = '\0';
        fclose(file);
    }
    long megabits = strtol(text, NULL, 10);
    return megabits > 0 ? (uint64_t)megabits * 1000000 / 8 : 0;
}

/* Of the interface that has `address`, or without one, of the fastest that has any. */
static uint64_t rate_of_tcp(const char *address)
{
    struct ifaddrs *all = NULL;
    uint64_t rate = 0;
    if (getifaddrs(&all) != 0)
        return 0;
    for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next) {
        char text[ADDRESS_SIZE];
        if (entry->ifa_addr &&
            getnameinfo(entry->ifa_addr, sizeof(struct sockaddr_in6), text, sizeof text, NULL, 0,
                        NI_NUMERICHOST) == 0 &&
            (address[0] ? strcmp(text, address) == 0 : !strchr(text, '%')))
            rate = max_u64(rate, rate_of_interface(entry->ifa_name));
    }
    freeifaddrs(all);
    return rate;
}

/* `address` is "" if it is not known. A launcher may yet make the secret of a job without one. */
static void check_encryption(struct visit *visit, const char *address)
{
    const struct settings *settings = visit->settings;
    struct error error;
    bool lacks_secret = settings_distributed(settings) && !settings->secret_from_store &&
                        encryption_check_secret(settings, "its peers", &error) != STATUS_OK;
    if (visit->hardware.uses_rdma || settings->encryption == ENCRYPTION_OFF)
        doctor_report(visit, address_is_global(address) ? NOTE : FINE,
                      "its tensors are not encrypted");
    else if (!encryption_is_asked_at(settings, address))
        doctor_report(visit, FINE,
                      "its tensors are encrypted where an address is globally routable");
    else if (lacks_secret)
        doctor_report(visit, PROBLEM, "it %s", error.message);
    else
        doctor_report(visit, FINE, "its tensors are encrypted");
}

static void check_link(struct visit *visit)
{
    const struct settings *settings = visit->settings;
    struct error error;
    char address[ADDRESS_SIZE] = "", scheduler[ADDRESS_SIZE];
    if (settings->scheduler_host[0] &&
        address_of_host(settings->scheduler_host, scheduler, &error) == STATUS_OK &&
        !address_is_loopback(scheduler))
        address_towards(scheduler, address);
    if (address_of_node(settings, address, &error) != STATUS_OK)
        doctor_report(visit, PROBLEM, "%s", error.message);
    visit->hardware.uses_rdma = check_rdma(visit, address);
    if (!visit->hardware.uses_rdma)
        visit->rate = rate_of_tcp(address);
    if (visit->rate > 0)
        doctor_report(visit, FINE, "its link is nominally %g Gbit/s, over %s",
                      (double)visit->rate * 8e-9, visit->hardware.uses_rdma ? "RDMA" : "TCP");
    check_encryption(visit, address);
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
    bool stops_jobs = settings_require_rdma(visit->settings) && limit < LEAST_LOCKED_BYTES;
    if (limit == MEMLOCK_UNLIMITED)
        doctor_report(visit, FINE, "locked memory is unlimited");
    else
        doctor_report(visit, stops_jobs ? PROBLEM : NOTE,
                      "locked memory is limited to %" PRIu64
                      " KiB, and RDMA locks its rings and the "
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
    doctor_report(visit, limit < needed ? PROBLEM : FINE,
                  "open files are limited to %" PRIu64 ", and this job needs about %" PRIu64 "%s",
                  limit, needed,
                  limit < needed ? "; raise `ulimit -n` (systemd: LimitNOFILE)" : "");
}

static void check_gpus(struct visit *visit)
{
    struct gpus gpus;
    gpus_find(&gpus);
    visit->hardware.gpus = (uint32_t)gpus.count;
    for (int i = 0; i < gpus.count; i++)
        doctor_report(visit, FINE, "GPU %d is at %s", i, gpus.bus_ids[i]);
    if (gpus.count == 0)
        doctor_report(visit, NOTE,
                      "no GPU is visible, which suits a server; on a worker, check nvidia-smi and "
                      "CUDA_VISIBLE_DEVICES");
}

void doctor_check_host(struct visit *visit)
{
    check_gpus(visit);
    check_link(visit);
    check_locked_memory(visit);
    check_files(visit);
}
