/* `scenario NAME [WORD]` is one rank of a job that uses only gradsum.h. It exits with 1 after an
 * error from the library, which it prints, and with 3 when a check of its own fails. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "gradsum.h"

struct rank {
    gradsum_context *job;
    int rank;
    int size;
    const char *word;
};

#define CHECK(condition) ((condition) ? (void)0 : check_failed(#condition, __FILE__, __LINE__))
_Noreturn void check_failed(const char *condition, const char *file, int line);

#define REFUSED(call, words) \
    CHECK((call) == GRADSUM_ERROR_ARGUMENT && strstr(gradsum_last_error(), words))

void must(gradsum_status status);
void finish(gradsum_handle *handle);
void *allocate(size_t bytes);
uint64_t mix(uint64_t value);

size_t size_of(gradsum_dtype dtype);

/* Small whole numbers, and their halves and quarters, are exact in every floating type. */
void put(void *array, gradsum_dtype dtype, uint64_t index, double value);
double get(const void *array, gradsum_dtype dtype, uint64_t index);

/* Checks every reduction in every wire format, and returns a digest of this rank's results. */
uint64_t digest_wire_formats(const struct rank *self);

/* Prints this rank's process id, for the test that waits for it. */
void announce(const struct rank *self);

/* Connections are made when they are first used. */
void use_every_server(const struct rank *self);

/* Checks sends, receives and uneven all-to-alls of up to `most` elements. */
void pass_messages(const struct rank *self, uint64_t most);

void run_collectives(const struct rank *self);
void run_numerics(const struct rank *self);
void run_chain(const struct rank *self);
void run_rank_order(const struct rank *self);
void run_named(const struct rank *self);
void run_wire(const struct rank *self);
void run_use_counts(const struct rank *self);
void run_wire_means(const struct rank *self);
void run_wire_disagree(const struct rank *self);
void run_overtake(const struct rank *self);
void run_refusals(const struct rank *self);
void run_forks(const struct rank *self);
void run_memory(const struct rank *self);
void run_wrong_buffers(const struct rank *self);
void run_late(const struct rank *self);
void run_abort_halfway(const struct rank *self);
void run_disagree(const struct rank *self);
void run_shapes(const struct rank *self);
void run_orphans(const struct rank *self);
void run_straggler(const struct rank *self);
void run_linger(const struct rank *self);
void run_idle(const struct rank *self);
void run_hang_up(const struct rank *self);
void run_until_told(const struct rank *self);
void run_endless(const struct rank *self);
void run_until(const struct rank *self);
void run_paced(const struct rank *self);
void run_groups(const struct rank *self);
void run_all_but_one(const struct rank *self);
void run_groups_until(const struct rank *self);
void run_group_costs(const struct rank *self);
void run_group_mishap(const struct rank *self);
void run_messages(const struct rank *self);
void run_message_mishap(const struct rank *self);
