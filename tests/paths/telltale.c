/* One rank that sends a phrase of its own kind over each kind of connection, and checks what comes
 * back. The bitwise OR of equal tensors is the same phrase, so results show it too. */
#include <err.h>
#include <stdio.h>
#include <string.h>

#include "gradsum.h"

enum {
    BYTES = 600000,
    MOST_RANKS = 16,
};

static char input[BYTES], output[BYTES];

static void must(gradsum_status status)
{
    if (status != GRADSUM_OK)
        errx(1, "%s", gradsum_last_error());
}

static const char *filled_with(const char *phrase)
{
    for (size_t i = 0; i < BYTES; i++)
        input[i] = phrase[i % strlen(phrase)];
    return input;
}

static void check(gradsum_status status)
{
    must(status);
    if (memcmp(input, output, BYTES) != 0)
        errx(3, "got another tensor than '%.16s'", input);
}

int main(void)
{
    gradsum_context *job = NULL, *group = NULL;
    gradsum_handle *sending = NULL;
    must(gradsum_init(NULL, &job));
    int rank = gradsum_rank(job), size = gradsum_size(job), ranks[MOST_RANKS];
    for (int i = 0; i < MOST_RANKS; i++)
        ranks[i] = i;
    must(gradsum_group_create(job, ranks, size < MOST_RANKS ? size : MOST_RANKS, NULL, &group));

    check(gradsum_allreduce(job, filled_with("secret allreduce"), output, BYTES, GRADSUM_U8,
                            GRADSUM_BOR, NULL, NULL));
    check(gradsum_push_pull(job, "name", filled_with("secret push_pull"), output, BYTES, GRADSUM_U8,
                            GRADSUM_BOR, NULL, NULL));
    check(gradsum_allreduce(group, filled_with("secret of a group"), output, BYTES, GRADSUM_U8,
                            GRADSUM_BOR, NULL, NULL));
    must(gradsum_send(job, filled_with("secret message"), BYTES, GRADSUM_U8, (rank + 1) % size, 0,
                      NULL, &sending));
    check(gradsum_recv(job, output, BYTES, GRADSUM_U8, (rank + size - 1) % size, 0, NULL, NULL,
                       NULL));
    must(gradsum_wait(sending));
    gradsum_release(sending);
    must(gradsum_finalize(group));
    must(gradsum_finalize(job));
    return 0;
}
