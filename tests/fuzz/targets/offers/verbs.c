/* A peer by verbs, behind a NIC that checks every request and carries out none. */
#include <arpa/inet.h>
#include <errno.h>

#include "common/net/verbs/fabric.h"
#include "common/net/verbs/poller.h"
#include "common/net/verbs/queue_pair.h"
#include "tests/fuzz/targets/offers/peer.h"

static struct {
    struct verbs_offer peers;
    struct ibv_mr arena;
    struct completer *completer;
    size_t receives;         /* that are posted */
    size_t sends, signalled; /* that have yet to complete */
    size_t last_signalled;   /* its number among those sends */
    uint32_t inline_bytes;
} nic;

static int post_receives(struct ibv_qp *pair, struct ibv_recv_wr *request,
                         struct ibv_recv_wr **refused)
{
    (void)pair, (void)refused;
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): verbs carry pointers as numbers */
    nic.completer = (struct completer *)(uintptr_t)request->wr_id;
    for (; request; request = request->next)
        REQUIRE(++nic.receives <= VERBS_RECEIVES);
    return 0;
}

/* Only registered memory leaves, unless it goes inline, and a frame goes nowhere but into the ring
 * that was offered. */
static void check_send(const struct ibv_send_wr *request)
{
    uint64_t bytes = 0;
    bool is_inline = request->send_flags & IBV_SEND_INLINE;
    REQUIRE(request->num_sge <= PARTS_PER_SEND);
    for (int i = 0; i < request->num_sge; i++) {
        uint64_t offset = request->sg_list[i].addr - (uintptr_t)nic.arena.addr;
        REQUIRE(is_inline || (offset < nic.arena.length &&
                              request->sg_list[i].length <= nic.arena.length - offset));
        bytes += request->sg_list[i].length;
    }
    REQUIRE(!is_inline || bytes <= nic.inline_bytes);
    uint64_t offset = request->wr.rdma.remote_addr - nic.peers.ring_address;
    if (request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
        REQUIRE(request->wr.rdma.rkey == nic.peers.ring_key && offset < nic.arena.length &&
                offset + bytes <= nic.arena.length / 2);
}

static int post_sends(struct ibv_qp *pair, struct ibv_send_wr *request,
                      struct ibv_send_wr **refused)
{
    (void)pair, (void)refused;
    for (; request; request = request->next) {
        check_send(request);
        REQUIRE(++nic.sends <= SEND_SLOTS);
        if (request->send_flags & IBV_SEND_SIGNALED) {
            nic.signalled++;
            nic.last_signalled = nic.sends;
        }
    }
    return 0;
}

static struct ibv_mr *register_memory(struct ibv_pd *domain, void *memory, size_t bytes,
                                      uint64_t address, unsigned access)
{
    (void)domain, (void)address, (void)access;
    nic.arena = (struct ibv_mr){.addr = memory, .length = bytes};
    return &nic.arena;
}

static int withdraw_memory(struct ibv_mr *key)
{
    (void)key;
    return 0;
}

static struct ibv_qp *create_pair(struct ibv_pd *domain, struct ibv_qp_init_attr *attributes)
{
    (void)domain;
    nic.inline_bytes = attributes->cap.max_inline_data;
    static struct ibv_context context = {
        .ops = {.post_recv = post_receives, .post_send = post_sends}};
    static struct ibv_qp pair = {.context = &context};
    return &pair;
}

static int modify_pair(struct ibv_qp *pair, struct ibv_qp_attr *attributes, int mask)
{
    (void)pair;
    if (!(mask & IBV_QP_PATH_MTU))
        return 0;
    REQUIRE(attributes->path_mtu <= IBV_MTU_1024);
    return attributes->path_mtu < IBV_MTU_256 ? EINVAL : 0;
}

static int query_port(struct ibv_context *context, uint8_t number,
                      struct _compat_ibv_port_attr *attributes)
{
    (void)context, (void)number;
    ((struct ibv_port_attr *)attributes)->state = IBV_PORT_ACTIVE;
    return 0;
}

static int destroy_pair(struct ibv_qp *pair)
{
    (void)pair;
    return 0;
}

WRAP(enum status, poller_join)
(struct nic *joiner, struct loop *loop, int entries, struct poller **joined, struct error *error)
{
    (void)joiner, (void)loop, (void)entries, (void)joined, (void)error;
    return STATUS_OK;
}

WRAP(void, poller_leave)(struct poller *poller, const struct completer *leaver, int entries)
{
    (void)poller, (void)leaver, (void)entries;
}

WRAP(void, poller_expect)(struct poller *poller)
{
    (void)poller;
}

WRAP(struct ibv_cq *, poller_queue)(const struct poller *poller)
{
    (void)poller;
    static struct ibv_cq queue = {.cqe = SEND_SLOTS + VERBS_RECEIVES};
    return &queue;
}

static void begin(struct attempt *attempt, struct input *input)
{
    (void)input;
    static const struct settings settings = {.rdma_gid_index = SETTING_UNSET,
                                             .rdma_ack_timeout = 1};
    static struct fabric fabric = {
        .settings = &settings,
        .ibv = {.ibv_reg_mr_iova2 = register_memory,
                .ibv_query_port = query_port,
                .ibv_dereg_mr = withdraw_memory,
                .ibv_create_qp = create_pair,
                .ibv_modify_qp = modify_pair,
                .ibv_destroy_qp = destroy_pair},
        .ports = {{{.is_infiniband = true, .mtu = IBV_MTU_1024, .max_message_bytes = MIB}}, 1},
        .nics = {{&fabric.ibv, fabric.ports.items, &fabric,
                  .limits = {.max_qp_wr = SEND_SLOTS, .max_sge = PARTS_PER_SEND}}},
        .lock = PTHREAD_RWLOCK_INITIALIZER,
    };
    attempt->route.transport = &verbs_transport;
    attempt->route.params.fabric = &fabric;
}

static void swap(const union offer *ours, const union offer *peers)
{
    (void)ours;
    nic.peers = peers->verbs;
}

/* The ring, its mirror, and the records of what each end has exposed. */
static size_t reach(const struct channel *channel)
{
    (void)channel;
    return nic.arena.length;
}

/* With no receive posted, a NIC turns the write away. */
static void announce(struct channel *channel, uint32_t immediate)
{
    (void)channel;
    if (nic.receives == 0)
        return;
    nic.receives--;
    nic.completer->completed(nic.completer, &(struct ibv_wc){.opcode = IBV_WC_RECV_RDMA_WITH_IMM,
                                                             .imm_data = htonl(immediate)});
}

static void receive(const struct channel *channel, uint64_t bytes)
{
    (void)channel, (void)bytes;
    for (; nic.signalled > 0; nic.signalled--)
        nic.completer->completed(nic.completer, &(struct ibv_wc){.opcode = IBV_WC_RDMA_WRITE});
    nic.sends -= nic.last_signalled;
    nic.last_signalled = 0;
}

static void end(void)
{
    nic = (__typeof__(nic)){0};
}

const struct peer verbs_peer = {begin, swap, reach, announce, receive, end};
