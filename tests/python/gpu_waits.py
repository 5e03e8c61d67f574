"""Waits for CUDA tensors, on two ranks. Rank 1 starts each collective only after rank 0's wait for
it has returned, so a wait that holds the host ends the job with a timeout."""

import os
import re
import signal
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

import gradsum
from python import ranks

COUNT = 1000


def own_part(blocks=1):
    return (torch.arange(blocks * COUNT) + dist.get_rank()).cuda()


def snapshot(tensor):
    """What the current stream sees at this point."""
    return tensor.new_empty(tensor.shape).copy_(tensor)


# Each of these returns what it saw, and what it should have seen.


def wait_in_the_call():
    dist.all_reduce(tensor := own_part())
    return snapshot(tensor), 2 * torch.arange(COUNT) + 1


def wait_on_another_stream():
    work = dist.all_reduce(tensor := own_part(), async_op=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        work.wait()
        seen = snapshot(tensor)
        copied = torch.cuda.current_stream().record_event()
    torch.cuda.current_stream().wait_event(copied)
    return seen, 2 * torch.arange(COUNT) + 1


def wait_for_a_copy():
    blocks = [own_part(), own_part()]
    dist.all_gather(blocks, own_part(), async_op=True).wait()
    return snapshot(blocks[1]), torch.arange(COUNT) + 1


def wait_for_an_all_to_all():
    dist.all_to_all_single(output := own_part(2), own_part(2))
    start = dist.get_rank() * COUNT
    return snapshot(output[COUNT:]), torch.arange(start, start + COUNT) + 1


def wait_and_free_the_input():
    """As FSDP does with a layer's whole gradient."""
    whole, shard = own_part(2), own_part()
    storage = StorageWeakRef(whole.untyped_storage())
    dist.reduce_scatter_tensor(shard, whole)
    del whole
    assert storage.expired()
    start = dist.get_rank() * COUNT
    return snapshot(shard), 2 * torch.arange(start, start + COUNT) + 1


def wait_under_the_profiler():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        return wait_in_the_call()


def wait_for_a_future_as_ddp_does():
    tensor = own_part()

    def start(_):
        future = dist.all_reduce(tensor, async_op=True).get_future().then(lambda done: done.value())
        torch.autograd.Variable._execution_engine.queue_callback(future.wait)

    leaf = torch.ones((), requires_grad=True)
    leaf.register_hook(start)
    leaf.backward()
    return snapshot(tensor), 2 * torch.arange(COUNT) + 1


WAITS = [
    wait_in_the_call,
    wait_on_another_stream,
    wait_for_a_copy,
    wait_for_an_all_to_all,
    wait_and_free_the_input,
    wait_under_the_profiler,
    wait_for_a_future_as_ddp_does,
]


def check_what_leaves_the_gpu_running(rank, meeting):
    """Neither a future nor a wait with a limit may stop a stream, since the script goes on."""
    tensor, other = own_part(), own_part()
    if rank == 1:
        dist.barrier(meeting)
    work = dist.all_reduce(tensor, async_op=True)
    future = work.get_future()
    if rank == 0:
        with pytest.raises(gradsum.Error, match="timed out after 0.1 s"):
            work.wait(timedelta(seconds=0.1))
        assert not future.done() and other.cpu().equal(torch.arange(COUNT))
        dist.barrier(meeting)
    assert future.wait()[0].cpu().equal(2 * torch.arange(COUNT) + 1)


def check_ctrl_c(rank, meeting):
    """An unfinished collective on host memory holds the wait up."""
    tensor = own_part()
    if rank == 1:
        dist.barrier(meeting)
    dist.all_reduce(torch.ones(1), async_op=True)
    work = dist.all_reduce(tensor, async_op=True)
    if rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
            work.wait()
        dist.barrier(meeting)
    assert work.wait() and tensor.cpu().equal(2 * torch.arange(COUNT) + 1)


def wait_and_then_fail(prepare=lambda: None):
    prepare()
    rank, _ = ranks.join(seconds=60)
    meeting = dist.new_group()
    for wait in WAITS:
        # A kernel's first launch waits for the GPU, so nobody is late the first time.
        for is_late in False, True:
            if is_late and rank == 1:
                dist.barrier(meeting)
            seen, expected = wait()
            if is_late and rank == 0:
                dist.barrier(meeting)
            assert seen.cpu().equal(expected), wait.__name__
    check_what_leaves_the_gpu_running(rank, meeting)
    check_ctrl_c(rank, meeting)

    if rank == 1:
        dist.recv(torch.ones(1), 0)
        os.kill(os.getpid(), signal.SIGKILL)
    seen, _ = wait_in_the_call()
    dist.isend(torch.ones(1), 1)
    with pytest.raises(RuntimeError, match="CUDA error"):
        seen.cpu()
    with pytest.raises(gradsum.Error, match="worker 1 .* was lost"):
        dist.all_reduce(torch.ones(1))
    with pytest.raises(gradsum.Error, match="worker 1 .* was lost"):
        dist.all_reduce(seen)
    print("no wrong sum was read", flush=True)


def check_last_words(end):
    """Its status says nothing, since PyTorch may abort when it frees tensors on a stopped GPU."""
    assert "no wrong sum was read" in end.log, end.log
    assert re.search("worker 1 .* was lost.*work on the GPU is stopped", end.log), end.log
