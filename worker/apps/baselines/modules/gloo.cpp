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
#include "worker/apps/baselines/library.h"
}

namespace
{

using Bytes = std::vector<char>;

/* While they connect, all ranks set keys in step, so each set can be a gather through the job. */
class JobStore : public gloo::rendezvous::Store
{
  public:
    explicit JobStore(const ring_members &job) : members(job)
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

    const ring_members &members;
    std::map<std::string, Bytes> entries;
};

/* Never destroyed, since a thread may be inside Gloo when the process exits. */
auto &context = *new std::shared_ptr<gloo::rendezvous::Context>;
gloo::AllreduceOptions::Func add_halves;

enum status connect_ranks(const ring_members *members, struct error *error)
try {
    gloo::transport::tcp::attr place;
    if (const char *interface = getenv("GLOO_SOCKET_IFNAME"))
        place.iface = interface;
    else
        place.hostname = members->address;
    auto device = gloo::transport::tcp::CreateDevice(place);
    context = std::make_shared<gloo::rendezvous::Context>(members->rank, members->size);
    context->setTimeout(std::chrono::milliseconds(static_cast<int64_t>(members->timeout * 1000)));
    JobStore store(*members);
    context->connectFullMesh(store, device);
    add_halves = members->add_halves;
    return STATUS_OK;
} catch (const std::exception &failure) {
    return FAIL(error, STATUS_PEER, "Gloo cannot connect: %s", failure.what());
}

enum status allreduce(void *elements, size_t count, struct error *error)
try {
    void (*add_floats)(void *, const void *, const void *, size_t) = gloo::sum<float>;
    gloo::AllreduceOptions options(context);
    options.setAlgorithm(gloo::AllreduceOptions::Algorithm::RING);
    options.setReduceFunction(add_halves ? add_halves : add_floats);
    if (add_halves)
        options.setOutput(static_cast<uint16_t *>(elements), count);
    else
        options.setOutput(static_cast<float *>(elements), count);
    gloo::allreduce(options);
    return STATUS_OK;
} catch (const std::exception &failure) {
    return FAIL(error, STATUS_PEER, "Gloo failed: %s", failure.what());
}

const ring_library library = {nullptr, connect_ranks, allreduce};

} // namespace

extern "C" {
MODULE_EXPORT(library);
}
