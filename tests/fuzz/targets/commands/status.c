/* What `gradsum status` reads, with the input in ZeroMQ's place. */
#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <zmq.h>

#include "deploy/cli/status/print.h"
#include "deploy/cli/status/query.h"
#include "deploy/cli/status/target.h"
#include "tests/fuzz/targets/commands/commands.h"

static const struct job_record some_job = {.endpoint = "tcp://scheduler:9000"};
static struct input unread;
static uint16_t event_kind; /* what happens in place of an answer, or 0 */
static int record_fd;

WRAP(enum status, channel_open)
(struct channel *channel, int type, const char *endpoint, const struct secret *secret,
 struct error *error)
{
    (void)channel, (void)type, (void)error;
    REQUIRE(strnlen(endpoint, ENDPOINT_SIZE) < ENDPOINT_SIZE && secret->size <= MAX_SECRET_BYTES);
    return STATUS_OK;
}

WRAP(enum status, channel_monitor)(struct channel *channel, int kinds, struct error *error)
{
    (void)channel, (void)kinds, (void)error;
    return STATUS_OK;
}

WRAP(bool, channel_next_event)(struct channel *channel, struct channel_event *event)
{
    (void)channel;
    *event = (struct channel_event){.kind = event_kind};
    return true;
}

WRAP(bool, message_receive)(void *socket, struct sender *sender, Gs__Envelope **envelope)
{
    (void)socket, (void)sender;
    if (event_kind)
        return false;
    struct input part = take_part(&unread);
    *envelope = gs__envelope__unpack(NULL, part.size, part.bytes);
    return true;
}

/* As ZeroMQ does, it cuts a piece to the room and gives its whole size. */
WRAP(int, zmq_recv)(void *socket, void *bytes, size_t room, int flags)
{
    (void)socket, (void)flags;
    struct input piece = take_bytes(&unread, take_byte(&unread));
    memcpy(bytes, piece.bytes, min_u64(piece.size, room));
    return (int)piece.size;
}

WRAP(int, zmq_send)(void *socket, const void *bytes, size_t size, int flags)
{
    (void)socket, (void)flags;
    digest_of(bytes, size);
    return (int)size;
}

WRAP(int, zmq_poll)(zmq_pollitem_t *items, int count, long timeout)
{
    (void)items, (void)count, (void)timeout;
    return unread.size > 0;
}

WRAP(void *, zmq_socket)(void *context, int type)
{
    (void)context, (void)type;
    return &unread;
}

WRAP(int, zmq_setsockopt)(void *socket, int option, const void *value, size_t size)
{
    (void)socket, (void)option, (void)value, (void)size;
    return 0;
}

WRAP(int, zmq_connect)(void *socket, const char *endpoint)
{
    (void)socket, (void)endpoint;
    return 0;
}

WRAP(int, zmq_close)(void *socket)
{
    (void)socket;
    return 0;
}

WRAP(int, memfd_create)(const char *name, unsigned flags)
{
    return record_fd = __real_memfd_create(name, flags);
}

static char *printed(void (*print)(const struct report *), const struct report *report)
{
    capture_stdout();
    print(report);
    char *text = release_stdout();
    for (const char *letter = text; *letter; letter++)
        REQUIRE((unsigned char)*letter >= ' ' || *letter == '\n');
    return text;
}

/* No answer can send a terminal a control, or spoil the JSON. */
static void show(const Gs__Overview *earlier, const Gs__Overview *later)
{
    struct report report;
    struct error error;
    REQUIRE(report_make(earlier, later, &report, &error) == STATUS_OK);
    free(printed(report_print, &report));
    char *text = printed(report_print_json, &report);
    json_t *line = json_loads(text, 0, NULL);
    REQUIRE(line && json_array_size(json_object_get(line, "nodes")) == later->n_nodes);
    json_decref(line);
    free(text);
    free(report.nodes);
}

/* Two parts: the scheduler's answers to two queries. */
bool read_overviews(struct input input)
{
    Gs__Envelope *earlier = NULL, *later = NULL;
    struct error error;
    unread = input;
    event_kind = 0;
    bool is_read = accepted(query_job(&some_job, &earlier, &error), &error) &&
                   accepted(query_job(&some_job, &later, &error), &error);
    if (is_read && report_is_possible(earlier->overview, later->overview))
        show(earlier->overview, later->overview);
    message_free(earlier);
    message_free(later);
    return is_read;
}

static enum status query_in_vain(const struct job_record *target, uint16_t kind,
                                 struct input greeting)
{
    Gs__Envelope *answer = NULL;
    struct error error;
    unread = greeting;
    event_kind = kind;
    REQUIRE(!accepted(query_job(target, &answer, &error), &error));
    return error.status;
}

/* The greeting of a scheduler that has refused us: a connection's id and a piece in turn, each
 * after its length. True if it explains the refusal. */
bool read_refusal(struct input input)
{
    return query_in_vain(&some_job, ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL, input) == STATUS_SETTING;
}

static bool find_job(const char *scheduler, int launcher)
{
    struct job_record target;
    struct error error;
    if (!accepted(target_find(scheduler, launcher, &target, &error), &error))
        return false;
    query_in_vain(&target, ZMQ_EVENT_DISCONNECTED, (struct input){0});
    return true;
}

/* Two bytes for an offset, and what is written over a sound record from there. */
bool read_record(struct input input)
{
    uint16_t offset;
    take_into(&input, &offset, sizeof offset);
    setenv("XDG_RUNTIME_DIR", scratch_folder(), 1);
    const struct settings settings = {.machine_count = 2, .scheduler_host = "scheduler"};
    registry_publish(&settings, (char *[]){"train", NULL}, LOG_WARNING);
    REQUIRE(pwrite(record_fd, input.bytes, input.size, offset % sizeof(struct job_record)) >= 0);
    find_job(NULL, -1); /* lists the records */
    bool is_found = find_job(NULL, getpid());
    registry_withdraw();
    return is_found;
}

/* The value of --scheduler. */
bool read_address(struct input input)
{
    unsetenv("GRADSUM_SECRET");
    unsetenv("GRADSUM_SECRET_FILE");
    setenv("XDG_RUNTIME_DIR", scratch_folder(), 1);
    char *address = copy_of(input);
    bool is_found = find_job(address, 0);
    free(address);
    return is_found;
}
