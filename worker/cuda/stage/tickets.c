#include "worker/cuda/stage/tickets.h"

#include <stdlib.h>

#include "worker/cuda/gpu.h"

static enum status make(struct tickets *tickets, struct error *error)
{
    cudaEvent_t event;
    TRY(gpu_create_event(&event, error));
    struct ticket *ticket = malloc(sizeof *ticket);
    if (!ticket) {
        cudaEventDestroy(event);
        return FAIL_MEMORY(error, "an event");
    }
    *ticket = (struct ticket){event, tickets->free, tickets->made};
    tickets->free = tickets->made = ticket;
    return STATUS_OK;
}

enum status tickets_take(struct tickets *tickets, cudaStream_t stream, struct ticket **taken,
                         struct error *error)
{
    pthread_mutex_lock(&tickets->mutex);
    enum status status = tickets->free ? STATUS_OK : make(tickets, error);
    struct ticket *ticket = tickets->free;
    if (ticket)
        tickets->free = ticket->next_free;
    pthread_mutex_unlock(&tickets->mutex);
    if (!ticket)
        return status;

    status = GPU_CHECK(cudaEventRecord(ticket->event, stream), error);
    if (status == STATUS_OK)
        *taken = ticket;
    else
        tickets_return(tickets, ticket);
    return status;
}

void tickets_return(struct tickets *tickets, struct ticket *ticket)
{
    pthread_mutex_lock(&tickets->mutex);
    ticket->next_free = tickets->free;
    tickets->free = ticket;
    pthread_mutex_unlock(&tickets->mutex);
}

void tickets_destroy(struct tickets *tickets)
{
    for (struct ticket *ticket = tickets->made, *next; ticket; ticket = next) {
        next = ticket->next_made;
        cudaEventDestroy(ticket->event);
        free(ticket);
    }
}
