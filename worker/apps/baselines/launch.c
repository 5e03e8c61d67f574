/* Makes a gradsum job of the processes that mpirun has started. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/module.h"
#include "common/launch/process.h"
#include "common/settings/placement.h"
#include "common/settings/settings.h"
#include "worker/apps/baselines/baseline.h"

/* Every process offers to host the scheduler, and all take the first one's offer. */
struct offer {
    char host[SETTING_TEXT_SIZE];
    int port;
    char secret[128]; /* empty if the user has chosen one */
};

static void make_offer(struct offer *offer)
{
    gethostname(offer->host, sizeof offer->host - 1);
    offer->port = process_reserve_port();
    if (environment_lookup(environ, "GRADSUM_SECRET") ||
        environment_lookup(environ, "GRADSUM_SECRET_FILE"))
        return;
    process_export_random("GRADSUM_SECRET");
    snprintf(offer->secret, sizeof offer->secret, "%s", getenv("GRADSUM_SECRET"));
}

/* The job carries little but the losses, so each process may as well be a machine. */
static void export_job(int rank, int size, const struct offer *offer)
{
    if (!environment_lookup(environ, "DMLC_PS_ROOT_URI"))
        process_export("DMLC_PS_ROOT_URI", "%s", offer->host);
    if (!environment_lookup(environ, "DMLC_PS_ROOT_PORT"))
        process_export("DMLC_PS_ROOT_PORT", "%d", offer->port);
    if (offer->secret[0])
        process_export("GRADSUM_SECRET", "%s", offer->secret);
    process_export("GRADSUM_HOST_SCHEDULER", "1");
    process_export("DMLC_NUM_WORKER", "%d", size);
    process_export("DMLC_NUM_SERVER", "0");
    process_export("DMLC_WORKER_ID", "%d", rank);
    process_export("BYTEPS_LOCAL_SIZE", "1");
}

enum status baseline_launch_mpi_job(struct error *error)
{
    if (environment_lookup(environ, "GRADSUM_MACHINE_KEY"))
        return FAIL(error, STATUS_ARGUMENT,
                    "start --comm mpi with mpirun alone, not with gradsum run or gradsum-worker");
    const void *table;
    TRY(module_load("mpi", sizeof(struct baseline_module), &table, error));
    const struct baseline_module *mpi = table;
    struct offer offer = {0};
    struct ranks ranks;
    make_offer(&offer);
    /* Open MPI's own choice takes up to twice as long as its ring, where links are the limit. */
    setenv("OMPI_MCA_coll_tuned_use_dynamic_rules", "1", 0);
    setenv("OMPI_MCA_coll_tuned_allreduce_algorithm", "4", 0);
    TRY(mpi->launch(true, &ranks, error));
    TRY(ranks_broadcast(&ranks, &offer, sizeof offer, error));
    if (ranks.size > 1)
        export_job(ranks.rank, ranks.size, &offer);
    else if (offer.secret[0])
        unsetenv("GRADSUM_SECRET"); /* another launcher's processes would each have their own */
    return STATUS_OK;
}
