/* Linked with gradsum-bert's main(), this stands for machines of given speeds. PACES lists seconds
 * by rank, and each micro-batch's passes are stretched to that long by sleeping. Only the thread
 * that computes sleeps, as when it waits for a slow GPU. */
#include <stdlib.h>

#include "common/base/clock.h"
#include "worker/apps/bert/model/model.h"

typedef enum status accumulate(struct bert_model *model, const struct bert_batch *batch,
                               const struct bert_pass *pass, struct error *error);

accumulate real_accumulate __asm__("__real_bert_model_accumulate");
accumulate paced_accumulate __asm__("__wrap_bert_model_accumulate");

static double own_pace(void)
{
    char *paces = getenv("PACES"), *rank = getenv("RANK");
    double pace = 0;
    for (long i = paces && rank ? strtol(rank, NULL, 10) : -1; i >= 0; i--)
        pace = strtod(paces, &paces);
    return pace;
}

/* It sleeps first, so that gradients leave as late as on a slow machine. */
enum status paced_accumulate(struct bert_model *model, const struct bert_batch *batch,
                             const struct bert_pass *pass, struct error *error)
{
    static double computing_seconds;
    if (own_pace() > computing_seconds) {
        const struct timespec rest = clock_timespec(own_pace() - computing_seconds);
        nanosleep(&rest, NULL);
    }
    double start = clock_now();
    enum status status = real_accumulate(model, batch, pass, error);
    computing_seconds = clock_now() - start;
    return status;
}
