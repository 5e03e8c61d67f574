/* gradsum-server: a server that takes signals. */
#include "common/node/daemon.h"
#include "server/server.h"

/* Told to stop, it goes on summing until the workers have been told to do without it. */
static enum status await_end(struct member *member, struct interrupt stop, struct error *error)
{
    if (member_await_end(member, stop, error) == STATUS_OK)
        return STATUS_OK;
    loop_lock(member->mesh.loops[0]);
    enum member_state state = member->state;
    loop_unlock(member->mesh.loops[0]);
    if (state == MEMBER_JOINING)
        return member_fail(member, error);
    member_leave(member);
    return member_await_end(member, (struct interrupt){0}, error);
}

static enum status serve(const struct settings *settings, struct interrupt stop,
                         struct error *error)
{
    struct server_node server;
    enum status status = server_start(&server, settings, error);
    if (status == STATUS_OK)
        status = await_end(&server.member, stop, error);
    server_close(&server);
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
