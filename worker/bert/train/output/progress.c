#include "worker/bert/train/output/progress.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "common/base/clock.h"

#define LINE_SECONDS 5.0
#define BAR_SECONDS 0.2

static const char full_bar[] = "##############################";

struct amount {
    double value;
    const char *unit;
};

static struct amount time_left(const struct progress *progress, const struct record *record)
{
    double pace = progress->seconds / (double)progress->steps_summed;
    double seconds = pace * (double)(progress->steps - record->step);
    if (seconds < 120)
        return (struct amount){seconds, "s"};
    if (seconds < 120 * 60)
        return (struct amount){seconds / 60, "min"};
    if (seconds < 72 * 3600)
        return (struct amount){seconds / 3600, "h"};
    return (struct amount){seconds / 86400, "days"};
}

static struct amount flop_rate(const struct progress *progress)
{
    double rate = progress->sums.flops / progress->seconds;
    return rate < 1e12 ? (struct amount){rate / 1e9, "GFLOP/s"}
                       : (struct amount){rate / 1e12, "TFLOP/s"};
}

void progress_init(struct progress *progress, int64_t steps, int ranks)
{
    *progress = (struct progress){
        .steps = steps,
        .ranks = ranks,
        .terminal = isatty(STDERR_FILENO),
    };
}

void progress_clear(struct progress *progress)
{
    if (progress->bar_shown)
        fputs("\r\033[K", stderr);
    progress->bar_shown = false;
}

static void show_bar(struct progress *progress, const struct record *record)
{
    int width = (int)sizeof full_bar - 1, filled = (int)(width * record->step / progress->steps);
    struct amount left = time_left(progress, record);
    fprintf(stderr, "\r[%-*.*s] step %" PRId64 "/%" PRId64 ", %.0f %s left\033[K", width, filled,
            full_bar, record->step, progress->steps, left.value, left.unit);
    progress->bar_shown = true;
}

static void show_line(struct progress *progress, const struct record *record)
{
    const struct step_sums *sums = &progress->sums;
    double rate = sums->scores.next.count / progress->seconds;
    struct amount flops = flop_rate(progress), left = time_left(progress, record);
    progress_clear(progress);
    fprintf(stderr,
            "step %" PRId64 "/%" PRId64 "  loss %.3f (masked LM %.3f)  %.1f sequences/s in total, "
            "%.1f per process  %.0f%% waiting for communication  %.1f %s  epoch %.2f  "
            "%.0f %s left\n",
            record->step, progress->steps, scores_loss(&sums->scores),
            score_loss(&sums->scores.masked), rate, rate / progress->ranks,
            100 * sums->waiting_seconds / sums->seconds, flops.value, flops.unit, record->epoch,
            left.value, left.unit);
    if (progress->steps_skipped > 0)
        fprintf(stderr,
                "step %" PRId64 ": skipped %" PRId64 " updates whose gradients overflowed\n",
                record->step, progress->steps_skipped);
}

static void show_held_out(const struct record *record)
{
    const struct scores *scores = &record->held_out;
    fprintf(stderr,
            "step %" PRId64 "  held-out loss %.3f (masked LM %.3f, %.1f%% right; next sentence "
            "%.3f, %.1f%% right)\n",
            record->step, scores_loss(scores), score_loss(&scores->masked),
            100 * scores->masked.correct / scores->masked.count, score_loss(&scores->next),
            100 * scores->next.correct / scores->next.count);
}

static void add_score(struct bert_score *total, const struct bert_score *score)
{
    total->loss += score->loss;
    total->count += score->count;
}

static void add_record(struct progress *progress, const struct record *record)
{
    struct step_sums *sums = &progress->sums;
    add_score(&sums->scores.masked, &record->sums.scores.masked);
    add_score(&sums->scores.next, &record->sums.scores.next);
    sums->flops += record->sums.flops;
    sums->seconds += record->sums.seconds;
    sums->waiting_seconds += record->sums.waiting_seconds;
    progress->seconds += record->seconds;
    progress->steps_summed++;
    progress->steps_skipped += record->skipped;
}

void progress_add(struct progress *progress, const struct record *record)
{
    double now = clock_now();
    add_record(progress, record);
    if (progress->line_time == 0 || now >= progress->line_time + LINE_SECONDS ||
        record->step == progress->steps || record_has_held_out(record)) {
        show_line(progress, record);
        if (record_has_held_out(record))
            show_held_out(record);
        progress_init(progress, progress->steps, progress->ranks);
        progress->line_time = now;
    } else if (progress->terminal && now >= progress->bar_time + BAR_SECONDS) {
        show_bar(progress, record);
        progress->bar_time = now;
    }
}
