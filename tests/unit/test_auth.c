/* Callers that know everything about a job but its secret, on real sockets. */
#include <poll.h>
#include <semaphore.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>
#include <zmq.h>

#include "common/auth/greeting.h"
#include "common/base/clock.h"
#include "common/net/connector.h"
#include "common/net/socket.h"
#include "scheduler/port/listener.h"
#include "tests/unit/unit.h"

#define LOOPBACK "127.0.0.1"

enum {
    MEMBER,
    SERVER,
    PATIENCE_MS = 60000,
};

static const struct hello members_hello = {HELLO_MAGIC, PROTOCOL_VERSION, .job = 7,
                                           .epoch = 1,  .from = MEMBER,   .to = SERVER};

static struct keys keys_of(const char *text)
{
    struct secret secret;
    struct keys keys;
    struct error error;
    assert_true(secret_parse(text, strlen(text), &secret));
    assert_int_equal(keys_derive(&secret, &keys, &error), STATUS_OK);
    return keys;
}

/* One end of a connection, made by a connector on a loop of its own. The test plays the other. */
struct end {
    struct settings settings;
    struct node nodes[2];
    struct roster roster;
    struct connector_params params;
    struct connector *connector;
    int servers_listener;
    sem_t outcomes;
    struct conn *conn;
    struct error error;
};

static void note_made(const struct route *route, struct conn *conn)
{
    struct end *end = route->owner;
    end->conn = conn;
    sem_post(&end->outcomes);
}

static void note_failed(const struct route *route, struct error *error)
{
    struct end *end = route->owner;
    end->error = *error;
    sem_post(&end->outcomes);
}

static bool admit(void *owner, const struct hello *hello, struct route *route)
{
    struct end *end = owner;
    (void)hello;
    *route = (struct route){
        .peer = end->nodes[!end->roster.self],
        .patience = PATIENCE_MS / 1e3,
        .params = {end->params.loop, .ring_bytes = KIB, .chunk_bytes = KIB},
        .made = note_made,
        .failed = note_failed,
        .owner = end,
    };
    return true;
}

static void start_end(struct end *end, uint32_t self)
{
    *end = (struct end){
        .settings = {.timeout = PATIENCE_MS / 1e3, .secret = {5, "right"}},
        .nodes = {{"the member", LOOPBACK, .index = MEMBER},
                  {"the server", LOOPBACK, .index = SERVER}},
        .roster = {.job = 7,
                   .epoch = 1,
                   .machine_count = 1,
                   .local_size = 1,
                   .self = self,
                   .node_count = 2,
                   .nodes = end->nodes},
        .params = {NULL, &end->settings, keys_of("right").data, .admit = admit, .owner = end},
    };
    struct route route;
    struct error *error = &end->error;
    sem_init(&end->outcomes, 0, 0);
    assert_int_equal(loop_create(&end->params.loop, error), 0);
    assert_int_equal(
        connector_open(&end->params, LOOPBACK, &end->nodes[self].port, &end->connector, error), 0);
    assert_int_equal(connector_begin_epoch(end->connector, &end->roster, 0, error), 0);
    if (self == MEMBER) {
        assert_int_equal(
            socket_listen(LOOPBACK, &end->nodes[SERVER].port, &end->servers_listener, error), 0);
        admit(end, NULL, &route);
        assert_int_equal(connector_dial(end->connector, &route, error), 0);
    }
    assert_int_equal(loop_start(end->params.loop, error), 0);
}

static void finish_end(struct end *end)
{
    sem_wait(&end->outcomes);
    loop_stop(end->params.loop);
    connector_close(end->connector);
}

static void await(int fd, short events)
{
    assert_int_equal(poll(&(struct pollfd){fd, events, 0}, 1, PATIENCE_MS), 1);
}

static enum greeting_news hear(struct greeting *greeting, const struct key *key)
{
    enum greeting_news news;
    do
        await(greeting->fd, POLLIN);
    while ((news = greeting_hear(greeting, key)) == GREETING_WAITS);
    return news;
}

static struct greeting dial(const struct end *server)
{
    struct greeting greeting = {socket_connect(LOOPBACK, server->nodes[SERVER].port),
                                .dialled = true};
    await(greeting.fd, POLLOUT);
    return greeting;
}

static struct greeting swap_hellos(const struct end *server)
{
    struct greeting greeting = dial(server);
    assert_true(greeting_say_hello(&greeting, members_hello));
    assert_int_equal(hear(&greeting, NULL), GREETING_HAS_HELLO);
    return greeting;
}

static void assert_dropped_without_a_word(int fd)
{
    await(fd, POLLIN);
    assert_true(recv(fd, &(char){0}, 1, 0) <= 0);
    close(fd);
}

static void assert_member_still_gets_in(struct end *server)
{
    struct greeting member = swap_hellos(server);
    assert_true(greeting_prove(&member, &server->params.key));
    assert_int_equal(hear(&member, &server->params.key), GREETING_IS_DONE);
    finish_end(server);
    assert_int_equal(server->error.status, STATUS_OK);

    const void *payload = NULL;
    struct conn *conn = server->conn;
    assert_int_equal(send(member.fd, &(struct frame){.key = 77}, sizeof(struct frame), 0),
                     sizeof(struct frame));
    assert_int_equal(loop_start(server->params.loop, &server->error), 0);
    for (const struct frame *frame = NULL; !frame;) {
        loop_lock(server->params.loop);
        frame = conn->ops->peek(conn, &payload);
        assert_true(!frame || frame->key == 77);
        loop_unlock(server->params.loop);
    }
    loop_stop(server->params.loop);
    conn->ops->destroy(conn);
    loop_destroy(server->params.loop);
}

static void test_a_caller_with_a_wrong_key_or_none_learns_nothing(void **state)
{
    (void)state;
    struct end server;
    struct keys wrong[2] = {keys_of("wrong")};
    assert_int_equal(keys_derive(&(struct secret){0}, &wrong[1], &(struct error){0}), STATUS_OK);
    start_end(&server, SERVER);
    for (size_t i = 0; i < COUNT_OF(wrong); i++) {
        struct greeting stranger = swap_hellos(&server);
        assert_true(greeting_prove(&stranger, &wrong[i].data));
        assert_dropped_without_a_word(stranger.fd);
    }
    assert_member_still_gets_in(&server);
}

static void test_a_greeting_that_was_overheard_cannot_be_used_again(void **state)
{
    (void)state;
    struct end server;
    start_end(&server, SERVER);
    struct greeting overheard = swap_hellos(&server);
    struct greeting copy = dial(&server);
    assert_int_equal(send(copy.fd, &overheard.own, sizeof overheard.own, 0), sizeof overheard.own);
    assert_int_equal(hear(&copy, NULL), GREETING_HAS_HELLO);
    overheard.fd = copy.fd;
    assert_true(greeting_prove(&overheard, &server.params.key));
    assert_dropped_without_a_word(copy.fd);
    assert_member_still_gets_in(&server);
}

static void test_callers_that_stop_half_way_give_up_their_places(void **state)
{
    (void)state;
    struct end server;
    start_end(&server, SERVER);
    int first = swap_hellos(&server).fd;
    for (int i = 0; i < MAX_DATA_STRANGERS + 1; i++)
        swap_hellos(&server);
    assert_dropped_without_a_word(first);
    assert_member_still_gets_in(&server);
}

static void test_a_listener_that_repeats_the_callers_proof_is_named(void **state)
{
    (void)state;
    struct end member;
    start_end(&member, MEMBER);
    await(member.servers_listener, POLLIN);
    struct greeting impostor = {.fd = accept(member.servers_listener, NULL, NULL)};
    struct hello hello = members_hello;
    hello.from = SERVER;
    hello.to = MEMBER;
    assert_int_equal(hear(&impostor, NULL), GREETING_HAS_HELLO);
    assert_true(greeting_say_hello(&impostor, hello));
    struct proof proof;
    assert_int_equal(recv(impostor.fd, &proof, sizeof proof, MSG_WAITALL), sizeof proof);
    assert_int_equal(send(impostor.fd, &proof, sizeof proof, 0), sizeof proof);

    finish_end(&member);
    loop_destroy(member.params.loop);
    assert_int_equal(member.error.status, STATUS_PEER);
    assert_non_null(strstr(member.error.message, "cannot reach the server at 127.0.0.1 port"));
    assert_non_null(strstr(member.error.message, "lacks the job's secret"));
}

/* Behind NAT, only the callee may see that an address is global. */
static void test_a_callee_that_asks_for_encryption_gets_it(void **state)
{
    (void)state;
    struct end member;
    start_end(&member, MEMBER);
    await(member.servers_listener, POLLIN);
    struct greeting server = {.fd = accept4(member.servers_listener, NULL, NULL, SOCK_NONBLOCK)};
    assert_int_equal(hear(&server, NULL), GREETING_HAS_HELLO);
    struct hello hello = server.heard.hello;
    assert_int_equal(hello.flags, 0);
    hello.from = SERVER;
    hello.to = MEMBER;
    hello.flags = HELLO_ENCRYPTS;
    assert_true(greeting_say_hello(&server, hello));
    assert_int_equal(hear(&server, &member.params.key), GREETING_IS_DONE);
    finish_end(&member);
    assert_string_equal(member.conn->route, "encrypted TCP");
    member.conn->ops->destroy(member.conn);
    loop_destroy(member.params.loop);
}

static void test_a_request_for_encryption_cannot_be_removed_on_the_way(void **state)
{
    (void)state;
    struct end server;
    start_end(&server, SERVER);
    struct greeting member = swap_hellos(&server);
    member.own.flags = HELLO_ENCRYPTS;
    assert_true(greeting_prove(&member, &server.params.key));
    assert_dropped_without_a_word(member.fd);
    assert_member_still_gets_in(&server);
}

/* The hellos of a trial or a gauge name no sender. */
static void test_a_caller_is_not_fooled_by_the_echo_of_its_own_greeting(void **state)
{
    (void)state;
    struct keys keys = keys_of("right");
    int fds[2];
    char words[sizeof(struct hello) + sizeof(struct proof)];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
    struct greeting caller = {fds[0], .dialled = true};
    assert_true(greeting_say_hello(&caller, (struct hello){.purpose = PURPOSE_GAUGE}));
    assert_true(write(fds[1], words, (size_t)read(fds[1], words, sizeof words)) > 0);
    assert_int_equal(hear(&caller, &keys.data), GREETING_HAS_HELLO);
    assert_true(greeting_prove(&caller, &keys.data));
    assert_true(write(fds[1], words, (size_t)read(fds[1], words, sizeof words)) > 0);
    assert_int_equal(hear(&caller, &keys.data), GREETING_HAS_FAILED);
    close(fds[0]);
    close(fds[1]);
}

/* How the handshake ends for a caller that knows the scheduler's public key, and has these. */
static int call_with(struct key_pair pair)
{
    struct settings settings = {.machine_count = 2, .scheduler_host = LOOPBACK};
    settings.secret = (struct secret){16, "sixteen letters."};
    char endpoint[ENDPOINT_SIZE];
    struct listener listener;
    struct channel caller = {0};
    struct channel_event event;
    struct error error;
    assert_int_equal(listener_open(&listener, &settings, true, &error), STATUS_OK);
    zmq_getsockopt(listener.channel.socket, ZMQ_LAST_ENDPOINT, endpoint,
                   &(size_t){sizeof endpoint});
    assert_int_equal(channel_open(&caller, ZMQ_DEALER, endpoint, &settings.secret, &error), 0);
    assert_int_equal(
        channel_monitor(&caller, ZMQ_EVENT_HANDSHAKE_SUCCEEDED | HANDSHAKE_FAILURES, &error), 0);
    zmq_setsockopt(caller.socket, ZMQ_CURVE_PUBLICKEY, &pair.public, KEY_BYTES);
    zmq_setsockopt(caller.socket, ZMQ_CURVE_SECRETKEY, &pair.private, KEY_BYTES);
    assert_int_equal(zmq_connect(caller.socket, endpoint), 0);
    while (!channel_next_event(&caller, &event))
        listener_wait(&listener, clock_now() + 0.01);
    channel_close(&caller);
    listener_close(&listener);
    return event.kind;
}

static void test_the_scheduler_checks_the_callers_own_key(void **state)
{
    (void)state;
    assert_int_equal(call_with(keys_of("sixteen letters.").node), ZMQ_EVENT_HANDSHAKE_SUCCEEDED);
    assert_int_equal(call_with(keys_of("wrong").node), ZMQ_EVENT_HANDSHAKE_FAILED_AUTH);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_caller_with_a_wrong_key_or_none_learns_nothing),
        cmocka_unit_test(test_a_greeting_that_was_overheard_cannot_be_used_again),
        cmocka_unit_test(test_callers_that_stop_half_way_give_up_their_places),
        cmocka_unit_test(test_a_listener_that_repeats_the_callers_proof_is_named),
        cmocka_unit_test(test_a_callee_that_asks_for_encryption_gets_it),
        cmocka_unit_test(test_a_request_for_encryption_cannot_be_removed_on_the_way),
        cmocka_unit_test(test_a_caller_is_not_fooled_by_the_echo_of_its_own_greeting),
        cmocka_unit_test(test_the_scheduler_checks_the_callers_own_key),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
