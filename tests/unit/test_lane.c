/* Real lanes, engines and sockets, with every node's loop stepped by hand on one thread. */
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/net/transport/tcp.h"
#include "common/sum/sum.h"
#include "server/engine.h"
#include "unit.h"
#include "worker/lib/lane/lane.h"

enum {
    MEMBERS = 3,
    SERVERS = 3,
    NODES = MEMBERS + SERVERS,
    CHUNK = 1024,
    WINDOW = 16 * (CHUNK + sizeof(struct frame)),
    CHUNKS = 600,
    COUNT = CHUNKS * CHUNK / sizeof(int32_t),
    SEGMENTS = 40,
};

struct node_rig {
    struct roster roster;
    struct loop *loop;
    struct conn *conns[SERVERS];
    int fds[SERVERS];
    struct fault_sink faults;
    struct engine *engine;
    struct lane *lane;
    struct segment segments[SEGMENTS];
    int32_t values[COUNT];
    uint32_t done;
};

struct rig {
    struct reducer reducers[SERVERS];
    struct node places[NODES];
    struct node_rig nodes[NODES];
    struct error fault;
};

static void keep_fault(void *owner, const struct error *error)
{
    struct rig *rig = owner;
    if (rig->fault.status == STATUS_OK)
        rig->fault = *error;
}

static void open_node(struct rig *rig, uint32_t self)
{
    struct node_rig *node = &rig->nodes[self];
    struct error error;
    node->roster = (struct roster){
        .machine_count = MEMBERS,
        .local_size = 1,
        .least_relay_rate = MEMBERS,
        .geometry = {.window_bytes = WINDOW, .chunk_bytes = CHUNK, .lanes_per_order = 1},
        .window_bytes = WINDOW,
        .nodes = rig->places,
        .self = self,
        .reducers = rig->reducers,
    };
    assert_int_equal(loop_create(&node->loop, &error), 0);
    node->faults = (struct fault_sink){keep_fault, rig};
    struct lane_params params = {&node->roster, 0, node->loop, .faults = node->faults};
    if (self < MEMBERS)
        assert_int_equal(lane_create(&params, &node->lane, &error), 0);
}

static void open_end(struct node_rig *node, uint32_t slot, uint32_t reducer, int fd)
{
    static const char *const labels[] = {"peer 0", "peer 1", "peer 2"};
    struct conn_params params = {
        .loop = node->loop,
        .faults = node->faults,
        .self = "self",
        .peer = labels[slot],
        .ring_bytes = roster_ring_bytes(&node->roster, 0, reducer),
        .chunk_bytes = CHUNK,
    };
    struct error error;
    node->fds[slot] = fd;
    assert_int_equal(tcp_create(&params, fd, &node->conns[slot], &error), 0);
}

/* With the first `count` servers, whose weights are 1, 2 and 3. */
static void begin_epoch(struct rig *rig, uint32_t count)
{
    struct error error;
    for (struct node_rig *node = rig->nodes; node < rig->nodes + NODES; node++) {
        node->roster.epoch++;
        node->roster.reducer_count = count;
        node->roster.total_weight = count * (count + 1) / 2;
    }
    for (uint32_t i = 0; i < MEMBERS * count; i++) {
        int fds[2];
        assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
        /* So small that frames are cut in the middle. */
        setsockopt(fds[i % 2], SOL_SOCKET, SO_SNDBUF, &(int){1}, sizeof(int));
        open_end(&rig->nodes[i / count], i % count, i % count, fds[0]);
        open_end(&rig->nodes[MEMBERS + i % count], i / count, i % count, fds[1]);
    }
    for (struct node_rig *node = rig->nodes; node < rig->nodes + MEMBERS; node++)
        assert_int_equal(lane_connect(node->lane, &node->roster, node->conns, 0, &error), 0);
    for (uint32_t i = 0; i < count; i++) {
        struct node_rig *node = &rig->nodes[MEMBERS + i];
        struct engine_params params = {node->loop,
                                       node->conns,
                                       MEMBERS,
                                       .epoch = node->roster.epoch,
                                       .ring_bytes = roster_ring_bytes(&node->roster, 0, i),
                                       .chunk_bytes = CHUNK,
                                       .faults = node->faults};
        assert_int_equal(engine_create(&params, &node->engine, &error), 0);
    }
}

/* Whatever is on its way is lost. */
static void end_epoch(struct rig *rig)
{
    for (struct node_rig *node = rig->nodes; node < rig->nodes + NODES; node++) {
        if (node->lane)
            lane_disconnect(node->lane);
        engine_destroy(node->engine);
        node->engine = NULL;
        for (int i = 0; i < SERVERS && node->conns[i]; i++)
            node->conns[i]->ops->destroy(node->conns[i]);
        memset(node->conns, 0, sizeof node->conns);
    }
}

static int set_up(void **state)
{
    struct rig *rig = *state = test_calloc(1, sizeof *rig);
    for (uint32_t i = 0; i < SERVERS; i++) {
        rig->reducers[i] = (struct reducer){MEMBERS + i, i + 1};
        rig->places[MEMBERS + i] = (struct node){.rate = 1, .chunk_bytes = CHUNK};
    }
    for (uint32_t i = 0; i < NODES; i++)
        open_node(rig, i);
    begin_epoch(rig, SERVERS);
    return 0;
}

static int tear_down(void **state)
{
    struct rig *rig = *state;
    end_epoch(rig);
    for (struct node_rig *node = rig->nodes; node < rig->nodes + NODES; node++) {
        lane_destroy(node->lane);
        loop_destroy(node->loop);
    }
    test_free(rig);
    return 0;
}

static void mark_done(struct segment *segment)
{
    ((struct node_rig *)segment->owner)->done++;
}

/* Element i is i + 1 on every member. */
static void append(struct node_rig *node, uint64_t count)
{
    for (uint64_t i = 0; i < count; i++)
        node->values[i] = (int32_t)i + 1;
    node->segments[0] = (struct segment){
        .description = {.count = count, .collective = COLLECTIVE_ALLREDUCE, .dtype = DTYPE_I32},
        .count = count,
        .dtype = DTYPE_I32,
        .divisor = 1,
        .source = EVERYONE,
        .target = EVERYONE,
        .input = (char *)node->values,
        .output = (char *)node->values,
        .done = mark_done,
        .owner = node,
    };
    lane_append(node->lane, node->segments);
}

static bool has_result(const struct node_rig *node, uint64_t position)
{
    uint64_t first = position * CHUNK / sizeof(int32_t);
    return node->values[first] == MEMBERS * ((int32_t)first + 1);
}

static void run_without(struct rig *rig, int stalled)
{
    for (int i = 0; i < 1000 * NODES; i++) {
        if (i % NODES != stalled)
            loop_step(rig->nodes[i % NODES].loop);
    }
}

/* A lane agrees on its start when it is first used, and then in every epoch. */
static void start_lanes(struct rig *rig)
{
    for (int i = 0; i < MEMBERS; i++)
        append(&rig->nodes[i], 0);
    run_without(rig, -1);
    end_epoch(rig);
    begin_epoch(rig, SERVERS);
    run_without(rig, -1);
    for (int i = 0; i < MEMBERS; i++)
        rig->nodes[i].done = 0;
}

static void test_one_window_covers_all_servers(void **state)
{
    struct rig *rig = *state;
    start_lanes(rig);
    for (int i = 0; i < MEMBERS; i++)
        append(&rig->nodes[i], COUNT);
    run_without(rig, MEMBERS); /* the first chunk goes there */
    for (uint64_t position = WINDOW / frame_span(CHUNK); position < CHUNKS; position++)
        assert_false(has_result(&rig->nodes[0], position));
    assert_true(has_result(&rig->nodes[0], WINDOW / frame_span(CHUNK) - 1));

    run_without(rig, -1);
    assert_true(rig->nodes[0].done && rig->nodes[1].done);
    for (uint64_t i = 0; i < COUNT; i++)
        assert_int_equal(rig->nodes[1].values[i], MEMBERS * (i + 1));
}

/* The test answers member 0 in the servers' place. It keeps the headers by their positions. */
static void answer_all(struct rig *rig, uint64_t dealt[SERVERS], struct frame chunks[CHUNKS])
{
    static const char zeros[CHUNK];
    start_lanes(rig);
    append(&rig->nodes[0], COUNT);
    for (int i = 0; !rig->nodes[0].done; i = (i + 1) % SERVERS) {
        struct node_rig *server = &rig->nodes[MEMBERS + i];
        struct conn *conn = server->conns[0];
        const void *payload = NULL;
        loop_step(rig->nodes[0].loop);
        loop_step(server->loop);
        for (const struct frame *frame; (frame = conn->ops->peek(conn, &payload)); dealt[i]++) {
            struct frame result = chunks[frame->offset * sizeof(int32_t) / CHUNK] = *frame;
            result.type = FRAME_RESULT;
            conn->ops->consume(conn);
            conn->ops->send(conn, &result, zeros);
        }
        assert_int_equal(rig->fault.status, STATUS_OK);
    }
}

static void test_each_server_is_dealt_its_exact_share(void **state)
{
    struct rig *rig = *state;
    uint64_t dealt[SERVERS] = {0};
    answer_all(rig, dealt, (struct frame[CHUNKS]){0});
    for (int i = 0; i < SERVERS; i++)
        assert_int_equal(dealt[i], CHUNKS * rig->reducers[i].weight / 6);
}

/* Those may travel beside the last chunk, so another member could finish with what a failed one had
 * since written into its tensor. */
static void test_the_chunks_of_an_operations_last_window_are_not_lent(void **state)
{
    struct frame chunks[CHUNKS] = {0};
    answer_all(*state, (uint64_t[SERVERS]){0}, chunks);
    for (uint64_t i = 0; i < CHUNKS; i++)
        assert_int_equal(!(chunks[i].flags & FRAME_MAY_LEND), (CHUNKS - 1 - i) * CHUNK < WINDOW);
}

static int32_t contribution(uint32_t member, uint64_t index)
{
    return (int32_t)((index + 1) << 2 * member);
}

static void contribute(void *values, const struct segment *segment, uint32_t member)
{
    for (uint64_t i = 0; i < segment->count; i++) {
        int32_t whole = contribution(member, segment->offset + i);
        float real = (float)whole;
        memcpy((int32_t *)values + i, segment->dtype == DTYPE_F32 ? (void *)&real : &whole, 4);
    }
}

static void expect_exact(int32_t *expected, const struct segment *segment)
{
    for (uint64_t i = 0; i < segment->count; i++) {
        expected[i] = 0;
        for (uint32_t member = 0; member < MEMBERS; member++)
            expected[i] +=
                party_includes(segment->source, member) * contribution(member, segment->offset + i);
    }
}

/* What the whole segment would give as one chunk. */
static void expect_coded(int32_t *expected, const struct segment *segment)
{
    static int32_t coded[MEMBERS][COUNT / SEGMENTS];
    const struct frame frame = {.key = segment->key};
    const void *plain = expected, *copies[MEMBERS];
    struct sum_task task = {.inputs = &plain,
                            .input_count = 1,
                            .count = segment->count,
                            .output_wire = segment->description.wire,
                            .offset = segment->offset};
    for (uint32_t member = 0; member < MEMBERS; member++) {
        contribute(expected, segment, member);
        copies[member] = task.output = coded[member];
        task.seed = frame_seed(&frame, member);
        sum_run(&task);
    }
    task.inputs = copies;
    task.input_count = MEMBERS;
    task.input_wire = task.output_wire;
    task.output = coded[0];
    task.seed = frame_seed(&frame, EVERYONE);
    sum_run(&task);
    sum_run(&(struct sum_task){expected, copies, 1, segment->count, .input_wire = task.input_wire});
}

/* As a caller would, it uses the tensor for something else as soon as it has it back. */
static void check_and_spoil(struct segment *segment)
{
    struct node_rig *node = segment->owner;
    int32_t expected[COUNT / SEGMENTS];
    (segment->dtype == DTYPE_F32 ? expect_coded : expect_exact)(expected, segment);
    if (party_includes(segment->target, node->roster.self))
        assert_true(memcmp(segment->output, expected, segment->count * sizeof *expected) == 0);
    memset(segment->output, 0xff, segment->count * sizeof *expected);
    assert_ptr_equal(segment, &node->segments[node->done++]);
}

static uint16_t draw_party(uint64_t *seed)
{
    return draw(seed, 2) ? EVERYONE : (uint16_t)draw(seed, MEMBERS);
}

static void append_random(struct node_rig *node, uint32_t number, uint64_t seed)
{
    seed = seed * SEGMENTS + number;
    struct segment *segment = &node->segments[number];
    *segment =
        (struct segment){.dtype = DTYPE_I32, .divisor = 1, .done = check_and_spoil, .owner = node};
    segment->offset = (uint64_t)number * (COUNT / SEGMENTS);
    segment->count = draw(&seed, draw(&seed, 3) ? COUNT / SEGMENTS : 3);
    segment->source = draw_party(&seed);
    segment->target = draw_party(&seed);
    segment->input = segment->output = (char *)&node->values[segment->offset];
    if (segment->source == EVERYONE && draw(&seed, 2)) {
        segment->dtype = DTYPE_F32;
        segment->description.wire = draw(&seed, 2) ? WIRE_INT8 : WIRE_BF16;
        segment->key = number;
    }
    contribute(segment->output, segment, node->roster.self);
    lane_append(node->lane, segment);
}

/* Nodes run in bursts, so that some have answers that others lack when an epoch ends. */
static void run_through_epochs(struct rig *rig, uint64_t seed)
{
    const uint64_t workload = seed;
    uint32_t appended[MEMBERS] = {0}, done = 0;
    for (int turn = 0; done < MEMBERS * SEGMENTS; turn++) {
        struct node_rig *node = &rig->nodes[draw(&seed, NODES)];
        uint32_t self = node->roster.self;
        if (node->lane && appended[self] < SEGMENTS && draw(&seed, 2))
            append_random(node, appended[self]++, workload);
        done -= node->done;
        for (uint32_t steps = draw(&seed, 4); steps > 0; steps--)
            loop_step(node->loop);
        done += node->done;
        if (rig->fault.status != STATUS_OK || turn > 1000000)
            fail_msg("seed %d: %s", (int)workload,
                     rig->fault.status ? rig->fault.message : "stuck");
        if (draw(&seed, 40) == 0) {
            end_epoch(rig);
            rig->places[MEMBERS + draw(&seed, SERVERS)].chunk_bytes = CHUNK >> draw(&seed, 4);
            begin_epoch(rig, 1 + draw(&seed, SERVERS));
        }
    }
}

static void test_every_answer_is_right_however_often_servers_and_chunks_change(void **state)
{
    for (uint64_t seed = 1; seed <= 40; seed++) {
        set_up(state);
        run_through_epochs(*state, seed);
        assert_true(((struct rig *)*state)->nodes[0].roster.epoch > 2);
        tear_down(state);
    }
}

static void test_members_that_disagree_get_no_result(void **state)
{
    struct rig *rig = *state;
    append(&rig->nodes[0], COUNT);
    append(&rig->nodes[1], COUNT - 1);
    append(&rig->nodes[2], COUNT);
    run_without(rig, -1);
    assert_int_equal(rig->fault.status, STATUS_MISMATCH);
    for (uint64_t position = 0; position < CHUNKS; position++)
        assert_false(has_result(&rig->nodes[0], position));
}

static void inject(struct rig *rig, struct frame frame, const char *expected)
{
    assert_int_equal(write(rig->nodes[1].fds[0], &frame, sizeof frame), sizeof frame);
    append(&rig->nodes[0], 0);
    append(&rig->nodes[2], 0);
    run_without(rig, -1);
    assert_false(rig->nodes[0].done);
    assert_non_null(strstr(rig->fault.message, expected));
}

static void test_frame_of_another_epoch_is_refused(void **state)
{
    struct frame stale = {FRAME_CHUNK, FRAME_HAS_PAYLOAD, .epoch = 0, .divisor = 1,
                          .source = EVERYONE};
    inject(*state, stale, "peer 1 sent a malformed frame");
}

static void test_oversized_frame_is_refused_before_its_payload(void **state)
{
    inject(*state, (struct frame){FRAME_CHUNK, FRAME_HAS_PAYLOAD, .bytes = CHUNK + 1}, "oversized");
}

int main(void)
{
#define RIGGED(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)
    const struct CMUnitTest tests[] = {
        RIGGED(test_one_window_covers_all_servers),
        RIGGED(test_each_server_is_dealt_its_exact_share),
        RIGGED(test_the_chunks_of_an_operations_last_window_are_not_lent),
        cmocka_unit_test(test_every_answer_is_right_however_often_servers_and_chunks_change),
        RIGGED(test_members_that_disagree_get_no_result),
        RIGGED(test_frame_of_another_epoch_is_refused),
        RIGGED(test_oversized_frame_is_refused_before_its_payload),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
