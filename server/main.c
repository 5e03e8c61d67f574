/* gradsum-server: runs a summing engine for every lane, epoch after epoch, until the job ends. */
#include "common/node/daemon.h"
#include "common/node/member.h"
#include "server/engine.h"

/* STATUS_PENDING if the epoch has come to nothing. */
static enum status enter_epoch(struct member *member, struct engines *engines, struct error *error)
{
    mesh_stop(&member->mesh);
    engines_detach(engines);
    member_next_roster(member);

    const struct roster *roster = member->latest;
    uint64_t useful_threads = roster->local_size * roster->geometry.lanes_per_order;
    uint64_t threads = clamp_u64(useful_threads, 1, (uint64_t)member->settings->engine_threads);
    TRY(member_open_mesh(member, (uint32_t)threads, error));
    TRY(member_connect(member, error));
    TRY(engines_attach(engines, &member->mesh, error));
    TRY(mesh_start(&member->mesh, error));
    if (roster_measures(roster))
        member_report_ready(member, (Gs__Ready)GS__READY__INIT);
    else
        log_info("%s is serving", roster_own_label(roster));
    return STATUS_OK;
}

static enum status serve_epochs(struct member *member, struct engines *engines, struct error *error)
{
    TRY(member_join(member, ROLE_SERVER, (struct control_hooks){0}, error));
    for (;;) {
        enum status status = control_await(member->control, member->interrupt, error);
        if (status != STATUS_PENDING)
            return status;
        status = enter_epoch(member, engines, error);
        if (status != STATUS_OK && status != STATUS_PENDING)
            return status;
    }
}

static enum status serve(const struct settings *settings, struct interrupt stop,
                         struct error *error)
{
    struct member member = {.settings = settings, .interrupt = stop};
    struct engines engines = {0};
    enum status status = serve_epochs(&member, &engines, error);
    /* Told to stop, it goes on summing until the workers have been told to do without it. */
    if (status == STATUS_ABORTED && member.roster)
        status = control_leave(member.control, error);
    else if (status != STATUS_OK)
        status = member_fail(&member, error);
    mesh_stop(&member.mesh);
    engines_detach(&engines);
    member_close(&member);
    return status;
}

int main(int argc, char **argv)
{
    static const struct cli_command command = {
        .name = "gradsum-server",
        .usage = "",
        .summary = "Sums a share of a job's tensors, and exits when the job ends.\n"
                   "It may join a running job, and SIGTERM makes it leave one.\n"
                   "The environment configures it; see docs/reference/settings.md.",
        .example = "DMLC_NUM_WORKER=4 DMLC_NUM_SERVER=2 DMLC_PS_ROOT_URI=node0 "
                   "DMLC_PS_ROOT_PORT=9000 gradsum-server",
    };
    return daemon_main(&command, ROLE_SERVER, serve, argc, argv);
}
