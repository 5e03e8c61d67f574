/* Where the callers' threads and the control thread meet the progress thread. It holds every
 * unfinished request, the tensor names and the job's failure, under one lock. Any thread may call.
 */
#pragma once

#include "common/net/mesh.h"
#include "common/node/client.h"
#include "worker/lib/intake/request.h"
#include "worker/lib/observe/counters.h"

struct intake {
    pthread_mutex_t mutex;
    pthread_cond_t drained;

    const struct roster *roster; /* these five are set by intake_attach() */
    struct control *control;     /* NULL in a job of one */
    struct fault_sink faults;
    struct loop *loop;
    struct task *task;

    void *names; /* a tsearch() tree */
    uint32_t name_count;
    struct request *oldest;
    struct request *newest;
    struct request_list unready[ORDER_COUNT];
    uint64_t submitted[ORDER_COUNT];
    struct claims claims;
    bool awaits_claim; /* the first unready collective does */

    struct departure {
        bool known;
        uint32_t rank;
        uint64_t submitted;
    } departures[ORDER_COUNT]; /* of the ranks that have left, the one that had done least */

    struct error failure;
    struct counters counters; /* needs no lock */
    bool notes_times;         /* for a trace; set before the first request */
};

struct name {
    char text[MAX_NAME_BYTES + 1]; /* first, so that a text can stand for a name in a search */
    struct description description;
    int32_t wished_priority;
    bool warned;
    uint64_t uses;
    const struct request *in_flight;

    bool has_id; /* the scheduler has answered with the two below, which no longer change */
    uint32_t id;
    int32_t priority;
};

void intake_init(struct intake *intake);
void intake_free(struct intake *intake);

/* From here on, `task` is posted on the mesh's loop 0 whenever there is news. */
void intake_attach(struct intake *intake, const struct mesh *mesh, struct control *control,
                   struct task *task);
void intake_detach(struct intake *intake);

/* For control_open(). */
struct control_hooks intake_hooks(struct intake *intake);

/* Holds the request until it has finished. `name` is NULL for a collective. */
enum status intake_submit(struct intake *intake, struct request *request, const char *name,
                          int32_t priority, struct error *error);

/* Moves to `ready` the requests that can start. STATUS_PENDING if some wait for a GPU. */
enum status intake_take_ready(struct intake *intake, struct request_list *ready,
                              struct error *error);

/* The request's last step has been handed to the stage. If nothing can spoil it now, streams may
 * wait for it. Their callers cannot tell when we will see it finish, so its name is free too. */
enum status intake_seal(struct intake *intake, struct request *request, struct error *error);

void intake_finish(struct intake *intake, struct request *request);

/* STATUS_ARGUMENT if a buffer of an unfinished request starts within these bytes. */
enum status intake_check_unused(struct intake *intake, const void *memory, size_t bytes,
                                struct error *error);

/* The job's failure, or STATUS_OK. */
enum status intake_check(struct intake *intake, struct error *error);

/* Ends every request with the job's failure. Nothing may be using their buffers any more. */
void intake_fail_all(struct intake *intake);

/* Which request it is, and how far it has come. */
struct progress {
    uint64_t order;
    uint64_t sequence;
    uint64_t partitions;
};

/* For the progress thread: describes the oldest unfinished request; false if there is none. */
bool intake_describe_oldest(struct intake *intake, struct progress *progress, char *text,
                            size_t size);

/* For the same, when there is one: has the scheduler find out who holds it up. */
void intake_report_stall(struct intake *intake, const char *complaint, bool gives_up);

/* Tells the job that this rank will submit no more, and waits for what it has submitted. */
enum status intake_drain(struct intake *intake, struct error *error);
