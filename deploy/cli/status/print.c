#include "deploy/cli/status/print.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <string.h>

static const char *plural(uint32_t count, const char *ending)
{
    return count == 1 ? "" : ending;
}

static void print_job(const Gs__Overview *overview)
{
    uint64_t age = (uint64_t)overview->age;
    printf("%u machine%s with %u process%s each, %u server%s; epoch %u; up %" PRIu64 ":%02u:%02u\n",
           overview->machine_count, plural(overview->machine_count, "s"), overview->local_size,
           plural(overview->local_size, "es"), overview->server_count,
           plural(overview->server_count, "s"), overview->epoch, age / 3600,
           (unsigned)(age / 60 % 60), (unsigned)(age % 60));
    const Gs__Geometry *geometry = overview->geometry;
    if (geometry)
        printf("window %" PRIu64 " KiB, chunk %" PRIu64 " KiB, partition %" PRIu64
               " KiB, lanes %" PRIu64 "\n",
               geometry->window_bytes / KIB, geometry->chunk_bytes / KIB,
               geometry->partition_bytes / KIB, geometry->lanes_per_order);
}

static void print_node(const struct node_report *node, int label_width)
{
    const Gs__Activity *activity = node->node_status->activity;
    printf("%c %-*s  %-9s %5.1f%%", node->is_blamed ? '>' : ' ', label_width, node->label,
           node->transport, 100 * node->node_status->share);
    if (node->node_status->link_rate > 0)
        printf(" %11.1f", node->node_status->link_rate * 8e-6);
    else
        printf(" %11s", "-");
    if (node->has_rates)
        printf(" %9.1f %8.1f %7.0f%%%s%s", node->bytes_per_second / 1e6,
               node->operations_per_second, 100 * node->waiting, activity->awaits[0] ? "  " : "",
               activity->awaits);
    printf("%s\n", activity ? "" : "  does not answer");
}

static void print_change(const Gs__Change *change, double age)
{
    printf("%.0f s ago, %s; ", age - change->age, change->news);
    if (change->pause > 0)
        printf("the job paused for %.2f s.\n", change->pause);
    else
        printf("the job has yet to resume.\n");
}

void report_print(const struct report *report)
{
    size_t count = report->overview->n_nodes, width = 0;
    print_job(report->overview);
    for (size_t i = 0; i < count; i++)
        width = max_u64(width, strlen(report->nodes[i].label));
    if (count > 0)
        printf("\n  %-*s  transport  share link Mbit/s      MB/s    ops/s  waiting  for\n",
               (int)width, "node");
    for (size_t i = 0; i < count; i++)
        print_node(&report->nodes[i], (int)width);
    printf("\n%s\n", report->finding);
    if (report->overview->limit[0])
        printf("Links: %s.\n", report->overview->limit);
    for (size_t i = 0; i < report->overview->n_changes; i++)
        print_change(report->overview->changes[i], report->overview->age);
}

static json_t *node_as_json(const struct node_report *node)
{
    const Gs__NodeStatus *node_status = node->node_status;
    const Gs__Activity *activity = node_status->activity;
    json_t *object = json_pack(
        "{ss si ss ss si ss sf so sb sb sb}", "role", node->is_server ? "server" : "worker",
        "number", (int)node_status->node->number, "host", node_status->node->host, "address",
        node_status->node->address, "port", (int)node_status->node->port, "transport",
        node->transport, "share", node_status->share, "link_bytes_per_s",
        node_status->link_rate > 0 ? json_real(node_status->link_rate) : json_null(), "limits",
        node_status->limits, "answers", activity != NULL, "holds_up", node->is_blamed);
    if (activity && node->has_rates)
        json_object_update_new(
            object,
            json_pack("{sf sf sf sI sI sI ss?}", "bytes_per_s", node->bytes_per_second,
                      "operations_per_s", node->operations_per_second, "waiting", node->waiting,
                      "submitted", (json_int_t)activity->submitted, "finished",
                      (json_int_t)activity->finished, "bytes", (json_int_t)activity->bytes,
                      "awaits", activity->awaits[0] ? activity->awaits : NULL));
    return object;
}

static json_t *geometry_as_json(const Gs__Geometry *geometry)
{
    if (!geometry)
        return json_null();
    return json_pack("{sI sI sI sI}", "window_bytes", (json_int_t)geometry->window_bytes,
                     "chunk_bytes", (json_int_t)geometry->chunk_bytes, "partition_bytes",
                     (json_int_t)geometry->partition_bytes, "lanes",
                     (json_int_t)geometry->lanes_per_order);
}

void report_print_json(const struct report *report)
{
    static const char *const conditions[] = {
        [CONDITION_ASSEMBLING] = "assembling",
        [CONDITION_MEASURING] = "measuring",
        [CONDITION_SILENT] = "silent",
        [CONDITION_LATE] = "late",
        [CONDITION_STUCK] = "stuck",
        [CONDITION_IDLE] = "idle",
        [CONDITION_EVEN] = "even",
    };
    const Gs__Overview *overview = report->overview;
    json_t *nodes = json_array();
    for (size_t i = 0; i < overview->n_nodes; i++)
        json_array_append_new(nodes, node_as_json(&report->nodes[i]));
    json_t *changes = json_array();
    for (Gs__Change **each = overview->changes; each < overview->changes + overview->n_changes;
         each++)
        json_array_append_new(
            changes,
            json_pack("{ss sf so}", "news", (*each)->news, "age_s", (*each)->age, "pause_s",
                      (*each)->pause > 0 ? json_real((*each)->pause) : json_null()));
    json_t *line = json_pack(
        "{si ss ss si si si si sf so so so}", "format", 1, "condition",
        conditions[report->condition], "finding", report->finding, "machines",
        (int)overview->machine_count, "local_size", (int)overview->local_size, "servers",
        (int)overview->server_count, "epoch", (int)overview->epoch, "age_s", overview->age,
        "geometry", geometry_as_json(overview->geometry), "nodes", nodes, "changes", changes);
    json_dumpf(line, stdout, JSON_REAL_PRECISION(6));
    putchar('\n');
    json_decref(line);
}
