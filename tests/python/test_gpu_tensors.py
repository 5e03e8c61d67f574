"""CUDA tensors, with two ranks on one GPU: as two machines, and as one machine through NCCL."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

from python import collectives, gpu_waits, ranks, test_byteps, test_mishaps, training

# The GPU bundle's rehearsal sets this to "cpu".
DEVICE = os.environ.get("GRADSUM_TEST_DEVICE", "cuda")
LAYOUTS = pytest.mark.parametrize("machines", [(0, 1), (0, 0)], ids=["machines", "nccl"])

pytestmark = pytest.mark.skipif(
    DEVICE == "cuda" and not torch.cuda.is_available(), reason="PyTorch finds no GPU"
)


def check_streams(size):
    """The input is late on a stream of its own, and the result is read on another."""
    producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
    for lay_out in torch.clone, collectives.spread:
        with torch.cuda.stream(producer):
            tensor = lay_out(torch.zeros(2000, 1000, device="cuda"))
            torch.cuda._sleep(200_000_000)
            work = dist.all_reduce(tensor.fill_(3), async_op=True)
        with torch.cuda.stream(consumer):
            assert work.get_future().wait()[0].eq(3 * size).all()


def use_collectives():
    dist.init_process_group(
        "gradsum", device_id=torch.device("cuda", 0) if DEVICE == "cuda" else None
    )
    size = dist.get_world_size()
    if DEVICE == "cuda":
        check_streams(size)
    collectives.check_async(size, DEVICE)
    dtypes = [torch.float32, torch.bfloat16, torch.int8, torch.int64, torch.bool]
    collectives.compare(dist.group.WORLD, dist.new_group(), DEVICE, dtypes)


@LAYOUTS
def test_collectives_give_the_results_of_cpu_tensors(machines):
    ranks.succeed(use_collectives, machines=machines)


@LAYOUTS
def test_wrappers_train_as_one_process_does(machines):
    ranks.succeed(training.check_wrappers, DEVICE, machines=machines)


@LAYOUTS
def test_the_hook_trains_beside_nccl(machines):
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    ranks.succeed(training.check_hook, DEVICE, backend, machines=machines)


def test_the_byteps_calls_take_cuda_tensors():
    ranks.succeed(test_byteps.use_the_api, DEVICE)


@pytest.mark.skipif(DEVICE != "cuda", reason="test_gpu_waits.py rehearses this on the doubles")
@pytest.mark.parametrize("connections", [8, 1])
def test_waits_hold_the_stream_and_not_the_host(connections):
    end, _ = ranks.run(gpu_waits.wait_and_then_fail, CUDA_DEVICE_MAX_CONNECTIONS=connections)
    gpu_waits.check_last_words(end)


@LAYOUTS
def test_a_killed_rank_raises_in_backward(machines):
    arguments = training.distributed_optimizer, 1, signal.SIGKILL, DEVICE
    ranks.all_well(ranks.run(test_mishaps.lose_a_rank, *arguments, machines=machines)[:1])


def test_ctrl_c_ends_a_wait_in_backward():
    arguments = training.distributed_optimizer, "backward", DEVICE
    end, _ = ranks.run(test_mishaps.be_interrupted, *arguments, abandon=[1])
    assert end.status == 1 and "KeyboardInterrupt" in end.log, end.log
