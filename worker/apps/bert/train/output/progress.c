#include "worker/apps/bert/train/output/progress.h"

#include <inttypes.h>
#include <math.h>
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
    double seconds = pace * record->steps_left;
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

void progress_init(struct progress *progress, const struct progress_setup *setup)
{
    *progress = (struct progress){
        .run = *setup,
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
    int width = (int)sizeof full_bar - 1,
        filled = (int)(width * record->position.step / progress->run.steps);
    struct amount left = time_left(progress, record);
    fprintf(stderr, "\r[%-*.*s] step %" PRId64 "/%" PRId64 ", %.0f %s left\033[K", width, filled,
            full_bar, record->position.step, progress->run.steps, left.value, left.unit);
    progress->bar_shown = true;
}

static void show_line(struct progress *progress, const struct record *record)
{
    const struct step_sums *sums = &progress->sums;
    double rate = sums->sequences / progress->seconds;
    struct amount flops = flop_rate(progress), left = time_left(progress, record);
    progress_clear(progress);
    fprintf(stderr,
            "step %" PRId64 "/%" PRId64 "  loss %.3f (masked LM %.3f)  %.1f sequences/s in total, "
            "%.1f per %s  %.0f%% waiting for communication  %.1f %s  epoch %.2f (%.1f%% of the "
            "corpus seen)  "
            "%.0f %s left\n",
            record->position.step, progress->run.steps, scores_loss(&sums->scores),
            score_loss(&sums->scores.masked), rate, rate / progress->run.ranks,
            progress->run.on_gpus ? "GPU" : "process",
            100 * progress->times.waiting_seconds / progress->times.seconds, flops.value,
            flops.unit, record->position.epochs, 100 * fmin(record->position.epochs, 1), left.value,
            left.unit);
    if (progress->steps_skipped > 0)
        fprintf(stderr,
                "step %" PRId64 ": skipped %" PRId64 " update%s so far, as gradients overflowed\n",
                record->position.step, progress->skipped_in_all,
                progress->skipped_in_all == 1 ? "" : "s");
}

static void show_held_out(const struct record *record)
{
    const struct scores *scores = &record->held_out;
    char next[64] = "";
    if (scores->next.count > 0)
        snprintf(next, sizeof next, "; next sentence %.3f, %.1f%% right", score_loss(&scores->next),
                 100 * scores->next.correct / scores->next.count);
    fprintf(stderr, "step %" PRId64 "  held-out loss %.3f (masked LM %.3f, %.1f%% right%s)\n",
            record->position.step, scores_loss(scores), score_loss(&scores->masked),
            100 * scores->masked.correct / scores->masked.count, next);
}

static void add_record(struct progress *progress, const struct record *record)
{
    struct step_sums *sums = &progress->sums;
    scores_add(&sums->scores, &record->sums.scores);
    sums->sequences += record->sums.sequences;
    sums->flops += record->sums.flops;
    progress->times.seconds += record->times.seconds;
    progress->times.waiting_seconds += record->times.waiting_seconds;
    progress->seconds += record->seconds;
    progress->steps_summed++;
    progress->steps_skipped += record->skipped;
    progress->skipped_in_all += record->skipped;
}

void progress_add(struct progress *progress, const struct record *record)
{
    double now = clock_now();
    add_record(progress, record);
    if (progress->line_time == 0 || now >= progress->line_time + LINE_SECONDS ||
        record->position.step == progress->run.steps || record_has_held_out(record)) {
        show_line(progress, record);
        if (record_has_held_out(record))
            show_held_out(record);
        *progress = (struct progress){.run = progress->run,
                                      .terminal = progress->terminal,
                                      .line_time = now,
                                      .skipped_in_all = progress->skipped_in_all};
    } else if (progress->terminal && now >= progress->bar_time + BAR_SECONDS) {
        show_bar(progress, record);
        progress->bar_time = now;
    }
}
