/* What only the encrypted transport does. The test is the path between two ends. */
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/auth/greeting.h"
#include "common/net/encryption.h"
#include "common/net/transport/encrypted.h"
#include "tests/unit/unit.h"

enum {
    PAYLOAD = 100,
    RECORDS = sizeof(struct header_record) + PAYLOAD,
};

static const struct connection_keys dialler_keys = {{{1}}, {{2}}}, callee_keys = {{{2}}, {{1}}};
static const char zeros[PAYLOAD];

struct end {
    struct loop *loop;
    struct conn *conn;
    int path;
    struct error fault;
};

static void keep_fault(void *owner, const struct error *error)
{
    ((struct end *)owner)->fault = *error;
}

static void open_sized_end(struct end *end, const struct connection_keys *keys, uint64_t ring_bytes,
                           uint64_t chunk_bytes)
{
    int fds[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
    *end = (struct end){.path = fds[1]};
    assert_int_equal(loop_create(&end->loop, &end->fault), STATUS_OK);
    struct conn_params params = {end->loop, {keep_fault, end}, "self",
                                 "peer",    ring_bytes,        .chunk_bytes = chunk_bytes};
    assert_int_equal(encrypted_create(&params, fds[0], keys, &end->conn, &end->fault), STATUS_OK);
}

static void open_end(struct end *end, const struct connection_keys *keys)
{
    open_sized_end(end, keys, KIB, KIB);
}

static void close_end(struct end *end)
{
    end->conn->ops->destroy(end->conn);
    loop_destroy(end->loop);
    close(end->path);
}

/* Sends what `end` has queued, and returns it in `frames`. */
static void overhear_frames(struct end *end, void *frames, size_t count)
{
    loop_step(end->loop);
    assert_int_equal(read(end->path, frames, count * RECORDS), count * RECORDS);
}

static void deliver(struct end *end, const void *frames, size_t count)
{
    assert_int_equal(write(end->path, frames, count * RECORDS), count * RECORDS);
    loop_step(end->loop);
}

/* What the dialler sends for three equal frames. */
static void overhear(char stream[3][RECORDS])
{
    struct end end;
    open_end(&end, &dialler_keys);
    for (int i = 0; i < 3; i++)
        end.conn->ops->send(
            end.conn, &(struct frame){FRAME_CHUNK, FRAME_HAS_PAYLOAD, .bytes = PAYLOAD}, zeros);
    overhear_frames(&end, stream, 3);
    close_end(&end);
}

/* How many of the three an end with these keys shows. It must break if they are fewer. */
static int count_shown(char stream[3][RECORDS], const struct connection_keys *keys)
{
    struct end end;
    const void *payload = NULL;
    int count = 0;
    open_end(&end, keys);
    deliver(&end, stream, 3);
    for (; end.conn->ops->peek(end.conn, &payload); end.conn->ops->consume(end.conn), count++)
        assert_memory_equal(payload, zeros, PAYLOAD);
    assert_int_equal(end.conn->is_broken, count < 3);
    assert_true(count == 3 || strstr(end.fault.message, "altered on the way"));
    close_end(&end);
    return count;
}

static void test_a_change_to_any_byte_ends_the_connection_before_that_frame(void **state)
{
    (void)state;
    char stream[3][RECORDS];
    overhear(stream);
    assert_int_equal(count_shown(stream, &callee_keys), 3);
    for (size_t i = 0; i < RECORDS; i++) {
        stream[1][i] ^= 1;
        assert_int_equal(count_shown(stream, &callee_keys), 1);
        stream[1][i] ^= 1;
    }
}

static void test_a_frame_cannot_be_sent_back_or_repeated_or_left_out(void **state)
{
    (void)state;
    char stream[3][RECORDS];
    overhear(stream);
    assert_int_equal(count_shown(stream, &dialler_keys), 0);
    for (int other = 0; other <= 2; other += 2) {
        memcpy(stream[1], stream[other], RECORDS);
        assert_int_equal(count_shown(stream, &callee_keys), 1);
    }
}

static void test_equal_payloads_look_different(void **state)
{
    (void)state;
    char stream[3][RECORDS];
    overhear(stream);
    const size_t start = sizeof(struct header_record);
    assert_memory_not_equal(stream[0] + start, zeros, PAYLOAD);
    assert_memory_not_equal(stream[0] + start, stream[1] + start, PAYLOAD);
}

static void test_a_shared_payload_is_encrypted_once_for_peers_with_different_keys(void **state)
{
    (void)state;
    const struct connection_keys keys[2][2] = {{dialler_keys, callee_keys},
                                               {{{{3}}, {{4}}}, {{{4}}, {{3}}}}};
    const struct frame result = {FRAME_RESULT, FRAME_HAS_PAYLOAD, .bytes = PAYLOAD};
    char room[PAYLOAD], frames[2][RECORDS];
    struct ciphertext shared = {.bytes = room};
    for (int i = 0; i < 2; i++) {
        struct end server, member;
        const void *payload = NULL;
        open_end(&server, &keys[i][0]);
        open_end(&member, &keys[i][1]);
        conn_send_shared(server.conn, &result, zeros, &shared);
        overhear_frames(&server, frames[i], 1);
        deliver(&member, frames[i], 1);
        assert_non_null(member.conn->ops->peek(member.conn, &payload));
        assert_memory_equal(payload, zeros, PAYLOAD);
        close_end(&server);
        close_end(&member);
    }
    const size_t start = sizeof(struct header_record);
    assert_memory_not_equal(frames[0], frames[1], start);
    assert_memory_equal(frames[0] + start, frames[1] + start, PAYLOAD);
}

static long count_page_faults(void)
{
    struct rusage usage;
    assert_int_equal(getrusage(RUSAGE_THREAD, &usage), 0);
    return usage.ru_minflt;
}

/* A connection has room for a window of the smallest frames' headers, which large ones never need.
 */
static void test_headers_of_large_frames_take_no_more_memory_as_time_passes(void **state)
{
    (void)state;
    enum {
        CHUNK = 16 * KIB,
        WARM_COUNT = 1000,
        COUNT = 8000,
    };
    static char room[CHUNK], wire[2 * CHUNK];
    const struct frame result = {FRAME_RESULT, FRAME_HAS_PAYLOAD, .bytes = CHUNK};
    struct ciphertext shared = {room, .is_made = true};
    struct end server;
    long before = 0;
    open_sized_end(&server, &callee_keys, MIB, CHUNK);
    for (int i = 0; i < WARM_COUNT + COUNT; i++) {
        before = i == WARM_COUNT ? count_page_faults() : before;
        conn_send_shared(server.conn, &result, room, &shared);
        loop_step(server.loop);
        assert_int_equal(read(server.path, wire, sizeof wire), frame_record_bytes(&result));
    }
    size_t header_pages = COUNT * sizeof(struct header_record) / (size_t)getpagesize();
    assert_in_range(count_page_faults() - before, 0, header_pages / 2);
    close_end(&server);
}

/* A member has sent both halves of a tensor, whose results are to take their place. */
struct in_place {
    struct end member;
    char input[PAYLOAD], tensor[2][PAYLOAD];
    char results[2][RECORDS]; /* zeros, as a server sends them */
};

static void start_in_place(struct in_place *sum, uint32_t chunk_bytes)
{
    struct end server;
    open_end(&sum->member, &dialler_keys);
    open_end(&server, &callee_keys);
    struct conn *conn = sum->member.conn;
    memset(sum->input, 7, PAYLOAD);
    for (int i = 0; i < 2; i++) {
        struct frame frame = {FRAME_CHUNK, FRAME_HAS_PAYLOAD, .bytes = chunk_bytes};
        memcpy(sum->tensor[i], sum->input, PAYLOAD);
        frame.landing = conn->ops->locate(conn, sum->tensor[i], frame.bytes, true);
        assert_true(frame.landing);
        conn->ops->send(conn, &frame, sum->tensor[i]);
        frame.type = FRAME_RESULT;
        frame.bytes = PAYLOAD;
        server.conn->ops->send(server.conn, &frame, zeros);
    }
    overhear_frames(&server, sum->results, 2);
    close_end(&server);
}

static bool take_result(struct in_place *sum)
{
    struct conn *conn = sum->member.conn;
    bool is_shown = conn->ops->peek(conn, &(const void *){NULL});
    if (is_shown)
        conn->ops->consume(conn);
    return is_shown;
}

static void test_a_result_lands_only_when_it_is_taken(void **state)
{
    (void)state;
    struct in_place sum;
    start_in_place(&sum, PAYLOAD);
    deliver(&sum.member, sum.results, 2);
    for (int i = 0; i < 2; i++) {
        assert_memory_equal(sum.tensor[i], sum.input, PAYLOAD);
        assert_true(take_result(&sum));
        assert_memory_equal(sum.tensor[i], zeros, PAYLOAD);
    }
    assert_false(take_result(&sum) || sum.member.conn->is_broken);
    close_end(&sum.member);
}

static void test_an_altered_result_leaves_the_input_intact(void **state)
{
    (void)state;
    for (size_t i = 0; i < RECORDS; i++) {
        struct in_place sum;
        start_in_place(&sum, PAYLOAD);
        sum.results[1][i] ^= 1;
        deliver(&sum.member, sum.results, 2);
        assert_true(take_result(&sum));
        assert_false(take_result(&sum) || take_result(&sum));
        assert_non_null(strstr(sum.member.fault.message, "altered on the way"));
        assert_memory_equal(sum.tensor[1], sum.input, PAYLOAD);
        close_end(&sum.member);
    }
}

static void test_a_result_of_another_size_does_not_land(void **state)
{
    (void)state;
    struct in_place sum;
    start_in_place(&sum, PAYLOAD / 2);
    deliver(&sum.member, sum.results, 1);
    assert_false(take_result(&sum));
    assert_non_null(strstr(sum.member.fault.message, "nobody asked for"));
    assert_memory_equal(sum.tensor[0], sum.input, PAYLOAD);
    close_end(&sum.member);
}

static void test_keys_follow_the_secret_the_direction_and_both_nonces(void **state)
{
    (void)state;
    const struct hello one = {.nonce = {1}}, two = {.nonce = {2}}, three = {.nonce = {3}};
    const struct key secret = {{7}}, other = {{8}};
    const struct greeting dialler = {.dialled = true, .own = one, .heard.hello = two};
    const struct connection_keys all[] = {
        greeting_keys(&dialler, &secret),
        greeting_keys(&dialler, &other),
        greeting_keys(&(struct greeting){.dialled = true, .own = one, .heard.hello = three},
                      &secret),
        greeting_keys(&(struct greeting){.dialled = true, .own = three, .heard.hello = two},
                      &secret),
    };
    const struct key *keys = (const struct key *)all;
    for (size_t i = 0; i < 2 * COUNT_OF(all); i++) {
        for (size_t j = 0; j < i; j++)
            assert_memory_not_equal(&keys[i], &keys[j], KEY_BYTES);
    }
    struct connection_keys callee =
        greeting_keys(&(struct greeting){.own = two, .heard.hello = one}, &secret);
    assert_memory_equal(&callee.receiving, &all[0].sending, KEY_BYTES);
    assert_memory_equal(&callee.sending, &all[0].receiving, KEY_BYTES);
}

/* These addresses are only text here. */
static void test_only_addresses_of_the_internet_are_global(void **state)
{
    (void)state;
    static const char *const global[] = {"9.255.255.255", "11.0.0.0",       "100.63.255.255",
                                         "100.128.0.0",   "172.15.255.255", "172.32.0.0",
                                         "192.169.0.0",   "2600::1",        "64:ff9b::b00:1"};
    static const char *const local[] = {
        "10.255.255.255", "100.127.255.255", "127.0.0.1", "172.31.255.255",
        "192.168.1.1",    "198.19.0.1",      "0.0.0.0",   "::1",
        "fd00::1",        "fe80::1%eth0",    ""};
    for (size_t i = 0; i < COUNT_OF(global); i++)
        assert_true(address_is_global(global[i]));
    for (size_t i = 0; i < COUNT_OF(local); i++)
        assert_false(address_is_global(local[i]));
}

static void test_rdma_is_not_chosen_in_place_of_encryption(void **state)
{
    (void)state;
    static const struct {
        enum encryption encryption;
        int transport;
        const char *address;
        enum status status;
    } cases[] = {
        {ENCRYPTION_AUTO, SETTING_UNSET, "10.0.0.1", STATUS_OK},
        {ENCRYPTION_AUTO, SETTING_UNSET, "11.0.0.1", STATUS_SETTING},
        {ENCRYPTION_AUTO, 1, "11.0.0.1", STATUS_OK},
        {ENCRYPTION_OFF, SETTING_UNSET, "11.0.0.1", STATUS_OK},
        {ENCRYPTION_ON, SETTING_UNSET, "10.0.0.1", STATUS_SETTING},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct settings settings = {.encryption = cases[i].encryption,
                                    .transport = cases[i].transport};
        assert_int_equal(encryption_check_rdma(&settings, cases[i].address, &(struct error){0}),
                         cases[i].status);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_change_to_any_byte_ends_the_connection_before_that_frame),
        cmocka_unit_test(test_a_frame_cannot_be_sent_back_or_repeated_or_left_out),
        cmocka_unit_test(test_equal_payloads_look_different),
        cmocka_unit_test(test_a_shared_payload_is_encrypted_once_for_peers_with_different_keys),
        cmocka_unit_test(test_headers_of_large_frames_take_no_more_memory_as_time_passes),
        cmocka_unit_test(test_a_result_lands_only_when_it_is_taken),
        cmocka_unit_test(test_an_altered_result_leaves_the_input_intact),
        cmocka_unit_test(test_a_result_of_another_size_does_not_land),
        cmocka_unit_test(test_keys_follow_the_secret_the_direction_and_both_nonces),
        cmocka_unit_test(test_only_addresses_of_the_internet_are_global),
        cmocka_unit_test(test_rdma_is_not_chosen_in_place_of_encryption),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
