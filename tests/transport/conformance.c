/* `conformance tcp|encrypted|shm|verbs`: what every transport promises. Both ends of a real
 * connection are in this process, and their loops are stepped by hand. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/pages.h"
#include "common/net/transport/encrypted.h"
#include "common/net/transport/shm.h"
#include "common/net/transport/tcp.h"
#include "common/net/verbs/fabric.h"
#include "tests/unit/unit.h"

enum {
    MEMBER,
    SERVER,
    ENDS,
    CHUNK = 9000,
    RING = 64 * 1024,
    SOURCE_BYTES = 4 * CHUNK,
    ECHOES = 1000,
    PATIENCE = 60,
};

struct end {
    struct loop *loop;
    struct conn *conn;
    struct task reader;
    bool told; /* that frames have arrived */
};

struct rig {
    const struct transport *transport; /* NULL for TCP */
    bool encrypts;
    struct settings settings;
    struct fabric *fabric;
    char *sources[2]; /* the same random bytes; only the first are registered */
    struct end ends[ENDS];
    struct loop *events; /* of the fabric */
    struct error fault;
    double deadline;
};

static void keep_fault(void *owner, const struct error *error)
{
    struct rig *rig = owner;
    if (rig->fault.status == STATUS_OK)
        rig->fault = *error;
}

static void tell(struct task *task)
{
    CONTAINER_OF(task, struct end, reader)->told = true;
}

static void must(enum status status, const struct error *error)
{
    if (status != STATUS_OK)
        fail_msg("%s", error->message);
}

static void connect_ends(struct rig *rig)
{
    static const char *const labels[ENDS] = {"the member", "the server"};
    static const struct connection_keys keys[ENDS] = {{{{1}}, {{2}}}, {{{2}}, {{1}}}};
    struct error error;
    union offer offers[ENDS] = {0};
    int fds[ENDS];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
    for (int i = 0; i < ENDS; i++) {
        struct end *end = &rig->ends[i];
        *end = (struct end){end->loop, .reader.run = tell};
        if (!end->loop)
            must(loop_create(&end->loop, &error), &error);
        struct conn_params params = {
            end->loop, {keep_fault, rig},    labels[i], labels[1 - i], RING,
            CHUNK,     .fabric = rig->fabric};
        must(rig->transport  ? rig->transport->open(&params, fds[i], &end->conn, &offers[i], &error)
             : rig->encrypts ? encrypted_create(&params, fds[i], &keys[i], &end->conn, &error)
                             : tcp_create(&params, fds[i], &end->conn, &error),
             &error);
    }
    for (int i = 0; rig->transport && i < ENDS; i++)
        must(rig->transport->accept(rig->ends[i].conn, &offers[1 - i], &error), &error);
    for (int i = 0; rig->transport && i < ENDS; i++)
        must(rig->transport->finish(rig->ends[i].conn, &error), &error);
    for (int i = 0; i < ENDS; i++)
        rig->ends[i].conn->reader = &rig->ends[i].reader;
}

static int set_up(void **state)
{
    struct rig *rig = *state;
    struct error error;
    rig->fault.status = STATUS_OK;
    rig->deadline = clock_now() + PATIENCE;
    for (int copy = 0; copy < 2; copy++) {
        uint64_t seed = 1;
        rig->sources[copy] = pages_map(SOURCE_BYTES);
        for (size_t i = 0; i < SOURCE_BYTES; i++)
            rig->sources[copy][i] = (char)draw(&seed, 256);
    }
    must(fabric_register(rig->fabric, rig->sources[0], SOURCE_BYTES, &error), &error);
    connect_ends(rig);
    return 0;
}

static void close_end(struct end *end)
{
    if (end->conn)
        end->conn->ops->destroy(end->conn);
    loop_destroy(end->loop);
    *end = (struct end){0};
}

static int tear_down(void **state)
{
    struct rig *rig = *state;
    fabric_withdraw(rig->fabric, rig->sources[0]);
    for (int i = 0; i < ENDS; i++) {
        close_end(&rig->ends[i]);
        pages_unmap(rig->sources[i], SOURCE_BYTES);
    }
    return 0;
}

static void step(struct rig *rig)
{
    assert_true(clock_now() < rig->deadline);
    for (int i = 0; i < ENDS; i++) {
        if (rig->ends[i].loop)
            loop_step(rig->ends[i].loop);
    }
}

static void await_fault(struct rig *rig, const char *words)
{
    while (rig->fault.status == STATUS_OK)
        step(rig);
    assert_int_equal(rig->fault.status, STATUS_PEER);
    if (!strstr(rig->fault.message, words))
        fail_msg("'%s' lacks '%s'", rig->fault.message, words);
}

/* A frame's position decides all else about it. */
static struct frame frame_at(uint64_t position)
{
    static const uint32_t limits[] = {1, 300, CHUNK + 1, CHUNK + 1};
    uint64_t seed = position;
    uint32_t limit = limits[draw(&seed, COUNT_OF(limits))];
    struct frame frame = {.type = FRAME_CHUNK, .position = position};
    frame.bytes = position % 50 == 0 ? CHUNK : draw(&seed, limit);
    frame.flags = draw(&seed, 8) ? FRAME_HAS_PAYLOAD : 0;
    frame.offset = draw(&seed, SOURCE_BYTES - CHUNK);
    return frame;
}

static void send_at(struct rig *rig, int from, uint64_t position)
{
    struct frame frame = frame_at(position);
    struct conn *conn = rig->ends[from].conn;
    conn->ops->send(conn, &frame, rig->sources[position / 3 % 2] + frame.offset);
}

static void check_payload(const struct rig *rig, uint64_t position, const void *payload)
{
    struct frame frame = frame_at(position);
    assert_int_equal((uintptr_t)payload % FRAME_ALIGNMENT, 0);
    assert_true(memcmp(payload, rig->sources[1] + frame.offset, frame_payload_bytes(&frame)) == 0);
}

/* The payload of the frame at `position`, or NULL if it has yet to arrive. */
static const void *take_at(struct rig *rig, int to, uint64_t position)
{
    struct conn *conn = rig->ends[to].conn;
    struct frame expected = frame_at(position);
    const void *payload = NULL;
    const struct frame *frame = conn->ops->peek(conn, &payload);
    if (!frame)
        return NULL;
    assert_memory_equal(frame, &expected, sizeof expected);
    check_payload(rig, position, payload);
    conn->ops->consume(conn);
    return payload;
}

static uint64_t span_between(uint64_t first, uint64_t end)
{
    uint64_t span = 0;
    for (; first < end; first++)
        span += frame_span(frame_at(first).bytes);
    return span;
}

/* The member keeps its window full, as a lane does, and the server answers each chunk. */
static void test_frames_arrive_whole_and_in_order_and_results_stay_for_a_window(void **state)
{
    struct rig *rig = *state;
    const void *results[ECHOES];
    uint64_t sent = 0, served = 0, answered = 0, retained = 0;
    while (answered < ECHOES) {
        for (; sent < ECHOES && span_between(answered, sent + 1) <= RING; sent++)
            send_at(rig, MEMBER, sent);
        step(rig);
        must(rig->fault.status, &rig->fault);
        for (; take_at(rig, SERVER, served); served++)
            send_at(rig, SERVER, served);
        while (span_between(retained, served) > RING)
            retained++;
        for (uint64_t position = retained; position < answered; position++)
            check_payload(rig, position, results[position]);
        while (answered < ECHOES && (results[answered] = take_at(rig, MEMBER, answered)))
            answered++;
    }
}

/* A flood's connections end like this, while their loops go on. */
static void
test_a_connection_that_ends_with_frames_unread_leaves_its_neighbour_working(void **state)
{
    struct rig *rig = *state;
    struct rig brief = *rig;
    connect_ends(&brief);
    for (uint64_t position = 1; position <= 4; position++) {
        send_at(&brief, MEMBER, position);
        send_at(rig, MEMBER, position);
    }
    for (double until = clock_now() + 0.2; clock_now() < until;)
        loop_step(rig->ends[MEMBER].loop);
    for (int i = 0; i < ENDS; i++)
        brief.ends[i].conn->ops->destroy(brief.ends[i].conn);
    for (uint64_t position = 1; position <= 4; step(rig))
        position += take_at(rig, SERVER, position) != NULL;
    must(rig->fault.status, &rig->fault);
}

/* Only verbs can do this. The chunks are many, so that two writes for each fill its send slots. */
static void test_results_land_in_exposed_memory_and_nowhere_else(void **state)
{
    struct rig *rig = *state;
    struct conn *member = rig->ends[MEMBER].conn, *server = rig->ends[SERVER].conn;
    if (rig->transport != &verbs_transport) {
        assert_true(!member->ops->locate ||
                    !member->ops->locate(member, rig->sources[0], 1 << 15, false));
        return;
    }
    struct error error;
    char *output = pages_map(SOURCE_BYTES);
    must(fabric_expose(rig->fabric, output, SOURCE_BYTES, &error), &error);
    assert_int_equal(member->ops->locate(member, rig->sources[0], CHUNK, false), 0);
    assert_int_equal(member->ops->locate(member, output + SOURCE_BYTES - 1, 2, false), 0);

    uint64_t filled = 0, open = 0;
    for (uint32_t bytes = 1; filled + bytes < SOURCE_BYTES; filled += bytes++, open++) {
        struct frame chunk = {.type = FRAME_CHUNK, .offset = filled, .bytes = bytes};
        chunk.landing = member->ops->locate(member, output + filled, bytes, false);
        member->ops->send(member, &chunk, NULL);
    }
    for (const void *payload = NULL; open > 0; step(rig)) {
        must(rig->fault.status, &rig->fault);
        for (const struct frame *chunk; (chunk = server->ops->peek(server, &payload));) {
            struct frame result = *chunk;
            result.type = FRAME_RESULT;
            result.flags = FRAME_HAS_PAYLOAD;
            server->ops->consume(server);
            server->ops->send(server, &result, rig->sources[result.bytes % 2] + result.offset);
        }
        for (const struct frame *result; (result = member->ops->peek(member, &payload)); open--) {
            assert_memory_equal(output, rig->sources[0], result->offset + result->bytes);
            member->ops->consume(member);
        }
    }
    assert_int_equal(output[filled], 0);
    fabric_withdraw(rig->fabric, output);
    pages_unmap(output, SOURCE_BYTES);
}

/* More frames than verbs has receives or send slots, with no answer to carry credits back. */
static void test_a_ring_full_of_headers_passes_each_way_at_once(void **state)
{
    struct rig *rig = *state;
    const uint64_t count = RING / sizeof(struct frame);
    uint64_t taken[ENDS] = {0};
    for (uint64_t i = 0; i < ENDS * count; i++) {
        struct conn *conn = rig->ends[i / count].conn;
        conn->ops->send(conn, &(struct frame){.position = i % count}, NULL);
        if (i % 700 == 0)
            step(rig);
    }
    while (taken[MEMBER] < count || taken[SERVER] < count) {
        step(rig);
        must(rig->fault.status, &rig->fault);
        for (int i = 0; i < ENDS; i++) {
            struct conn *conn = rig->ends[i].conn;
            const void *payload = NULL;
            for (const struct frame *frame; (frame = conn->ops->peek(conn, &payload));) {
                assert_int_equal(frame->position, taken[i]++);
                conn->ops->consume(conn);
            }
        }
    }
}

static void test_a_reader_is_told_of_a_frame_after_a_quiet_spell(void **state)
{
    struct rig *rig = *state;
    for (uint64_t position = 0; position < 5; position++) {
        for (int i = 0; i < 3; i++) {
            usleep(2000);
            step(rig);
        }
        rig->ends[SERVER].told = false;
        send_at(rig, MEMBER, position);
        while (!rig->ends[SERVER].told)
            step(rig);
        assert_non_null(take_at(rig, SERVER, position));
    }
    assert_false(rig->ends[MEMBER].told);
}

static void test_an_idle_end_names_a_peer_that_has_gone(void **state)
{
    struct rig *rig = *state;
    close_end(&rig->ends[SERVER]);
    await_fault(rig, "the member saw its connection to the server close");
}

static void test_overrunning_the_window_is_a_fault(void **state)
{
    struct rig *rig = *state;
    for (uint64_t position = 0; span_between(0, position) < 3 * RING; position++)
        send_at(rig, MEMBER, position);
    await_fault(rig, "overrun the window");
}

static void test_a_frame_larger_than_a_chunk_is_a_fault(void **state)
{
    struct rig *rig = *state;
    struct conn *conn = rig->ends[MEMBER].conn;
    conn->ops->send(conn, &(struct frame){.flags = FRAME_HAS_PAYLOAD, .bytes = CHUNK + 1},
                    rig->sources[0]);
    await_fault(rig, "oversized frame");
}

static enum status choose_transport(struct rig *rig, const char *name, struct error *error)
{
    if (strcmp(name, "shm") == 0)
        rig->transport = &shm_transport;
    rig->encrypts = strcmp(name, "encrypted") == 0;
    if (rig->transport || rig->encrypts || strcmp(name, "tcp") == 0)
        return STATUS_OK;
    if (strcmp(name, "verbs") != 0)
        return FAIL(error, STATUS_ARGUMENT, "usage: conformance tcp|encrypted|shm|verbs");
    rig->transport = &verbs_transport;
    TRY(settings_read(&rig->settings, ROLE_WORKER, environ, error));
    TRY(loop_create(&rig->events, error));
    struct reporter owner = {rig->events, {keep_fault, rig}, "the suite"};
    return fabric_open(&rig->settings, "", owner, &rig->fabric, error);
}

int main(int argc, char **argv)
{
    static struct rig rig;
    struct error error;
#define CASE(test) cmocka_unit_test_prestate_setup_teardown(test, set_up, tear_down, &rig)
    const struct CMUnitTest tests[] = {
        CASE(test_frames_arrive_whole_and_in_order_and_results_stay_for_a_window),
        CASE(test_results_land_in_exposed_memory_and_nowhere_else),
        CASE(test_a_connection_that_ends_with_frames_unread_leaves_its_neighbour_working),
        CASE(test_a_ring_full_of_headers_passes_each_way_at_once),
        CASE(test_a_reader_is_told_of_a_frame_after_a_quiet_spell),
        CASE(test_an_idle_end_names_a_peer_that_has_gone),
        CASE(test_overrunning_the_window_is_a_fault),
        CASE(test_a_frame_larger_than_a_chunk_is_a_fault),
    };
    int failures = 1;
    if (choose_transport(&rig, argc == 2 ? argv[1] : "", &error) == STATUS_OK)
        failures = cmocka_run_group_tests(tests, NULL, NULL);
    else
        log_error("%s", error.message);
    fabric_close(rig.fabric);
    loop_destroy(rig.events);
    return failures;
}
