/* Each warp runs as far as it can before the next one starts, and the direction changes from block
 * to block. So a missing barrier gives wrong data, and a sum that depends on order varies. */
#include "tests/gpu/shim/block.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>

#include "tests/gpu/doubles/device.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace shim
{
namespace
{

constexpr unsigned MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = 256 << 10;
constexpr size_t PAGE_BYTES = 64 << 10; /* the largest in use */

using Context = void *[5];

enum class State {
    READY,
    AT_WARP,
    AT_BLOCK,
    EXITED,
};

struct Fiber {
    Context context;
    State state;
    unsigned mask;
    unsigned lane;
    uint3 index;
    const Meeting::Value *value;
};

struct Machine {
    Fiber fibers[MAX_THREADS];
    unsigned started; /* fibers live for good, and run one thread after another */
    Context scheduler;
    Fiber *current;
    Fiber *queue[WARP_SIZE];
    unsigned queued;
    const Launch *launch;
    Meeting meeting;
    Votes cast, counted;
    unsigned char *shared_end;
    unsigned char *shared;
    bool backwards;
} machine;

/* swapcontext() makes a system call, which would be most of a kernel's time. GCC must not look into
 * these functions, or it keeps values in registers that they seem to leave alone. */
#ifdef __clang__
#define SWITCH_CODE __attribute__((noinline, no_sanitize("address", "undefined")))
#else
#define SWITCH_CODE __attribute__((noipa, no_sanitize("address", "undefined")))
#endif

SWITCH_CODE void resume(Context context)
{
    __builtin_longjmp(context, 1);
}

SWITCH_CODE void switch_context(Context from, Context to)
{
    if (!__builtin_setjmp(from))
        resume(to);
}

void run_next(Context from)
{
    if (machine.queued == 0)
        return switch_context(from, machine.scheduler);
    machine.current = machine.queue[--machine.queued];
    threadIdx = machine.current->index;
    switch_context(from, machine.current->context);
}

void yield(State state)
{
    machine.current->state = state;
    run_next(machine.current->context);
}

void fiber_main()
{
    for (;;) {
        yield(State::EXITED);
        machine.launch->thread();
    }
}

/* Memory with an inaccessible page at each end. */
unsigned char *map_guarded(size_t bytes)
{
    void *start = mmap(nullptr, bytes + 2 * PAGE_BYTES, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    auto *inside = static_cast<unsigned char *>(start) + PAGE_BYTES;
    if (start == MAP_FAILED || mprotect(inside, bytes, PROT_READ | PROT_WRITE) != 0)
        doubles::misuse("out of memory for a kernel's threads");
    return inside;
}

SWITCH_CODE void enter(const ucontext_t *context)
{
    if (!__builtin_setjmp(machine.scheduler))
        setcontext(context);
}

void start_fiber(unsigned number)
{
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = map_guarded(STACK_BYTES);
    /* Staggered, or the tops of all stacks would compete for the same cache sets. */
    context.uc_stack.ss_size = STACK_BYTES - number % 64 * 448;
    makecontext(&context, fiber_main, 0);
    machine.current = &machine.fibers[number];
    enter(&context);
}

/* Lets the lanes that wait with `mask` go on, if all of them that still live have arrived. */
bool release(Fiber *lanes, unsigned count, unsigned mask)
{
    unsigned present = 0;
    for (unsigned i = 0; i < count; i++) {
        if (!(mask >> i & 1) || lanes[i].state == State::EXITED)
            continue;
        if (lanes[i].state != State::AT_WARP || lanes[i].mask != mask)
            return false;
        present |= 1U << i;
    }
    machine.meeting.present = present;
    for (unsigned i = 0; i < WARP_SIZE; i++) {
        if (present >> i & 1) {
            machine.meeting.values[i] = *lanes[i].value;
            lanes[i].state = State::READY;
        } else {
            memset(&machine.meeting.values[i], 0xff, sizeof(Meeting::Value));
        }
    }
    return true;
}

bool release_any(Fiber *lanes, unsigned count)
{
    const Fiber *stuck = nullptr;
    for (unsigned i = 0; i < count; i++) {
        if (lanes[i].state != State::AT_WARP)
            continue;
        if (release(lanes, count, lanes[i].mask))
            return true;
        stuck = &lanes[i];
    }
    if (stuck)
        doubles::misuse("lane %u waits with mask %#x for lanes that wait elsewhere", stuck->lane,
                        stuck->mask);
    return false;
}

void run_warp(Fiber *lanes, unsigned count)
{
    do {
        for (unsigned i = 0; i < count; i++) {
            Fiber *fiber = &lanes[machine.backwards ? i : count - 1 - i];
            if (fiber->state == State::READY)
                machine.queue[machine.queued++] = fiber;
        }
        if (machine.queued > 0)
            run_next(machine.scheduler);
    } while (release_any(lanes, count));
}

void run_block(unsigned threads)
{
    unsigned warps = (threads + WARP_SIZE - 1) / WARP_SIZE;
    State woken = State::EXITED;
    do {
        for (unsigned i = 0; i < threads; i++)
            if (machine.fibers[i].state == woken)
                machine.fibers[i].state = State::READY;
        machine.cast = {};
        for (unsigned i = 0; i < warps; i++) {
            unsigned first = (machine.backwards ? warps - 1 - i : i) * WARP_SIZE;
            run_warp(&machine.fibers[first], std::min(WARP_SIZE, threads - first));
        }
        machine.counted = machine.cast;
        woken = State::AT_BLOCK;
    } while (machine.counted.yes + machine.counted.no > 0);
}

uint3 index_in(dim3 shape, size_t number)
{
    return {unsigned(number % shape.x), unsigned(number / shape.x % shape.y),
            unsigned(number / shape.x / shape.y)};
}

void prepare(const Launch &launch, unsigned threads)
{
    for (; machine.started < threads; machine.started++)
        start_fiber(machine.started);
    for (unsigned i = 0; i < threads; i++) {
        machine.fibers[i].index = index_in(launch.block, i);
        machine.fibers[i].lane = i % WARP_SIZE;
    }
    constexpr size_t room = (MAX_DYNAMIC_SHARED / PAGE_BYTES + 1) * PAGE_BYTES;
    if (!machine.shared_end)
        machine.shared_end = map_guarded(room) + room;
    machine.shared = machine.shared_end - (launch.shared_bytes + 15) / 16 * 16;
    machine.launch = &launch;
    gridDim = launch.grid;
    blockDim = launch.block;
}

} // namespace

void run_grid(const Launch &launch)
{
    unsigned threads = launch.block.x * launch.block.y * launch.block.z;
    prepare(launch, threads);
    size_t blocks = size_t(launch.grid.x) * launch.grid.y * launch.grid.z;
    bool last_first = machine.backwards;
    for (size_t i = 0; i < blocks; i++) {
        blockIdx = index_in(launch.grid, last_first ? blocks - 1 - i : i);
        memset(machine.shared, 0xff, launch.shared_bytes);
        run_block(threads);
        machine.backwards = !machine.backwards;
    }
    machine.backwards = !last_first;
}

Votes meet_block(bool vote)
{
    (vote ? machine.cast.yes : machine.cast.no)++;
    yield(State::AT_BLOCK);
    return machine.counted;
}

const Meeting &meet_warp(unsigned mask, const Meeting::Value &value)
{
    if (!(mask >> lane() & 1))
        doubles::misuse("lane %u is not in its own mask %#x", lane(), mask);
    machine.current->mask = mask;
    machine.current->value = &value;
    yield(State::AT_WARP);
    return machine.meeting;
}

unsigned lane()
{
    return machine.current->lane;
}

void *dynamic_shared_memory()
{
    return machine.shared;
}

} // namespace shim
