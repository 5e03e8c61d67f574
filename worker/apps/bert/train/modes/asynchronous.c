#include "worker/apps/bert/train/modes/asynchronous.h"

#include <math.h>

#include "common/base/clock.h"
#include "worker/apps/bert/train/modes/rounds.h"
#include "worker/apps/bert/train/recovery/signals.h"
#include "worker/apps/bert/train/schedule.h"

/* The step that is being filled. The rounds' thread has it, and the trainer's position, records and
 * output. */
struct filling {
    struct trainer *trainer;
    struct ticket_sums sums;
    int parts;
    double seconds, latest_round;
    double signals[SIGNAL_LIMIT]; /* of all rounds, so that the last step's record has them */
};

static enum status complete_step(struct filling *filling, struct error *error)
{
    struct trainer *trainer = filling->trainer;
    TRY(trainer_publish(trainer, error));
    const struct plan plan = feed_plan_part(&trainer->feed, &trainer->position, 0);
    const struct ticket_sums *total = &filling->sums;
    struct record *record = trainer_record(trainer, plan.after.step);
    *record = (struct record){
        .position = plan.after,
        .steps_left = feed_steps_left(&trainer->feed, &plan),
        .sums = total->sums,
        .times = total->times,
        .seconds = filling->seconds,
        .learning_rate = schedule_update(&trainer->options, plan.step).learning_rate,
        .gradient_norm = total->gradient_norm / filling->parts,
        .skipped = total->skipped > filling->parts - 0.5,
        .loss_scale = (float)(total->loss_scale / filling->parts),
    };
    memcpy(record->sums.signals, filling->signals, sizeof filling->signals);
    trainer->has_learnt |= !record->skipped;
    trainer->position = record->position;
    filling->sums = (struct ticket_sums){0};
    filling->seconds = filling->parts = 0;
    return STATUS_OK;
}

/* A round's figures are shared equally among its parts, which may belong to several steps. */
static enum status count_parts(void *user, const struct ticket_sums *sums, int64_t parts,
                               struct error *error)
{
    struct filling *filling = user;
    double now = clock_now(), seconds = now - filling->latest_round;
    filling->latest_round = now;
    for (int number = 1; number < SIGNAL_LIMIT; number++)
        filling->signals[number] += sums->sums.signals[number];
    for (int64_t i = 0; i < parts; i++) {
        ticket_sums_add(&filling->sums, sums, 1 / (double)parts);
        filling->seconds += seconds / (double)parts;
        if (++filling->parts == filling->trainer->job.size)
            TRY(complete_step(filling, error));
    }
    return STATUS_OK;
}

/* The parts' changes are added up. With a batch n times smaller, Adam moves as far in n steps as
 * the synchronous run does in one if its rate is smaller by the root of n. */
static struct bert_update update_for_part(const struct trainer *trainer, int64_t step)
{
    struct bert_update update = schedule_update(&trainer->options, step);
    double root = sqrt(trainer->job.size);
    update.learning_rate /= root;
    update.weight_decay /= root;
    return update;
}

static enum status run_part(struct trainer *trainer, const struct plan *plan,
                            struct ticket_sums *sums, struct error *error)
{
    const struct bert_update update = update_for_part(trainer, plan->step);
    struct record record = {0};
    struct bert_report report;
    feed_expect(plan);
    TRY(step_compute_alone(trainer, plan, &record, error));
    TRY(bert_model_update(trainer->model, &update, error));
    TRY(bert_model_report(trainer->model, &report, error));
    *sums = (struct ticket_sums){
        .sums = record.sums,
        .gradient_norm = report.gradient_norm,
        .skipped = report.skipped,
        .loss_scale = report.optimizer.loss_scale,
    };
    sums->sums.scores = (struct scores){report.masked, report.next};
    sums->sums.signals[signals_first()] = 1;
    return STATUS_OK;
}

static enum status take_tickets(struct trainer *trainer, struct rounds *rounds,
                                struct position position, struct error *error)
{
    for (const int64_t first_step = position.step, size = trainer->job.size;;) {
        int64_t ticket;
        double start = clock_now();
        TRY(rounds_take(rounds, &ticket, error));
        if (ticket < 0)
            return STATUS_OK;
        double waited = clock_now() - start;
        while (position.step < first_step + ticket / size)
            position = feed_plan_part(&trainer->feed, &position, 0).after;
        const struct plan plan = feed_plan_part(&trainer->feed, &position, (int)(ticket % size));
        struct ticket_sums sums;
        TRY(run_part(trainer, &plan, &sums, error));
        sums.times = (struct step_times){clock_now() - start, waited};
        TRY(rounds_give(rounds, &sums, error));
    }
}

enum status asynchronous_run(struct trainer *trainer, int64_t last_step, struct error *error)
{
    const struct position first = trainer->position;
    struct filling filling = {.trainer = trainer, .latest_round = clock_now()};
    const struct rounds_setup setup = {
        .job = &trainer->job,
        .model = trainer->model,
        .wire = trainer->options.wire,
        .ticket_count = (last_step - first.step) * trainer->job.size,
        .merged = count_parts,
        .user = &filling,
    };
    struct rounds *rounds = NULL;
    enum status status = rounds_open(&setup, &rounds, error);
    if (!status)
        status = take_tickets(trainer, rounds, first, error);
    return rounds ? rounds_close(rounds, status, error) : status;
}
