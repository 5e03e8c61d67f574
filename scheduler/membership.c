#include "scheduler/membership.h"

#include <inttypes.h>
#include <math.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/net/socket.h"
#include "proto/frame.h"
#include "scheduler/phrases.h"

/* The settings that shape the data plane, which all nodes that set them must set alike. */
static const struct {
    const char *name;
    size_t offset;
    const char *const *choices; /* for the values from 1 on, if they are not numbers */
} wish_fields[] = {
    {"GRADSUM_WINDOW_BYTES", offsetof(Gs__Geometry, window_bytes), NULL},
    {"GRADSUM_CHUNK_BYTES", offsetof(Gs__Geometry, chunk_bytes), NULL},
    {"BYTEPS_PARTITION_BYTES", offsetof(Gs__Geometry, partition_bytes), NULL},
    {"BYTEPS_SCHEDULING_CREDIT", offsetof(Gs__Geometry, credit), NULL},
    {"GRADSUM_LANES", offsetof(Gs__Geometry, lanes_per_order), NULL},
    {"GRADSUM_WORKER_SHARE", offsetof(Gs__Geometry, worker_share), worker_share_names},
    {"GRADSUM_MIN_WORKERS", offsetof(Gs__Geometry, min_machines), NULL},
    {"GRADSUM_MAX_STALENESS", offsetof(Gs__Geometry, max_staleness), NULL},
};

void membership_init(struct membership *membership, const struct settings *settings,
                     struct outbox outbox)
{
    *membership = (struct membership){
        .settings = settings,
        .outbox = outbox,
        .attempt = settings_attempt(settings),
        .machine_count = (uint32_t)settings->machine_count,
        .server_count = settings_distributed(settings) ? (uint32_t)settings->server_count : 0,
        .local_size = 1,
        .wishes = message_wishes(settings),
    };
}

static void free_peer(void *item)
{
    struct peer *peer = item;
    session_free(&peer->session);
    message_free(peer->envelope);
    free(peer->farewell);
    free(peer);
}

void membership_free(struct membership *membership)
{
    tdestroy(membership->by_token, free_peer);
    free(membership->nodes);
}

static int compare_tokens(const void *one, const void *other)
{
    return memcmp(one, other, sizeof(uint64_t));
}

struct peer *membership_find_server(const struct membership *membership, uint64_t id)
{
    for (int list = 0; list < 2; list++) {
        for (struct peer *peer = list ? membership->standing_by : membership->newest; peer;
             peer = peer->older) {
            if (peer->join->is_server && peer->join->node->id == id)
                return peer;
        }
    }
    return NULL;
}

struct peer *membership_find(const struct membership *membership, uint64_t token)
{
    struct peer **found = tfind(&token, &membership->by_token, compare_tokens);
    return found ? *found : NULL;
}

static enum status check_equal(const char *who, const char *what, uint64_t its, const char *other,
                               uint64_t others, struct error *error)
{
    if (its == others)
        return STATUS_OK;
    return FAIL(error, STATUS_SETTING, "%s has %s=%" PRIu64 ", but %s has %" PRIu64, who, what, its,
                other, others);
}

static enum status merge_wishes(Gs__Geometry *merged, const Gs__Geometry *wishes, const char *who,
                                struct error *error)
{
    for (size_t i = 0; i < COUNT_OF(wish_fields); i++) {
        uint64_t *agreed = (uint64_t *)((char *)merged + wish_fields[i].offset);
        uint64_t wished = *(const uint64_t *)((const char *)wishes + wish_fields[i].offset);
        const char *const *choices = wish_fields[i].choices;
        if (wished && *agreed && wished != *agreed && choices)
            return FAIL(error, STATUS_SETTING, "%s has %s=%s, but another node has %s", who,
                        wish_fields[i].name, choices[wished - 1], choices[*agreed - 1]);
        if (wished && *agreed)
            TRY(check_equal(who, wish_fields[i].name, wished, "another node", *agreed, error));
        *agreed = max_u64(*agreed, wished);
    }
    return STATUS_OK;
}

static bool worker_is_sound(const Gs__Join *join)
{
    return join->local_size >= 1 && join->local_size <= MAX_LOCAL_SIZE &&
           join->local_rank < join->local_size && join->machine >= SETTING_UNSET &&
           join->machine < (int64_t)join->machine_count;
}

static bool texts_are_sound(const Gs__Join *join)
{
    const char *const names[] = {join->node->host, join->machine_key, join->boot_id, join->network,
                                 join->link};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (strlen(names[i]) > MAX_NAME_BYTES)
            return false;
    }
    return strlen(join->node->address) < ADDRESS_SIZE;
}

static bool is_duration(double seconds)
{
    return seconds > 0 && isfinite(seconds);
}

static bool is_well_formed(const Gs__Join *join)
{
    return join->node && join->node->port <= UINT16_MAX && join->node->deputy_port <= UINT16_MAX &&
           geometry_is_within_limits(join->wishes) && texts_are_sound(join) &&
           is_duration(join->timeout) && is_duration(join->heartbeat_interval) &&
           join->encryption < ENCRYPTION_COUNT && (join->is_server || worker_is_sound(join));
}

static bool takes_any_name(const struct membership *membership)
{
    return membership->follows_workers && !membership->settings->job_name[0];
}

bool membership_may_ever_admit(const struct membership *membership, const Gs__Join *join)
{
    return is_well_formed(join) && (takes_any_name(membership) ||
                                    strcmp(join->job_name, membership->settings->job_name) == 0);
}

static bool is_jobs_name(const struct membership *membership, const char *name)
{
    const struct peer *first = membership->first_worker;
    if (!takes_any_name(membership))
        return strcmp(name, membership->settings->job_name) == 0;
    return !first || strcmp(name, first->join->job_name) == 0;
}

static enum origin compare_attempt(const struct membership *membership, uint32_t attempt)
{
    if (attempt == membership->attempt || attempt == 0 || membership->attempt == 0)
        return ORIGIN_THIS_ATTEMPT;
    return attempt < membership->attempt ? ORIGIN_EARLIER_ATTEMPT : ORIGIN_LATER_ATTEMPT;
}

/* A server may be as nameless as the scheduler. */
enum origin membership_origin(const struct membership *membership, const Gs__Join *join)
{
    bool serves_any = join->is_server && takes_any_name(membership) && !join->job_name[0];
    if (!serves_any && !is_jobs_name(membership, join->job_name))
        return ORIGIN_OTHER_JOB;
    return compare_attempt(membership, join->attempt);
}

bool membership_is_of_job(const struct membership *membership, const char *job_name,
                          uint32_t attempt)
{
    return is_jobs_name(membership, job_name) &&
           compare_attempt(membership, attempt) == ORIGIN_THIS_ATTEMPT;
}

static enum status check_origin(const struct membership *membership, const Gs__Join *join,
                                const char *who, struct error *error)
{
    enum origin origin = membership_origin(membership, join);
    if (origin == ORIGIN_OTHER_JOB)
        return FAIL(error, STATUS_SETTING,
                    "%s is of another job: its GRADSUM_JOB_NAME, or its launcher's job id, is not "
                    "the scheduler's",
                    who);
    if (origin != ORIGIN_THIS_ATTEMPT)
        return FAIL(error, STATUS_SETTING,
                    "%s is of another attempt of the job: it has GRADSUM_RESTART_COUNT=%u, but the "
                    "scheduler has %u",
                    who, join->attempt - 1, membership->attempt - 1);
    return STATUS_OK;
}

static void label_newcomer(char who[LABEL_SIZE], const Gs__Join *join)
{
    snprintf(who, LABEL_SIZE, "a %s (host %.80s)", join->is_server ? "server" : "worker",
             join->node->host);
}

/* A server sees every gradient. Without a secret, only the count says that one was asked for. */
static enum status check_wanted(const struct membership *membership, const Gs__Join *join,
                                const char *who, struct error *error)
{
    const struct settings *settings = membership->settings;
    if (join->resumption)
        return STATUS_OK;
    if (!join->is_server && settings->secret.size == 0 && membership_is_elastic(membership) &&
        membership_is_complete(membership))
        return FAIL(error, STATUS_SETTING,
                    "%s comes after the job has begun; replacements can join only a job that has "
                    "GRADSUM_SECRET or GRADSUM_SECRET_FILE set for every role",
                    who);
    if (!join->is_server || settings->secret.size > 0 ||
        membership->servers_ever < (uint32_t)settings->server_count)
        return STATUS_OK;
    return FAIL(error, STATUS_SETTING,
                "%s is beyond this job's DMLC_NUM_SERVER=%d; further servers can join only a job "
                "that has GRADSUM_SECRET or GRADSUM_SECRET_FILE set for every role",
                who, settings->server_count);
}

enum status membership_screen(const struct membership *membership, const Gs__Join *join,
                              struct error *error)
{
    if (!is_well_formed(join))
        return FAIL(error, STATUS_SETTING,
                    "its request to join is malformed, or not of protocol version %d",
                    PROTOCOL_VERSION);
    char who[LABEL_SIZE];
    label_newcomer(who, join);
    TRY(check_origin(membership, join, who, error));
    return check_wanted(membership, join, who, error);
}

static enum status refuse_transport(const char *label, const Gs__Join *other,
                                    const char *others_label, struct error *error)
{
    if (other->rdma_problem[0])
        return FAIL(error, STATUS_SETTING, "%s has DMLC_ENABLE_RDMA set, but %s %s", label,
                    others_label, other->rdma_problem);
    return FAIL(error, STATUS_SETTING,
                "%s uses RDMA, but %s uses TCP; set DMLC_ENABLE_RDMA alike on every worker and "
                "server",
                label, others_label);
}

static enum status check_transport(const struct membership *membership, const Gs__Join *join,
                                   const char *who, struct error *error)
{
    bool is_late = membership_is_complete(membership);
    for (const struct peer *other = membership->newest; other; other = other->older) {
        bool is_ready = is_late ? other->join->node->uses_rdma : join_offers_rdma(other->join);
        if (join->rdma == GS__RDMA__RDMA_REQUIRED && !is_ready)
            return refuse_transport(who, other->join, other->label, error);
        if (other->join->rdma == GS__RDMA__RDMA_REQUIRED && !join_offers_rdma(join))
            return refuse_transport(other->label, join, who, error);
    }
    return STATUS_OK;
}

static enum status check_join(const struct membership *membership, const Gs__Join *join,
                              const char *who, struct error *error)
{
    const char *self = "the scheduler";
    TRY(check_equal(who, "protocol version", join->protocol, self, PROTOCOL_VERSION, error));
    TRY(check_equal(who, "DMLC_NUM_WORKER", join->machine_count, self,
                    (uint64_t)membership->settings->machine_count, error));
    if (!membership_is_complete(membership) && settings_distributed(membership->settings))
        TRY(check_equal(who, "DMLC_NUM_SERVER", join->server_count, self,
                        (uint64_t)membership->settings->server_count, error));

    if ((int)join->encryption != membership->settings->encryption)
        return FAIL(error, STATUS_SETTING,
                    "%s has GRADSUM_ENCRYPT=%s, but %s has %s; set it alike for every role", who,
                    encryption_names[join->encryption], self,
                    encryption_names[membership->settings->encryption]);
    TRY(check_transport(membership, join, who, error));

    const struct peer *first = membership->first_worker;
    if (join->is_server || !first)
        return STATUS_OK;
    if ((join->machine == SETTING_UNSET) != (first->join->machine == SETTING_UNSET))
        return FAIL(error, STATUS_SETTING,
                    "only one of %s and %s has DMLC_WORKER_ID; set it on all machines or on none",
                    who, first->label);
    return check_equal(who, "BYTEPS_LOCAL_SIZE", join->local_size, first->label,
                       membership->local_size, error);
}

/* Makes the table of nodes, or widens it when the first worker has told the local size. */
static enum status make_seats(struct membership *membership, uint32_t local_size,
                              struct error *error)
{
    size_t worker_count = (size_t)membership->machine_count * local_size;
    struct peer **nodes = calloc(worker_count + membership->server_count, sizeof *nodes);
    if (!nodes)
        return FAIL_MEMORY(error, "the scheduler's list of nodes");
    if (membership->nodes)
        memcpy(nodes + worker_count, membership->nodes + membership->machine_count,
               membership->server_count * sizeof *nodes);
    free(membership->nodes);
    membership->nodes = nodes;
    membership->local_size = local_size;
    return STATUS_OK;
}

bool joins_share_machine(const Gs__Join *one, const Gs__Join *other)
{
    return one->local_size > 1 && one->machine == other->machine &&
           strcmp(one->machine_key, other->machine_key) == 0 &&
           strcmp(one->network, other->network) == 0;
}

/* The machine where this worker's siblings sit, or else the first empty one. */
static uint32_t assign_machine(const struct membership *membership, const Gs__Join *join)
{
    uint32_t taken = 0;
    for (uint32_t rank = 0; rank < membership_worker_count(membership); rank++) {
        const struct peer *peer = membership->nodes[rank];
        if (peer && joins_share_machine(peer->join, join))
            return rank / membership->local_size;
        if (peer)
            taken = rank / membership->local_size + 1;
    }
    return taken;
}

static enum status find_seat(const struct membership *membership, const Gs__Join *join,
                             const char *who, uint32_t *seat, struct error *error)
{
    if (join->is_server) {
        *seat = membership_worker_count(membership) + membership->servers_ever;
        return STATUS_OK;
    }
    uint32_t machine =
        join->machine == SETTING_UNSET ? assign_machine(membership, join) : (uint32_t)join->machine;
    if (machine == membership->machine_count)
        return FAIL(error, STATUS_SETTING, "%s is one too many for DMLC_NUM_WORKER=%u", who,
                    membership->machine_count);
    *seat = machine * membership->local_size + join->local_rank;
    if (membership->nodes[*seat])
        return FAIL(error, STATUS_SETTING,
                    "%s and %s both have DMLC_WORKER_ID=%u and local rank %u", who,
                    membership->nodes[*seat]->label, machine, join->local_rank);
    return STATUS_OK;
}

bool membership_has_seat_for(const struct membership *membership, const Gs__Join *join)
{
    struct error ignored;
    uint32_t seat = 0;
    Gs__Geometry wishes = membership->wishes;
    return membership_origin(membership, join) == ORIGIN_THIS_ATTEMPT &&
           check_join(membership, join, "", &ignored) == STATUS_OK &&
           merge_wishes(&wishes, join->wishes, "", &ignored) == STATUS_OK &&
           find_seat(membership, join, "", &seat, &ignored) == STATUS_OK &&
           seat < membership_size(membership);
}

struct peer *membership_find_rival(const struct membership *membership, const Gs__Join *join)
{
    struct error ignored;
    if (join->machine == SETTING_UNSET || check_join(membership, join, "", &ignored) != STATUS_OK)
        return NULL;
    return membership->nodes[(uint32_t)join->machine * membership->local_size + join->local_rank];
}

static enum status check_reach(const Gs__Join *join, const char *who, const Gs__Join *other,
                               const char *others_label, struct error *error)
{
    if (!address_is_loopback(join->node->address) || strcmp(other->network, join->network) == 0)
        return STATUS_OK;
    return FAIL(error, STATUS_SETTING,
                "%s offers the loopback address %s, which %s cannot reach; give the scheduler's "
                "address, and any DMLC_NODE_HOST or DMLC_INTERFACE, as other hosts know them",
                who, join->node->address, others_label);
}

static enum status check_latecomer(const struct membership *membership, const Gs__Join *join,
                                   const char *who, struct error *error)
{
    if (membership->outside_count == MAX_MACHINES && !join->is_server)
        return FAIL(error, STATUS_SETTING, "%s is one more than the %d that can wait for a place",
                    who, MAX_MACHINES);
    if (membership->settings->machine_count == 1 && membership->servers_ever == 0)
        return FAIL(error, STATUS_SETTING, "%s is of no use to a job that began on one machine",
                    who);
    if (membership->server_count + membership->standby_count == MAX_SERVERS && join->is_server)
        return FAIL(error, STATUS_SETTING, "%s is one more than the %d that a job can have", who,
                    MAX_SERVERS);
    for (const struct peer *other = membership->newest; other; other = other->older) {
        TRY(check_reach(join, who, other->join, other->label, error));
        TRY(check_reach(other->join, other->label, join, who, error));
    }
    return STATUS_OK;
}

static void link_in(struct peer **list, struct peer *peer)
{
    peer->older = *list;
    *list = peer;
}

static void link_out(struct peer **list, const struct peer *peer)
{
    while (*list != peer)
        list = &(*list)->older;
    *list = peer->older;
}

static void stand_by(struct membership *membership, struct peer *server)
{
    link_in(&membership->standing_by, server);
    membership->standby_count++;
    server->stands_by = true;
}

static void put_outside(struct membership *membership, struct peer *worker)
{
    link_in(&membership->outside, worker);
    membership->outside_count++;
}

static void seat_peer(struct membership *membership, struct peer *peer, uint32_t seat)
{
    link_in(&membership->newest, peer);
    membership->nodes[seat] = peer;
    membership->peer_count++;
    membership->requiring_rdma_count += peer->join->rdma == GS__RDMA__RDMA_REQUIRED;
}

/* Before the job has assembled, a server beyond those that are awaited just adds to them. */
static enum status add_seat(struct membership *membership, uint32_t *seat, struct error *error)
{
    *seat = membership_size(membership);
    struct peer **nodes = realloc(membership->nodes, (*seat + 1) * sizeof *nodes);
    if (!nodes)
        return FAIL_MEMORY(error, "the scheduler's list of nodes");
    membership->nodes = nodes;
    return STATUS_OK;
}

enum status membership_admit(struct membership *membership, uint64_t token, Gs__Envelope *envelope,
                             double now, struct error *error)
{
    const Gs__Join *join = envelope->join;
    char who[LABEL_SIZE];
    label_newcomer(who, join);

    uint32_t seat = 0;
    Gs__Geometry wishes = membership->wishes;
    TRY(check_join(membership, join, who, error));
    TRY(merge_wishes(&wishes, join->wishes, who, error));
    bool is_first_worker = !join->is_server && !membership->first_worker;
    if (!membership->nodes || is_first_worker)
        TRY(make_seats(membership, is_first_worker ? join->local_size : 1, error));
    bool is_extra = join->is_server && membership->servers_ever >= membership->server_count;
    bool is_late = membership_is_complete(membership);
    bool waits =
        is_late && !join->is_server && (membership_is_elastic(membership) || join->resumption);
    TRY(is_extra || waits ? check_latecomer(membership, join, who, error)
                          : find_seat(membership, join, who, &seat, error));
    if (is_extra && !is_late)
        TRY(add_seat(membership, &seat, error));

    struct peer *peer = malloc(sizeof *peer);
    if (peer)
        *peer = (struct peer){token,
                              session_make(membership->outbox, token),
                              envelope,
                              join,
                              .joined_at = now,
                              .last_heard = now};
    if (!peer || !tsearch(peer, &membership->by_token, compare_tokens)) {
        free(peer);
        return FAIL_MEMORY(error, "the scheduler's list of nodes");
    }
    peer->session.received = envelope->sequence;
    peer_renumber(peer, join->is_server ? membership->servers_ever++ : seat);
    join->node->is_newcomer = peer->is_waiting = waits;
    if (waits)
        memcpy(peer->label, who, LABEL_SIZE);
    log_info("%s joined from %s", peer->label, join->node->address);
    if (is_late) {
        (waits ? put_outside : stand_by)(membership, peer);
        return STATUS_OK;
    }
    seat_peer(membership, peer, seat);
    peer->has_served = true;
    membership->wishes = wishes;
    membership->server_count += is_extra;
    if (is_first_worker)
        membership->first_worker = peer;
    if (membership->follows_workers && !join->is_server && join->attempt != 0)
        membership->attempt = join->attempt;
    return STATUS_OK;
}

static enum status readmit(struct membership *membership, struct peer *old, struct error *error)
{
    TRY(membership_admit(membership, old->token, old->envelope, old->joined_at, error));
    old->envelope = NULL;
    membership->newest->last_heard = old->last_heard;
    return STATUS_OK;
}

/* Seats, numbers and wishes all depend on who came before, so they are worked out again. */
enum status membership_drop_unseated(struct membership *membership, struct error *error)
{
    struct membership old = *membership;
    enum status status = STATUS_OK;
    membership_init(membership, old.settings, old.outbox);
    membership->follows_workers = old.follows_workers;
    for (uint32_t seat = 0; seat < membership_size(&old) && status == STATUS_OK; seat++) {
        if (old.nodes[seat] && !old.nodes[seat]->is_unseated)
            status = readmit(membership, old.nodes[seat], error);
    }
    membership_free(&old);
    return status;
}

void membership_set_aside(struct membership *membership, struct peer *server)
{
    struct peer **seat = membership->nodes, **end = seat + membership_size(membership);
    while (*seat != server)
        seat++;
    memmove(seat, seat + 1, (size_t)(end - seat - 1) * sizeof *seat);
    link_out(&membership->newest, server);
    membership->server_count--;
    membership->peer_count--;
    membership->requiring_rdma_count -= server->join->rdma == GS__RDMA__RDMA_REQUIRED;
    stand_by(membership, server);
}

enum status membership_enlist(struct membership *membership, struct peer *server,
                              struct error *error)
{
    uint32_t seat = 0;
    TRY(add_seat(membership, &seat, error));
    link_out(&membership->standing_by, server);
    membership->standby_count--;
    server->stands_by = false;
    server->has_served = true;
    seat_peer(membership, server, seat);
    membership->server_count++;
    return STATUS_OK;
}

enum status membership_reseat(struct membership *membership, struct peer *const *workers,
                              uint32_t machine_count, struct error *error)
{
    uint32_t before = membership_worker_count(membership),
             count = machine_count * membership->local_size;
    struct peer **nodes = calloc(count + membership->server_count, sizeof *nodes);
    if (!nodes)
        return FAIL_MEMORY(error, "the scheduler's list of nodes");
    for (uint32_t rank = 0; rank < before; rank++)
        put_outside(membership, membership->nodes[rank]);
    memcpy(nodes, workers, count * sizeof *nodes);
    memcpy(nodes + count, membership->nodes + before, membership->server_count * sizeof *nodes);
    free(membership->nodes);
    membership->nodes = nodes;
    membership->machine_count = machine_count;
    membership->outside_count -= count;
    membership->first_worker = nodes[0];
    membership->newest = NULL;
    membership->peer_count = membership->requiring_rdma_count = 0;
    for (uint32_t rank = count; rank-- > 0;) {
        link_out(&membership->outside, nodes[rank]);
        nodes[rank]->is_waiting = false;
        peer_renumber(nodes[rank], rank);
    }
    for (uint32_t seat = 0; seat < membership_size(membership); seat++)
        seat_peer(membership, nodes[seat], seat);
    return STATUS_OK;
}

void peer_renumber(struct peer *peer, uint32_t number)
{
    peer->join->node->number = number;
    node_label(peer->label, peer->join->is_server, number, peer->join->node->host);
}

void membership_forget(struct membership *membership, struct peer *peer)
{
    link_out(peer->stands_by ? &membership->standing_by : &membership->outside, peer);
    --*(peer->stands_by ? &membership->standby_count : &membership->outside_count);
    tdelete(peer, &membership->by_token, compare_tokens);
    free_peer(peer);
}

bool membership_is_one_host(const struct membership *membership)
{
    const struct peer *peer = membership->newest;
    while (peer && strcmp(peer->join->network, membership->newest->join->network) == 0)
        peer = peer->older;
    return !peer;
}

void membership_send_to_all(const struct membership *membership, const Gs__Envelope *envelope)
{
    struct packed packed = message_pack(envelope);
    for (struct peer *peer = membership->newest; peer; peer = peer->older)
        session_send_packed(&peer->session, envelope->body_case, packed);
    free(packed.bytes);
}

void membership_describe_missing(const struct membership *membership, char text[MISSING_SIZE])
{
    uint32_t worker_count = membership_worker_count(membership);
    struct rank_list workers = {0};
    uint32_t servers = 0;
    for (uint32_t seat = 0; seat < membership_size(membership); seat++) {
        if (membership->nodes && membership->nodes[seat])
            continue;
        if (seat >= worker_count)
            servers++;
        else
            rank_list_add(&workers, seat);
    }

    const struct settings *settings = membership->settings;
    text[0] = '\0';
    if (workers.count)
        phrase_append(text, MISSING_SIZE, "worker%s %s (of %u)%s", workers.count > 1 ? "s" : "",
                      workers.text, worker_count, servers ? " and " : "");
    if (servers)
        phrase_append(text, MISSING_SIZE, "%u server%s (of %u)", servers, servers > 1 ? "s" : "",
                      membership->server_count);
    if (settings_distributed(settings))
        phrase_append(text, MISSING_SIZE, "; is %s right, and can they reach %s:%d?",
                      workers.count ? "DMLC_NUM_WORKER" : "DMLC_NUM_SERVER",
                      settings->scheduler_host, settings->scheduler_port);
}

enum status membership_check_addresses(const struct membership *membership, struct error *error)
{
    for (const struct peer *peer = membership->newest; peer; peer = peer->older) {
        if (!address_is_loopback(peer->join->node->address))
            continue;
        for (const struct peer *other = membership->newest; other; other = other->older)
            TRY(check_reach(peer->join, peer->label, other->join, other->label, error));
    }
    return STATUS_OK;
}

uint32_t membership_colocated(const struct membership *membership, const Gs__Join *server)
{
    uint32_t colocated = 0, count = 0;
    for (uint32_t machine = 0; machine < membership->machine_count; machine++) {
        if (strcmp(membership->nodes[machine * membership->local_size]->join->link, server->link) ==
            0) {
            colocated = 1 + machine;
            count++;
        }
    }
    return count == 1 ? colocated : 0;
}

uint32_t membership_memory_group(const struct membership *membership, uint32_t seat)
{
    const Gs__Join *join = membership->nodes[seat]->join;
    if (!join->shares_memory)
        return 0;
    if (!join->is_server)
        return 1 + seat / membership->local_size;
    uint32_t colocated = membership_colocated(membership, join);
    const struct peer *worker =
        colocated ? membership->nodes[(colocated - 1) * membership->local_size] : NULL;
    return worker && strcmp(worker->join->network, join->network) == 0 ? colocated : 0;
}

struct layout membership_layout(const struct membership *membership)
{
    struct layout layout = {.local_size = membership->local_size, .cpus_per_worker = UINT32_MAX};

    /* Processes on a host that report equally many CPUs may be sharing them. */
    for (uint32_t machine = 0; machine < membership->machine_count; machine++) {
        const Gs__Join *join = membership->nodes[machine * membership->local_size]->join;
        uint32_t sharers = 1;
        for (const struct peer *other = membership->newest; other; other = other->older)
            sharers += other->join != join && other->join->cpu_count == join->cpu_count &&
                       strcmp(other->join->boot_id, join->boot_id) == 0;
        layout.cpus_per_worker =
            (uint32_t)min_u64(layout.cpus_per_worker, join->cpu_count / sharers);
    }
    return layout;
}
