/* Real lanes, engines and sockets, with every node's loop stepped by hand on one thread. */
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/net/transport/tcp.h"
#include "server/engine.h"
#include "unit.h"
#include "worker/lib/lane/lane.h"

enum {
    MEMBERS = 2,
    SERVERS = 3,
    NODES = MEMBERS + SERVERS,
    CHUNK = 1024,
    WINDOW = 16 * (CHUNK + sizeof(struct frame)),
    CHUNKS = 600,
    COUNT = CHUNKS * CHUNK / sizeof(int32_t),
};

static const struct summer summers[SERVERS] = {{2, 1}, {3, 2}, {4, 3}};

struct node_rig {
    struct roster roster;
    struct conn *conns[SERVERS];
    int fds[SERVERS];
    struct mesh_lane mesh_lane;
    struct mesh mesh;
    struct engines engines;
    struct lane *lane;
    struct segment segment;
    int32_t values[COUNT];
    bool done;
};

struct rig {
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
        .epoch = 1,
        .machine_count = MEMBERS,
        .local_size = 1,
        .geometry = {.window_bytes = WINDOW, .chunk_bytes = CHUNK},
        .self = self,
        .summer_count = SERVERS,
        .summers = (struct summer *)summers,
        .total_weight = 6,
    };
    assert_int_equal(loop_create(&node->mesh_lane.loop, &error), 0);
    node->mesh = (struct mesh){&node->roster, {keep_fault, rig}, .lanes = &node->mesh_lane};
    if (self < MEMBERS) {
        node->mesh_lane.to_servers = node->conns;
    } else {
        node->mesh_lane.to_members = node->conns;
        node->mesh_lane.summer = self - MEMBERS;
    }
}

static void open_end(struct node_rig *node, uint32_t slot, uint32_t summer, int fd)
{
    static const char *const labels[] = {"peer 0", "peer 1", "peer 2"};
    struct conn_params params = {
        .loop = node->mesh_lane.loop,
        .faults = node->mesh.faults,
        .self = "self",
        .peer = labels[slot],
        .ring_bytes = roster_ring_bytes(&node->roster, 0, summer),
        .chunk_bytes = CHUNK,
    };
    struct error error;
    node->fds[slot] = fd;
    assert_int_equal(tcp_create(&params, fd, &node->conns[slot], &error), 0);
}

static int set_up(void **state)
{
    struct rig *rig = *state = test_calloc(1, sizeof *rig);
    struct error error;
    for (uint32_t i = 0; i < NODES; i++)
        open_node(rig, i);
    for (uint32_t i = 0; i < MEMBERS * SERVERS; i++) {
        int fds[2];
        assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
        /* So small that frames are cut in the middle. */
        setsockopt(fds[i % 2], SOL_SOCKET, SO_SNDBUF, &(int){1}, sizeof(int));
        open_end(&rig->nodes[i / SERVERS], i % SERVERS, i % SERVERS, fds[0]);
        open_end(&rig->nodes[MEMBERS + i % SERVERS], i / SERVERS, i % SERVERS, fds[1]);
    }
    for (struct node_rig *node = rig->nodes; node < rig->nodes + NODES; node++)
        assert_int_equal(node->roster.self < MEMBERS
                             ? lane_create(&node->mesh, 0, &node->lane, &error)
                             : engines_attach(&node->engines, &node->mesh, &error),
                         0);
    return 0;
}

static int tear_down(void **state)
{
    struct rig *rig = *state;
    for (struct node_rig *node = rig->nodes; node < rig->nodes + NODES; node++) {
        lane_destroy(node->lane);
        engines_detach(&node->engines);
        for (int i = 0; i < SERVERS && node->conns[i]; i++)
            node->conns[i]->ops->destroy(node->conns[i]);
        loop_destroy(node->mesh_lane.loop);
    }
    test_free(rig);
    return 0;
}

static void mark_done(struct segment *segment)
{
    ((struct node_rig *)segment->owner)->done = true;
}

/* Element i is i + 1 on both members, so it sums to twice that. */
static void append(struct node_rig *node, uint64_t count)
{
    for (uint64_t i = 0; i < count; i++)
        node->values[i] = (int32_t)i + 1;
    node->segment = (struct segment){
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
    lane_append(node->lane, &node->segment);
}

static bool has_result(const struct node_rig *node, uint64_t position)
{
    uint64_t first = position * CHUNK / sizeof(int32_t);
    return node->values[first] == 2 * ((int32_t)first + 1);
}

static void run_without(struct rig *rig, int stalled)
{
    for (int i = 0; i < 1000 * NODES; i++) {
        if (i % NODES != stalled)
            loop_step(rig->nodes[i % NODES].mesh_lane.loop);
    }
}

static void test_one_window_covers_all_servers(void **state)
{
    struct rig *rig = *state;
    append(&rig->nodes[0], COUNT);
    append(&rig->nodes[1], COUNT);
    run_without(rig, MEMBERS); /* the first chunk goes there */
    for (uint64_t position = WINDOW / frame_span(CHUNK); position < CHUNKS; position++)
        assert_false(has_result(&rig->nodes[0], position));
    assert_true(has_result(&rig->nodes[0], WINDOW / frame_span(CHUNK) - 1));

    run_without(rig, -1);
    assert_true(rig->nodes[0].done && rig->nodes[1].done);
    for (uint64_t i = 0; i < COUNT; i++)
        assert_int_equal(rig->nodes[1].values[i], 2 * (i + 1));
}

/* The test answers in the servers' place. */
static void test_each_server_is_dealt_its_exact_share(void **state)
{
    struct rig *rig = *state;
    static const char zeros[CHUNK];
    uint64_t dealt[SERVERS] = {0};
    append(&rig->nodes[0], COUNT);
    for (int i = 0; !rig->nodes[0].done; i = (i + 1) % SERVERS) {
        struct node_rig *server = &rig->nodes[MEMBERS + i];
        struct conn *conn = server->conns[0];
        const void *payload = NULL;
        loop_step(rig->nodes[0].mesh_lane.loop);
        loop_step(server->mesh_lane.loop);
        for (const struct frame *frame; (frame = conn->ops->peek(conn, &payload)); dealt[i]++) {
            struct frame result = *frame;
            result.type = FRAME_RESULT;
            conn->ops->consume(conn);
            conn->ops->send(conn, &result, zeros);
        }
        assert_int_equal(rig->fault.status, STATUS_OK);
    }
    for (int i = 0; i < SERVERS; i++)
        assert_int_equal(dealt[i], CHUNKS * summers[i].weight / 6);
}

static void test_result_is_retained_while_another_member_lacks_it(void **state)
{
    struct rig *rig = *state;
    uint64_t seed = 7;
    uint64_t served = 0;
    append(&rig->nodes[0], COUNT);
    append(&rig->nodes[1], COUNT);
    while (!rig->nodes[0].done || !rig->nodes[1].done) {
        loop_step(rig->nodes[draw(&seed, NODES)].mesh_lane.loop);
        assert_int_equal(rig->fault.status, STATUS_OK);
        for (uint64_t i = 0; i < (uint64_t)MEMBERS * CHUNKS; i++) {
            const struct node_rig *holder = &rig->nodes[i % MEMBERS];
            uint64_t position = i / MEMBERS;
            if (!has_result(holder, position) || has_result(&rig->nodes[1 - i % MEMBERS], position))
                continue;
            size_t bytes = 0;
            const void *result = lane_retained(holder->lane, position, &bytes);
            assert_true(result && bytes == CHUNK);
            assert_memory_equal(result, (const char *)holder->values + position * CHUNK, CHUNK);
            served++;
        }
    }
    assert_true(served > CHUNKS);
    assert_null(lane_retained(rig->nodes[0].lane, 0, &(size_t){0}));
}

static void test_members_that_disagree_get_no_result(void **state)
{
    struct rig *rig = *state;
    append(&rig->nodes[0], COUNT);
    append(&rig->nodes[1], COUNT - 1);
    run_without(rig, -1);
    assert_int_equal(rig->fault.status, STATUS_MISMATCH);
    for (uint64_t position = 0; position < CHUNKS; position++)
        assert_false(has_result(&rig->nodes[0], position));
}

static void inject(struct rig *rig, struct frame frame, const char *expected)
{
    assert_int_equal(write(rig->nodes[1].fds[0], &frame, sizeof frame), sizeof frame);
    append(&rig->nodes[0], 0);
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
        RIGGED(test_result_is_retained_while_another_member_lacks_it),
        RIGGED(test_members_that_disagree_get_no_result),
        RIGGED(test_frame_of_another_epoch_is_refused),
        RIGGED(test_oversized_frame_is_refused_before_its_payload),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
