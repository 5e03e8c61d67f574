#include "common/settings/settings.h"

#include <ctype.h>
#include <fnmatch.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/parse.h"
#include "common/base/printable.h"
#include "common/settings/placement.h"
#include "common/settings/settings_table.h"

enum {
    MAX_CORE = 65535,
    LINE_SIZE = 320,
};

struct reader {
    struct settings *settings;
    char *const *environment;
    enum role role;
    bool for_launcher;
    struct placement placement;
    struct error *error;
    int mistakes;
    int unlisted; /* mistakes for which the message had no room */
};

/* ---- Collecting mistakes ---- */

static void append(char *text, size_t size, const char *joint, const char *tail)
{
    size_t used = strlen(text);
    snprintf(text + used, size - used, "%s%s", used ? joint : "", tail);
}

PRINTF_LIKE(2) static void mistake(struct reader *reader, const char *format, ...)
{
    const size_t room_for_counts = 64;
    char line[LINE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    make_printable(line);

    struct error *error = reader->error;
    if (reader->mistakes++ == 0)
        error->message[0] = '\0';
    if (strlen(error->message) + strlen(line) + room_for_counts < sizeof error->message)
        append(error->message, sizeof error->message, "\n  ", line);
    else
        reader->unlisted++;
}

static enum status verdict(const struct reader *reader)
{
    struct error *error = reader->error;
    if (reader->mistakes == 0)
        return STATUS_OK;
    if (reader->mistakes > 1)
        error_prefix(error, "%d settings are wrong:\n  ", reader->mistakes);
    if (reader->unlisted)
        error_set(error, STATUS_SETTING, "%s\n  and %d more", error->message, reader->unlisted);
    error->status = STATUS_SETTING;
    return STATUS_SETTING;
}

/* ---- One setting at a time ---- */

static const char *lookup(const struct reader *reader, const char *name)
{
    const char *text = environment_lookup(reader->environment, name);
    return text ? text : placement_lookup(&reader->placement, name);
}

/* Choices that start with 0 and 1 also take the other words for those. */
static bool store_choice(const struct setting *setting, const char *text, int *index)
{
    bool flag = false;
    if (strcmp(setting->choices[0], "0") == 0 && parse_flag(text, &flag))
        text = flag ? "1" : "0";
    return parse_choice(text, setting->choices, index);
}

/* Returns what follows the core's number, or NULL. */
static const char *take_core(const char *text, long *core)
{
    char *end = NULL;
    *core = strtol(text, &end, 10);
    return isdigit((unsigned char)*text) && *core <= MAX_CORE ? end : NULL;
}

static bool are_core_lists(const char *text, int most_lists)
{
    for (int lists = 1; lists <= most_lists; lists += *text++ == ':') {
        long first = 0;
        text = take_core(text, &first);
        long last = first;
        if (text && *text == '-')
            text = take_core(text + 1, &last);
        if (!text || last < first || !strchr(",:", *text))
            return false;
        if (*text == '\0')
            return true;
    }
    return false;
}

static bool in_range(const struct setting *setting, double value)
{
    return value >= setting->min && value <= setting->max;
}

static bool store_text(const struct setting *setting, const char *text, char *field)
{
    return (size_t)snprintf(field, setting->size, "%s", text) < setting->size;
}

/* An IPv6 address may stand in brackets. One colon would be that of a port or of a URL. */
static bool store_host(const struct setting *setting, const char *text, char *field)
{
    int brackets = text[0] == '[' && text[strlen(text) - 1] == ']';
    int length = (int)strlen(text) - 2 * brackets;
    if (length == 0 || (size_t)length >= setting->size)
        return false;
    snprintf(field, setting->size, "%.*s", length, text + brackets);
    const char *colon = strchr(field, ':');
    return !strpbrk(field, " \t\r\n\"'/[];,") && (!colon || strchr(colon + 1, ':'));
}

static bool store(const struct setting *setting, const char *text, void *field)
{
    int64_t integer = 0;
    int index = 0;
    switch (setting->kind) {
    case SETTING_FLAG:
        return parse_flag(text, field);
    case SETTING_INTEGER:
        if (!parse_integer(text, &integer) || !in_range(setting, (double)integer))
            return false;
        *(int *)field = (int)integer;
        return true;
    case SETTING_SECONDS:
        return parse_number(text, field) && in_range(setting, *(double *)field);
    case SETTING_BYTES:
        return parse_size(text, field) && in_range(setting, (double)*(uint64_t *)field);
    case SETTING_CHOICE:
        return store_choice(setting, text, field);
    case SETTING_HOST:
        return store_host(setting, text, field);
    case SETTING_TEXT:
        return store_text(setting, text, field);
    case SETTING_CORES:
        return are_core_lists(text, (int)setting->max) && store_text(setting, text, field);
    case SETTING_SECRET:
        return secret_parse(text, strlen(text), field);
    case SETTING_REFUSED:
        return store_choice(setting, text, &index);
    case SETTING_ACCEPTED:
        break;
    }
    return true;
}

static void reject(struct reader *reader, const struct setting *setting, const char *name,
                   const char *text)
{
    char values[128];
    setting_describe(setting, values, sizeof values);
    if (setting->kind == SETTING_SECRET)
        mistake(reader, "%s takes %s", name, values);
    else if (setting->kind == SETTING_REFUSED)
        mistake(reader, "%s=%.40s is refused: %s", name, text, setting->help);
    else
        mistake(reader, "%s takes %s, not '%.40s'", name, values, text);
}

static void *field_of(struct settings *settings, const struct setting *setting)
{
    return (char *)settings + setting->offset;
}

/* A wrong value is left as SETTING_UNSET or zero, which keeps it out of the checks between
 * settings: one mistake gets one line. */
static void clear(struct settings *settings, const struct setting *setting, bool unset)
{
    memset(field_of(settings, setting), 0, setting->size);
    if (unset && (setting->kind == SETTING_INTEGER || setting->kind == SETTING_CHOICE))
        *(int *)field_of(settings, setting) = SETTING_UNSET;
}

static void read_setting(struct reader *reader, const struct setting *setting)
{
    const char *name = setting->name;
    const char *text = lookup(reader, name);
    if (!text && setting->alias) {
        name = setting->alias;
        text = lookup(reader, name);
        /* BytePS's way to turn heartbeats off; ours stay on. */
        if (text && strcmp(text, "0") == 0)
            text = NULL;
    }
    bool is_nccls = setting->is_nccls || (!text && setting->nccl_name);
    if (!text)
        text = environment_lookup(reader->environment, setting->nccl_name);
    void *field = field_of(reader->settings, setting);
    if (!text || (setting->workers_only && reader->role != ROLE_WORKER) ||
        (is_nccls && !store(setting, text, field)))
        text = setting->fallback;

    if (!text) {
        clear(reader->settings, setting, setting->may_be_unset);
    } else if (!store(setting, text, field)) {
        reject(reader, setting, name, text);
        clear(reader->settings, setting, true);
    }
}

/* ---- Settings against each other ---- */

static void require(struct reader *reader, const char *name, const char *reason)
{
    if (!lookup(reader, name))
        mistake(reader, "%s is not set; %s", name, reason);
}

static void check_role(struct reader *reader)
{
    static const char *const names[] = {"a worker", "a server", "the scheduler"};
    int role = reader->settings->role;
    if (role != SETTING_UNSET && role != (int)reader->role)
        mistake(reader, "DMLC_ROLE is '%s', but this program is %s", lookup(reader, "DMLC_ROLE"),
                names[reader->role]);
}

static void check_job(struct reader *reader)
{
    const struct settings *settings = reader->settings;
    bool distributed = settings_distributed(settings);
    bool awaits_job = reader->role != ROLE_WORKER || lookup(reader, "DMLC_PS_ROOT_URI") ||
                      lookup(reader, "DMLC_PS_ROOT_PORT");
    bool count_missing = awaits_job && !lookup(reader, "DMLC_NUM_WORKER");
    if (count_missing)
        mistake(reader, "DMLC_NUM_WORKER is not set; it is the number of worker machines");
    if (distributed || count_missing) {
        require(reader, "DMLC_PS_ROOT_URI", "it is the scheduler's name or address");
        require(reader, "DMLC_PS_ROOT_PORT", "it is the scheduler's port");
    }

    if (settings->server_count == 0 && settings->force_distributed &&
        settings->machine_count == 1 && !count_missing)
        mistake(reader, "BYTEPS_FORCE_DISTRIBUTED with one machine needs a server, but "
                        "DMLC_NUM_SERVER is 0 or not set");
}

static void check_index(struct reader *reader, const char *name, int index, const char *count_name,
                        int count)
{
    if (count > 0 && index >= count)
        mistake(reader, "%s is %d, but it counts from 0 and %s is %d", name, index, count_name,
                count);
}

static void check_ranks(struct reader *reader)
{
    const struct settings *settings = reader->settings;
    check_index(reader, "DMLC_WORKER_ID", settings->machine, "DMLC_NUM_WORKER",
                settings->machine_count);
    if (settings->machine_count > 0 && settings->min_machines > settings->machine_count)
        mistake(reader, "GRADSUM_MIN_WORKERS (%d) must not exceed DMLC_NUM_WORKER (%d)",
                settings->min_machines, settings->machine_count);
    if (reader->role == ROLE_WORKER && settings->hosting == HOSTING_WORKER_0 &&
        settings->machine_count > 1 && settings->global_rank == SETTING_UNSET)
        require(reader, "DMLC_WORKER_ID", "GRADSUM_HOST_SCHEDULER needs it to tell worker 0");
    if (reader->for_launcher)
        return;
    check_index(reader, "BYTEPS_LOCAL_RANK", settings->local_rank, "BYTEPS_LOCAL_SIZE",
                settings->local_size);
    if (settings->local_size > 1)
        require(reader, "BYTEPS_LOCAL_RANK",
                "with BYTEPS_LOCAL_SIZE above 1, start the program through gradsum-worker");
    if (settings->machine_count > 0)
        check_index(reader, "BYTEPS_GLOBAL_RANK", settings->global_rank, "the number of processes",
                    settings->machine_count * settings->local_size);
}

static void check_tuning(struct reader *reader)
{
    const struct settings *settings = reader->settings;
    if (settings->timeout > 0 && settings->heartbeat_interval >= settings->timeout)
        mistake(reader, "PS_HEARTBEAT_INTERVAL (%g s) must be shorter than GRADSUM_TIMEOUT (%g s)",
                settings->heartbeat_interval, settings->timeout);
    if (settings->window_bytes > 0 && settings->chunk_bytes > settings->window_bytes)
        mistake(reader, "GRADSUM_CHUNK_BYTES (%s) must not exceed GRADSUM_WINDOW_BYTES (%s)",
                lookup(reader, "GRADSUM_CHUNK_BYTES"), lookup(reader, "GRADSUM_WINDOW_BYTES"));
}

static void check_encryption(struct reader *reader)
{
    const struct settings *settings = reader->settings;
    if (settings->encryption == ENCRYPTION_ON && settings_require_rdma(settings))
        mistake(reader,
                "GRADSUM_ENCRYPT is 1, but DMLC_ENABLE_RDMA insists on RDMA, which is never "
                "encrypted; unset one");
    if (settings->encryption == ENCRYPTION_ON && settings->worker_share == WORKER_SHARE_NCCL)
        mistake(reader,
                "GRADSUM_ENCRYPT is 1, but GRADSUM_WORKER_SHARE sends tensors through NCCL, "
                "which does not encrypt them; unset one");
}

static void check_trace(struct reader *reader)
{
    const struct settings *settings = reader->settings;
    if (settings->trace && settings->trace_last_step > 0 &&
        settings->trace_first_step > settings->trace_last_step)
        mistake(reader, "BYTEPS_TRACE_START_STEP (%d) must not exceed BYTEPS_TRACE_END_STEP (%d)",
                settings->trace_first_step, settings->trace_last_step);
}

static void read_secret_file(struct reader *reader)
{
    struct settings *settings = reader->settings;
    struct error cause;
    const char *secret = lookup(reader, "GRADSUM_SECRET");
    if (secret && strchr(secret, '/') && access(secret, F_OK) == 0)
        mistake(reader, "GRADSUM_SECRET is the path of a file; did you mean GRADSUM_SECRET_FILE?");
    if (!settings->secret_file[0])
        return;
    /* A value that names no file is not shown, since it may be the secret itself. */
    const char *shown = access(settings->secret_file, F_OK) == 0 ? settings->secret_file : "...";
    if (secret)
        mistake(reader, "GRADSUM_SECRET and GRADSUM_SECRET_FILE are both set; unset one");
    else if (secret_read(settings->secret_file, &settings->secret, &cause) != STATUS_OK)
        mistake(reader, "GRADSUM_SECRET_FILE=%.160s %.100s", shown, cause.message);
}

/* ---- Variables that are not in the table ---- */

static bool matches(const char *name, const char *const *patterns)
{
    while (*patterns && fnmatch(*patterns, name, 0) != 0)
        patterns++;
    return *patterns != NULL;
}

static bool is_known(const char *name)
{
    static const char *const for_builds_and_tests[] = {"BYTEPS_WITH*", "BYTEPS_*_HOME",
                                                       "GRADSUM_BUILD", "GRADSUM_TEST_*", NULL};
    for (const struct setting *setting = settings_table; setting->name; setting++) {
        if (strcmp(name, setting->name) == 0 ||
            (setting->alias && strcmp(name, setting->alias) == 0))
            return true;
    }
    return matches(name, for_builds_and_tests);
}

static void notice_unknown(const struct reader *reader, const char *const *patterns,
                           const char *notice)
{
    char names[1024] = "";
    for (char *const *entry = reader->environment; entry && *entry; entry++) {
        char name[SETTING_TEXT_SIZE];
        int length = snprintf(name, sizeof name, "%.*s", (int)strcspn(*entry, "="), *entry);
        if (matches(name, patterns) && !is_known(name) &&
            lookup(reader, name) == *entry + length + 1)
            append(names, sizeof names, ", ", name);
    }
    if (names[0])
        log_warning("%s: %s", notice, names);
}

static void give_notices(const struct reader *reader)
{
    static const char *const theirs[] = {"BYTEPS_*", "DMLC_*", "PS_*", NULL};
    static const char *const ours[] = {"GRADSUM_*", NULL};
    notice_unknown(reader, theirs, "these BytePS settings have no effect here");
    notice_unknown(reader, ours, "these are not settings of this version; check their spelling");
}

/* ---- The whole ---- */

static void derive_defaults(struct settings *settings)
{
    if (settings->secret.size == 0 && !settings_distributed(settings))
        settings->secret = settings->machine_secret;
    if (settings->heartbeat_interval == 0)
        settings->heartbeat_interval = fmin(1, settings->timeout / 4);
    if (settings->verbosity > 0 && settings->log_level > LOG_WARNING - settings->verbosity)
        settings->log_level = LOG_WARNING - settings->verbosity;
}

static void derive_from_nccl(const struct reader *reader)
{
    struct settings *settings = reader->settings;
    if (settings->transport == SETTING_UNSET && settings->nccl.disables_rdma)
        settings->transport = 0;
    if (settings->nccl.timeout != SETTING_UNSET && !lookup(reader, "GRADSUM_RDMA_ACK_TIMEOUT"))
        settings->rdma_ack_timeout = ldexp(RDMA_TIMEOUT_UNIT, settings->nccl.timeout);
}

/* Worker 0 may be on any host, so the stated address decides. A service has no host to tell by. */
static void derive_hosting(const struct reader *reader)
{
    struct settings *settings = reader->settings;
    const struct launcher *launcher = launcher_find(reader->environment);
    if (launcher && launcher->ranks_hosts_freely && settings->hosting == HOSTING_WORKER_0 &&
        strcmp(settings->scheduler_host, settings->store_host) != 0 && !settings->kubernetes)
        settings->hosting = HOSTING_AUTO;
}

static enum status read_trimmed(struct reader *reader)
{
    struct settings *settings = reader->settings;
    struct error cause;
    if (reader->role == ROLE_WORKER && !reader->for_launcher &&
        placement_read(reader->environment, &reader->placement, &cause) != STATUS_OK)
        mistake(reader, "%s", cause.message);
    for (const struct setting *setting = settings_table; setting->name; setting++)
        read_setting(reader, setting);
    read_secret_file(reader);
    check_role(reader);
    check_job(reader);
    check_ranks(reader);
    check_tuning(reader);
    check_encryption(reader);
    check_trace(reader);
    TRY(verdict(reader));

    derive_defaults(settings);
    derive_from_nccl(reader);
    derive_hosting(reader);
    if (reader->role == ROLE_WORKER && settings->machine_count == 1)
        settings->machine = 0;
    log_configure((enum log_level)settings->log_level, !settings->hide_time);
    return STATUS_OK;
}

static enum status read_all(struct reader reader)
{
    struct settings *settings = reader.settings;
    *settings = (struct settings){0};
    char **trimmed = environment_trim(reader.environment);
    if (!trimmed)
        return FAIL_MEMORY(reader.error, "the settings");
    reader.environment = trimmed;
    enum status status = read_trimmed(&reader);
    /* Also after a mistake: a misspelt name is the likeliest reason for a missing one. */
    if (reader.for_launcher ? status != STATUS_OK : settings->local_rank <= 0)
        give_notices(&reader);
    if (reader.for_launcher && !lookup(&reader, "BYTEPS_LOCAL_SIZE"))
        settings->local_size = SETTING_UNSET;
    free(trimmed);
    return status;
}

enum status settings_read(struct settings *settings, enum role role, char *const *environment,
                          struct error *error)
{
    return read_all((struct reader){settings, environment, role, .error = error});
}

enum status settings_read_for_launcher(struct settings *settings, char *const *environment,
                                       struct error *error)
{
    return read_all(
        (struct reader){settings, environment, ROLE_WORKER, .for_launcher = true, .error = error});
}
