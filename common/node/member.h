/* A node's life in a job: one state machine, which workers, servers and the simulator all drive.
 * It runs on the mesh's loop 0, and never waits.
 *
 *     JOINING --roster--> CONNECTING --all connected--> RUNNING
 *
 * From the last two, a new roster leads to CONNECTING again, and being told to stand by leads to
 * STANDING_BY. From any, the verdict leads to ENDED, and loop 0 then stops.
 *
 * A node never decides alone why the job has failed. It reports what it saw and waits for the
 * scheduler's verdict, which is the first report to arrive; so all nodes name the same cause. Only
 * when no scheduler can be found is the verdict the node's own. The answer to a
 * link fault is usually a new roster. */
#pragma once

#include "common/base/thread.h"
#include "common/node/gauge/flood.h"
#include "common/node/gauge/meter.h"
#include "common/node/join.h"
#include "common/node/link_reports.h"
#include "common/node/search.h"

enum member_state {
    MEMBER_JOINING,
    MEMBER_CONNECTING,
    MEMBER_RUNNING,
    MEMBER_STANDING_BY,
    MEMBER_ENDED,
};

struct member;

/* What a worker or a server adds. All are called on loop 0, and the first five while no other loop
 * runs. */
struct member_role {
    enum role role;
    uint32_t (*loop_count)(const struct member *member);

    /* A roster has come, and its loops exist. May be NULL. */
    enum status (*follow)(struct member *member, struct error *error);

    /* The epoch's first connections are made: use them, and call member_report_ready(). */
    enum status (*connect)(struct member *member, struct error *error);

    /* Let go of them, and of the epoch's streams. It may not have been given any. */
    void (*disconnect)(struct member *member);

    /* The connections stay open until the member is closed, but nothing runs on them again. */
    void (*end)(struct member *member, const struct error *verdict);

    void (*hear)(struct member *member, const Gs__Envelope *envelope); /* all other messages */

    /* A new scheduler knows nothing of what this node has asked or been told. May be NULL. */
    void (*restate)(struct member *member);
};

struct member {
    const struct settings *settings;
    const struct member_role *role;
    struct joiner joiner;
    struct control *control; /* NULL in a job of one process */
    struct mesh mesh;
    struct link_reports link_reports;
    struct floods floods;
    struct link_meter meter;
    struct task task, connected;

    /* Loop 0's. */
    enum member_state state;
    struct roster *roster; /* the latest; NULL before the first */
    char scheduler_address[ADDRESS_SIZE];
    struct search search;

    pthread_mutex_t mutex; /* guards what follows */
    pthread_cond_t changed;
    char label[LABEL_SIZE];
    struct packed last_roster; /* as it came, for a deputy */
    bool knows_agreement;      /* of the generation in it */
    bool is_leaving;           /* before the job ends, or it has reported a failure */
    bool has_reported_failure;
    Gs__Goodbye goodbye;      /* if it is leaving, and has not failed */
    struct error own_verdict; /* if it is leaving, and the scheduler is lost */
    bool has_verdict, has_ended;
    struct error verdict;
};

/* Prepares loop 0. `streams` is for the lanes of groups that this node serves. On failure too, the
 * caller closes the member. */
enum status member_open(struct member *member, const struct settings *settings,
                        const struct member_role *role, struct stream_acceptor streams,
                        struct error *error);

/* Either of these starts the life cycle. The second takes over the roster of a job of one. */
enum status member_join(struct member *member, struct error *error);
enum status member_stand_alone(struct member *member, struct roster *roster, struct error *error);

/* Stops loop 0, and has the role disconnect. */
void member_stop(struct member *member);
void member_close(struct member *member);

/* The rest is for any thread. Without a scheduler, messages go nowhere. */

void member_send(struct member *member, const Gs__Envelope *envelope);
void member_report_ready(struct member *member, Gs__Ready ready); /* on loop 0 */

/* The scheduler lets a server go at once, and the workers when all have called this. */
void member_leave(struct member *member, Gs__Goodbye goodbye);

/* The latest roster that carries tensors, which the caller frees; or NULL. */
Gs__Envelope *member_recall(struct member *member, bool *is_agreed);

/* Reports this node's own failure, worded to follow its label. */
void member_report_failure(struct member *member, const struct error *error);

/* These set and clear a flag that member_await() may be waiting for. */
void member_signal(struct member *member, bool *flag);
void member_clear_signal(struct member *member, bool *flag);

/* These two are not for loop 0. The first fails if the job ends before the flag is set. The second
 * gives the verdict. Both give up with the interrupt's error. */
enum status member_await(struct member *member, const bool *flag, struct interrupt interrupt,
                         struct error *error);
enum status member_await_end(struct member *member, struct interrupt interrupt,
                             struct error *error);

/* Reports the failure, and replaces it by the verdict. */
enum status member_fail(struct member *member, struct error *error);

/* The job's failure, or STATUS_OK. */
enum status member_check(struct member *member, struct error *error);

/* The seconds for which a peer may be out of reach on the data plane. */
double member_patience(const struct member *member);
