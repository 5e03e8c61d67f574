/* Times whole training steps on a case's batches. tests/benchmarks/bert_throughput.py runs it. */
#include <stdio.h>

#include "common/base/cli.h"
#include "common/base/clock.h"
#include "tests/model/rig/files.h"
#include "worker/apps/bert/model/backend.h"

static void time_step(struct bert_model *model, const struct test_case *test_case, int step)
{
    static const struct bert_update update = {
        BERT_ADAMW,      .learning_rate = 1e-5, .beta1 = 0.9,   .beta2 = 0.999,
        .epsilon = 1e-6, .weight_decay = 0.01,  .clip_norm = 1,
    };
    const struct bert_batch *batch = &test_case->batches[step];
    struct bert_pass pass = whole_step(batch, step);
    struct bert_report report;
    struct error error;
    double start = clock_now();
    must(bert_model_accumulate(model, batch, &pass, &error), &error);
    must(bert_model_update(model, &update, &error), &error);
    must(bert_model_report(model, &report, &error), &error);
    double seconds = clock_now() - start;
    double loss = report.masked.loss / report.masked.count + report.next.loss / report.next.count;
    printf("{\"seconds\": %.9g, \"loss\": %.9g, \"flops\": %.9g}\n", seconds, loss,
           bert_batch_flops(batch, &test_case->config));
}

int main(int argc, char **argv)
{
    const char *path = NULL;
    int device = BERT_DEVICE_AUTO;
    int precision = BERT_PRECISION_AUTO;
    bool paced = false;
    struct bert_backend_options where = {0};
    const struct cli_option options[] = {
        {"case", CLI_TEXT, &path, "FILE", "as written by cases.py", .required = true},
        {"device", CLI_CHOICE, &device, "NAME", "where to compute", .choices = bert_device_names},
        {"precision", CLI_CHOICE, &precision, "NAME", "in what", .choices = bert_precision_names},
        {"cuda-graphs", CLI_FLAG, &where.uses_graphs, .help = "as in gradsum-bert train"},
        {"fused-gelu", CLI_FLAG, &where.fuses_gelu, .help = "likewise"},
        {"paced", CLI_FLAG, &paced, .help = "start each step when a byte comes on stdin"},
        {0},
    };
    const struct cli_command command = {
        .name = "model-throughput",
        .usage = "--case FILE [OPTION...]",
        .summary = "Trains one step on each batch, and prints a line of JSON for each.",
        .example = "model-throughput --case /tmp/case --device cuda",
        .options = options,
    };
    cli_parse(&command, argc, argv);

    where.device = device;
    where.precision = precision;
    struct test_case test_case;
    struct bert_backend *backend;
    struct bert_model *model;
    struct error error;
    test_case_read(&test_case, path);
    must(bert_backend_open(&where, &backend, &error), &error);
    must(bert_model_create(backend, &test_case.config, &test_case.limits, &model, &error), &error);
    must(bert_model_initialize(model, 1, &error), &error);
    setlinebuf(stdout);
    printf("{\"backend\": \"%s\"}\n", backend->description);
    for (int step = 0; step < test_case.batch_count && (!paced || getchar() != EOF); step++)
        time_step(model, &test_case, step);

    bert_model_destroy(model);
    bert_backend_close(backend);
    test_case_free(&test_case);
    return 0;
}
