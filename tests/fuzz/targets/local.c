/* What puts a machine's steps in order: its processes' messages, and the results of votes. A byte
 * gives this process's local rank, and the machine's size. Local rank 0 then takes a byte from each
 * caller until it has met the others. Then come moves: a byte for the kind, a length, and the
 * bytes. */
#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tests/fuzz/rig/fuzz.h"
#include "worker/lib/order/local.h"
#include "worker/lib/order/sequencer.h"

enum {
    IS_FOLLOWER = 1,
    HAS_THIRD = 2,

    MOST_RANKS = 3,
    MOST_IDS = 1024, /* the memory for more is slow to clear */
};

enum move {
    MOVE_FIRST_SOCKET, /* a packet of messages */
    MOVE_SECOND_SOCKET,
    MOVE_RESULT,  /* of the vote that is out: its bytes, each XORed with what we voted */
    MOVE_SUMMONS, /* the round */
    MOVE_COUNT,
};

static struct machine {
    struct roster roster;
    struct input unread;
    struct watch *watches[MOST_RANKS - 1];
    size_t watch_count;
    struct sequencer *sequencer;
    struct stage_board board;
    struct segment *vote;
    void (*summoned)(void *owner, uint64_t round);
    uint64_t reports[MOST_RANKS][ORDER_COUNT][PHASE_COUNT], commands[ORDER_COUNT][PHASE_COUNT];
    bool has_failed;
} machine;

WRAP(int, socket)(int domain, int type, int protocol)
{
    (void)domain, (void)type, (void)protocol;
    return eventfd(0, EFD_CLOEXEC);
}

WRAP(int, accept4)(int fd, __SOCKADDR_ARG address, socklen_t *size, int flags)
{
    (void)fd, (void)address, (void)size, (void)flags;
    return eventfd(0, EFD_CLOEXEC);
}

WRAP(int, bind)(int fd, __CONST_SOCKADDR_ARG address, socklen_t size)
{
    (void)fd, (void)address, (void)size;
    return 0;
}

WRAP(int, connect)(int fd, __CONST_SOCKADDR_ARG address, socklen_t size)
{
    (void)fd, (void)address, (void)size;
    return 0;
}

WRAP(int, listen)(int fd, int backlog)
{
    (void)fd, (void)backlog;
    return 0;
}

WRAP(int, poll)(struct pollfd *sources, nfds_t count, int timeout)
{
    (void)sources, (void)count, (void)timeout;
    return 1;
}

WRAP(int, getsockopt)(int fd, int level, int name, void *credentials, socklen_t *size)
{
    (void)fd, (void)level, (void)name, (void)size;
    *(struct ucred *)credentials = (struct ucred){.uid = geteuid()};
    return 0;
}

WRAP(ssize_t, send)(int fd, const void *bytes, size_t size, int flags)
{
    (void)fd, (void)flags;
    digest_of(bytes, size);
    return (ssize_t)size;
}

WRAP(ssize_t, sendmsg)(int fd, const struct msghdr *message, int flags)
{
    (void)fd, (void)message, (void)flags;
    return 1;
}

WRAP(ssize_t, recvmsg)(int fd, struct msghdr *message, int flags)
{
    (void)fd, (void)flags;
    struct cmsghdr *header = message->msg_control;
    *header = (struct cmsghdr){CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    *(int *)CMSG_DATA(header) = memfd_create("shared", MFD_CLOEXEC);
    return 1;
}

WRAP(ssize_t, recv)(int fd, void *bytes, size_t room, int flags)
{
    (void)fd, (void)flags;
    struct input got = take_bytes(&machine.unread, room);
    memcpy(bytes, got.bytes, got.size);
    errno = EAGAIN;
    return got.size ? (ssize_t)got.size : -1;
}

WRAP(enum status, loop_watch)(struct loop *loop, int fd, struct watch *watch, struct error *error)
{
    (void)loop, (void)fd, (void)error;
    machine.watches[machine.watch_count++] = watch;
    return STATUS_OK;
}

WRAP(void, lane_append)(struct lane *lane, struct segment *segment)
{
    (void)lane;
    REQUIRE(!machine.vote && segment->count <= MAX_TENSORS / 4);
    machine.vote = segment;
}

WRAP(void, lane_on_summons)(struct lane *lane, void (*summoned)(void *, uint64_t), void *owner)
{
    (void)lane, (void)owner;
    machine.summoned = summoned;
}

static enum status check_callers(void *owner, struct error *error)
{
    (void)owner;
    return machine.unread.size ? STATUS_OK : FAIL(error, STATUS_TIMEOUT, "nobody else called");
}

static void note_fault(void *owner, const struct error *error)
{
    (void)owner;
    machine.has_failed = !accepted(error->status, error);
}

/* A pipeline uses all of these as indices. */
static void check_command(const struct local_message *message)
{
    REQUIRE(message->type == LOCAL_COMMAND && message->order < ORDER_COUNT &&
            message->phase < PHASE_COUNT);
    REQUIRE(message->phase != PHASE_ENTER || message->description.memory < MEMORY_COUNT);
    machine.commands[message->order][message->phase]++;
}

/* No phase starts before every local rank has reported the one before. */
static void hear_sequencer(void *local, const struct local_message *message)
{
    check_command(message);
    for (uint32_t rank = 0; message->phase != PHASE_ENTER && rank < machine.roster.local_size;
         rank++)
        REQUIRE(machine.commands[message->order][message->phase] <=
                machine.reports[rank][message->order][message->phase - 1]);
    struct local_message sent = *message;
    sent.to = 1 << 1 | 1 << 2;
    local_send(local, &sent);
}

static void tell_sequencer(struct local_message message)
{
    if (message.type == LOCAL_REPORT && message.from < MOST_RANKS)
        machine.reports[message.from][message.order][message.phase]++;
    REQUIRE(message.type == LOCAL_REPORT || message.description.subject < MAX_TENSORS);
    message.description.subject %= MOST_IDS;
    sequencer_receive(machine.sequencer, &message);
}

/* Local rank 0 does whatever local rank 1 does. */
static void hear_sibling(void *owner, const struct local_message *message)
{
    (void)owner;
    if (!machine.sequencer && message->type == LOCAL_COMMAND)
        check_command(message);
    if (!machine.sequencer || message->type == LOCAL_COMMAND)
        return;
    tell_sequencer(*message);
    struct local_message own = *message;
    own.from = 0;
    if (message->from == 1)
        tell_sequencer(own);
}

static void return_vote(struct input changes)
{
    struct segment *vote = machine.vote;
    machine.vote = NULL;
    for (size_t i = 0; i < min_u64(changes.size, vote->count); i++)
        ((uint8_t *)vote->output)[i] ^= changes.bytes[i];
    vote->done(vote);
}

static void play(struct loop *loop, struct input input)
{
    while (input.size > 0) {
        enum move move = take_byte(&input) % MOVE_COUNT;
        struct input bytes = machine.unread = take_bytes(&input, take_byte(&input));
        if (move < machine.watch_count)
            machine.watches[move]->ready(machine.watches[move], EPOLLIN);
        if (move == MOVE_RESULT && machine.vote)
            return_vote(bytes);
        if (move == MOVE_SUMMONS && machine.summoned) {
            uint64_t round;
            take_into(&bytes, &round, sizeof round);
            machine.summoned(machine.sequencer, round);
        }
        loop_step(loop);
    }
}

/* True if a step has come to its last phase, and nothing has failed. */
bool fuzz(struct input input)
{
    static struct loop *loop;
    static struct node nodes[MOST_RANKS] = {{.label = "0"}, {.label = "1"}, {.label = "2"}};
    struct error error;
    REQUIRE(loop || loop_create(&loop, &error) == STATUS_OK);
    uint8_t mode = take_byte(&input);
    machine = (struct machine){
        .roster = {.machine_count = 2,
                   .local_size = mode & HAS_THIRD ? 3 : 2,
                   .geometry = {4 * KIB, KIB, 4 * KIB, 8 * KIB, .credit = 2, .lanes_per_order = 1},
                   .self = mode & IS_FOLLOWER,
                   .nodes = nodes},
        .unread = input,
    };
    const struct group_info group = {
        .roster = &machine.roster, .loop = loop, .faults.report = note_fault};
    const struct local_params params = {
        loop, group.faults, 60, {.check = check_callers}, {.deliver = hear_sibling}};
    struct local *local;
    bool has_met = accepted(local_create(&params, &machine.roster, &local, &error), &error) &&
                   accepted(local_meet(local, &error), &error) &&
                   accepted(local_attach(local, &error), &error);
    if (has_met && !(mode & IS_FOLLOWER))
        REQUIRE(sequencer_create(&group, (struct lane *)&machine, &machine.board,
                                 (struct local_sink){hear_sequencer, local}, &machine.sequencer,
                                 &error) == STATUS_OK);
    if (has_met)
        play(loop, machine.unread);
    loop_clear(loop);
    sequencer_destroy(machine.sequencer);
    local_close(local);
    return !machine.has_failed && (machine.commands[ORDER_CALL][PHASE_LEAVE] > 0 ||
                                   machine.commands[ORDER_PRIORITY][PHASE_LEAVE] > 0);
}
