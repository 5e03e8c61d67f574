/* NCCL's collectives between real processes, through a memfd that the unique id names.
 *
 * It keeps NCCL's awkward habits. A call on a non-blocking communicator reaches its stream only
 * once ncclCommGetAsyncError() says so, and the first call of each kind waits for all ranks to make
 * it. 16-bit floats are summed in 16 bits, min and max drop NaN, and the order of a sum depends on
 * where an element lies in the call. A dead peer is not noticed, unless a test asks for that. A
 * peer that aborts lets the others finish, without a result and without an error. */
#include <fcntl.h>
#include <linux/futex.h>
#include <nccl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <set>
#include <string>

#include "tests/gpu/doubles/device.h"

using namespace doubles;

namespace
{

constexpr int MAX_RANKS = 64;
constexpr size_t MAX_INPUT_BYTES = size_t(1) << 30; /* of address space; it fills as it is used */

enum class Kind {
    ALL_REDUCE,
    REDUCE,
    REDUCE_SCATTER,
    ALL_GATHER,
    BROADCAST,
    ALL_TO_ALL,
};

struct Collective {
    Kind kind;
    size_t count;
    ncclDataType_t type;
    ncclRedOp_t op;
    int root;
    const void *input;
    void *output;
    cudaStream_t stream;
    uint64_t number = 0;
};

struct Letter {
    char description[128];
    alignas(64) char input[MAX_INPUT_BYTES];
};

/* The counters are of calls, which every rank numbers from 1. Two letters are enough: a rank posts
 * the next call only when it has read all ranks' letters for this one. */
struct Seat {
    std::atomic<bool> joined, dying, aborted;
    std::atomic<uint64_t> called, posted;
    std::atomic<uint32_t> bell; /* a futex; only rank 0's is used */
    char gpu[128];
    Letter letters[2];
};

/* Outlives its communicator while work is enqueued. */
struct Table {
    Seat *seats;
    int size, rank;
};

bool is_aborted(const Table &table)
{
    return table.seats[table.rank].aborted;
}

} // namespace

struct ncclComm {
    std::shared_ptr<Table> table;
    int device;
    bool blocking;
    ncclResult_t state;
    uint64_t calls;
    std::set<Kind> connected;
    Collective held; /* called, but not yet on a stream */
    WorkRef last;
};

namespace
{

template <typename Test> int count_seats(const Table &table, Test test)
{
    int count = 0;
    for (int rank = 0; rank < table.size; rank++)
        count += test(table.seats[rank]);
    return count;
}

template <typename Test> bool all_seats(const Table &table, Test test)
{
    return count_seats(table, test) == table.size;
}

int count_posted(const Collective &call, const Table &table)
{
    return count_seats(table, [&](const Seat &seat) { return seat.posted >= call.number; });
}

Letter &letter_of(const Collective &call, const Table &table, size_t rank)
{
    return table.seats[rank].letters[call.number % 2];
}

/* Calls `visit` with a value of the element type. */
template <typename Visit> void with_type(ncclDataType_t type, Visit visit)
{
    switch (type) {
    case ncclUint8:
        return visit(uint8_t{});
    case ncclInt32:
        return visit(int32_t{});
    case ncclUint32:
        return visit(uint32_t{});
    case ncclInt64:
        return visit(int64_t{});
    case ncclUint64:
        return visit(uint64_t{});
    case ncclFloat16:
        return visit(__half{});
    case ncclBfloat16:
        return visit(__nv_bfloat16{});
    case ncclFloat32:
        return visit(float{});
    case ncclFloat64:
        return visit(double{});
    default:
        misuse("NCCL type %d is not simulated", type);
    }
}

size_t block_bytes(const Collective &call)
{
    size_t size = 0;
    with_type(call.type, [&](auto element) { size = sizeof element; });
    return call.count * size;
}

size_t input_bytes(const Collective &call, const Table &table)
{
    if (call.kind == Kind::BROADCAST && table.rank != call.root)
        return 0;
    bool has_blocks = call.kind == Kind::REDUCE_SCATTER || call.kind == Kind::ALL_TO_ALL;
    return block_bytes(call) * (has_blocks ? table.size : 1);
}

size_t output_bytes(const Collective &call, const Table &table)
{
    if (call.kind == Kind::REDUCE && table.rank != call.root)
        return 0;
    bool has_blocks = call.kind == Kind::ALL_GATHER || call.kind == Kind::ALL_TO_ALL;
    return block_bytes(call) * (has_blocks ? table.size : 1);
}

template <typename T> T combine(T a, T b, ncclRedOp_t op)
{
    if (op == ncclMin)
        return b < a || a != a ? b : a; /* NOLINT(misc-redundant-expression): a test for NaN */
    if (op == ncclMax)
        return b > a || a != a ? b : a; /* NOLINT(misc-redundant-expression) */
    if constexpr (std::is_integral_v<T>)
        return T(op == ncclProd ? uint64_t(a) * uint64_t(b) : uint64_t(a) + uint64_t(b));
    else
        return op == ncclProd ? a * b : a + b;
}

template <typename T> void reduce(const Collective &call, const Table &table)
{
    bool scatter = call.kind == Kind::REDUCE_SCATTER;
    size_t first = scatter ? table.rank * call.count : 0;
    for (size_t i = 0; i < call.count; i++) {
        size_t last_rank = scatter ? table.rank : i * table.size / call.count;
        auto input = [&](int step) {
            const Letter &letter = letter_of(call, table, (last_rank + step) % table.size);
            return reinterpret_cast<const T *>(letter.input)[first + i];
        };
        T value = input(1);
        for (int step = 2; step <= table.size; step++)
            value = combine(value, input(step), call.op);
        static_cast<T *>(call.output)[i] = value;
    }
}

void write_output(const Collective &call, const Table &table)
{
    size_t bytes = block_bytes(call);
    size_t own = call.kind == Kind::ALL_TO_ALL ? table.rank * bytes : 0;
    if (output_bytes(call, table) == 0)
        return;
    if (call.kind == Kind::BROADCAST)
        memcpy(call.output, letter_of(call, table, call.root).input, bytes);
    else if (call.kind == Kind::ALL_GATHER || call.kind == Kind::ALL_TO_ALL)
        for (int rank = 0; rank < table.size; rank++)
            memcpy(static_cast<char *>(call.output) + rank * bytes,
                   letter_of(call, table, rank).input + own, bytes);
    else
        with_type(call.type, [&](auto element) { reduce<decltype(element)>(call, table); });
}

void listen(std::atomic<uint32_t> &bell)
{
    for (;;) {
        uint32_t heard = bell;
        wake_device();
        syscall(SYS_futex, &bell, FUTEX_WAIT, heard, nullptr);
    }
}

void ring_bell(const Table &table)
{
    table.seats[0].bell++;
    syscall(SYS_futex, &table.seats[0].bell, FUTEX_WAKE, INT_MAX);
}

/* The bell rings for the first letter, which makes the others hurry, and for the last. */
void post(const Collective &call, const Table &table)
{
    static const char *const names[] = {"ncclAllReduce", "ncclReduce",    "ncclReduceScatter",
                                        "ncclAllGather", "ncclBroadcast", "ncclAlltoAll"};
    if (is_aborted(table))
        return;
    Letter &own = letter_of(call, table, table.rank);
    snprintf(own.description, sizeof own.description, "%s(count %zu, type %d, op %d, root %d)",
             names[int(call.kind)], call.count, call.type, call.op, call.root);
    if (input_bytes(call, table) > 0)
        memcpy(own.input, call.input, input_bytes(call, table));
    bool first = count_posted(call, table) == 0;
    table.seats[table.rank].posted = call.number;
    if (first || count_posted(call, table) == table.size)
        ring_bell(table);
}

void collect(const Collective &call, const Table &table)
{
    if (is_aborted(table) || count_posted(call, table) < table.size)
        return;
    const char *own = letter_of(call, table, table.rank).description;
    for (int rank = 0; rank < table.size; rank++)
        if (strcmp(letter_of(call, table, rank).description, own) != 0)
            misuse("ranks issued NCCL calls in different orders: %s on rank %d met %s on rank %d",
                   own, table.rank, letter_of(call, table, rank).description, rank);
    write_output(call, table);
}

/* Of any communicator. NCCL can deadlock unless it ends before the next one starts. */
WorkRef &latest_collective()
{
    static auto *latest = new WorkRef;
    return *latest;
}

void enqueue_collective(ncclComm &comm, const Collective &call)
{
    std::shared_ptr<Table> table = comm.table;
    Work posting = simple_work([=, earlier = latest_collective()] {
        if (earlier && !earlier->done)
            misuse("collectives of two communicators are on one GPU at once");
        post(call, *table);
    });
    if (call.number == setting("GPU_DOUBLE_STICKS_IN_CALL", 0))
        posting.possible = [=] { return is_aborted(*table); };
    posting.wanted_by_peer = [=] { return count_posted(call, *table) > 0; };
    if (comm.last)
        posting.after.push_back(comm.last);
    enqueue(call.stream, std::move(posting));

    Work collecting = simple_work([=] { collect(call, *table); });
    collecting.possible = [=] {
        return is_aborted(*table) || all_seats(*table, [&](const Seat &seat) {
                   return seat.posted >= call.number || seat.aborted;
               });
    };
    latest_collective() = comm.last = enqueue(call.stream, std::move(collecting));
    comm.connected.insert(call.kind);
}

ncclResult_t finish_joining(const Table &table)
{
    if (!all_seats(table, [](const Seat &seat) { return seat.joined.load(); }))
        return ncclInProgress;
    std::set<std::string> gpus;
    for (int rank = 0; rank < table.size; rank++)
        gpus.insert(table.seats[rank].gpu);
    return int(gpus.size()) == table.size ? ncclSuccess : ncclInvalidUsage;
}

ncclResult_t finish_call(ncclComm &comm)
{
    if (!comm.connected.count(comm.held.kind) &&
        !all_seats(*comm.table, [&](const Seat &seat) { return seat.called >= comm.calls; }))
        return ncclInProgress;
    enqueue_collective(comm, comm.held);
    return ncclSuccess;
}

/* What a call returns once it has left its communicator with something to finish. */
ncclResult_t start(ncclComm *comm)
{
    ncclResult_t state = comm->state = ncclInProgress;
    while (comm->blocking && ncclCommGetAsyncError(comm, &state) == ncclSuccess &&
           state == ncclInProgress)
        usleep(1000);
    return state;
}

void check_buffers(const Collective &call, const Table &table, const char *name)
{
    size_t in = input_bytes(call, table), out = output_bytes(call, table);
    if (in > MAX_INPUT_BYTES)
        misuse("%s of %zu bytes is more than the double can carry", name, in);
    if (in > 0)
        require_reachable(call.input, in, name);
    if (out > 0)
        require_reachable(call.output, out, name);
    const char *input = static_cast<const char *>(call.input);
    const char *output = static_cast<const char *>(call.output);
    size_t own = table.rank * block_bytes(call);
    bool in_place = input + (call.kind == Kind::REDUCE_SCATTER ? own : 0) ==
                    output + (call.kind == Kind::ALL_GATHER ? own : 0);
    if (in > 0 && out > 0 && !in_place && input < output + out && output < input + in)
        misuse("%s: the buffers overlap, but not as for a call in place", name);
}

/* The pause lets NCCL's news of the death arrive before the job's. */
void die(const Table &table)
{
    table.seats[table.rank].dying = setting("GPU_DOUBLE_NOTICES_DEATH", 0) != 0;
    usleep(200000);
    raise(SIGKILL);
}

ncclResult_t issue(ncclComm *comm, const Collective &call, const char *name = __builtin_FUNCTION())
{
    {
        Call lock(block_bytes(call), name);
        if (comm->state == ncclRemoteError)
            return ncclRemoteError;
        if (comm->state != ncclSuccess)
            misuse("%s came before ncclCommGetAsyncError reported success", name);
        if (comm->device != current_device() || stream_device(call.stream) != comm->device)
            misuse("%s: the communicator is on another device", name);
        if (call.op == ncclAvg)
            misuse("NCCL operation %d is not simulated", call.op);
        if (call.root < 0 || call.root >= comm->table->size)
            return ncclInvalidArgument;
        check_buffers(call, *comm->table, name);
        if (comm->calls + 1 == setting("GPU_DOUBLE_DIES_IN_CALL", 0))
            die(*comm->table);
        comm->held = call;
        comm->held.number = ++comm->calls;
        comm->table->seats[comm->table->rank].called = comm->calls;
    }
    return start(comm);
}

Seat *map_seats(const ncclUniqueId &id, int size)
{
    int file = open(id.internal, O_RDWR | O_CLOEXEC);
    if (file < 0)
        return nullptr;
    void *seats = mmap(nullptr, size * sizeof(Seat), PROT_READ | PROT_WRITE,
                       MAP_SHARED | MAP_NORESERVE, file, 0);
    close(file);
    if (seats == MAP_FAILED)
        return nullptr;
    madvise(seats, size * sizeof(Seat), MADV_DONTDUMP);
    return static_cast<Seat *>(seats);
}

} // namespace

ncclResult_t ncclGetVersion(int *version)
{
    *version = int(setting("GPU_DOUBLE_NCCL_VERSION", NCCL_VERSION_CODE));
    return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId)
{
    Call call;
    int file = memfd_create("nccl-double", MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, MAX_RANKS * sizeof(Seat)) != 0)
        return ncclSystemError;
    *uniqueId = {};
    snprintf(uniqueId->internal, sizeof uniqueId->internal, "/proc/%d/fd/%d", getpid(), file);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config)
{
    {
        Call call;
        if (nranks > MAX_RANKS || rank < 0 || rank >= nranks)
            return ncclInvalidArgument;
        Seat *seats = map_seats(commId, nranks);
        if (!seats)
            return ncclSystemError;
        const char *host = getenv("NCCL_HOSTID");
        snprintf(seats[rank].gpu, sizeof seats[rank].gpu, "%d on %s", current_device(),
                 host ? host : "");
        if (seats[rank].joined.exchange(true))
            misuse("two processes joined a communicator as rank %d", rank);
        start_thread([seats] { listen(seats[0].bell); });
        *comm = new ncclComm{};
        (*comm)->table = std::make_shared<Table>(Table{seats, nranks, rank});
        (*comm)->device = current_device();
        (*comm)->blocking = !config || config->blocking != 0;
    }
    return start(*comm);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError)
{
    Call call;
    if (count_seats(*comm->table, [](const Seat &seat) { return seat.dying.load(); }) > 0)
        comm->state = ncclRemoteError;
    if (comm->state == ncclInProgress)
        comm->state = comm->calls == 0 ? finish_joining(*comm->table) : finish_call(*comm);
    *asyncError = comm->state;
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    Call call;
    if (comm->state == ncclInProgress)
        misuse("ncclCommDestroy came while a call was in progress");
    wait(comm->last);
    delete comm;
    return ncclSuccess;
}

/* Enqueued collectives end without writing their outputs. That much needs no call to the driver. */
ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    comm->table->seats[comm->table->rank].aborted = true;
    ring_bell(*comm->table);
    wake_device();
    {
        Call call;
        delete comm;
    }
    while (setting("GPU_DOUBLE_ABORT_HANGS", 0))
        pause();
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    if (result == ncclRemoteError)
        return "remote process exited or there was a network error";
    if (result == ncclInvalidUsage)
        return "invalid usage";
    return result == ncclInvalidArgument ? "invalid argument" : "unhandled system error";
}

const char *ncclGetLastError(ncclComm_t comm)
{
    return comm && comm->state == ncclInvalidUsage ? "Duplicate GPU detected" : "";
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream)
{
    return issue(comm, {Kind::ALL_REDUCE, count, datatype, op, 0, sendbuff, recvbuff, stream});
}

ncclResult_t ncclReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream)
{
    return issue(comm, {Kind::REDUCE, count, datatype, op, root, sendbuff, recvbuff, stream});
}

ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream)
{
    return issue(comm,
                 {Kind::REDUCE_SCATTER, recvcount, datatype, op, 0, sendbuff, recvbuff, stream});
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream)
{
    return issue(comm,
                 {Kind::ALL_GATHER, sendcount, datatype, ncclSum, 0, sendbuff, recvbuff, stream});
}

ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream)
{
    return issue(comm,
                 {Kind::BROADCAST, count, datatype, ncclSum, root, sendbuff, recvbuff, stream});
}

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 0)
ncclResult_t ncclAlltoAll(const void *sendbuff, void *recvbuff, size_t count,
                          ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream)
{
    return issue(comm, {Kind::ALL_TO_ALL, count, datatype, ncclSum, 0, sendbuff, recvbuff, stream});
}
#endif
