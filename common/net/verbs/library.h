/* libibverbs, loaded at run time so that the programs work without it. The calls of the data path
 * are inline in its header, and go straight to the device's driver. */
#pragma once

#include <infiniband/verbs.h>

#include "common/base/status.h"

#define IBV_FUNCTIONS(X)        \
    X(_ibv_query_gid_ex)        \
    X(ibv_ack_async_event)      \
    X(ibv_ack_cq_events)        \
    X(ibv_alloc_pd)             \
    X(ibv_close_device)         \
    X(ibv_create_comp_channel)  \
    X(ibv_create_cq)            \
    X(ibv_create_qp)            \
    X(ibv_dealloc_pd)           \
    X(ibv_dereg_mr)             \
    X(ibv_destroy_comp_channel) \
    X(ibv_destroy_cq)           \
    X(ibv_destroy_qp)           \
    X(ibv_event_type_str)       \
    X(ibv_fork_init)            \
    X(ibv_free_device_list)     \
    X(ibv_get_async_event)      \
    X(ibv_get_cq_event)         \
    X(ibv_get_device_list)      \
    X(ibv_modify_qp)            \
    X(ibv_open_device)          \
    X(ibv_query_device)         \
    X(ibv_query_port)           \
    X(ibv_reg_mr_iova2)         \
    X(ibv_wc_status_str)

/* The header hides this function behind a macro that would link to the library. */
#undef ibv_query_port

struct ibv {
#define IBV_MEMBER(name) __typeof__(name) *name; /* NOLINT(bugprone-macro-parentheses) */
    IBV_FUNCTIONS(IBV_MEMBER)
#undef IBV_MEMBER
};

/* The library stays loaded until the process ends. */
enum status ibv_load(struct ibv *ibv, struct error *error);
