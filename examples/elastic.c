/* A job that outlives its workers. It adds up the numbers below STEPS * BATCH, one batch in each
 * step.
 *
 *     cc examples/elastic.c $(pkg-config --cflags --libs gradsum) -o elastic
 *     gradsum run --workers 4 --min-workers 2 -- ./elastic 1000
 *
 * Kill any of the workers, and the total is still right. */
#include <gradsum.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    BATCH = 64
};

/* All that a newcomer needs. */
struct state {
    int64_t step;
    int64_t total;
};

static gradsum_status take_step(gradsum_context *job, struct state *state)
{
    int64_t sum = 0;
    for (int i = gradsum_rank(job); i < BATCH; i += gradsum_size(job))
        sum += state->step * BATCH + i;
    usleep(10000); /* as if that were hard */

    gradsum_status status =
        gradsum_push_pull(job, "sum", &sum, &sum, 1, GRADSUM_I64, GRADSUM_SUM, NULL, NULL);
    if (status == GRADSUM_OK)
        status = gradsum_commit(job);
    if (status == GRADSUM_OK)
        *state = (struct state){state->step + 1, state->total + sum};
    return status;
}

/* Until the end, or until the job regroups. */
static gradsum_status work(gradsum_context *job, struct state *state, int64_t steps)
{
    struct state latest = *state; /* a broadcast that fails may leave anything */
    gradsum_status status =
        gradsum_broadcast(job, &latest, sizeof latest, GRADSUM_U8, 0, NULL, NULL);
    if (status != GRADSUM_OK)
        return status;
    *state = latest;
    printf("rank %d of %d at step %" PRId64 "\n", gradsum_rank(job), gradsum_size(job),
           state->step);
    fflush(stdout);
    while (status == GRADSUM_OK && state->step < steps)
        status = take_step(job, state);
    return status;
}

int main(int argc, char **argv)
{
    int64_t steps = argc > 1 ? strtoll(argv[1], NULL, 10) : 100;
    struct state state = {0, 0};
    gradsum_context *job = NULL;
    gradsum_status status = gradsum_init(NULL, &job);
    while (status == GRADSUM_OK && (status = work(job, &state, steps)) == GRADSUM_REGROUPED)
        status = gradsum_regroup(&job);
    if (status == GRADSUM_OK)
        status = gradsum_finalize(job);
    if (status != GRADSUM_OK) {
        fprintf(stderr, "%s\n", gradsum_last_error());
        return 1;
    }
    printf("total %" PRId64 "\n", state.total);
    return 0;
}
