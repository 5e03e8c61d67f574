/* The runtime's memory calls. New memory is all ones, which is NaN in every float type. A device
 * allocation ends just before a page that nobody may touch. */
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <string>

#include "tests/gpu/doubles/device.h"

using namespace doubles;

namespace
{

constexpr size_t ALIGNMENT = 256;

enum class Kind {
    DEVICE,
    PINNED,
    REGISTERED,
};

struct Region {
    Kind kind;
    int device;
    char *start;
    size_t bytes;
};

std::map<const char *, Region> &regions()
{
    static auto *regions = new std::map<const char *, Region>;
    return *regions;
}

size_t round_up(size_t value, size_t multiple)
{
    return (value + multiple - 1) / multiple * multiple;
}

size_t page_bytes()
{
    return size_t(getpagesize());
}

size_t mapped_bytes(const Region &region)
{
    return round_up(region.bytes, page_bytes());
}

char *mapped_start(const Region &region)
{
    return region.start + round_up(region.bytes, ALIGNMENT) - mapped_bytes(region);
}

void protect(const Region &region, bool exposed)
{
    mprotect(mapped_start(region), mapped_bytes(region),
             exposed ? PROT_READ | PROT_WRITE : PROT_NONE);
}

/* The region that holds all of these bytes, or null. */
const Region *find(const void *pointer, size_t bytes)
{
    const char *start = static_cast<const char *>(pointer);
    auto next = regions().upper_bound(start);
    if (next == regions().begin())
        return nullptr;
    const Region &region = std::prev(next)->second;
    return start + bytes <= region.start + region.bytes ? &region : nullptr;
}

bool on_device(const void *pointer)
{
    const Region *region = find(pointer, 1);
    return region && region->kind == Kind::DEVICE;
}

size_t total_bytes()
{
    return setting("GPU_DOUBLE_MEMORY", size_t(4) << 30);
}

size_t free_bytes()
{
    size_t left = total_bytes();
    for (const auto &[start, region] : regions())
        if (region.kind == Kind::DEVICE && region.device == current_device())
            left -= region.bytes;
    return left;
}

cudaError_t allocate(void **pointer, size_t bytes, Kind kind)
{
    *pointer = nullptr;
    if (device_count() == 0)
        return fail(cudaErrorNoDevice);
    if (bytes == 0)
        return cudaSuccess;
    if (kind == Kind::DEVICE && bytes > free_bytes())
        return fail(cudaErrorMemoryAllocation);
    Region region{kind, current_device(), nullptr, bytes};
    void *mapping = mmap(nullptr, mapped_bytes(region) + 2 * page_bytes(), PROT_NONE,
                         MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED)
        return fail(cudaErrorMemoryAllocation);
    region.start = static_cast<char *>(mapping) + page_bytes() + mapped_bytes(region) -
                   round_up(bytes, ALIGNMENT);
    protect(region, true);
    memset(mapped_start(region), 0xff, mapped_bytes(region));
    protect(region, kind != Kind::DEVICE);
    regions()[region.start] = region;
    *pointer = region.start;
    return cudaSuccess;
}

void unmap(const Region &region)
{
    protect(region, true);
    auto touched = [](char byte) { return byte != char(0xff); };
    if (std::any_of(mapped_start(region), region.start, touched) ||
        std::any_of(region.start + region.bytes, mapped_start(region) + mapped_bytes(region),
                    touched))
        misuse("something wrote outside an allocation of %zu bytes", region.bytes);
    munmap(mapped_start(region) - page_bytes(), mapped_bytes(region) + 2 * page_bytes());
}

/* Like the real calls, this waits for all the device's work. */
cudaError_t release(void *pointer, Kind kind)
{
    if (!pointer)
        return device_count() > 0 ? cudaSuccess : fail(cudaErrorNoDevice);
    wait_for_device_alone();
    auto entry = regions().find(static_cast<char *>(pointer));
    if (entry == regions().end() || entry->second.kind != kind)
        return fail(cudaErrorInvalidValue);
    if (kind != Kind::REGISTERED)
        unmap(entry->second);
    regions().erase(entry);
    return cudaSuccess;
}

void check_side(const void *pointer, size_t bytes, bool device_expected, cudaMemcpyKind kind)
{
    if (kind != cudaMemcpyDefault && on_device(pointer) != device_expected)
        misuse("a copy of kind %d was given %s memory", kind, device_expected ? "host" : "device");
    if (find(pointer, 1))
        require_reachable(pointer, bytes, "a copy");
}

/* Pageable memory is read at once, and waited for when it is written, as by the real runtime. */
WorkRef copy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream)
{
    if (bytes == 0)
        return nullptr;
    bool between_devices = kind == cudaMemcpyDeviceToDevice;
    check_side(to, bytes, between_devices || kind == cudaMemcpyHostToDevice, kind);
    check_side(from, bytes, between_devices || kind == cudaMemcpyDeviceToHost, kind);
    const char *source = static_cast<const char *>(from), *target = static_cast<char *>(to);
    if (source < target + bytes && target < source + bytes)
        misuse("a copy's source and destination overlap");

    std::function<void()> run = [=] { memcpy(to, from, bytes); };
    if (!find(from, 1))
        run = [to, held = std::string(source, bytes)] { memcpy(to, held.data(), held.size()); };
    WorkRef work = enqueue(stream, simple_work(std::move(run)));
    if (!find(to, 1))
        wait(work);
    return work;
}

cudaError_t fill(void *pointer, int value, size_t bytes, cudaStream_t stream)
{
    if (bytes > 0) {
        require_reachable(pointer, bytes, "cudaMemset");
        enqueue(stream, simple_work([=] { memset(pointer, value, bytes); }));
    }
    return cudaSuccess;
}

} // namespace

void doubles::expose_memory(bool exposed)
{
    static bool now_exposed;
    if (exposed == now_exposed)
        return;
    now_exposed = exposed;
    for (const auto &[start, region] : regions())
        if (region.kind == Kind::DEVICE)
            protect(region, exposed);
}

void doubles::require_reachable(const void *pointer, size_t bytes, const char *what)
{
    const Region *region = find(pointer, bytes);
    if (!region)
        misuse("%s: %zu bytes at %p are not within one device or pinned allocation", what, bytes,
               pointer);
    if (region->kind == Kind::DEVICE && region->device != current_device())
        misuse("%s: memory of device %d is used on device %d", what, region->device,
               current_device());
}

cudaError_t cudaMalloc(void **devPtr, size_t size)
{
    Call call(size);
    return allocate(devPtr, size, Kind::DEVICE);
}

cudaError_t cudaFree(void *devPtr)
{
    Call call;
    return release(devPtr, Kind::DEVICE);
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned /*flags*/)
{
    Call call(size);
    return allocate(pHost, size, Kind::PINNED);
}

cudaError_t cudaMallocHost(void **ptr, size_t size)
{
    return cudaHostAlloc(ptr, size, cudaHostAllocDefault);
}

cudaError_t cudaFreeHost(void *ptr)
{
    Call call;
    return release(ptr, Kind::PINNED);
}

cudaError_t cudaHostRegister(void *ptr, size_t size, unsigned /*flags*/)
{
    Call call(size);
    char *start = static_cast<char *>(ptr);
    if (!ptr || size == 0)
        return fail(cudaErrorInvalidValue);
    if (find(start, 1) || find(start + size - 1, 1))
        return fail(cudaErrorHostMemoryAlreadyRegistered);
    regions()[start] = {Kind::REGISTERED, current_device(), start, size};
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *ptr)
{
    Call call;
    return release(ptr, Kind::REGISTERED);
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total)
{
    Call call;
    *free = free_bytes();
    *total = total_bytes();
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *ptr)
{
    Call call;
    if (device_count() == 0)
        return fail(cudaErrorNoDevice);
    const Region *region = find(ptr, 1);
    *attributes = {};
    attributes->device = region ? region->device : cudaInvalidDeviceId;
    if (region) {
        attributes->type = on_device(ptr) ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
        attributes->devicePointer = const_cast<void *>(ptr);
    }
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    static const char *const names[] = {
        "cudaMemcpyAsync:HostToHost", "cudaMemcpyAsync:HostToDevice",
        "cudaMemcpyAsync:DeviceToHost", "cudaMemcpyAsync:DeviceToDevice",
        "cudaMemcpyAsync:Default"};
    Call call(count, names[kind]);
    copy(dst, src, count, kind, stream);
    return health();
}

/* Only pinned memory makes a copy to the device wait: the others may still be under way. */
cudaError_t cudaMemcpy(void *dst, const void *src, size_t count, cudaMemcpyKind kind)
{
    Call call(count);
    WorkRef work = copy(dst, src, count, kind, nullptr);
    if (!on_device(dst) || (find(src, 1) && !on_device(src)))
        wait(work);
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream)
{
    Call call(count);
    return fill(devPtr, value, count, stream);
}

cudaError_t cudaMemset(void *devPtr, int value, size_t count)
{
    Call call(count);
    return fill(devPtr, value, count, nullptr);
}
