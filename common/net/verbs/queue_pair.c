#include "common/net/verbs/queue_pair.h"

#include <errno.h>
#include <math.h>
#include <string.h>

#include "common/base/clock.h"
#include "proto/frame.h"

enum {
    WISHED_INLINE_BYTES = 192,
    RETRIES = 6,          /* Soft-RoCE takes 7 to mean "for ever" */
    NOT_READY_DELAY = 12, /* 0.64 ms; credits keep it from being needed */
    HOP_LIMIT = 255,
    PACKET_NUMBER_MASK = 0xffffff,
};

static enum status modify(const struct queue_pair *pair, struct ibv_qp_attr *attributes, int mask,
                          struct error *error)
{
    errno = pair->nic->ibv->ibv_modify_qp(pair->qp, attributes, IBV_QP_STATE | mask);
    return errno ? nic_fail(pair->nic, "connect a queue pair", error) : STATUS_OK;
}

/* No device says how much it can send inline, except by refusing. */
static enum status create(struct queue_pair *pair, struct ibv_cq *queue, struct error *error)
{
    const struct nic *nic = pair->nic;
    if (nic->limits.max_qp_wr < (int)max_u64(SEND_SLOTS, VERBS_RECEIVES) ||
        nic->limits.max_sge < PARTS_PER_SEND || queue->cqe < SEND_SLOTS + VERBS_RECEIVES)
        return FAIL(error, STATUS_UNSUPPORTED, "cannot use %s, whose queues are too short",
                    nic->port->name);
    for (int wish = WISHED_INLINE_BYTES; wish >= 0 && !pair->qp; wish -= FRAME_ALIGNMENT) {
        struct ibv_qp_init_attr attributes = {
            .send_cq = queue,
            .recv_cq = queue,
            .cap = {SEND_SLOTS, VERBS_RECEIVES, PARTS_PER_SEND, 1, (uint32_t)wish},
            .qp_type = IBV_QPT_RC,
        };
        pair->qp = nic->ibv->ibv_create_qp(nic->domain, &attributes);
        pair->inline_bytes = attributes.cap.max_inline_data;
    }
    return pair->qp ? STATUS_OK : nic_fail(nic, "make a queue pair", error);
}

enum status queue_pair_open(struct queue_pair *pair, const struct nic *nic, struct ibv_cq *queue,
                            struct verbs_offer *own, struct error *error)
{
    /* A late packet for an earlier queue pair of the same number must not fit into this one. */
    *pair = (struct queue_pair){nic,
                                .first_packet = (uint64_t)(clock_now() * 1e9) & PACKET_NUMBER_MASK};
    TRY(create(pair, queue, error));
    *own = (struct verbs_offer){
        .queue_pair = pair->qp->qp_num,
        .lid = nic->port->lid,
        .mtu = nic->port->mtu,
        .flags = (nic->port->is_infiniband ? VERBS_IS_INFINIBAND : 0) |
                 (nic->port->needs_grh ? VERBS_NEEDS_GRH : 0),
        .first_packet = pair->first_packet,
    };
    memcpy(own->gid, nic->port->gid, sizeof own->gid);
    struct ibv_qp_attr attributes = {
        .qp_state = IBV_QPS_INIT,
        .pkey_index =
            nic->port->is_infiniband ? (uint16_t)nic->fabric->settings->rdma_pkey_index : 0,
        .port_num = nic->port->number,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
    };
    return modify(pair, &attributes, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, error);
}

/* A LID is enough within an InfiniBand subnet, except for a virtual function. RoCE always goes by
 * GID. */
static struct ibv_ah_attr path_to(const struct port *port, const struct settings *settings,
                                  const struct verbs_offer *peers)
{
    struct ibv_ah_attr path = {
        .dlid = peers->lid,
        .sl = (uint8_t)settings->rdma_service_level,
        .port_num = port->number,
        .is_global = !port->is_infiniband || port->needs_grh || (peers->flags & VERBS_NEEDS_GRH) ||
                     settings->rdma_gid_index != SETTING_UNSET ||
                     memcmp(port->gid, peers->gid, SUBNET_BYTES) != 0,
    };
    if (path.is_global) {
        memcpy(path.grh.dgid.raw, peers->gid, sizeof peers->gid);
        path.grh.sgid_index = (uint8_t)port->gid_index;
        path.grh.hop_limit = HOP_LIMIT;
        path.grh.traffic_class = (uint8_t)settings->rdma_traffic_class;
    }
    return path;
}

enum status queue_pair_connect(const struct queue_pair *pair, const struct verbs_offer *peers,
                               struct error *error)
{
    const struct settings *settings = pair->nic->fabric->settings;
    const struct port *port = pair->nic->port;
    if (!(peers->flags & VERBS_IS_INFINIBAND) == port->is_infiniband)
        return FAIL(error, STATUS_SETTING, "one uses InfiniBand and the other RoCE");
    if (nic_is_down(pair->nic))
        return FAIL(error, STATUS_SYSTEM, "its port %s is down", port->name);
    struct ibv_qp_attr attributes = {
        .qp_state = IBV_QPS_RTR,
        .path_mtu = (enum ibv_mtu)min_u64(port->mtu, peers->mtu),
        .dest_qp_num = peers->queue_pair,
        .rq_psn = peers->first_packet,
        .min_rnr_timer = NOT_READY_DELAY,
        .ah_attr = path_to(port, settings, peers),
    };
    TRY(modify(pair, &attributes,
               IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                   IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
               error));
    attributes = (struct ibv_qp_attr){
        .qp_state = IBV_QPS_RTS,
        .sq_psn = pair->first_packet,
        .timeout = (uint8_t)ceil(log2(settings->rdma_ack_timeout / RDMA_TIMEOUT_UNIT)),
        .retry_cnt = RETRIES,
        .rnr_retry = RETRIES,
    };
    return modify(pair, &attributes,
                  IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                      IBV_QP_MAX_QP_RD_ATOMIC,
                  error);
}

void queue_pair_halt(const struct queue_pair *pair)
{
    if (pair->qp)
        pair->nic->ibv->ibv_modify_qp(pair->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR},
                                      IBV_QP_STATE);
}
