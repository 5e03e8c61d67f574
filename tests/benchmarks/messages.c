/* `message-worker PATTERN BYTES ITERATIONS` is one rank that times messages. Rank 0 prints the
 * median in seconds, and the bytes that the busiest link carries in one direction.
 *
 *   one-way    rank 0 sends to rank 1
 *   both-ways  they send to each other
 *   ring       each rank sends to the next
 *   uneven     an all-to-all in which a block is up to four times as large as another
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/util.h"
#include "common/sum/sum.h"
#include "gradsum.h"

enum {
    MOST_RANKS = 64,
    MOST_ITERATIONS = 100,
};

static gradsum_context *job;
static const char *pattern;
static uint64_t bytes;

static void must(gradsum_status status)
{
    if (status == GRADSUM_OK)
        return;
    fprintf(stderr, "%s\n", gradsum_last_error());
    exit(1);
}

static uint64_t bytes_between(int from, int to)
{
    int size = gradsum_size(job);
    if (strcmp(pattern, "uneven") == 0)
        return bytes / 4 / size * (1 + scramble((uint64_t)from * MOST_RANKS + to + 1) % 4);
    if (strcmp(pattern, "ring") == 0)
        return to == (from + 1) % size ? bytes : 0;
    return from + to == 1 && (from == 0 || strcmp(pattern, "both-ways") == 0) ? bytes : 0;
}

static void exchange(const char *input, char *output)
{
    int rank = gradsum_rank(job), size = gradsum_size(job), count = 0;
    uint64_t sent[MOST_RANKS], received[MOST_RANKS];
    gradsum_handle *handles[2];
    for (int peer = 0; peer < size; peer++) {
        sent[peer] = bytes_between(rank, peer);
        received[peer] = bytes_between(peer, rank);
    }
    if (strcmp(pattern, "uneven") == 0) {
        must(gradsum_all_to_all_uneven(job, input, sent, output, received, GRADSUM_U8, NULL, NULL));
        return;
    }
    for (int peer = 0; peer < size; peer++) {
        if (sent[peer])
            must(gradsum_send(job, input, bytes, GRADSUM_U8, peer, 0, NULL, &handles[count++]));
        if (received[peer])
            must(gradsum_recv(job, output, bytes, GRADSUM_U8, peer, 0, NULL, NULL,
                              &handles[count++]));
    }
    while (count-- > 0) {
        must(gradsum_wait(handles[count]));
        gradsum_release(handles[count]);
    }
}

static uint64_t busiest_bytes(void)
{
    uint64_t most = 0;
    for (int rank = 0; rank < gradsum_size(job); rank++) {
        uint64_t out = 0, in = 0;
        for (int peer = 0; peer < gradsum_size(job); peer++) {
            out += peer == rank ? 0 : bytes_between(rank, peer);
            in += peer == rank ? 0 : bytes_between(peer, rank);
        }
        most = max_u64(most, max_u64(out, in));
    }
    return most;
}

static int compare_times(const void *one, const void *other)
{
    double a = *(const double *)one, b = *(const double *)other;
    return (a > b) - (a < b);
}

int main(int argc, char **argv)
{
    double times[MOST_ITERATIONS];
    if (argc != 4)
        return 2;
    pattern = argv[1];
    bytes = strtoull(argv[2], NULL, 10);
    uint64_t iterations = clamp_u64(strtoull(argv[3], NULL, 10), 1, MOST_ITERATIONS);
    must(gradsum_init(NULL, &job));
    char *input = NULL;
    must(gradsum_size(job) <= MOST_RANKS ? gradsum_alloc(job, 2 * bytes, (void **)&input)
                                         : GRADSUM_ERROR_ARGUMENT);
    for (uint64_t i = 0; i < iterations; i++) {
        must(gradsum_barrier(job, NULL, NULL));
        double began = clock_now();
        exchange(input, input + bytes);
        times[i] = clock_now() - began;
    }
    must(gradsum_allreduce(job, times, times, iterations, GRADSUM_F64, GRADSUM_MAX, NULL, NULL));
    qsort(times, iterations, sizeof *times, compare_times);
    if (gradsum_rank(job) == 0)
        printf("%.9f %llu\n", times[iterations / 2], (unsigned long long)busiest_bytes());
    must(gradsum_finalize(job));
    return 0;
}
