/* The runtime's calls for devices, streams, events, kernels and graphs. */
#include <cuda.h>

#include <atomic>
#include <cstdio>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "tests/gpu/doubles/device.h"
#include "tests/gpu/shim/block.h"

using namespace doubles;

struct CUevent_st {
    int device;
    bool timed;
    WorkRef work; /* null until recorded */
};

struct CUgraph_st {
    Captured work;
};

struct CUgraphExec_st {
    Captured work;
};

namespace
{

constexpr size_t DEFAULT_SHARED = 48 << 10;
constexpr int MULTIPROCESSORS = 4;

thread_local cudaError_t last_error;
thread_local bool has_context;

size_t most_shared()
{
    if (architecture() >= 90)
        return shim::MAX_DYNAMIC_SHARED;
    return size_t(architecture() == 80 ? 163 : architecture() == 75 ? 64 : 96) << 10;
}

/* What cudaFuncSetAttribute() has allowed, for each device and kernel. */
size_t &shared_limit(const void *kernel)
{
    static auto *limits = new std::map<std::pair<int, const void *>, size_t>;
    return limits->try_emplace({current_device(), kernel}, DEFAULT_SHARED).first->second;
}

cudaError_t check_device(int device)
{
    if (device_count() == 0)
        return fail(cudaErrorNoDevice);
    return device >= 0 && device < device_count() ? cudaSuccess : fail(cudaErrorInvalidDevice);
}

bool shape_fits(dim3 grid, dim3 block)
{
    size_t threads = size_t(block.x) * block.y * block.z;
    return threads >= 1 && threads <= 1024 && block.z <= 64 && grid.x >= 1 && grid.y >= 1 &&
           grid.z >= 1 && grid.x <= 0x7fffffff && grid.y <= 65535 && grid.z <= 65535;
}

/* A kernel is loaded at its first launch. That hides races, so it is not always imitated. */
void load(const void *kernel)
{
    static auto *loaded = new std::set<const void *>;
    if (loaded->insert(kernel).second && setting("GPU_DOUBLE_ONE_QUEUE", 0))
        wait_for_device_alone();
}

std::atomic<uint32_t> *flag_at(CUdeviceptr address)
{
    auto *flag =
        reinterpret_cast<std::atomic<uint32_t> *>(address); /* NOLINT(performance-no-int-to-ptr) */
    require_reachable(flag, sizeof *flag, "a stream's flag");
    return flag;
}

/* The host may be watching the flag, which counts as asking for the work. */
CUresult write_value(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned /*flags*/)
{
    Call call(0, "cuStreamWriteValue32");
    poll(enqueue(stream, simple_work([=, flag = flag_at(address)] { *flag = value; })));
    return CUresult(health());
}

CUresult wait_value(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned flags)
{
    Call call(0, "cuStreamWaitValue32");
    if (flags != CU_STREAM_WAIT_VALUE_GEQ)
        misuse("only CU_STREAM_WAIT_VALUE_GEQ is simulated");
    Work work;
    work.possible = [=, flag = flag_at(address)] { return int32_t(*flag - value) >= 0; };
    work.is_polled = true;
    enqueue(stream, std::move(work));
    return CUresult(health());
}

/* A device's context is its number plus one. */
CUresult get_context(uintptr_t *context)
{
    *context = has_context ? current_device() + 1 : 0;
    return CUDA_SUCCESS;
}

CUresult set_context(uintptr_t context)
{
    has_context = context != 0;
    current_device() = has_context ? int(context - 1) : 0;
    return CUDA_SUCCESS;
}

} // namespace

cudaError_t doubles::fail(cudaError_t error)
{
    return last_error = error;
}

cudaError_t cudaGetLastError()
{
    return std::exchange(last_error, cudaSuccess);
}

const char *cudaGetErrorString(cudaError_t error)
{
    switch (error) {
    case cudaSuccess:
        return "no error";
    case cudaErrorMemoryAllocation:
        return "out of memory";
    case cudaErrorNoDevice:
        return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice:
        return "invalid device ordinal";
    case cudaErrorInvalidConfiguration:
        return "invalid configuration argument";
    case cudaErrorLaunchFailure:
        return "unspecified launch failure";
    case cudaErrorInvalidResourceHandle:
        return "invalid resource handle";
    default:
        return "invalid argument";
    }
}

#if CUDART_VERSION >= 13000
cudaError_t cudaGetDriverEntryPointByVersion(const char *symbol, void **funcPtr,
                                             unsigned /*cudaVersion*/,
#else
cudaError_t cudaGetDriverEntryPoint(const char *symbol, void **funcPtr,
#endif
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult * /*driverStatus*/)
{
    const std::map<std::string, void *> calls = {
        {"cuStreamWriteValue32", reinterpret_cast<void *>(write_value)},
        {"cuStreamWaitValue32", reinterpret_cast<void *>(wait_value)},
        {"cuCtxGetCurrent", reinterpret_cast<void *>(get_context)},
        {"cuCtxSetCurrent", reinterpret_cast<void *>(set_context)}};
    if (!calls.count(symbol))
        misuse("%s is not simulated", symbol);
    *funcPtr = calls.at(symbol);
    return cudaSuccess;
}

/* ---- Devices ---- */

cudaError_t cudaGetDeviceCount(int *count)
{
    *count = device_count();
    return check_device(0);
}

cudaError_t cudaSetDevice(int device)
{
    Call call(device);
    cudaError_t error = check_device(device);
    if (error == cudaSuccess)
        set_context(device + 1);
    return error;
}

cudaError_t cudaGetDevice(int *device)
{
    *device = current_device();
    return check_device(*device);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *prop, int device)
{
    *prop = {};
    snprintf(prop->name, sizeof prop->name, "simulated GPU");
    prop->major = architecture() / 10;
    prop->minor = architecture() % 10;
    prop->multiProcessorCount = MULTIPROCESSORS;
    prop->warpSize = shim::WARP_SIZE;
    prop->maxThreadsPerBlock = 1024;
    prop->sharedMemPerBlock = DEFAULT_SHARED;
    prop->sharedMemPerBlockOptin = most_shared();
    size_t unused;
    cudaMemGetInfo(&unused, &prop->totalGlobalMem);
    return check_device(device);
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attr, int device)
{
    const std::map<cudaDeviceAttr, int> values = {
        {cudaDevAttrComputeCapabilityMajor, architecture() / 10},
        {cudaDevAttrComputeCapabilityMinor, architecture() % 10},
        {cudaDevAttrMultiProcessorCount, MULTIPROCESSORS},
        {cudaDevAttrMaxSharedMemoryPerBlockOptin, int(most_shared())},
    };
    if (!values.count(attr))
        misuse("device attribute %d is not simulated", attr);
    *value = values.at(attr);
    return check_device(device);
}

cudaError_t cudaDeviceSynchronize()
{
    Call call;
    wait_for_device();
    return check_device(current_device());
}

/* ---- Streams ---- */

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *pStream, unsigned flags)
{
    Call call;
    *pStream = create_stream(!(flags & cudaStreamNonBlocking));
    return check_device(current_device());
}

cudaError_t cudaStreamCreate(cudaStream_t *pStream)
{
    return cudaStreamCreateWithFlags(pStream, cudaStreamDefault);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *pStream, unsigned flags, int /*priority*/)
{
    return cudaStreamCreateWithFlags(pStream, flags);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *leastPriority, int *greatestPriority)
{
    *leastPriority = 0;
    *greatestPriority = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
    Call call;
    destroy_stream(stream);
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    Call call;
    wait(last_work(stream));
    return health();
}

cudaError_t cudaStreamQuery(cudaStream_t stream)
{
    Call call;
    return poll(last_work(stream)) ? health() : cudaErrorNotReady;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *pCaptureStatus)
{
    Call call;
    bool active = is_capturing(stream) || setting("GPU_DOUBLE_CAPTURES", 0);
    *pCaptureStatus = active ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/)
{
    Call call;
    Work work;
    if (event->work)
        work.after.push_back(event->work);
    enqueue(stream, std::move(work));
    return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t fn, void *userData)
{
    Call call;
    Work work = simple_work([=] { fn(userData); });
    work.on_host = true;
    poll(enqueue(stream, std::move(work)));
    return cudaSuccess;
}

/* ---- Events ---- */

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags)
{
    Call call;
    *event = new CUevent_st{current_device(), !(flags & cudaEventDisableTiming), nullptr};
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event)
{
    return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    Call call;
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    Call call;
    if (event->device != stream_device(stream))
        return fail(cudaErrorInvalidResourceHandle);
    event->work = enqueue(stream, {});
    return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event)
{
    Call call;
    return poll(event->work) ? health() : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event)
{
    Call call;
    wait(WorkRef(event->work));
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end)
{
    Call call;
    if (!start->timed || !end->timed || !start->work || !end->work)
        return fail(cudaErrorInvalidResourceHandle);
    if (!start->work->done || !end->work->done)
        return cudaErrorNotReady;
    *ms = float(1e3 * (end->work->done_at - start->work->done_at));
    return cudaSuccess;
}

/* ---- Graphs ---- */

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode)
{
    Call call;
    begin_capture(stream, mode);
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *pGraph)
{
    Call call;
    *pGraph = new CUgraph_st{end_capture(stream)};
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *pGraphExec, cudaGraph_t graph,
                                          unsigned long long /*flags*/)
{
    Call call;
    if (setting("GPU_DOUBLE_NO_GRAPHS", 0))
        return fail(cudaErrorMemoryAllocation);
    *pGraphExec = new CUgraphExec_st{graph->work};
    return cudaSuccess;
}

/* The stream gets a copy, since a graph may be destroyed while it runs. */
cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream)
{
    Call call;
    if (is_capturing(stream))
        misuse("a graph was launched on a stream that is being captured");
    for (const auto &run : graphExec->work)
        enqueue(stream, simple_work(run));
    return health();
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph)
{
    Call call;
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec)
{
    Call call;
    delete graphExec;
    return cudaSuccess;
}

/* ---- Kernels ---- */

cudaError_t cudaFuncSetAttribute(const void *func, cudaFuncAttribute attr, int value)
{
    Call call;
    if (attr != cudaFuncAttributeMaxDynamicSharedMemorySize)
        return cudaSuccess;
    if (size_t(value) > most_shared())
        return fail(cudaErrorInvalidValue);
    shared_limit(func) = value;
    return cudaSuccess;
}

cudaError_t shim::enqueue_kernel(Launch launch, cudaStream_t stream)
{
    Call call(0, "cudaLaunchKernel");
    if (!shape_fits(launch.grid, launch.block))
        return cudaErrorInvalidConfiguration;
    if (launch.shared_bytes > shared_limit(launch.kernel))
        return cudaErrorInvalidValue;
    if (stream_device(stream) != current_device())
        return cudaErrorInvalidResourceHandle;
    for (const void *pointer : launch.pointers)
        if (pointer)
            require_reachable(pointer, 0, "a kernel's argument");
    load(launch.kernel);
    enqueue(stream, simple_work([launch = std::move(launch)] { run_grid(launch); }));
    return cudaGetLastError();
}

void shim::trap()
{
    fault();
}
