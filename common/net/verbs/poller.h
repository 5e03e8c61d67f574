/* A completion queue that several connections of one loop and NIC share. It polls while work keeps
 * completing, and a little longer; then it lets the loop sleep until the NIC interrupts. */
#pragma once

#include "common/net/loop.h"
#include "common/net/verbs/nic.h"

/* Every work request's id is the address of one of these. */
struct completer {
    void (*completed)(struct completer *completer, const struct ibv_wc *completion);
};

struct poller;

/* Finds or makes a poller with room for `entries` more completions. These two are for one of the
 * loop's tasks, or while it is locked or stopped. */
enum status poller_join(struct nic *nic, struct loop *loop, int entries, struct poller **joined,
                        struct error *error);

/* The leaver's queue pair must have been destroyed. It hears of no completion afterwards. */
void poller_leave(struct poller *poller, const struct completer *leaver, int entries);

struct ibv_cq *poller_queue(const struct poller *poller);

/* Starts polling, since an answer is likely to come soon. */
void poller_expect(struct poller *poller);
