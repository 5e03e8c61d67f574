/* The verbs transport. Each frame is one write with immediate, straight into the peer's ring. */
#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/fifo.h"
#include "common/base/pages.h"
#include "common/net/transport/channel.h"
#include "common/net/verbs/poller.h"
#include "common/net/verbs/queue_pair.h"

enum {
    SENDS_PER_SIGNAL = 16,
    SENDS_PER_POST = 32,
    COMPLETIONS = SEND_SLOTS + VERBS_RECEIVES, /* a failure completes unsignalled sends too */

    /* Frames leave the last credit alone, so that an end can always give credits back. It does so
     * without a frame only when it owes so many that the peer is bound to be able to answer. */
    KEPT_CREDITS = 1,
    MOST_OWED = VERBS_RECEIVES / 2,
};

struct verbs {
    struct channel channel;
    struct nic *nic;
    struct poller *poller;
    struct completer completer;
    struct queue_pair pair;

    /* One registered arena holds the ring and then the mirror, where headers, and payloads that are
     * not registered, wait at their offset in the peer's ring. The window keeps both from being
     * written over too early. */
    struct ibv_mr *arena;
    char *mirror;
    struct verbs_offer peers;
    size_t next; /* the next frame's offset */

    struct task flush;
    struct fifo outbox;
    size_t queued_bytes;
    uint32_t credits; /* the peer's receives that are sure to be posted */
    uint32_t used;    /* our receives that have yet to be posted again */
    uint32_t owed;    /* those posted again that the peer has not heard of */
    uint64_t posted;
    uint64_t completed;
    struct region *held[SEND_SLOTS]; /* by each send between the two */
    uint64_t direct_bytes;
    uint64_t copied_bytes;
};

static struct verbs *verbs_of(struct conn *conn)
{
    return CONTAINER_OF(conn, struct verbs, channel.conn);
}

static void break_off(struct verbs *verbs, const char *cause)
{
    char words[320];
    snprintf(words, sizeof words,
             "fail on %s (%s); if both still run, compare their ports in `gradsum doctor`",
             verbs->nic->port->name, cause);
    channel_break(&verbs->channel, words);
}

/* Returns 0 or an errno. The receives have no memory, since they only take immediates. */
static int post_receives(struct verbs *verbs)
{
    struct ibv_recv_wr requests[VERBS_RECEIVES];
    struct ibv_recv_wr *refused = NULL;
    uint32_t count = verbs->used;
    for (uint32_t i = 0; i < count; i++)
        requests[i] = (struct ibv_recv_wr){.wr_id = (uintptr_t)&verbs->completer,
                                           .next = i + 1 < count ? &requests[i + 1] : NULL};
    verbs->owed += count;
    verbs->used = 0;
    return count ? ibv_post_recv(verbs->pair.qp, requests, &refused) : 0;
}

/* Takes a credit and a slot for a write that so far only gives credits back. */
static void begin_send(struct verbs *verbs, struct ibv_send_wr *request, uint32_t flags)
{
    verbs->credits--;
    verbs->posted++;
    *request = (struct ibv_send_wr){
        .wr_id = (uintptr_t)&verbs->completer,
        .next = request + 1,
        .opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
        .send_flags = verbs->posted % SENDS_PER_SIGNAL == 0 ? IBV_SEND_SIGNALED : 0,
        .imm_data = htonl(verbs->owed | flags),
        .wr.rdma = {verbs->peers.ring_address + verbs->next, verbs->peers.ring_key},
    };
    verbs->owed = 0;
}

static void describe_frame(struct verbs *verbs, const struct outgoing *out,
                           struct ibv_send_wr *request, struct ibv_sge parts[PARTS_PER_SEND])
{
    struct fabric *fabric = verbs->channel.params.fabric;
    struct region **held = &verbs->held[verbs->posted % SEND_SLOTS];
    uint32_t bytes = frame_payload_bytes(&out->frame);
    char *header = memcpy(verbs->mirror + verbs->next, &out->frame, sizeof out->frame);
    begin_send(verbs, request, VERBS_HAS_FRAME);
    verbs->next = ring_after(&verbs->channel.ring, verbs->next, &out->frame);
    verbs->queued_bytes -= frame_wire_bytes(&out->frame);

    parts[0] = (struct ibv_sge){(uintptr_t)header, sizeof out->frame, verbs->arena->lkey};
    request->sg_list = parts;
    request->num_sge = 1;
    if (sizeof out->frame + bytes <= verbs->pair.inline_bytes)
        request->send_flags |= IBV_SEND_INLINE;
    else if (bytes > 0)
        *held = region_hold(fabric, out->payload, bytes);

    if (*held) {
        uint32_t key = (*held)->keys[verbs->nic - fabric->nics]->lkey;
        parts[request->num_sge++] = (struct ibv_sge){(uintptr_t)out->payload, bytes, key};
        verbs->direct_bytes += bytes;
    } else if (bytes > 0) {
        memcpy(header + sizeof out->frame, out->payload, bytes);
        parts[0].length += bytes;
        verbs->copied_bytes += bytes;
    }
}

static bool may_post(const struct verbs *verbs, uint32_t kept_credits)
{
    return verbs->credits > kept_credits && verbs->posted - verbs->completed < SEND_SLOTS;
}

/* Returns 0 or an errno. */
static int post_sends(struct verbs *verbs)
{
    struct ibv_send_wr requests[SENDS_PER_POST];
    struct ibv_sge parts[SENDS_PER_POST][PARTS_PER_SEND];
    struct ibv_send_wr *refused = NULL;
    size_t count = 0;
    for (; count < SENDS_PER_POST && verbs->outbox.count && may_post(verbs, KEPT_CREDITS);
         count++) {
        describe_frame(verbs, fifo_front(&verbs->outbox), &requests[count], parts[count]);
        fifo_pop(&verbs->outbox);
    }
    if (verbs->owed >= MOST_OWED && may_post(verbs, 0))
        begin_send(verbs, &requests[count++], 0);
    if (count == 0)
        return 0;
    if (count == SENDS_PER_POST)
        loop_post(verbs->channel.params.loop, &verbs->flush);
    requests[count - 1].next = NULL;
    poller_expect(verbs->poller);
    return ibv_post_send(verbs->pair.qp, requests, &refused);
}

static void flush(struct task *task)
{
    struct verbs *verbs = CONTAINER_OF(task, struct verbs, flush);
    if (verbs->channel.broken)
        return;
    int failure = post_receives(verbs);
    if (!failure)
        failure = post_sends(verbs);
    if (failure)
        break_off(verbs, strerror(failure));
}

static void verbs_send(struct conn *conn, const struct frame *frame, const void *payload)
{
    struct verbs *verbs = verbs_of(conn);
    verbs->queued_bytes += frame_wire_bytes(frame);
    if (verbs->queued_bytes > verbs->channel.ring.size)
        channel_break(&verbs->channel, "overrun the window");
    if (channel_may_send(&verbs->channel, frame) &&
        channel_queue(&verbs->channel, &verbs->outbox, frame, payload))
        loop_post(verbs->channel.params.loop, &verbs->flush);
}

static void retire_sends(struct verbs *verbs, uint64_t count)
{
    for (; count > 0; count--) {
        struct region **held = &verbs->held[verbs->completed++ % SEND_SLOTS];
        region_release(verbs->channel.params.fabric, *held);
        *held = NULL;
    }
}

static void completed(struct completer *completer, const struct ibv_wc *completion)
{
    struct verbs *verbs = CONTAINER_OF(completer, struct verbs, completer);
    if (completion->status != IBV_WC_SUCCESS) {
        break_off(verbs, verbs->nic->ibv->ibv_wc_status_str(completion->status));
        return;
    }
    if (completion->opcode & IBV_WC_RECV) {
        uint32_t immediate = ntohl(completion->imm_data);
        verbs->credits += immediate % VERBS_HAS_FRAME;
        verbs->used++;
        if (immediate & VERBS_HAS_FRAME)
            channel_admit(&verbs->channel);
    } else {
        retire_sends(verbs, SENDS_PER_SIGNAL);
    }
    loop_post(verbs->channel.params.loop, &verbs->flush);
}

static void verbs_halt(struct conn *conn)
{
    queue_pair_halt(&verbs_of(conn)->pair);
}

static size_t arena_bytes(const struct verbs *verbs)
{
    return 2 * channel_ring_room(&verbs->channel);
}

static void verbs_destroy(struct conn *conn)
{
    struct verbs *verbs = verbs_of(conn);
    close(verbs->channel.fd);
    if (verbs->pair.qp)
        verbs->nic->ibv->ibv_destroy_qp(verbs->pair.qp);
    if (verbs->arena)
        verbs->nic->ibv->ibv_dereg_mr(verbs->arena);
    retire_sends(verbs, verbs->posted - verbs->completed);
    poller_leave(verbs->poller, COMPLETIONS);
    pages_unmap(verbs->channel.ring.bytes, arena_bytes(verbs));
    verbs->nic->direct_bytes += verbs->direct_bytes;
    verbs->nic->copied_bytes += verbs->copied_bytes;
    fifo_free(&verbs->outbox);
    free(verbs);
}

static const struct conn_ops verbs_ops = {
    .send = verbs_send,
    .peek = channel_peek,
    .consume = channel_consume,
    .halt = verbs_halt,
    .destroy = verbs_destroy,
};

static enum status equip(struct verbs *verbs, struct verbs_offer *own, struct error *error)
{
    struct channel *channel = &verbs->channel;
    struct nic *nic = verbs->nic;
    if (frame_span(channel->params.chunk_bytes) > nic->port->max_message_bytes)
        return FAIL(error, STATUS_SETTING,
                    "cannot send more than %u bytes at once on %s; lower GRADSUM_CHUNK_BYTES",
                    nic->port->max_message_bytes, nic->port->name);
    if (!(channel->ring.bytes = pages_map(arena_bytes(verbs))))
        return FAIL_MEMORY(error, "a connection's ring");
    verbs->mirror = channel->ring.bytes + channel_ring_room(channel);
    TRY(nic_register(nic, channel->ring.bytes, arena_bytes(verbs),
                     IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE, &verbs->arena, error));
    TRY(poller_join(nic, channel->params.loop, COMPLETIONS, &verbs->poller, error));
    TRY(queue_pair_open(&verbs->pair, nic, poller_queue(verbs->poller), own, error));
    own->ring_address = (uintptr_t)channel->ring.bytes;
    own->ring_key = verbs->arena->rkey;

    errno = post_receives(verbs);
    verbs->owed = 0; /* the peer starts with these */
    return errno ? nic_fail(nic, "post receives", error) : STATUS_OK;
}

static enum status verbs_open(const struct conn_params *params, int fd, struct conn **conn,
                              union offer *own, struct error *error)
{
    struct verbs *verbs = malloc(sizeof *verbs);
    if (!verbs)
        return FAIL_MEMORY(error, "a connection");
    *verbs = (struct verbs){
        .channel = channel_make(&verbs_ops, params, fd),
        .nic = &params->fabric->nics[params->rail % params->fabric->ports.count],
        .completer.completed = completed,
        .flush.run = flush,
        .outbox = FIFO_OF(struct outgoing),
        .credits = VERBS_RECEIVES,
        .used = VERBS_RECEIVES,
    };
    *conn = &verbs->channel.conn;
    (*conn)->route = verbs->nic->port->name;
    return equip(verbs, &own->verbs, error);
}

static enum status verbs_accept(struct conn *conn, const union offer *peers, struct error *error)
{
    struct verbs *verbs = verbs_of(conn);
    const struct settings *settings = verbs->channel.params.fabric->settings;
    verbs->peers = peers->verbs;
    enum status status = queue_pair_connect(&verbs->pair, settings, &verbs->peers, error);
    if (status != STATUS_OK)
        error_prefix(error,
                     "cannot reach %s by RDMA (compare their ports in `gradsum doctor`, and "
                     "choose with GRADSUM_RDMA_DEVICES): ",
                     conn->peer);
    return status;
}

static enum status verbs_finish(struct conn *conn, struct error *error)
{
    return channel_watch_peer(&verbs_of(conn)->channel, error);
}

const struct transport verbs_transport = {verbs_open, verbs_accept, verbs_finish};
