#include <stdlib.h>
#include <unistd.h>

#include "scenario.h"

enum {
    COUNT = 50000
};

/* Steps of two named tensors and an allreduce, until the file named by the word exists. A process
 * with GRADSUM_TEST_PAUSE_MS takes that much longer to compute, if its rank is GRADSUM_TEST_SLOW.
 */
void run_straggler(const struct rank *self)
{
    static const char *const names[] = {"weight", "a \"bias\"\\\n\xff \xc3\xa9"};
    static float values[2][COUNT];
    const char *slow = getenv("GRADSUM_TEST_SLOW"), *pause = getenv("GRADSUM_TEST_PAUSE_MS");
    bool is_slow = slow && pause && strtol(slow, NULL, 10) == self->rank;
    for (int i = 0; i < 4; i++)
        must(gradsum_barrier(self->job, NULL, NULL));
    announce(self);
    for (int32_t step = 1, stop = 0; !stop || step <= 6; step++) {
        if (is_slow)
            usleep(1000 * (useconds_t)strtoul(pause, NULL, 10));
        gradsum_handle *handles[2];
        for (int i = 0; i < 2; i++)
            must(gradsum_push_pull(self->job, names[i], values[i], values[i], COUNT, GRADSUM_F32,
                                   GRADSUM_SUM, NULL, &handles[i]));
        finish(handles[0]);
        finish(handles[1]);
        stop = access(self->word, F_OK) == 0;
        must(gradsum_allreduce(self->job, &stop, &stop, 1, GRADSUM_I32, GRADSUM_MAX, NULL, NULL));
    }
}
