/* What a node does once it has reached the scheduler: it opens its data port and its RDMA devices,
 * and asks to join. */
#pragma once

#include "common/net/mesh.h"
#include "common/node/control.h"
#include "common/node/place.h"

struct joiner {
    const struct settings *settings; /* borrowed */
    enum role role;
    struct place place;
    uint64_t id;
    struct keys keys;

    /* From the first time that it joins. */
    bool is_listening;
    char address[ADDRESS_SIZE];
    int port, deputy_port;
    int deputy_fd; /* listens there until a deputy takes it over; or -1 */
    Gs__Rdma rdma;
    struct error rdma_problem;
};

enum status joiner_init(struct joiner *joiner, const struct settings *settings, enum role role,
                        struct error *error);

/* What to call the node until a roster names it. */
void joiner_label(const struct joiner *joiner, char label[LABEL_SIZE]);

/* `label` is borrowed, and `address` is the one that reached the scheduler. A node that cannot be
 * reached does not join, or a peer's failure to connect could become the verdict first. */
enum status joiner_listen(struct joiner *joiner, const char *label, struct mesh *mesh,
                          const char address[ADDRESS_SIZE], struct error *error);

/* `resumption` may be NULL. */
void joiner_join(struct joiner *joiner, struct control *control, Gs__Resumption *resumption);
