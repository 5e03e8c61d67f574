"""Sends, receives and uneven all-to-alls of CUDA tensors, with two ranks on one GPU."""

import contextlib

import torch
import torch.distributed as dist

from python import collectives, ranks
from python.test_gpu_tensors import DEVICE, LAYOUTS, pytestmark

__all__ = ["pytestmark"]

COUNT = 300_000


def letter(rank, count=COUNT):
    return torch.arange(count, device=DEVICE) + rank


@contextlib.contextmanager
def busy_stream():
    """Work on it is late, so a transfer that does not wait for it takes stale values."""
    if DEVICE == "cpu":
        yield
        return
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        yield


def exchange_messages():
    rank, _ = ranks.join()
    peer = 1 - rank
    for lay_out in torch.clone, collectives.spread:
        with busy_stream():
            tensor = lay_out(letter(rank))
            (dist.recv if rank else dist.send)(tensor, peer)
            assert tensor.equal(letter(0))

    with busy_stream():
        inbox = letter(9)
        batch = [dist.P2POp(dist.isend, letter(rank), peer), dist.P2POp(dist.irecv, inbox, peer)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        assert inbox.equal(letter(peer))

    with busy_stream():
        splits = [[0, COUNT], [5, 1]]  # from each rank to each
        parts = [letter(sender, sum(splits[sender])).split(splits[sender]) for sender in (0, 1)]
        expected = torch.cat([part[rank] for part in parts])
        output = torch.empty_like(expected)
        dist.all_to_all_single(
            output, torch.cat(parts[rank]), [row[rank] for row in splits], splits[rank]
        )
        assert output.equal(expected)


@LAYOUTS
def test_messages_wait_for_their_stream_and_arrive_whole(machines):
    ranks.succeed(exchange_messages, machines=machines)
