#include "tests/benchmarks/fast_links/nic.h"

#include <arpa/inet.h>
#include <err.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "common/base/fifo.h"
#include "common/net/transport/channel.h"
#include "common/net/verbs/queue_pair.h"

struct pair {
    struct ibv_qp qp;
    struct ring ring; /* the connection's, as its peer fills it */
    uint64_t completer;
    const struct frame *header; /* of the latest write */
    uint32_t owed;              /* credits */
};

struct event {
    struct pair *pair;
    bool is_frame; /* or else the completion of a send */
    struct frame frame;
};

static struct {
    answerer *answer;
    int most_per_poll;
    struct fifo events;
    struct pair *latest;
} nic = {.events = FIFO_OF(struct event)};

void must(enum status status, const struct error *error)
{
    if (status != STATUS_OK)
        errx(1, "%s", error->message);
}

static void *checked(void *memory)
{
    if (!memory)
        errx(1, "out of memory");
    return memory;
}

static struct event *add_event(struct pair *pair, const struct frame *frame)
{
    struct event *event = checked(fifo_push(&nic.events));
    *event = (struct event){pair, frame != NULL, frame ? *frame : (struct frame){0}};
    return event;
}

void nic_receive(const struct frame *frame)
{
    add_event(nic.latest, frame);
}

static int post_receives(struct ibv_qp *qp, struct ibv_recv_wr *request,
                         struct ibv_recv_wr **refused)
{
    (void)refused;
    CONTAINER_OF(qp, struct pair, qp)->completer = request->wr_id;
    return 0;
}

static int post_sends(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused)
{
    (void)refused;
    struct pair *pair = CONTAINER_OF(qp, struct pair, qp);
    for (; request; request = request->next) {
        if (request->num_sge > 0)
            /* NOLINTNEXTLINE(performance-no-int-to-ptr): verbs carry pointers as numbers */
            pair->header = (const struct frame *)request->sg_list[0].addr;
        if (request->send_flags & IBV_SEND_SIGNALED)
            add_event(pair, NULL);
        pair->owed += request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
        if (ntohl(request->imm_data) & VERBS_HAS_FRAME)
            nic.answer(&add_event(pair, pair->header)->frame);
    }
    return 0;
}

static struct ibv_wc complete(const struct event *event)
{
    struct pair *pair = event->pair;
    if (!event->is_frame)
        return (struct ibv_wc){pair->completer, .opcode = IBV_WC_RDMA_WRITE};
    uint32_t immediate = VERBS_HAS_FRAME | pair->owed;
    memcpy(pair->ring.bytes + pair->ring.partial, &event->frame, sizeof event->frame);
    ring_push(&pair->ring);
    pair->owed = 0;
    return (struct ibv_wc){pair->completer, .opcode = IBV_WC_RECV_RDMA_WITH_IMM,
                           .imm_data = htonl(immediate)};
}

static int poll_queue(struct ibv_cq *queue, int most, struct ibv_wc *completions)
{
    (void)queue;
    int count = 0;
    for (; count < most && count < nic.most_per_poll && nic.events.count > 0; fifo_pop(&nic.events))
        completions[count++] = complete(fifo_front(&nic.events));
    return count;
}

static int arm_queue(struct ibv_cq *queue, int only_solicited)
{
    (void)queue, (void)only_solicited;
    return 0;
}

static struct ibv_context context = {.ops = {.post_recv = post_receives,
                                             .post_send = post_sends,
                                             .poll_cq = poll_queue,
                                             .req_notify_cq = arm_queue}};

static struct ibv_comp_channel *create_channel(struct ibv_context *owner)
{
    static struct ibv_comp_channel channel;
    channel = (struct ibv_comp_channel){owner, .fd = eventfd(0, EFD_CLOEXEC)};
    return &channel;
}

static int take_no_event(struct ibv_comp_channel *channel, struct ibv_cq **queue, void **subject)
{
    (void)channel, (void)queue, (void)subject;
    return -1;
}

/* It is long enough for all connections. */
static struct ibv_cq *create_queue(struct ibv_context *owner, int entries, void *subject,
                                   struct ibv_comp_channel *channel, int interrupt)
{
    (void)entries, (void)subject, (void)channel, (void)interrupt;
    static struct ibv_cq queue;
    queue = (struct ibv_cq){owner, .cqe = 1 << 20};
    return &queue;
}

static struct ibv_qp *create_pair(struct ibv_pd *domain, struct ibv_qp_init_attr *attributes)
{
    (void)domain, (void)attributes;
    nic.latest = checked(calloc(1, sizeof *nic.latest));
    nic.latest->qp.context = &context;
    return &nic.latest->qp;
}

static int modify_pair(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask)
{
    (void)qp, (void)attributes, (void)mask;
    return 0;
}

static int query_port(struct ibv_context *owner, uint8_t number,
                      struct _compat_ibv_port_attr *attributes)
{
    (void)owner, (void)number;
    ((struct ibv_port_attr *)attributes)->state = IBV_PORT_ACTIVE;
    return 0;
}

/* Pinning gives every page memory of its own. Otherwise all would be read from one page of zeros.
 */
static struct ibv_mr *register_memory(struct ibv_pd *domain, void *memory, size_t bytes,
                                      uint64_t address, unsigned access)
{
    (void)domain, (void)address, (void)access;
    static struct ibv_mr key;
    memset(memory, 0, bytes);
    return &key;
}

struct fabric *nic_open(answerer *answer, int most_per_poll)
{
    static const struct settings settings = {.rdma_gid_index = SETTING_UNSET,
                                             .rdma_ack_timeout = 1};
    static struct fabric fabric = {
        .settings = &settings,
        .ibv = {.ibv_create_comp_channel = create_channel,
                .ibv_create_cq = create_queue,
                .ibv_create_qp = create_pair,
                .ibv_get_cq_event = take_no_event,
                .ibv_modify_qp = modify_pair,
                .ibv_query_port = query_port,
                .ibv_reg_mr_iova2 = register_memory},
        .ports = {{{.is_infiniband = true, .mtu = IBV_MTU_4096, .max_message_bytes = GIB}}, 1},
        .nics = {{&fabric.ibv, fabric.ports.items, &fabric, .context = &context,
                  .limits = {.max_qp_wr = SEND_SLOTS, .max_sge = PARTS_PER_SEND, .max_cqe = 1}}},
        .lock = PTHREAD_RWLOCK_INITIALIZER,
    };
    nic.answer = answer;
    nic.most_per_poll = most_per_poll;
    return &fabric;
}

struct conn *nic_connect(struct conn_params params)
{
    struct conn *conn = NULL;
    struct error error;
    union offer offer = {0};
    must(verbs_transport.open(&params, -1, &conn, &offer, &error), &error);
    must(verbs_transport.accept(conn, &offer, &error), &error);
    nic.latest->ring = CONTAINER_OF(conn, struct channel, conn)->ring;
    return conn;
}
