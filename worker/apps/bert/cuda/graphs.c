/* CUDA graphs, made by stream capture. gradsum's threads go on calling CUDA meanwhile, so the
 * capture has a stream that they never see, and restricts only the thread that began it. */
#include "worker/apps/bert/cuda/backend.h"

static void start_graph(struct bert_backend *backend)
{
    struct cuda_backend *cuda = cuda_of(backend);
    cudaError_t result = cudaSuccess;
    if (!cuda->capture_stream)
        result = cudaStreamCreateWithFlags(&cuda->capture_stream, cudaStreamNonBlocking);
    if (result == cudaSuccess)
        result = cudaStreamBeginCapture(cuda->capture_stream, cudaStreamCaptureModeThreadLocal);
    if (result == cudaSuccess)
        cuda->stream = cuda->capture_stream;
    cuda_note(cuda, result, "starting a graph for --cuda-graphs");
}

static void *finish_graph(struct bert_backend *backend)
{
    struct cuda_backend *cuda = cuda_of(backend);
    cudaGraph_t captured = NULL;
    cudaGraphExec_t graph = NULL;
    if (cuda->stream != cuda->capture_stream)
        return NULL;
    cuda->stream = backend->stream;
    cudaError_t result = cudaStreamEndCapture(cuda->capture_stream, &captured);
    if (cuda_note(cuda, result, "capturing a graph for --cuda-graphs"))
        cuda_note(cuda, cudaGraphInstantiateWithFlags(&graph, captured, 0),
                  "making a graph for --cuda-graphs");
    if (captured)
        cudaGraphDestroy(captured);
    return graph;
}

static void replay_graph(struct bert_backend *backend, void *graph)
{
    struct cuda_backend *cuda = cuda_of(backend);
    cuda_note(cuda, cudaGraphLaunch(graph, cuda->stream), "launching a graph");
}

/* CUDA lets a launch that is under way finish first. */
static void release_graph(struct bert_backend *backend, void *graph)
{
    cuda_note(cuda_of(backend), cudaGraphExecDestroy(graph), "freeing a graph");
}

void cuda_install_graphs(struct cuda_backend *cuda)
{
    cuda->ops.start_graph = start_graph;
    cuda->ops.finish_graph = finish_graph;
    cuda->ops.replay_graph = replay_graph;
    cuda->ops.release_graph = release_graph;
}
