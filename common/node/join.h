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
};

enum status joiner_init(struct joiner *joiner, const struct settings *settings, enum role role,
                        struct error *error);

/* What to call the node until a roster names it. */
void joiner_label(const struct joiner *joiner, char label[LABEL_SIZE]);

/* `label` is borrowed, and `address` is the one that reached the scheduler. A node that cannot be
 * reached does not join, or a peer's failure to connect could become the verdict first. */
enum status joiner_join(const struct joiner *joiner, const char *label, struct mesh *mesh,
                        struct control *control, char address[ADDRESS_SIZE], struct error *error);
