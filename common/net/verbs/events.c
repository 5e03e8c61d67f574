/* What a device says of itself, apart from the completions of its work. */
#include <fcntl.h>

#include "common/net/verbs/nic.h"

void nic_report_failure(const struct nic *nic, const char *cause)
{
    const struct reporter *owner = &nic->fabric->owner;
    FAULT(owner->faults, STATUS_SYSTEM, "%s saw its RDMA port %s fail (%s); look in dmesg",
          owner->label, nic->port->name, cause);
}

bool nic_is_down(const struct nic *nic)
{
    struct ibv_port_attr attributes = {0};
    return nic->ibv->ibv_query_port(nic->context, nic->port->number, (void *)&attributes) != 0 ||
           attributes.state != IBV_PORT_ACTIVE;
}

/* A port or a queue pair that fails breaks its connections, which are then made anew. */
static void take_event(const struct nic *nic, const struct ibv_async_event *event)
{
    const char *self = nic->fabric->owner.label;
    const char *words = nic->ibv->ibv_event_type_str(event->event_type);
    switch (event->event_type) {
    case IBV_EVENT_PORT_ERR:
    case IBV_EVENT_PORT_ACTIVE:
        if (event->element.port_num == nic->port->number)
            log_warning("%s saw its RDMA port %s %s", self, nic->port->name,
                        event->event_type == IBV_EVENT_PORT_ERR ? "go down" : "come up");
        break;
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
        log_warning("%s saw a queue pair on %s fail (%s)", self, nic->port->name, words);
        break;
    case IBV_EVENT_DEVICE_FATAL:
    case IBV_EVENT_CQ_ERR:
        nic_report_failure(nic, words);
        break;
    default:
        log_debug("%s reports: %s", nic->port->name, words);
    }
}

static void take_events(struct watch *watch, uint32_t events)
{
    (void)events;
    const struct nic *nic = CONTAINER_OF(watch, struct nic, events);
    struct ibv_async_event event;
    while (nic->ibv->ibv_get_async_event(nic->context, &event) == 0) {
        take_event(nic, &event);
        nic->ibv->ibv_ack_async_event(&event);
    }
}

enum status nic_watch(struct nic *nic, struct error *error)
{
    nic->events.ready = take_events;
    if (fcntl(nic->context->async_fd, F_SETFL, O_NONBLOCK) != 0)
        return nic_fail(nic, "watch for events", error);
    return loop_watch(nic->fabric->owner.loop, nic->context->async_fd, &nic->events, error);
}
