/* Where the callers' threads meet the progress thread. It holds a group's unfinished requests, its
 * tensor names and the job's failure, under one lock. Any thread may call. */
#pragma once

#include "worker/lib/intake/request.h"
#include "worker/lib/runtime.h"

enum {
    REQUEST_TEXT_SIZE = 768
};

struct intake {
    pthread_mutex_t mutex;
    pthread_cond_t drained;

    const struct group_info *group;
    struct task *task; /* posted on the progress thread whenever there is news */

    void *names; /* a tsearch() tree */
    struct name *newest_name;
    uint32_t name_count;
    struct request *oldest;
    struct request *newest;
    struct request_list unready[ORDER_COUNT];
    uint64_t submitted[ORDER_COUNT];
    struct request_list unready_messages;
    uint64_t retired_count;
    struct claims claims;
    bool awaits_claim; /* the first unready collective does */

    struct departure {
        bool known;
        char who[LABEL_SIZE];
        uint64_t submitted;
    } departures[ORDER_COUNT]; /* of the ranks that have left, the one that had done least */

    atomic_bool has_left;
    struct error failure;
};

struct name {
    char text[MAX_NAME_BYTES + 1]; /* first, so that a text can stand for a name in a search */
    struct description description;
    int32_t wished_priority;
    bool warned;
    uint64_t uses;
    const struct request *in_flight;
    struct name *older;

    bool has_id; /* the scheduler has answered with the two below, which no longer change */
    uint32_t id;
    int32_t priority;
};

void intake_init(struct intake *intake, const struct group_info *group, struct task *task);
void intake_free(struct intake *intake);

/* The scheduler's messages for this group. */
void intake_hear_id(struct intake *intake, const Gs__TensorId *answer);
void intake_hear_departure(struct intake *intake, const Gs__Leaving *leaving);
bool intake_has_submitted(struct intake *intake, const Gs__StallQuery *query);

/* Holds the request until it has finished. `name` is NULL for a collective. */
enum status intake_submit(struct intake *intake, struct request *request, const char *name,
                          int32_t priority, struct error *error);

/* Moves to `ready` the requests that can start. STATUS_PENDING if some wait for a GPU. */
enum status intake_take_ready(struct intake *intake, struct request_list *ready,
                              struct error *error);

/* The request's last step has been handed to the stage. If nothing can spoil it now, streams may
 * wait for it. Their callers cannot tell when we will see it finish, so its name is free too. */
enum status intake_seal(struct intake *intake, struct request *request, struct error *error);

/* `failure` is NULL for success. The job goes on either way. */
void intake_finish(struct intake *intake, struct request *request, const struct error *failure);

/* STATUS_ARGUMENT if a buffer of an unfinished request starts within these bytes. */
enum status intake_check_unused(struct intake *intake, const void *memory, size_t bytes,
                                struct error *error);

/* The failure that was given to the next, or STATUS_OK. */
enum status intake_check(struct intake *intake, struct error *error);

/* Refuses further requests, and ends all others. Nothing may be using their buffers any more. */
void intake_fail(struct intake *intake, const struct error *failure);

/* Which request it is, and how far it has come. */
struct progress {
    uint64_t order;
    uint64_t sequence;
    uint64_t steps; /* any count that grows while it moves */
};

/* For the progress thread: describes the oldest unfinished request; false if there is none. A send
 * or a receive counts only if there is nothing else, and as moving while any other request ends,
 * since it may be meant to wait long. */
bool intake_describe_oldest(struct intake *intake, struct progress *progress, char *text,
                            size_t size);

/* For the same, when there is one: has the scheduler find out who holds it up. */
void intake_report_stall(struct intake *intake, const char *complaint, bool gives_up);

/* Tells the group that this rank will submit no more, unless it has done so. */
void intake_announce_leaving(struct intake *intake);

/* Tells a new scheduler of the names, and of that. */
void intake_restate(struct intake *intake);

/* Whether it has done that, and all of its messages have been taken. */
bool intake_is_closed(struct intake *intake);

/* Waits for what it has submitted. */
enum status intake_drain(struct intake *intake, struct error *error);
