/* The verbs transport. Each frame is one write with immediate, straight into the peer's ring.
 * A plain write goes before it, and takes the payload, if that is large or if it is a result that
 * lands in the member's exposed memory. */
#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/fifo.h"
#include "common/base/pages.h"
#include "common/net/transport/channel.h"
#include "common/net/verbs/fabric.h"
#include "common/net/verbs/poller.h"
#include "common/net/verbs/queue_pair.h"

enum {
    SENDS_PER_SIGNAL = 16,
    SENDS_PER_POST = 32,
    SENDS_PER_FRAME = 3,                       /* at most */
    COMPLETIONS = SEND_SLOTS + VERBS_RECEIVES, /* a failure completes unsignalled sends too */

    /* Adaptive routing spreads only plain writes over a fabric's paths. */
    LARGE_PAYLOAD_BYTES = 8192,

    /* Frames leave the last credit alone, so that an end can always give credits back. It does so
     * without a frame only when it owes so many that the peer is bound to be able to answer. */
    KEPT_CREDITS = 1,
    MOST_OWED = VERBS_RECEIVES / 2,
    RECEIVES_PER_POST = VERBS_RECEIVES / 8, /* at least */
};

/* What each end has exposed. It lies behind the mirror. */
struct inbounds {
    struct verbs_inbound peers;
    struct verbs_inbound own;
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
    struct inbounds *inbounds;
    bool owes_inbound; /* the peer has yet to be told of this end's */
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
    struct region *recent_payloads, *recent_outputs;
    uint64_t direct_bytes;
    uint64_t copied_bytes;
    uint64_t landed_bytes;
};

/* Writes that are posted by one call. */
struct batch {
    struct ibv_send_wr requests[SENDS_PER_POST];
    struct ibv_sge parts[SENDS_PER_POST][PARTS_PER_SEND];
    size_t count;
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
             verbs->nic->port->name, nic_is_down(verbs->nic) ? "that port is down" : cause);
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
    return ibv_post_recv(verbs->pair.qp, requests, &refused);
}

/* Takes a slot for a write that is empty so far. */
static struct ibv_send_wr *add_write(struct verbs *verbs, struct batch *batch, uint64_t address,
                                     uint64_t key)
{
    struct ibv_send_wr *request = &batch->requests[batch->count];
    verbs->posted++;
    *request = (struct ibv_send_wr){
        .wr_id = (uintptr_t)&verbs->completer,
        .next = request + 1,
        .sg_list = batch->parts[batch->count++],
        .opcode = IBV_WR_RDMA_WRITE,
        .send_flags = verbs->posted % SENDS_PER_SIGNAL == 0 ? IBV_SEND_SIGNALED : 0,
        .wr.rdma = {address, (uint32_t)key},
    };
    return request;
}

static struct ibv_send_wr *add_ring_write(struct verbs *verbs, struct batch *batch, size_t skipped)
{
    return add_write(verbs, batch, verbs->peers.ring_address + verbs->next + skipped,
                     verbs->peers.ring_key);
}

/* The peer is to hear of the write. That takes a credit, and gives back those that are owed. */
static void make_notice(struct verbs *verbs, struct ibv_send_wr *request, uint32_t flags)
{
    request->opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
    request->imm_data = htonl(verbs->owed | flags);
    verbs->credits--;
    verbs->owed = 0;
}

static void add_part(struct ibv_send_wr *request, const void *start, size_t bytes, uint32_t key)
{
    request->sg_list[request->num_sge++] = (struct ibv_sge){(uintptr_t)start, (uint32_t)bytes, key};
}

static struct ibv_mr *key_of(const struct verbs *verbs, const struct region *region)
{
    return region->keys[verbs->nic - verbs->channel.params.fabric->nics];
}

/* Adds to the latest write: from where the payload lies, or else by way of `spare`. */
static void add_payload(struct verbs *verbs, struct ibv_send_wr *request,
                        const struct outgoing *out, char *spare)
{
    uint32_t bytes = frame_payload_bytes(&out->frame);
    struct region **held = &verbs->held[(verbs->posted - 1) % SEND_SLOTS];
    if (sizeof out->frame + bytes <= verbs->pair.inline_bytes)
        request->send_flags |= IBV_SEND_INLINE;
    else if (bytes > 0)
        *held =
            region_find(verbs->channel.params.fabric, &verbs->recent_payloads, out->payload, bytes);

    if (*held) {
        (*held)->holders++;
        add_part(request, out->payload, bytes, key_of(verbs, *held)->lkey);
        verbs->direct_bytes += bytes;
    } else if (bytes > 0) {
        add_part(request, memcpy(spare, out->payload, bytes), bytes, verbs->arena->lkey);
        verbs->copied_bytes += bytes;
    }
}

static void add_own_inbound(struct verbs *verbs, struct batch *batch)
{
    uint64_t offset = (char *)&verbs->inbounds->peers - verbs->channel.ring.bytes;
    add_part(add_write(verbs, batch, verbs->peers.ring_address + offset, verbs->peers.ring_key),
             &verbs->inbounds->own, sizeof verbs->inbounds->own, verbs->arena->lkey);
    verbs->owes_inbound = false;
}

static bool lands_elsewhere(const struct frame *frame)
{
    return frame->type == FRAME_RESULT && frame->landing && frame_payload_bytes(frame) > 0;
}

/* A queue pair keeps its order, so a header's arrival vouches for the write before it. A header
 * that goes alone goes inline, since its place in the mirror is in no cache. */
static void add_frame(struct verbs *verbs, struct batch *batch, const struct outgoing *out)
{
    const struct frame *frame = &out->frame;
    const struct verbs_inbound *inbound = &verbs->inbounds->peers;
    char *header = verbs->mirror + verbs->next, *spare = header + sizeof *frame;
    bool is_split = lands_elsewhere(frame) || frame_payload_bytes(frame) > LARGE_PAYLOAD_BYTES;
    if (verbs->owes_inbound)
        add_own_inbound(verbs, batch);
    if (lands_elsewhere(frame)) {
        uint64_t address = inbound->address + frame->landing - 1;
        add_payload(verbs, add_write(verbs, batch, address, inbound->key), out, spare);
    } else if (is_split) {
        add_payload(verbs, add_ring_write(verbs, batch, sizeof *frame), out, spare);
    }

    struct ibv_send_wr *request = add_ring_write(verbs, batch, 0);
    bool is_inline = is_split && sizeof *frame <= verbs->pair.inline_bytes;
    request->send_flags |= is_inline ? IBV_SEND_INLINE : 0;
    add_part(request, is_inline ? frame : memcpy(header, frame, sizeof *frame), sizeof *frame,
             verbs->arena->lkey);
    if (!is_split)
        add_payload(verbs, request, out, spare);
    make_notice(verbs, request, VERBS_HAS_FRAME);
    verbs->next = ring_after(&verbs->channel.ring, verbs->next, frame);
    verbs->queued_bytes -= frame_wire_bytes(frame);
}

static bool may_post(const struct verbs *verbs, uint32_t kept_credits)
{
    return verbs->credits > kept_credits &&
           verbs->posted - verbs->completed + SENDS_PER_FRAME <= SEND_SLOTS;
}

/* Returns 0 or an errno. */
static int post_sends(struct verbs *verbs)
{
    struct batch batch;
    struct ibv_send_wr *refused = NULL;
    for (batch.count = 0; verbs->outbox.count && may_post(verbs, KEPT_CREDITS);) {
        if (batch.count + SENDS_PER_FRAME > SENDS_PER_POST) {
            loop_post(verbs->channel.params.loop, &verbs->flush);
            break;
        }
        add_frame(verbs, &batch, fifo_front(&verbs->outbox));
        fifo_pop(&verbs->outbox);
    }
    if (verbs->owed >= MOST_OWED && may_post(verbs, 0))
        make_notice(verbs, add_ring_write(verbs, &batch, 0), 0);
    if (batch.count == 0)
        return 0;
    batch.requests[batch.count - 1].next = NULL;
    poller_expect(verbs->poller);
    return ibv_post_send(verbs->pair.qp, batch.requests, &refused);
}

static void flush(struct task *task)
{
    struct verbs *verbs = CONTAINER_OF(task, struct verbs, flush);
    if (verbs->channel.conn.is_broken)
        return;
    int failure = verbs->used >= RECEIVES_PER_POST ? post_receives(verbs) : 0;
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

static uint32_t verbs_locate(struct conn *conn, void *output, size_t bytes, bool lasts)
{
    (void)lasts;
    struct verbs *verbs = verbs_of(conn);
    const struct region *region =
        region_find(verbs->channel.params.fabric, &verbs->recent_outputs, output, bytes);
    uint64_t landing = region && region->exposed ? (char *)output - region->start + 1 : 0;
    if (landing && !verbs->inbounds->own.address) {
        verbs->inbounds->own =
            (struct verbs_inbound){(uintptr_t)region->start, key_of(verbs, region)->rkey};
        verbs->owes_inbound = true;
    }
    return landing <= UINT32_MAX ? (uint32_t)landing : 0;
}

static void admit(struct verbs *verbs)
{
    const struct frame *frame = ring_frame(&verbs->channel.ring, verbs->channel.ring.partial);
    size_t bytes = channel_admit(&verbs->channel);
    conn_count_received(&verbs->channel.params, bytes);
    if (bytes > 0 && lands_elsewhere(frame))
        verbs->landed_bytes += frame->bytes;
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
            admit(verbs);
    } else {
        retire_sends(verbs, SENDS_PER_SIGNAL);
    }
    if (verbs->outbox.count > 0 || verbs->used >= RECEIVES_PER_POST || verbs->owed >= MOST_OWED)
        loop_post(verbs->channel.params.loop, &verbs->flush);
}

static void verbs_halt(struct conn *conn)
{
    queue_pair_halt(&verbs_of(conn)->pair);
}

static size_t arena_bytes(const struct verbs *verbs)
{
    return 2 * channel_ring_room(&verbs->channel) + sizeof *verbs->inbounds;
}

static void verbs_destroy(struct conn *conn)
{
    struct verbs *verbs = verbs_of(conn);
    channel_release(&verbs->channel, &verbs->flush);
    if (verbs->pair.qp)
        verbs->nic->ibv->ibv_destroy_qp(verbs->pair.qp);
    if (verbs->arena)
        verbs->nic->ibv->ibv_dereg_mr(verbs->arena);
    retire_sends(verbs, verbs->posted - verbs->completed);
    region_release(verbs->channel.params.fabric, verbs->recent_payloads);
    region_release(verbs->channel.params.fabric, verbs->recent_outputs);
    poller_leave(verbs->poller, &verbs->completer, COMPLETIONS);
    pages_unmap(verbs->channel.ring.bytes, arena_bytes(verbs));
    verbs->nic->direct_bytes += verbs->direct_bytes;
    verbs->nic->copied_bytes += verbs->copied_bytes;
    verbs->nic->landed_bytes += verbs->landed_bytes;
    fifo_free(&verbs->outbox);
    free(verbs);
}

static const struct conn_ops verbs_ops = {
    .send = verbs_send,
    .locate = verbs_locate,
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
    if (!(channel->ring.bytes = pages_map_dense(arena_bytes(verbs))))
        return FAIL_MEMORY(error, "a connection's ring");
    pages_prefer_node(channel->ring.bytes, arena_bytes(verbs), nic->port->numa_node);
    verbs->mirror = channel->ring.bytes + channel_ring_room(channel);
    verbs->inbounds = (struct inbounds *)(verbs->mirror + channel_ring_room(channel));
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
    verbs->peers = peers->verbs;
    enum status status = queue_pair_connect(&verbs->pair, &verbs->peers, error);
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
