#include "common/node/torch_store.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/net/socket.h"

#define KEY "/gradsum/secret"

enum {
    QUERY_VALIDATE = 0,
    QUERY_COMPARE_SET = 2,
    STORE_MAGIC = 0x3c85f7ce,
};

/* The store's strings are a length and that many bytes. */
struct __attribute__((packed)) value {
    uint64_t size;
    uint8_t bytes[32];
};

/* Sets the key if it has no value yet. The answer is the value that it then has. */
struct __attribute__((packed)) request {
    uint8_t validate;
    uint32_t magic;
    uint8_t compare_set;
    uint64_t key_size;
    char key[sizeof KEY - 1];
    uint64_t expected_size;
    struct value desired;
};

struct call {
    int fd;
    double deadline;
    struct interrupt interrupt;
};

static enum status await(const struct call *call, short events, struct error *error)
{
    struct pollfd source = {.fd = call->fd, .events = events};
    while (poll(&source, 1, (int)(INTERRUPT_PERIOD * 1e3)) <= 0) {
        TRY(interrupt_check(call->interrupt, error));
        if (clock_now() > call->deadline)
            return FAIL(error, STATUS_TIMEOUT, "no answer came within GRADSUM_JOIN_TIMEOUT");
    }
    return STATUS_OK;
}

static enum status exchange(const struct call *call, struct secret *secret, struct error *error)
{
    struct value value = {.size = sizeof value.bytes};
    if (getrandom(value.bytes, sizeof value.bytes, 0) != sizeof value.bytes)
        return FAIL_ERRNO(error, "cannot get random bytes");
    const struct request request = {
        QUERY_VALIDATE, STORE_MAGIC, QUERY_COMPARE_SET, sizeof request.key, KEY, 0, value};
    TRY(await(call, POLLOUT, error));
    if (send(call->fd, &request, sizeof request, MSG_NOSIGNAL) != sizeof request)
        return FAIL_ERRNO(error, "cannot connect");

    setsockopt(call->fd, SOL_SOCKET, SO_RCVLOWAT, &(int){sizeof value}, sizeof(int));
    TRY(await(call, POLLIN, error));
    if (recv(call->fd, &value, sizeof value, 0) != sizeof value || value.size != sizeof value.bytes)
        return FAIL(error, STATUS_PEER, "its answer is strange");
    secret->size = sizeof value.bytes;
    memcpy(secret->bytes, value.bytes, sizeof value.bytes);
    return STATUS_OK;
}

static enum status ask(struct settings *settings, struct interrupt interrupt, struct error *error)
{
    char address[ADDRESS_SIZE];
    TRY(address_of_host(settings->store_host, address, error));
    struct call call = {socket_connect(address, (int)strtol(settings->store_port, NULL, 10)),
                        clock_now() + settings->join_timeout, interrupt};
    if (call.fd < 0)
        return FAIL_ERRNO(error, "cannot connect");
    enum status status = exchange(&call, &settings->secret, error);
    close(call.fd);
    return status;
}

enum status torch_store_agree_secret(struct settings *settings, struct interrupt interrupt,
                                     struct error *error)
{
    enum status status = ask(settings, interrupt, error);
    if (status != STATUS_OK && status != STATUS_ABORTED)
        error_prefix(error,
                     "needs GRADSUM_SECRET, as it could not agree on one through PyTorch's store "
                     "at %s:%s: ",
                     settings->store_host, settings->store_port);
    return status;
}
