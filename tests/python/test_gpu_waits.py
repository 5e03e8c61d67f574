"""The backend's waits for CUDA tensors, on the GPU doubles. PyTorch cannot use those, so the few of
its CUDA calls that the backend makes are put onto them here. A future's own streams are not."""

import contextlib
import ctypes
import os
import threading
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import pytest
import torch

import gradsum.torch as bps
from gradsum.torch import _callbacks
from python import gpu_waits, ranks

NON_BLOCKING, ANY_DIRECTION = 1, 4


def put_pytorch_on_the_doubles():
    doubles = ctypes.CDLL(str(Path(os.environ["GRADSUM_MODULE_PATH"], "../libgpu_doubles.so")))
    allocations, state = set(), threading.local()

    def call(name, *arguments):
        if status := getattr(doubles, name)(*arguments):
            raise RuntimeError(f"CUDA error {status} in {name}")

    class Stream:
        def __init__(self):
            self.handle = c_void_p()
            call("cudaStreamCreateWithFlags", byref(self.handle), NON_BLOCKING)
            self.cuda_stream = self.handle.value

        def record_event(self):
            call("cudaEventCreate", byref(event := c_void_p()))
            call("cudaEventRecord", event, self.handle)
            return event

        def synchronize(self):
            call("cudaStreamSynchronize", self.handle)

        def wait_event(self, event):
            call("cudaStreamWaitEvent", self.handle, event, 0)

    default = Stream()

    def current_stream(device=None):
        return getattr(state, "stream", default)

    @contextlib.contextmanager
    def use_stream(stream):
        before, state.stream = current_stream(), stream
        yield
        state.stream = before

    def device_of(tensor):
        is_cuda = tensor.untyped_storage().data_ptr() in allocations
        return torch.device("cuda", 0) if is_cuda else torch.device("cpu")

    def new_empty(like, shape, dtype=None):
        model = torch.empty(shape, dtype=dtype or like.dtype)
        call("cudaMalloc", byref(pointer := c_void_p()), c_size_t(model.nbytes))
        allocations.add(pointer.value)
        memory = (ctypes.c_char * model.nbytes).from_address(pointer.value)
        return torch.frombuffer(memory, dtype=model.dtype)

    def copy(target, source):
        pointers = c_void_p(target.data_ptr()), c_void_p(source.data_ptr())
        stream = current_stream().handle
        call("cudaMemcpyAsync", *pointers, c_size_t(source.nbytes), ANY_DIRECTION, stream)
        return target

    torch.cuda.Stream, torch.cuda.current_stream = Stream, current_stream
    torch.cuda.stream, torch.cuda.device = use_stream, contextlib.nullcontext
    torch.Tensor.device = property(device_of)
    torch.Tensor.new_empty, torch.Tensor.copy_ = new_empty, copy
    torch.Tensor.cuda = lambda self: copy(new_empty(self, self.shape), self)
    torch.Tensor.cpu = lambda self: copy(torch.empty(self.shape, dtype=self.dtype), self)
    torch.Tensor.record_stream = lambda self, stream: None  # nothing is ever freed
    _callbacks.Future = type("Future", (torch.futures.Future,), {"__init__": on_the_host})


def on_the_host(future, devices=None):
    torch.futures.Future.__init__(future)


@pytest.mark.usefixtures("gpu_doubles")
def test_waits_hold_the_stream_and_not_the_host_and_a_failure_then_names_its_cause():
    end, _ = ranks.run(gpu_waits.wait_and_then_fail, put_pytorch_on_the_doubles)
    gpu_waits.check_last_words(end)


def send_with_feedback():
    put_pytorch_on_the_doubles()

    def blocking(copy):
        """As PyTorch's copies between a GPU and the host are."""
        return lambda *tensors: (copy(*tensors), torch.cuda.current_stream().synchronize())[0]

    torch.Tensor.cpu, torch.Tensor.copy_ = blocking(torch.Tensor.cpu), blocking(torch.Tensor.copy_)
    bps.init()
    torch.manual_seed(bps.rank())
    for name in "onebit", "topk":
        wires = bps.Wire(name), bps.Wire(name)
        for values in torch.randn(3, 1000):
            on_gpu = values.cuda()
            assert on_gpu.device.type == "cuda"
            for tensor, wire in zip((on_gpu, values), wires, strict=True):
                bps.push_pull_inplace(tensor, name=name, wire=wire)
            assert on_gpu.cpu().equal(values)


@pytest.mark.usefixtures("gpu_doubles")
def test_error_feedback_gives_a_gpu_tensor_the_bits_of_a_cpu_tensor():
    ranks.succeed(send_with_feedback)
