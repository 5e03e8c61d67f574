/* idle-worker SECONDS: uses both kinds of lane, prints a line, and stays in the job with nothing
 * to do. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "gradsum.h"

static void check(gradsum_status status)
{
    if (status == GRADSUM_OK)
        return;
    fprintf(stderr, "%s\n", gradsum_last_error());
    exit(1);
}

int main(int argc, char **argv)
{
    gradsum_context *job = NULL;
    float value = 1;
    check(gradsum_init(NULL, &job));
    check(gradsum_push_pull(job, "value", &value, &value, 1, GRADSUM_F32, GRADSUM_SUM, NULL, NULL));
    check(gradsum_barrier(job, NULL, NULL));
    puts("idle");
    fflush(stdout);
    sleep(argc > 1 ? (unsigned)strtoul(argv[1], NULL, 10) : 0);
    check(gradsum_finalize(job));
    return 0;
}
