#include "tests/simulation/world/events.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

struct event {
    double time;
    uint64_t number; /* breaks ties */
    struct actor *actor;
    action *act;
    void *subject;
};

static struct event *heap;
static size_t count, capacity;
static uint64_t next_number, chance;
static double present;

void fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "at %.6f s: ", present);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    _exit(1);
}

void *allocate(size_t bytes)
{
    void *memory = calloc(1, max_u64(bytes, 1));
    if (!memory)
        fail("out of memory");
    return memory;
}

uint64_t scramble(uint64_t bits)
{
    for (int i = 0; i < 3; i++)
        bits = (bits ^ bits >> 29) * 0xbf58476d1ce4e5b9;
    return bits ^ bits >> 32;
}

void events_seed(uint64_t seed)
{
    chance = scramble(seed + 1);
}

uint32_t below(uint32_t limit)
{
    return (uint32_t)(scramble(++chance) % limit);
}

bool one_in(uint32_t chances)
{
    return below(chances) == 0;
}

uint32_t any_magnitude(uint32_t least, uint32_t most)
{
    uint32_t floor = least << below((uint32_t)log2((double)most / least));
    return floor + below(floor + 1);
}

double now(void)
{
    return present;
}

static bool is_earlier(const struct event *one, const struct event *other)
{
    return one->time != other->time ? one->time < other->time : one->number < other->number;
}

static void push(struct event event)
{
    if (count == capacity && !(heap = realloc(heap, (capacity = 2 * count + 64) * sizeof *heap)))
        fail("out of memory");
    event.number = next_number++;
    size_t at = count++;
    for (; at > 0 && is_earlier(&event, &heap[(at - 1) / 2]); at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = event;
}

static struct event pop(void)
{
    struct event first = heap[0], last = heap[--count];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && is_earlier(&heap[child + 1], &heap[child]);
        if (!is_earlier(&heap[child], &last))
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return first;
}

void after(double seconds, struct actor *actor, action *act, void *subject)
{
    push((struct event){present + seconds, 0, actor, act, subject});
}

static double delay_of(const struct actor *actor)
{
    return actor->pace * any_magnitude(16, one_in(16) ? 2048 : 64) / 16;
}

void soon(struct actor *actor, action *act, void *subject)
{
    after(delay_of(actor), actor, act, subject);
}

void soon_in_order(struct sequence *sequence, double transit, struct actor *actor, action *act,
                   void *subject)
{
    sequence->last = fmax(sequence->last, present + delay_of(actor)) + transit;
    push((struct event){sequence->last, 0, actor, act, subject});
}

bool run_next_event(void)
{
    if (count == 0)
        return false;
    struct event event = pop();
    present = event.time;
    if (event.actor->frozen_until > present) {
        event.time = event.actor->frozen_until;
        push(event);
    } else if (!event.actor->gone) {
        event.act(event.subject);
    }
    return true;
}
