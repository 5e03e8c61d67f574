/* gloo.so: the collectives that PyTorch's Gloo backend calls, over TCP. For a reduce-scatter that
 * backend makes a whole allreduce, so this calls Gloo's own, which sends less. */
#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/alltoall.h>
#include <gloo/broadcast.h>
#include <gloo/math.h>
#include <gloo/reduce.h>
#include <gloo/reduce_scatter.h>
#include <gloo/rendezvous/context.h>
#include <gloo/transport/tcp/device.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <stdexcept>

extern "C" {
#include "common/base/module.h"
#include "worker/apps/baselines/module.h"
}

namespace
{

using Bytes = std::vector<char>;

/* While they connect, all ranks set keys in step, so each set can be a gather through the job. */
class JobStore : public gloo::rendezvous::Store
{
  public:
    explicit JobStore(const ranks &job) : members(job)
    {
    }

    void set(const std::string &key, const Bytes &value) override
    {
        std::vector<Bytes> keys = gather(Bytes(key.begin(), key.end())), values = gather(value);
        for (size_t rank = 0; rank < keys.size(); rank++)
            entries[std::string(keys[rank].begin(), keys[rank].end())] = values[rank];
    }

    Bytes get(const std::string &key) override
    {
        return entries.at(key);
    }

    using Store::wait;
    void wait(const std::vector<std::string> &) override
    {
    }

  private:
    void gather_equal(const void *own, void *all, size_t size) const
    {
        struct error error;
        if (members.gather(members.owner, own, all, size, &error) != STATUS_OK)
            throw std::runtime_error(error.message);
    }

    std::vector<Bytes> gather(Bytes own) const
    {
        uint64_t size = own.size();
        std::vector<uint64_t> sizes(members.size);
        gather_equal(&size, sizes.data(), sizeof size);
        own.resize(*std::max_element(sizes.begin(), sizes.end()));
        Bytes all(own.size() * sizes.size());
        gather_equal(own.data(), all.data(), own.size());
        std::vector<Bytes> each;
        for (size_t rank = 0; rank < sizes.size(); rank++) {
            const char *first = all.data() + rank * own.size();
            each.emplace_back(first, first + sizes[rank]);
        }
        return each;
    }

    const ranks &members;
    std::map<std::string, Bytes> entries;
};

/* Never destroyed, since a thread may be inside Gloo when the process exits. */
auto &context = *new std::shared_ptr<gloo::rendezvous::Context>;
module_setup own;

enum status connect_ranks(const module_setup *setup, struct error *error)
try {
    gloo::transport::tcp::attr place;
    if (const char *interface = getenv("GLOO_SOCKET_IFNAME"))
        place.iface = interface;
    else
        place.hostname = setup->address;
    auto device = gloo::transport::tcp::CreateDevice(place);
    context = std::make_shared<gloo::rendezvous::Context>(setup->ranks.rank, setup->ranks.size);
    context->setTimeout(std::chrono::milliseconds(static_cast<int64_t>(setup->timeout * 1000)));
    JobStore store(setup->ranks);
    context->connectFullMesh(store, device);
    own = *setup;
    return STATUS_OK;
} catch (const std::exception &failure) {
    return FAIL(error, STATUS_PEER, "Gloo cannot connect: %s", failure.what());
}

void add(void *output, const void *a, const void *b, size_t count)
{
    if (own.wire_dtype == DTYPE_F32)
        gloo::sum<float>(output, a, b, count);
    else
        own.add(own.wire_dtype, output, a, b, count);
}

/* It is set up once for each buffer and size, and leaves a rank's block at the buffer's start. */
template <typename T> void reduce_scatter(T *input, T *output, int count)
{
    static const gloo::ReductionFunction<T> sum(
        gloo::CUSTOM, [](T *to, const T *from, size_t n) { add(to, to, from, n); });
    static auto &known = *new std::map<std::pair<T *, int>, std::unique_ptr<gloo::Algorithm>>;
    auto &algorithm = known[{input, count}];
    if (!algorithm)
        algorithm = std::make_unique<gloo::ReduceScatterHalvingDoubling<T>>(
            context, std::vector<T *>{input}, count * context->size,
            std::vector<int>(context->size, count), &sum);
    algorithm->run();
    std::copy_n(input, count, output);
}

/* Of the elements' type, Gloo only needs the size. */
template <typename T> void issue(const op_call &call)
{
    T *input = static_cast<T *>(call.input), *output = static_cast<T *>(call.output);
    size_t whole = call.count * op_blocks(call.kind, context->size);
    switch (call.kind) {
    case OP_ALLREDUCE: {
        gloo::AllreduceOptions options(context);
        options.setAlgorithm(gloo::AllreduceOptions::Algorithm::RING);
        options.setReduceFunction(add);
        options.setOutput(output, whole);
        return gloo::allreduce(options);
    }
    case OP_REDUCE: {
        gloo::ReduceOptions options(context);
        options.setRoot(OP_ROOT);
        options.setReduceFunction(add);
        options.setInput(input, whole);
        options.setOutput(output, whole);
        return gloo::reduce(options);
    }
    case OP_REDUCE_SCATTER:
        return reduce_scatter(input, output, static_cast<int>(call.count));
    case OP_BROADCAST: {
        gloo::BroadcastOptions options(context);
        options.setRoot(OP_ROOT);
        options.setOutput(output, whole);
        return gloo::broadcast(options);
    }
    case OP_ALLGATHER: {
        gloo::AllgatherOptions options(context);
        options.setInput(input, call.count);
        options.setOutput(output, whole);
        return gloo::allgather(options);
    }
    default: {
        gloo::AlltoallOptions options(context);
        options.setInput(input, whole);
        options.setOutput(output, whole);
        return gloo::alltoall(options);
    }
    }
}

void issue_by_size(const op_call &call)
{
    switch (dtype_size(own.wire_dtype)) {
    case 1:
        return issue<uint8_t>(call);
    case 2:
        return issue<uint16_t>(call);
    case 4:
        return issue<uint32_t>(call);
    default:
        return issue<uint64_t>(call);
    }
}

enum status call_one(const op_call *call, void *, struct error *error)
try {
    /* Some of Gloo's collectives refuse an empty buffer, or leave a lone rank's output unwritten.
     */
    if (context->size == 1 || call->count == 0)
        memmove(call->output, call->input, call->count * dtype_size(own.wire_dtype));
    else
        issue_by_size(*call);
    return STATUS_OK;
} catch (const std::exception &failure) {
    return FAIL(error, STATUS_PEER, "Gloo failed: %s", failure.what());
}

const baseline_module library = {nullptr, connect_ranks, call_one, nullptr, nullptr, nullptr};

} // namespace

extern "C" {
MODULE_EXPORT(library);
}
