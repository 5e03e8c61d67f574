/* What only TCP does, over loopback. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>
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
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_connections_do_not_begin_with_bbr),
        cmocka_unit_test(test_large_results_arrive_whole_through_a_full_socket),
        cmocka_unit_test(test_results_are_copied_where_vmsplice_is_forbidden),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
