/* What only TCP does, over loopback. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/net/socket.h"
#include "common/net/splicer.h"
#include "common/net/transport/tcp.h"
#include "tests/unit/unit.h"

enum {
    CHUNK = 1 << 20, /* more than the splicer's pipe holds */
    RESULTS = 24,
    PATIENCE = 60,
};

static char source[CHUNK + RESULTS];

static void connect_pair(int fds[2])
{
    struct error error;
    int port = 0, listener = -1;
    assert_int_equal(socket_listen("127.0.0.1", &port, &listener, &error), STATUS_OK);
    fds[0] = socket_connect("127.0.0.1", port);
    assert_int_equal(poll(&(struct pollfd){listener, POLLIN, 0}, 1, 1000 * PATIENCE), 1);
    fds[1] = accept4(listener, NULL, NULL, SOCK_NONBLOCK);
    close(listener);
    for (int i = 0; i < 2; i++)
        socket_tune(fds[i], PATIENCE);
}

static void test_connections_do_not_begin_with_bbr(void **state)
{
    (void)state;
    int fds[2];
    connect_pair(fds);
    for (int i = 0; i < 2; i++) {
        char name[16] = "";
        getsockopt(fds[i], IPPROTO_TCP, TCP_CONGESTION, name, &(socklen_t){sizeof name - 1});
        assert_true(name[0] && !strstr(name, "bbr"));
        close(fds[i]);
    }
}

static void fail_on_fault(void *owner, const struct error *error)
{
    (void)owner;
    fail_msg("%s", error->message);
}

static void do_nothing(struct task *task)
{
    (void)task;
}

static uint32_t size_of_result(uint32_t index)
{
    uint64_t seed = index;
    return index % 3 ? draw(&seed, CHUNK) : 100 * index;
}

/* They overfill the socket, so that both lent and copied payloads are cut short. Returns whether
 * the splicer was refused. */
static bool pass_results(void)
{
    struct error error;
    struct conn_params params = {NULL,   {fail_on_fault, NULL},     "self",
                                 "peer", (uint64_t)RESULTS * CHUNK, .chunk_bytes = CHUNK};
    struct task reader = {.run = do_nothing};
    struct conn *conns[2];
    int fds[2];
    connect_pair(fds);
    setsockopt(fds[0], SOL_SOCKET, SO_SNDBUF, &(int){CHUNK / 8}, sizeof(int));
    assert_int_equal(loop_create(&params.loop, &error), STATUS_OK);
    for (int i = 0; i < 2; i++) {
        assert_int_equal(tcp_create(&params, fds[i], &conns[i], &error), STATUS_OK);
        conns[i]->reader = &reader;
    }
    for (uint32_t i = 0; i < RESULTS; i++) {
        struct frame frame = {FRAME_RESULT, FRAME_HAS_PAYLOAD, .bytes = size_of_result(i)};
        conns[0]->ops->send(conns[0], &frame, source + i);
    }
    double deadline = clock_now() + PATIENCE;
    for (uint32_t i = 0; i < RESULTS; i++) {
        const void *payload = NULL;
        const struct frame *frame;
        for (; !(frame = conns[1]->ops->peek(conns[1], &payload)); loop_step(params.loop))
            assert_true(clock_now() < deadline);
        assert_int_equal(frame->bytes, size_of_result(i));
        assert_true(memcmp(payload, source + i, frame->bytes) == 0);
        conns[1]->ops->consume(conns[1]);
    }
    bool is_refused = loop_splicer(params.loop)->is_refused;
    for (int i = 0; i < 2; i++)
        conns[i]->ops->destroy(conns[i]);
    loop_destroy(params.loop);
    return is_refused;
}

static void test_large_results_arrive_whole_through_a_full_socket(void **state)
{
    (void)state;
    pass_results();
}

enum {
    LANDED = 32 << 10, /* a socket takes it at once */
    INPUT = 0x55,
};

/* A member that awaits two results, each on its input. The test is its server. */
struct member {
    struct loop *loop;
    struct conn *conn;
    int fds[2];
    struct error fault;
    char tensor[2][LANDED], input[LANDED];
    struct frame result;
};

static void keep_fault(void *owner, const struct error *error)
{
    ((struct member *)owner)->fault = *error;
}

static int open_member(void **state)
{
    struct member *member = *state = test_calloc(1, sizeof *member);
    struct error error;
    connect_pair(member->fds);
    assert_int_equal(loop_create(&member->loop, &error), STATUS_OK);
    struct conn_params params = {member->loop, {keep_fault, member}, "self", "peer",
                                 CHUNK,        .chunk_bytes = LANDED};
    assert_int_equal(tcp_create(&params, member->fds[0], &member->conn, &error), STATUS_OK);
    member->result = (struct frame){FRAME_RESULT, FRAME_HAS_PAYLOAD, .bytes = LANDED};
    memset(member->input, INPUT, LANDED);
    for (int i = 0; i < 2; i++) {
        memcpy(member->tensor[i], member->input, LANDED);
        member->result.landing =
            member->conn->ops->locate(member->conn, member->tensor[i], LANDED, true);
    }
    return !member->result.landing;
}

static int close_member(void **state)
{
    struct member *member = *state;
    member->conn->ops->destroy(member->conn);
    loop_destroy(member->loop);
    close(member->fds[1]);
    test_free(member);
    return 0;
}

static int count_waiting(const struct member *member)
{
    int bytes = 0;
    assert_int_equal(ioctl(member->fds[0], FIONREAD, &bytes), 0);
    return bytes;
}

/* Returns when they wait in the member's socket. */
static void serve(const struct member *member, const void *bytes, int count)
{
    int expected = count_waiting(member) + count;
    assert_int_equal(send(member->fds[1], bytes, count, 0), count);
    for (double deadline = clock_now() + PATIENCE; count_waiting(member) < expected;)
        assert_true(clock_now() < deadline);
}

static const struct frame *peek(struct member *member)
{
    const void *payload = NULL;
    loop_step(member->loop);
    return member->conn->ops->peek(member->conn, &payload);
}

static void test_a_result_lands_only_when_it_is_taken(void **state)
{
    struct member *member = *state;
    serve(member, &member->result, sizeof member->result);
    serve(member, source, LANDED);
    loop_step(member->loop);
    assert_int_equal(count_waiting(member), LANDED); /* so it takes no copy */
    assert_memory_equal(member->tensor[0], member->input, LANDED);
    assert_non_null(peek(member));
    member->conn->ops->consume(member->conn);
    assert_memory_equal(member->tensor[0], source, LANDED);

    serve(member, &member->result, sizeof member->result);
    serve(member, source + 1, 100);
    assert_null(peek(member));
    serve(member, source + 101, LANDED - 100);
    assert_non_null(peek(member));
    assert_memory_equal(member->tensor[1], source + 1, LANDED);
}

static void test_a_server_that_dies_halfway_leaves_the_input_intact(void **state)
{
    struct member *member = *state;
    serve(member, &member->result, sizeof member->result);
    serve(member, source, LANDED - 1);
    shutdown(member->fds[1], SHUT_WR);
    for (double deadline = clock_now() + PATIENCE; !member->fault.status;)
        assert_true(!peek(member) && clock_now() < deadline);
    assert_int_equal(member->fault.link_fault.kind, LINK_FAULT_CLOSED);
    assert_memory_equal(member->tensor[0], member->input, LANDED);
}

static void test_a_result_that_came_before_a_reset_lands_whole(void **state)
{
    struct member *member = *state;
    serve(member, &member->result, sizeof member->result);
    serve(member, source, LANDED);
    loop_step(member->loop);
    assert_int_equal(
        connect(member->fds[1], &(struct sockaddr){AF_UNSPEC}, sizeof(struct sockaddr)), 0);
    assert_int_equal(poll(&(struct pollfd){member->fds[0], POLLRDHUP, 0}, 1, 1000 * PATIENCE), 1);
    assert_non_null(peek(member));
    assert_memory_equal(member->tensor[0], source, LANDED);
    assert_int_equal(member->fault.link_fault.kind, LINK_FAULT_CLOSED);
}

static void test_a_result_of_another_size_does_not_land(void **state)
{
    struct member *member = *state;
    member->result.bytes = LANDED / 2;
    serve(member, &member->result, sizeof member->result);
    serve(member, source, LANDED / 2);
    assert_null(peek(member));
    assert_non_null(strstr(member->fault.message, "that nobody asked for"));
    assert_memory_equal(member->tensor[0], member->input, LANDED);
}

/* The filter lasts, so this test comes last. */
static void test_results_are_copied_where_vmsplice_is_forbidden(void **state)
{
    (void)state;
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_vmsplice, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT_OF(rules), rules})) {
        print_message("this kernel has no filters for system calls\n");
        skip();
    }
    assert_true(pass_results());
}

int main(void)
{
    uint64_t seed = 1;
    for (size_t i = 0; i < sizeof source; i++)
        source[i] = (char)draw(&seed, 256);
#define LANDING(test) cmocka_unit_test_setup_teardown(test, open_member, close_member)
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_connections_do_not_begin_with_bbr),
        cmocka_unit_test(test_large_results_arrive_whole_through_a_full_socket),
        LANDING(test_a_result_lands_only_when_it_is_taken),
        LANDING(test_a_server_that_dies_halfway_leaves_the_input_intact),
        LANDING(test_a_result_that_came_before_a_reset_lands_whole),
        LANDING(test_a_result_of_another_size_does_not_land),
        cmocka_unit_test(test_results_are_copied_where_vmsplice_is_forbidden),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
