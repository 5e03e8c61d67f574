/* A byte for the role, and three parts: NAME=value lines, a secret's file and a host file. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/settings/settings.h"
#include "deploy/ssh/hostfile.h"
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

static bool read_environment(int role, struct input variables, struct input secret)
{
    /* The first entry for a name wins, so no input can have another file read. */
    char secret_file[SETTING_TEXT_SIZE];
    snprintf(secret_file, sizeof secret_file, "GRADSUM_SECRET_FILE=%s",
             secret.size ? scratch_write("secret", secret) : "");
    char *text = copy_of(variables), *rest = text;
    char *environment[MOST_VARIABLES + 1] = {secret_file};
    for (int i = 1; i < MOST_VARIABLES; i++)
        environment[i] = strsep(&rest, "\n");

    struct settings settings;
    struct error error;
    enum status status = role == LAUNCHER
                             ? settings_read_for_launcher(&settings, environment, &error)
                             : settings_read(&settings, (enum role)role, environment, &error);
    if (status == STATUS_OK)
        check_settings(&settings, role);
    free(text);
    return accepted(status, &error);
}

static bool read_hosts(struct input file)
{
    struct hosts hosts = {0};
    struct error error;
    enum status status = hostfile_read(scratch_write("hosts", file), MOST_HOSTS, &hosts, &error);
    for (int i = 0; i < hosts.count; i++) {
        /* Neither ssh nor a shell may take it for anything but a name. */
        REQUIRE(!strchr("-", hosts.names[i][0]) && !strpbrk(hosts.names[i], " \t\r\n;$`'\"\\"));
        free(hosts.names[i]);
    }
    free(hosts.names);
    return accepted(status, &error);
}

bool fuzz(struct input input)
{
    int role = take_byte(&input) % (LAUNCHER + 1);
    struct input variables = take_part(&input), secret = take_part(&input);
    bool has_settings = read_environment(role, variables, secret);
    return (input.size == 0 || read_hosts(input)) && has_settings;
}
