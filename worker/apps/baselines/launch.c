#include "worker/apps/baselines/launch.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/module.h"
#include "common/launch/process.h"
#include "common/settings/placement.h"
#include "common/settings/settings.h"
#include "worker/apps/baselines/library.h"

/* Every process offers to host the scheduler, and all take the first one's offer. */
struct card {
    char host[SETTING_TEXT_SIZE];
    int port;
    char secret[128]; /* empty if the user has chosen one */
};

static void write_card(struct card *card)
{
    gethostname(card->host, sizeof card->host - 1);
    card->port = process_reserve_port();
    if (environment_lookup(environ, "GRADSUM_SECRET") ||
        environment_lookup(environ, "GRADSUM_SECRET_FILE"))
        return;
    process_export_random("GRADSUM_SECRET");
    snprintf(card->secret, sizeof card->secret, "%s", getenv("GRADSUM_SECRET"));
}

/* The job carries little but the losses, so each process may as well be a machine. */
static void export_job(int rank, int size, const struct card *card)
{
    if (!environment_lookup(environ, "DMLC_PS_ROOT_URI"))
        process_export("DMLC_PS_ROOT_URI", "%s", card->host);
    if (!environment_lookup(environ, "DMLC_PS_ROOT_PORT"))
        process_export("DMLC_PS_ROOT_PORT", "%d", card->port);
    if (card->secret[0])
        process_export("GRADSUM_SECRET", "%s", card->secret);
    process_export("GRADSUM_HOST_SCHEDULER", "1");
    process_export("DMLC_NUM_WORKER", "%d", size);
    process_export("DMLC_NUM_SERVER", "0");
    process_export("DMLC_WORKER_ID", "%d", rank);
    process_export("BYTEPS_LOCAL_SIZE", "1");
}

enum status mpi_launch(struct error *error)
{
    if (environment_lookup(environ, "GRADSUM_MACHINE_KEY"))
        return FAIL(error, STATUS_ARGUMENT,
                    "start --comm mpi with mpirun alone, not with gradsum run or gradsum-worker");
    const void *table;
    TRY(module_load("mpi", sizeof(struct ring_library), &table, error));
    const struct ring_library *library = table;
    struct card card = {0};
    int rank = 0, size = 0;
    write_card(&card);
    TRY(library->introduce(&rank, &size, &card, sizeof card, error));
    if (size > 1)
        export_job(rank, size, &card);
    else if (card.secret[0])
        unsetenv("GRADSUM_SECRET"); /* another launcher's processes would each have their own */
    return STATUS_OK;
}
