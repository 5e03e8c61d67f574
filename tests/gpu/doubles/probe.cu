/* Right and wrong CUDA programs, which show that the shim and the doubles tell them apart.
 * Usage: doubles-probe CASE. The exit status is 0 if the case's result was right, and 1 if not. */
#include <cublasLt.h>
#include <cuda.h>
#include <nccl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <functional>
#include <map>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "worker/cuda/launch.cuh"

namespace
{

constexpr int THREADS = 96;
using Values = std::vector<float>;

float *upload(const Values &values)
{
    float *device;
    cudaMalloc(&device, values.size() * sizeof(float));
    cudaMemcpy(device, values.data(), values.size() * sizeof(float), cudaMemcpyHostToDevice);
    return device;
}

bool holds(const float *device, const Values &expected, cudaStream_t stream = nullptr)
{
    Values values(expected.size());
    cudaMemcpyAsync(values.data(), device, values.size() * sizeof(float), cudaMemcpyDeviceToHost,
                    stream);
    return values == expected;
}

__global__ void sum_thread_numbers(float *sums, bool barrier)
{
    float *partial = dynamic_shared<float>();
    auto value = float(threadIdx.x + blockIdx.x);
    for (int offset = 16; offset > 0; offset /= 2)
        value += __shfl_xor_sync(~0U, value, offset);
    if (threadIdx.x % 32 == 0)
        partial[threadIdx.x / 32] = value;
    if (barrier)
        __syncthreads();
    if (threadIdx.x == 0)
        sums[blockIdx.x] = partial[0] + partial[1] + partial[2];
}

__global__ void store_four(float *values)
{
    *reinterpret_cast<float4 *>(values) = make_float4(1, 2, 3, 4);
}

bool block_sum(bool barrier)
{
    float *sums = upload({0, 0});
    launch(sum_thread_numbers, 2, THREADS, 3 * sizeof(float), nullptr, sums, barrier);
    return holds(sums, {4560, 4656});
}

bool vector_store(size_t allocated, int offset)
{
    float *values = upload(Values(allocated));
    launch(store_four, 1, 1, 0, nullptr, values + offset);
    return cudaFree(values) == cudaSuccess;
}

bool two_streams(bool wait)
{
    float *values = upload(Values(4));
    cudaDeviceSynchronize();
    cudaStream_t producer, consumer;
    cudaStreamCreateWithFlags(&producer, cudaStreamNonBlocking);
    cudaStreamCreateWithFlags(&consumer, cudaStreamNonBlocking);
    cudaEvent_t produced;
    cudaEventCreate(&produced);
    launch(store_four, 1, 1, 0, producer, values);
    cudaEventRecord(produced, producer);
    if (wait)
        cudaStreamWaitEvent(consumer, produced);
    return holds(values, {1, 2, 3, 4}, consumer);
}

__global__ void add(float *value, float addend)
{
    *value += addend;
}

/* Adds 1 at the capture, which must not run, and again at each of two launches. */
bool graph_repeats(const std::function<void(cudaStream_t)> &while_capturing)
{
    float *value = upload({0});
    cudaDeviceSynchronize();
    cudaStream_t stream;
    cudaStreamCreate(&stream);
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal);
    launch(add, 1, 1, 0, stream, value, 1.0F);
    while_capturing(stream);
    cudaGraph_t graph;
    cudaGraphExec_t ready;
    cudaStreamEndCapture(stream, &graph);
    cudaGraphInstantiateWithFlags(&ready, graph, 0);
    cudaGraphDestroy(graph);
    cudaGraphLaunch(ready, stream);
    cudaGraphLaunch(ready, stream);
    cudaGraphExecDestroy(ready);
    return holds(value, {2}, stream);
}

void allocate(cudaStream_t /*stream*/)
{
    void *memory;
    cudaMalloc(&memory, 1);
}

void wait_in_another_stream(cudaStream_t stream)
{
    cudaEvent_t event;
    cudaStream_t other;
    cudaEventCreate(&event);
    cudaStreamCreate(&other);
    cudaEventRecord(event, stream);
    cudaStreamWaitEvent(other, event);
}

struct Epilogue {
    cublasLtEpilogue_t kind;
    Values bias;
    int64_t auxiliary_leading = 8;
    int auxiliary_shift = 0; /* after the heuristic has seen the pointer */
};

/* (2 x 3) times (3 x 1) is (11, 14), which the epilogue takes from there. */
bool matrix_product(int leading, const Epilogue &after, const Values &expected)
{
    cublasLtHandle_t handle;
    cublasLtCreate(&handle);
    cublasLtMatmulDescOpaque_t product;
    cublasLtMatmulDescInit(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    float *bias = upload(after.bias), *output = upload({0, 0}), one = 1, zero = 0;
    float *auxiliary = upload(Values(8));
    cublasLtEpilogue_t epilogue = after.kind;
    cublasLtMatmulDescSetAttribute(&product, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, &auxiliary,
                                   8);
    cublasLtMatmulDescSetAttribute(&product, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD,
                                   &after.auxiliary_leading, 8);
    cublasLtMatmulDescSetAttribute(&product, CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue, 4);
    cublasLtMatmulDescSetAttribute(&product, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &bias, 8);
    cublasLtMatrixLayoutOpaque_t a, b, d;
    cublasLtMatrixLayoutInit(&a, CUDA_R_32F, 2, 3, leading);
    cublasLtMatrixLayoutInit(&b, CUDA_R_32F, 3, 1, 3);
    cublasLtMatrixLayoutInit(&d, CUDA_R_32F, 2, 1, 2);
    cublasLtMatmulPreferenceOpaque_t preference;
    cublasLtMatmulPreferenceInit(&preference);
    cublasLtMatmulHeuristicResult_t best;
    int found;
    if (cublasLtMatmulAlgoGetHeuristic(handle, &product, &a, &b, &d, &d, &preference, 1, &best,
                                       &found))
        return false;
    auxiliary += after.auxiliary_shift;
    cublasLtMatmulDescSetAttribute(&product, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, &auxiliary,
                                   8);
    cublasLtMatmul(handle, &product, &one, upload({1, 2, 3, 4, 5, 6}), &a, upload({1, 0, 2}), &b,
                   &zero, output, &d, output, &d, &best.algo, nullptr, 0, nullptr);
    cublasLtDestroy(handle);
    return holds(output, expected);
}

bool biased_product(int leading)
{
    return matrix_product(leading, {CUBLASLT_EPILOGUE_BIAS, {100, 200}}, {111, 214});
}

/* PyTorch's gelu(approximate="tanh") of 1 and -2. The exact GELU gives 0.8413447 and -0.0455003. */
bool gelu_product(int64_t auxiliary_leading, int auxiliary_shift)
{
    return matrix_product(
        2, {CUBLASLT_EPILOGUE_GELU_AUX_BIAS, {-10, -16}, auxiliary_leading, auxiliary_shift},
        {0.841191990608F, -0.0454023059122F});
}

bool two_ranks(bool same_order)
{
    ncclUniqueId id;
    ncclGetUniqueId(&id);
    int rank = fork() == 0;
    alarm(20); /* a rank whose peer was stopped for its mistake would wait for ever */
    cudaSetDevice(rank);
    ncclComm_t comm;
    ncclCommInitRankConfig(&comm, 2, id, rank, nullptr);
    float *values = upload({1.0F + rank, 10.0F + rank});
    for (int step = 0; step < 2; step++) {
        if (step == (same_order ? 0 : rank))
            ncclAllReduce(values, values, 1, ncclFloat, ncclSum, comm, nullptr);
        else
            ncclBroadcast(values + 1, values + 1, 1, ncclFloat, 1, comm, nullptr);
    }
    bool right = holds(values, {3, 11});
    ncclCommDestroy(comm);
    int child = 0;
    return right && (rank == 1 || (wait(&child) > 0 && child == 0));
}

/* A stream that waits for a flag which nobody sets. */
cudaStream_t stream_at_a_gate()
{
    CUresult (*wait_value)(CUstream, CUdeviceptr, cuuint32_t, unsigned);
    auto **address = reinterpret_cast<void **>(&wait_value);
#if CUDART_VERSION >= 13000
    cudaGetDriverEntryPointByVersion("cuStreamWaitValue32", address, 12000, 0);
#else
    cudaGetDriverEntryPoint("cuStreamWaitValue32", address, 0);
#endif
    uint32_t *flag;
    cudaHostAlloc(&flag, sizeof *flag, 0);
    *flag = 0;
    cudaStream_t stream;
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    wait_value(stream, CUdeviceptr(flag), 1, CU_STREAM_WAIT_VALUE_GEQ);
    return stream;
}

/* Whether another thread gets through `work`, as it would have to before it set the flag. */
bool ends_within(double seconds, const std::function<void()> &work)
{
    static std::atomic<bool> ended;
    std::thread([=] { work(), ended = true; }).detach();
    for (int i = 0; i < seconds * 1000 && !ended; i++)
        usleep(1000);
    return ended;
}

bool work_passes_a_gate()
{
    float *values = upload({1});
    cudaDeviceSynchronize();
    stream_at_a_gate();
    return ends_within(getenv("GPU_DOUBLE_ONE_QUEUE") ? 0.1 : 30, [=] { holds(values, {1}); });
}

/* The queries go on until one sticks. */
bool queries_pass(const std::function<void(float *)> &blocking_call)
{
    static std::atomic<unsigned> queries;
    float *values = upload(Values(4));
    cudaStream_t stream = stream_at_a_gate();
    std::thread(blocking_call, values).detach();
    std::thread([=] {
        for (; cudaStreamQuery(stream) == cudaErrorNotReady; queries++)
            usleep(100);
    }).detach();
    for (unsigned round = 0, seen = ~0U; round < 100; round++, usleep(100000))
        if (std::exchange(seen, queries) == queries)
            return false;
    return true;
}

} // namespace

int main(int argc, char **argv)
{
    const std::map<std::string, std::function<bool()>> cases = {
        {"barrier", [] { return block_sum(true); }},
        {"no-barrier", [] { return block_sum(false); }},
        {"vector-store", [] { return vector_store(8, 4); }},
        {"misaligned", [] { return vector_store(8, 1); }},
        {"past-the-end", [] { return vector_store(7, 4); }},
        {"stream-wait", [] { return two_streams(true); }},
        {"no-stream-wait", [] { return two_streams(false); }},
        {"host-reads-device", [] { return *upload({1}) == 1; }},
        {"matrix-product", [] { return biased_product(2); }},
        {"short-columns", [] { return biased_product(1); }},
        {"row-major", [] { return biased_product(3); }},
        {"gelu", [] { return gelu_product(8, 0); }},
        {"odd-auxiliary-columns", [] { return gelu_product(4, 0); }},
        {"misaligned-auxiliary", [] { return gelu_product(8, 1); }},
        {"graph", [] { return graph_repeats([](cudaStream_t) {}); }},
        {"allocation-beside-a-capture",
         [] { return graph_repeats([](cudaStream_t) { std::thread(allocate, nullptr).join(); }); }},
        {"allocation-in-a-capture", [] { return graph_repeats(allocate); }},
        {"wait-in-a-capture", [] { return graph_repeats(cudaStreamSynchronize); }},
        {"wait-for-captured-work", [] { return graph_repeats(wait_in_another_stream); }},
        {"same-order", [] { return two_ranks(true); }},
        {"different-orders", [] { return two_ranks(false); }},
        {"work-behind-a-gate", work_passes_a_gate},
        {"query-during-a-free",
         [] { return queries_pass([](float *values) { cudaFree(values); }); }},
        {"query-during-a-first-launch",
         [] {
             return queries_pass(
                 [](float *values) { launch(store_four, 1, 1, 0, nullptr, values); });
         }},
    };
    if (argc != 2 || !cases.count(argv[1]))
        return 2;
    return cases.at(argv[1])() ? 0 : 1;
}
