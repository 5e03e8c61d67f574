/* The frames of messages, into a mailbox that has a send and two receives for each of two peers.
 * Each record is a byte for the peer, or for a new epoch, and then a frame's header. */
#include <stdlib.h>

#include "tests/fuzz/rig/fuzz.h"
#include "worker/lib/message/mailbox.h"

enum {
    PEERS = 2,
    CHUNK = 128,
    COUNT = 300,
    MESSAGES = 3 * PEERS,
    NEW_EPOCH = 0xff,
};

WRAP(struct trunk *, mesh_trunk_to_worker)(struct mesh *mesh, uint32_t rank)
{
    REQUIRE(rank < PEERS);
    return (struct trunk *)mesh;
}

WRAP(void, trunk_send)(struct trunk *trunk, const struct frame *frame, const void *payload)
{
    (void)trunk;
    REQUIRE(frame->bytes <= CHUNK);
    digest_of(payload, frame_payload_bytes(frame));
}

static void note_fault(void *has_failed, const struct error *error)
{
    *(bool *)has_failed = !accepted(error->status, error);
}

static bool has_left(struct mailbox *mailbox, uint32_t group)
{
    (void)mailbox;
    return group != 0;
}

/* As a caller may, at once. */
static void free_data(struct message *message, const struct error *failure)
{
    REQUIRE(message->data && (failure || message->arrived == COUNT));
    free(message->data);
    message->data = NULL;
}

static bool play(struct mailbox *mailbox, struct input input, const bool *has_failed)
{
    static const char payload[CHUNK];
    const struct mesh *mesh = mailbox->mesh;
    while (input.size > 0 && !*has_failed) {
        uint8_t peer = take_byte(&input);
        struct frame frame;
        take_into(&input, &frame, sizeof frame);
        if (peer == NEW_EPOCH) {
            mailbox_disconnect(mailbox);
            mailbox_connect(mailbox);
        } else if (frame.bytes > CHUNK ||
                   !mesh->messages.deliver(mesh->messages.owner, (struct trunk *)mailbox, peer,
                                           &frame, payload)) {
            return false;
        }
        loop_step(mesh->loops[0]);
    }
    return !*has_failed;
}

bool fuzz(struct input input)
{
    static struct loop *loop;
    struct error error;
    REQUIRE(loop || loop_create(&loop, &error) == STATUS_OK);

    bool has_failed = false;
    struct node nodes[PEERS] = {{.index = 0}, {.index = 1}};
    const struct roster roster = {
        .machine_count = PEERS, .local_size = 1, .geometry.chunk_bytes = CHUNK, .nodes = nodes};
    struct mesh mesh = {{note_fault, &has_failed}, .loops = {loop}, .roster = &roster};
    struct mailbox mailbox;
    struct message messages[MESSAGES];
    mailbox_open(&mailbox, &mesh, has_left);
    mailbox_connect(&mailbox);
    for (uint32_t i = 0; i < MESSAGES; i++) {
        messages[i] = (struct message){.is_send = i < PEERS,
                                       .dtype = DTYPE_U8,
                                       .peer = i < 2 * PEERS ? i % PEERS : ANY_PEER,
                                       .header.count = COUNT,
                                       .roster = &roster,
                                       .data = calloc(COUNT, 1),
                                       .done = free_data};
        mailbox_post(&mailbox, &messages[i]);
    }
    bool is_accepted = play(&mailbox, input, &has_failed);
    mailbox_close(&mailbox);
    for (uint32_t i = 0; i < MESSAGES; i++)
        free(messages[i].data);
    return is_accepted;
}
