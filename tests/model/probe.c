/* Trains on a case's batches with dropout off, and leaves what Python needs to check it. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/cli.h"
#include "tests/model/rig/files.h"
#include "worker/apps/bert/model/backend.h"

struct probe {
    const char *folder;
    struct bert_backend_options backend;
    struct bert_update update;
};

/* Each parameter of a plane is the file FOLDER/PREFIX.NAME, of raw floats. */
static void exchange(const struct probe *probe, struct bert_model *model, const char *prefix,
                     enum bert_plane plane, bool load)
{
    for (int i = 0; i < bert_model_parameter_count(model); i++) {
        const struct bert_parameter *parameter = bert_model_parameter(model, i);
        uint64_t count = parameter->count;
        struct error error;
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/%s.%s", probe->folder, prefix, parameter->name);
        float *values = malloc(count * sizeof *values);
        FILE *file = fopen(path, load ? "rb" : "wb");
        bool moved = values && file;
        if (moved && load) {
            moved = fread(values, sizeof *values, count, file) == count;
            must(bert_model_write(model, parameter->name, plane, values, count, &error), &error);
        } else if (moved) {
            must(bert_model_read(model, parameter->name, plane, values, count, &error), &error);
            moved = fwrite(values, sizeof *values, count, file) == count;
        }
        if (!moved || fclose(file) != 0)
            must(FAIL_ERRNO(&error, "cannot use %s", path), &error);
        free(values);
    }
}

static void step(const struct probe *probe, struct bert_model *model,
                 const struct bert_batch *batch, int number)
{
    struct error error;
    struct bert_report report;
    struct bert_pass pass = whole_step(batch, number);
    char prefix[32];
    snprintf(prefix, sizeof prefix, "gradient%d", number);
    must(bert_model_accumulate(model, batch, &pass, &error), &error);
    exchange(probe, model, prefix, BERT_GRADIENTS, false);
    must(bert_model_update(model, &probe->update, &error), &error);
    must(bert_model_report(model, &report, &error), &error);
    printf("{\"masked_loss\": %.9g, \"next_loss\": %.9g, \"masked_correct\": %.0f, "
           "\"next_correct\": %.0f, \"gradient_norm\": %.9g}\n",
           report.masked.loss / report.masked.count, report.next.loss / report.next.count,
           report.masked.correct, report.next.correct, report.gradient_norm);
}

static struct probe parse(int argc, char **argv)
{
    struct probe probe = {
        .update = {.learning_rate = 1e-2,
                   .beta1 = 0.9,
                   .beta2 = 0.99,
                   .epsilon = 1e-6,
                   .weight_decay = 0.1},
        .backend.precision = BERT_PRECISION_FP32,
    };
    int device = BERT_DEVICE_CPU;
    int optimizer = BERT_ADAMW;
    const struct cli_option options[] = {
        {"folder", CLI_TEXT, &probe.folder, "DIR", "holds the files `case` and `initial.NAME`",
         .required = true},
        {"device", CLI_CHOICE, &device, "NAME", "where to compute", .choices = bert_device_names},
        {"optimizer", CLI_CHOICE, &optimizer, "NAME", "which", .choices = bert_optimizer_names},
        {"clip", CLI_NUMBER, &probe.update.clip_norm, "NORM", "0 for none", .max = 1e9},
        {0},
    };
    const struct cli_command command = {
        .name = "model-probe",
        .usage = "--folder DIR [OPTION...]",
        .summary = "Writes each step's gradients and the final weights, and prints the losses.",
        .example = "model-probe --folder /tmp/case --optimizer lamb",
        .options = options,
    };
    cli_parse(&command, argc, argv);
    probe.backend.device = device;
    probe.update.optimizer = optimizer;
    return probe;
}

int main(int argc, char **argv)
{
    struct probe probe = parse(argc, argv);
    struct test_case test_case;
    struct bert_backend *backend;
    struct bert_model *model;
    struct error error;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/case", probe.folder);
    test_case_read(&test_case, path);
    test_case.config.hidden_dropout_prob = 0;
    test_case.config.attention_probs_dropout_prob = 0;
    must(bert_backend_open(&probe.backend, &backend, &error), &error);
    must(bert_model_create(backend, &test_case.config, &test_case.limits, &model, &error), &error);

    exchange(&probe, model, "initial", BERT_WEIGHTS, true);
    for (int i = 0; i < test_case.batch_count; i++)
        step(&probe, model, &test_case.batches[i], i);
    exchange(&probe, model, "final", BERT_WEIGHTS, false);

    bert_model_destroy(model);
    bert_backend_close(backend);
    test_case_free(&test_case);
    return 0;
}
