#include "worker/cuda/stage/device/tickets.h"

#include <stdlib.h>

#include "common/base/log.h"
#include "worker/cuda/gpu.h"

enum {
    BLOCK_TICKETS = 128
};

struct ticket_block {
    struct ticket_block *next;
    struct ticket_flags *flags;
    struct ticket tickets[BLOCK_TICKETS];
};

static enum status add_block(struct tickets *tickets, struct error *error)
{
    struct ticket_block *block = calloc(1, sizeof *block);
    if (!block)
        return FAIL_MEMORY(error, "an operation");
    if (flags_allocate(BLOCK_TICKETS * sizeof *block->flags, (void **)&block->flags, error) !=
        STATUS_OK) {
        free(block);
        return error->status;
    }
    pthread_mutex_lock(&tickets->mutex);
    for (int i = 0; i < BLOCK_TICKETS; i++) {
        block->tickets[i].flags = &block->flags[i];
        block->tickets[i].next_free = tickets->free;
        tickets->free = &block->tickets[i];
    }
    block->next = tickets->blocks;
    tickets->blocks = block;
    pthread_mutex_unlock(&tickets->mutex);
    return STATUS_OK;
}

/* That of a refused operation may still have a write on its way, which would undo a later one. */
static struct ticket *take_free(struct tickets *tickets)
{
    pthread_mutex_lock(&tickets->mutex);
    struct ticket **link = &tickets->free;
    while (*link && (*link)->flags->ready != (*link)->use)
        link = &(*link)->next_free;
    struct ticket *ticket = *link;
    if (ticket) {
        *link = ticket->next_free;
        ticket->use++;
        ticket->holders = 1;
        ticket->has_waiter = false;
        tickets->taken_count++;
    }
    pthread_mutex_unlock(&tickets->mutex);
    return ticket;
}

enum status tickets_take(struct tickets *tickets, struct ticket **taken, struct error *error)
{
    struct ticket *ticket;
    while (!(ticket = take_free(tickets)))
        TRY(add_block(tickets, error));
    ticket->now = (struct ticket_use){0};
    ticket->is_launched = false;
    if (!ticket->event && gpu_create_event(&ticket->event, error) != STATUS_OK) {
        tickets_return(tickets, ticket);
        return error->status;
    }
    *taken = ticket;
    return STATUS_OK;
}

bool tickets_hold(struct tickets *tickets, struct ticket *ticket)
{
    pthread_mutex_lock(&tickets->mutex);
    bool holds = !tickets->has_failed;
    ticket->holders += holds;
    ticket->has_waiter |= holds && !ticket->now.is_certain;
    pthread_mutex_unlock(&tickets->mutex);
    return holds;
}

void tickets_return(struct tickets *tickets, struct ticket *ticket)
{
    pthread_mutex_lock(&tickets->mutex);
    bool is_last = --ticket->holders == 0;
    if (is_last) {
        ticket->next_free = tickets->free;
        tickets->free = ticket;
    }
    pthread_mutex_unlock(&tickets->mutex);
    if (is_last)
        tickets->taken_count--;
}

void tickets_fail(struct tickets *tickets, const char *cause)
{
    bool has_told = false;
    pthread_mutex_lock(&tickets->mutex);
    tickets->has_failed = true;
    for (struct ticket_block *block = tickets->blocks; block; block = block->next) {
        for (struct ticket *ticket = block->tickets; ticket < block->tickets + BLOCK_TICKETS;
             ticket++) {
            if (!ticket->has_waiter || ticket->flags->ended == ticket->use)
                continue;
            if (!has_told)
                log_error("%s; a stream waits for a result that will not come, so this process's "
                          "work on the GPU is stopped, and its calls to CUDA will fail",
                          cause);
            has_told = true;
            ticket->flags->ended = ticket->use;
        }
    }
    pthread_mutex_unlock(&tickets->mutex);
}

void tickets_destroy(struct tickets *tickets)
{
    for (struct ticket_block *block = tickets->blocks, *next; block; block = next) {
        next = block->next;
        for (int i = 0; i < BLOCK_TICKETS; i++) {
            if (block->tickets[i].event)
                cudaEventDestroy(block->tickets[i].event);
        }
        cudaFreeHost(block->flags);
        free(block);
    }
}
