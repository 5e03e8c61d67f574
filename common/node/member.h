/* What workers and servers do alike to take part in a job: join it, and wire up each epoch. */
#pragma once

#include "common/net/mesh.h"
#include "common/net/verbs/fabric.h"
#include "common/node/client.h"

struct member {
    const struct settings *settings;
    struct interrupt interrupt; /* the caller's way to give up */
    struct control *control;
    int listener;
    struct keys keys;
    struct fabric *fabric; /* NULL without RDMA */

    /* The first roster that carries tensors lasts until the member is closed. What it says of the
     * workers and the geometry holds in every later epoch. */
    struct roster *roster;
    struct roster *latest;
    struct mesh mesh;
};

/* Where the processes of a job on one machine find the scheduler that local rank 0 hosts. */
void endpoint_for_machine(char endpoint[ENDPOINT_SIZE], const struct settings *settings);

/* Reaches the scheduler and asks to join. On failure too, the caller closes the member. */
enum status member_join(struct member *member, enum role role, struct control_hooks hooks,
                        struct error *error);

/* Call when control_await() has announced a roster, with nothing left that uses the connections.
 * Closes those, and takes the new roster. */
void member_next_roster(struct member *member);

/* Replaces the mesh by one with new loops, for the latest roster. */
enum status member_open_mesh(struct member *member, uint32_t loop_count, struct error *error);

/* The seconds for which a peer may be silent on the data plane. */
double member_patience(const struct member *member);

/* STATUS_PENDING if this epoch has come to nothing, so that control_await() is due. The loops must
 * not run until the next roster has been taken. */
enum status member_connect(struct member *member, struct error *error);

/* Ends a wait when the job has failed or the caller gives up. */
struct interrupt member_interrupt(struct member *member);

/* The same, and with STATUS_PENDING when the epoch is over. */
struct interrupt member_epoch_interrupt(struct member *member);

/* Answers a measuring epoch. */
void member_report_ready(struct member *member, Gs__Ready figures);

/* Makes this node's failure the job's, and replaces `error` by the verdict. */
enum status member_fail(struct member *member, struct error *error);

void member_close(struct member *member);
