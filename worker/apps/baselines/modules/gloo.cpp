/* gloo.so: the ring that PyTorch's Gloo backend calls, over TCP. */
#include <gloo/allreduce.h>
#include <gloo/math.h>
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

/* Of the elements' type, Gloo only needs the size. */
void set_elements(gloo::AllreduceOptions &options, void *elements, size_t count)
{
    switch (dtype_size(own.wire_dtype)) {
    case 1:
        return options.setOutput(static_cast<uint8_t *>(elements), count);
    case 2:
        return options.setOutput(static_cast<uint16_t *>(elements), count);
    case 4:
        return options.setOutput(static_cast<uint32_t *>(elements), count);
    default:
        return options.setOutput(static_cast<uint64_t *>(elements), count);
    }
}

enum status allreduce(void *elements, uint64_t count, void *, struct error *error)
try {
    gloo::AllreduceOptions options(context);
    options.setAlgorithm(gloo::AllreduceOptions::Algorithm::RING);
    options.setReduceFunction(add);
    set_elements(options, elements, count);
    gloo::allreduce(options);
    return STATUS_OK;
} catch (const std::exception &failure) {
    return FAIL(error, STATUS_PEER, "Gloo failed: %s", failure.what());
}

const baseline_module library = {nullptr, connect_ranks, allreduce, nullptr, nullptr};

} // namespace

extern "C" {
MODULE_EXPORT(library);
}
