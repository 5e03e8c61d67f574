#include "common/launch/replacement.h"

#include <math.h>
#include <signal.h>

#include "common/base/clock.h"
#include "common/base/log.h"

static const double first_pause = 1, longest_pause = 60;
static const double seconds_to_prove =
    30;                                   /* in the job, after which earlier losses are forgotten */
static const double seconds_for_news = 2; /* what a member says sooner may be from before */

enum {
    MOST_FUTILE_STARTS = 5,
    UNREACHABLE = 255,
};

bool replacement_is_waiting(const struct child *child)
{
    return child->is_replacement && !child->auxiliary && child->standing == STANDING_OUTSIDE;
}

bool replacement_is_straggler(const struct job_view *job, const struct child *child)
{
    return job->has_ended_well && child->replaceable && child->standing <= STANDING_MEMBER;
}

/* A first worker's news may be on its way. */
static bool is_in_job(const struct child *child)
{
    return child->pid > 0 && !child->auxiliary && child->standing <= STANDING_MEMBER &&
           !replacement_is_waiting(child);
}

/* Replacements alone would begin a second job. */
static bool goes_on(const struct job_view *job)
{
    for (int i = 0; i < job->family->count && !job->has_ended_well; i++) {
        if (is_in_job(&job->family->children[i]))
            return true;
    }
    return false;
}

/* Then a deputy's verdict may never come here, but they all say so while they go on. */
static bool have_all_moved(const struct job_view *job)
{
    for (int i = 0; i < job->family->count; i++) {
        if (is_in_job(&job->family->children[i]) && !job->family->children[i].has_moved)
            return false;
    }
    return goes_on(job);
}

static void doubt(struct job_view *job, bool has_verdict)
{
    if (job->doubted_at == 0 || has_verdict)
        job->doubted_at = clock_now();
    job->has_verdict |= has_verdict;
}

static void trust(struct job_view *job)
{
    job->doubted_at = 0;
    job->has_verdict = false;
}

double replacement_end_of_doubt(const struct job_view *job)
{
    if (job->doubted_at == 0)
        return INFINITY;
    return job->doubted_at + seconds_for_news + 3 * fmax(job->family->heartbeat_interval, 1) +
           (job->has_verdict ? 0 : job->family->seconds_of_silence);
}

static void end_well(struct job_view *job)
{
    for (int i = 0; i < job->family->count && !job->has_ended_well; i++) {
        const struct child *child = &job->family->children[i];
        if (child->pid > 0 && replacement_is_waiting(child))
            kill(child->pid, SIGTERM);
    }
    job->has_ended_well = true;
    job->loss = 0;
    trust(job);
}

void replacement_hear(struct job_view *job, struct news news)
{
    if (news.machine < 0 || news.machine >= job->family->count)
        return;
    struct child *child = &job->family->children[news.machine];
    if (news.standing == STANDING_MOVED) {
        child->has_moved = true;
        if (clock_now() > job->doubted_at + seconds_for_news)
            trust(job);
        return;
    }
    child->standing = news.standing;
    job->has_begun = true;
    if (news.standing == STANDING_MEMBER)
        child->serves_since = clock_now();
    if (news.standing == STANDING_FINISHED)
        end_well(job);
    else if (news.standing == STANDING_MEMBER || !goes_on(job))
        job->loss = 0;
}

/* A host that is out of reach may come back at any time, so it is never given up. */
static bool plan(const struct job_view *job, struct child *child, int status)
{
    bool was_reached = !(job->family->is_remote && status == UNREACHABLE);
    bool has_served = child->auxiliary ? was_reached : child->standing != STANDING_OUTSIDE;
    if (has_served && clock_now() - child->serves_since >= seconds_to_prove) {
        child->futile_starts = 0;
        child->pause = 0;
    }
    if (was_reached && child->futile_starts++ == MOST_FUTILE_STARTS) {
        log_warning("%s has failed %d times in a row, and is not started again", child->name,
                    child->futile_starts);
        return false;
    }
    child->pause = fmin(fmax(2 * child->pause, first_pause), longest_pause);
    child->due_at = clock_now() + child->pause;
    return true;
}

/* Its verdict is 0 or 1. One that only forwards also exits with 0 if it is told to stop. */
static bool excuses_scheduler(struct job_view *job, struct child *child, int status)
{
    if (status == 0 && !child->is_replacement)
        end_well(job);
    if (status == 0 || job->has_ended_well)
        return true;
    if (job->has_begun) {
        if (status == 1)
            doubt(job, true);
        plan(job, child, status);
        return true;
    }
    /* News that the job has begun may be on its way. If it has not, its nodes fail by themselves.
     */
    return status > 128 && status != UNREACHABLE && plan(job, child, status);
}

static bool excuses_worker(struct job_view *job, struct child *child, int status)
{
    bool was_waiting = replacement_is_waiting(child);
    bool was_in_job = !was_waiting && child->standing <= STANDING_MEMBER;
    if (status == 0) {
        if (was_in_job && !goes_on(job))
            job->loss = 0;
        return true;
    }
    if (!was_waiting && !was_in_job && !goes_on(job))
        return false;
    if (was_in_job && !job->has_ended_well) {
        job->loss = status_prefer(job->loss, status);
        if (have_all_moved(job))
            doubt(job, false);
    }
    if (goes_on(job))
        plan(job, child, status);
    return true;
}

bool replacement_excuses(struct job_view *job, struct child *child, int status)
{
    if (child->vital)
        return excuses_scheduler(job, child, status);
    return child->replaceable && job->has_begun && excuses_worker(job, child, status);
}

struct child *replacement_next(const struct job_view *job)
{
    struct child *next = NULL;
    for (int i = 0; i < job->family->count; i++) {
        struct child *child = &job->family->children[i];
        if (child->due_at > 0 && (!next || child->due_at < next->due_at))
            next = child;
    }
    return next && goes_on(job) && !job->has_verdict ? next : NULL;
}
