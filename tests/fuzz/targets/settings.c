/* A byte for the role, and three parts: NAME=value lines, a secret's file and a host file. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/launch/gpus.h"
#include "common/net/verbs/ports.h"
#include "common/settings/placement.h"
#include "common/settings/settings.h"
#include "deploy/cli/ssh/hostfile.h"
#include "tests/fuzz/rig/fuzz.h"

enum {
    MOST_VARIABLES = 64,
    MOST_HOSTS = 8,
    LAUNCHER = ROLE_SCHEDULER + 1,
};

static void check_settings(const struct settings *settings, int role)
{
    REQUIRE(settings->machine_count >= 1 && settings->machine_count <= MAX_MACHINES);
    REQUIRE(settings->heartbeat_interval > 0 && settings->heartbeat_interval < settings->timeout);
    REQUIRE(settings->secret.size <= MAX_SECRET_BYTES);
    REQUIRE(!settings_distributed(settings) || settings->scheduler_port > 0);
    if (role == ROLE_WORKER)
        REQUIRE(settings->local_rank < settings->local_size &&
                settings_machine(settings) < settings->machine_count);
}

/* A process takes the place that its launcher gave it, and the user's variables win. */
static void check_placement(char *const *untrimmed, const struct settings *settings)
{
    char **environment = environment_trim(untrimmed);
    struct placement placement;
    struct error error;
    REQUIRE(placement_read(environment, &placement, &error) == STATUS_OK);
    for (int i = 0; i < placement.count; i++) {
        char *value = placement.entries[i];
        const char *name = strsep(&value, "=");
        REQUIRE(value && value[0] && !environment_lookup(environment, name));
        if (strcmp(name, "BYTEPS_LOCAL_RANK") == 0)
            REQUIRE(settings->local_rank == strtol(value, NULL, 10));
        if (strcmp(name, "DMLC_WORKER_ID") == 0)
            REQUIRE(settings_machine(settings) == strtol(value, NULL, 10));
    }
    REQUIRE(!placement.has_siblings || settings->local_size > 1);
    REQUIRE(!placement.has_siblings || placement.size == 0 || settings->machine_key[0]);
    free(environment);
}

/* The lists in NVIDIA_VISIBLE_DEVICES, CUDA_VISIBLE_DEVICES, GRADSUM_RDMA_DEVICES and NCCL_IB_HCA.
 */
static bool choose_devices(char **environment, const struct settings *settings)
{
    char **own = environ;
    environ = environment;
    REQUIRE(gpus_process_count(&(struct gpus){0}) >= 1);
    char name[16];
    gpus_name(settings->local_rank, name, sizeof name);
    REQUIRE(!strchr(name, ','));
    struct gpu_paths gpus;
    pci_find_gpus(settings, &gpus);
    environ = own;

    static const struct ports all = {
        {{"a", .name = "a:1"}, {"a", .name = "a:2", .problem = "down"}, {"b", .name = "b:1"}}, 3};
    struct ports chosen;
    struct error error;
    if (!accepted(ports_choose(&all, settings, &gpus, &chosen, &error), &error))
        return false;
    REQUIRE(chosen.count >= 1 && chosen.count <= MAX_PORTS);
    for (uint32_t i = 0; i < chosen.count; i++)
        REQUIRE(!chosen.items[i].problem[0]);
    return true;
}

static bool read_environment(int role, struct input variables, struct input secret)
{
    /* The first entry for a name wins, so no input can have another file read. */
    char secret_file[SETTING_TEXT_SIZE];
    snprintf(secret_file, sizeof secret_file, "GRADSUM_SECRET_FILE=%s",
             secret.size ? scratch_write("secret", secret) : "");
    char *text = copy_of(variables), *rest = text;
    char *environment[MOST_VARIABLES + 1] = {secret_file};
    /* Empty lines are left out, since glibc's getenv() reads two bytes of every entry. */
    for (int i = 1; i < MOST_VARIABLES; i++)
        environment[i] = strtok_r(rest, "\n", &rest);

    struct settings settings;
    struct error error;
    enum status status = role == LAUNCHER
                             ? settings_read_for_launcher(&settings, environment, &error)
                             : settings_read(&settings, (enum role)role, environment, &error);
    if (status == STATUS_OK)
        check_settings(&settings, role);
    if (status == STATUS_OK && role == ROLE_WORKER)
        check_placement(environment, &settings);
    bool is_read = accepted(status, &error) && choose_devices(environment, &settings);
    free(text);
    return is_read;
}

static bool read_hosts(struct input file)
{
    struct hosts hosts = {0};
    struct error error;
    enum status status = hostfile_read(scratch_write("hosts", file), MOST_HOSTS, &hosts, &error);
    for (int i = 0; i < hosts.count; i++) {
        /* Neither ssh nor a shell may take it for anything but a name. */
        const struct host *host = &hosts.items[i];
        REQUIRE(!strchr("-", host->login[0]) && !strchr("-", host_name(host)[0]) &&
                !strpbrk(host->login, " \t\r\n;$`'\"\\"));
        REQUIRE(host->port >= 0 && host->port <= UINT16_MAX && host->slots >= 0);
    }
    free(hosts.items);
    return accepted(status, &error);
}

bool fuzz(struct input input)
{
    int role = take_byte(&input) % (LAUNCHER + 1);
    struct input variables = take_part(&input), secret = take_part(&input);
    bool has_settings = read_environment(role, variables, secret);
    return (input.size == 0 || read_hosts(input)) && has_settings;
}
