#include "tests/simulation/host.h"

#include <search.h>
#include <string.h>

#include "tests/simulation/program/workload.h"
#include "tests/simulation/world/control.h"
#include "tests/simulation/world/network.h"

/* Stands in for a loop's thread: each post wakes it, after a delay. */
struct runner {
    struct loop *loop; /* first, so that a loop's address can stand for its runner in a search */
    struct host *host;
    bool is_woken;
    struct task marker; /* behind the tasks that it was woken for */
    bool reached_marker;
};

static void *runners;

__typeof__(loop_post) __real_loop_post, __wrap_loop_post;

static int compare_loops(const void *one, const void *other)
{
    return memcmp(one, other, sizeof(struct loop *));
}

static void reach_marker(struct task *marker)
{
    CONTAINER_OF(marker, struct runner, marker)->reached_marker = true;
}

/* A failed job stops its loops, which then never reach the marker. */
static void run_loop(void *subject)
{
    struct runner *runner = subject;
    runner->is_woken = runner->reached_marker = false;
    __real_loop_post(runner->loop, &runner->marker);
    do
        loop_step(runner->loop);
    while (!runner->reached_marker && !runner->host->has_verdict);
    if (runner->host->context.pipeline)
        workload_collect(runner->host);
}

void __wrap_loop_post(struct loop *loop, struct task *task)
{
    struct runner *runner = *(struct runner **)tfind(&loop, &runners, compare_loops);
    __real_loop_post(loop, task);
    if (!runner->is_woken)
        soon(&runner->host->actor, run_loop, runner);
    runner->is_woken = true;
}

static void open_loops(struct host *host, uint32_t count)
{
    struct mesh *mesh = &host->context.member.mesh;
    struct error error;
    MUST(mesh_open(mesh, count, &error));
    for (uint32_t i = 0; i < count; i++) {
        struct runner *runner = allocate(sizeof *runner);
        *runner = (struct runner){mesh->loops[i], host, .marker.run = reach_marker};
        if (!tsearch(runner, &runners, compare_loops))
            fail("out of memory");
    }
}

void host_open(struct host *host)
{
    host->context.member = (struct member){
        .settings = &job.settings,
        .control = control_of(host),
        .mesh.faults = control_faults(host),
    };
    intake_init(&host->context.intake);
}

/* A real probe waits on another thread, so the figures are drawn. */
static void report_figures(struct host *host)
{
    Gs__Ready ready = GS__READY__INIT;
    ready.epoch = host->context.member.mesh.roster->epoch;
    ready.bytes_per_second = host->is_server ? 0 : any_magnitude(1 << 16, 1 << 24);
    ready.round_trip = host->actor.pace;
    control_post(host, ENVELOPE(READY, ready, &ready));
}

/* With the first roster that carries tensors. */
static void start(struct host *host)
{
    struct gradsum_context *context = &host->context;
    struct member *member = &context->member;
    uint32_t lanes_per_order = (uint32_t)member->latest->geometry.lanes_per_order;
    struct error error;
    member->roster = member->latest;
    open_loops(host, host->is_server ? 1 + below(lanes_per_order) : lanes_per_order);
    if (host->is_server)
        return;
    MUST(lanes_open(&context->lanes, &member->mesh, &error));
    MUST(pipeline_open(member, &context->lanes, &context->intake, &context->pipeline, &error));
    workload_start(host);
}

static void disconnect(struct host *host)
{
    lanes_disconnect(&host->context.lanes);
    mesh_disconnect(&host->context.member.mesh);
}

void host_follow_roster(void *subject)
{
    struct host *host = subject;
    struct member *member = &host->context.member;
    struct error error;
    if (host->has_verdict)
        return;
    disconnect(host);
    member->mesh.roster = member->latest = host->next_roster;
    host->next_roster = NULL;
    host->reported_link_fault = false;
    if (roster_measures(member->latest)) {
        report_figures(host);
        return;
    }
    if (!member->roster)
        start(host);
    network_connect(host);
    MUST(lanes_connect(&host->context.lanes, &member->mesh, &error));
}

void host_end(struct host *host)
{
    struct control_hooks hooks = intake_hooks(&host->context.intake);
    bool is_dismissed = strstr(host->verdict.message, "goes on without this server");
    host->has_verdict = true;
    if (is_dismissed && !host->is_struck)
        fail("%s was dropped for nothing: %s", host->name, host->verdict.message);
    if (host->is_server)
        host_exit(host);
    else if (host->verdict.status != STATUS_OK)
        hooks.failed(hooks.owner, &host->verdict);
}

void host_exit(struct host *host)
{
    disconnect(host);
    host->actor.gone = true;
}
