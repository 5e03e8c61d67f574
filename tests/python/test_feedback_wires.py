"""onebit and topk: the library's error feedback, and each of the package's doors to it."""

import ctypes
import io
import math
import pickle

import pytest
import torch
import torch.distributed as dist

import gradsum
import gradsum.torch as bps
from gradsum._library import OK, WIRES, Feedback, Options, last_error, lib
from gradsum.torch._feedback import counts_of
from python import ranks, training
from python.test_elastic_scripts import KILLED, call, die, me, run

__all__ = ["run"]

FORMATS = ["onebit", "topk"]


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Alone:
    """The library's calls for one tensor, whose message is its own sum."""

    def __init__(self, wire, count):
        self.arrays = [torch.zeros(each) for each in (count, *counts_of(wire, count))]
        self.residual, self.history, _ = self.arrays
        pointers = (each.data_ptr() for each in self.arrays)
        self.feedback = Feedback(ctypes.sizeof(Feedback), WIRES.index(wire), count, *pointers)

    def send(self, tensor):
        options, output = Options(ctypes.sizeof(Options)), torch.empty_like(tensor)
        assert lib.gradsum_feedback_encode(self.feedback, tensor.data_ptr(), options) == OK
        assert lib.gradsum_feedback_decode(self.feedback, output.data_ptr()) == OK
        return output


@pytest.mark.parametrize("count", [0, 1, 64, 6403])
@pytest.mark.parametrize("wire", FORMATS)
def test_nothing_is_lost_and_no_block_waits_long(wire, count):
    alone, sizes = Alone(wire, count), 10 ** (torch.arange(count) // 64 / -25)
    gradients = noise(0, 200, count) * sizes
    sent = torch.stack([alone.send(each) for each in gradients])
    later = sum(alone.send(torch.zeros(count)) for _ in range(60))
    assert ((gradients.sum(0) - sent.sum(0) - later).abs() <= 1e-3 * sizes).all()
    assert (later.abs() <= 15 * sizes).all() and sent[-20:].any(0).all()


def test_topk_sends_seven_blocks_in_sixteen_and_large_ones_most_often():
    alone, sizes = Alone("topk", 6400), torch.tensor([100.0] * 10 + [1.0] * 90)[:, None]
    sent = [alone.send((noise(i, 100, 64) * sizes).flatten()).view(100, 64) for i in range(50)]
    is_sent = torch.stack(sent).any(2).float()
    assert is_sent.sum(1).eq(44).all()
    assert 2 < is_sent[:, :10].mean() / is_sent[:, 10:].mean() < 4


@pytest.mark.parametrize("special", [math.inf, math.nan])
@pytest.mark.parametrize("wire", FORMATS)
def test_an_overflow_shows_at_once_and_is_then_forgotten(wire, special):
    alone, gradient = Alone(wire, 640), noise(0, 640)
    spoilt = alone.send(gradient.index_fill(0, torch.tensor(600), special))
    assert spoilt[:576].isfinite().all() and spoilt[576:].isnan().all()
    assert not alone.residual.any() and alone.history.isfinite().all()
    assert alone.send(gradient).isfinite().all()


def test_the_library_refuses_incomplete_feedback():
    alone, options = Alone("topk", 64), Options(ctypes.sizeof(Options))
    assert lib.gradsum_feedback_encode(alone.feedback, None, options) != OK
    assert "needs a tensor, a residual" in last_error()
    assert lib.gradsum_feedback_encode(alone.feedback, alone.residual.data_ptr(), None) != OK
    assert "needs options" in last_error()
    for alone.feedback.wire, cause in (3, "int8 has no error feedback"), (6, "not a gradsum_wire"):
        assert lib.gradsum_feedback_decode(alone.feedback, alone.residual.data_ptr()) != OK
        assert cause in last_error()
    assert not alone.history.any()


def saved(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


def residuals_of(wire):
    return [each["residual"] for each in wire.state_dict()["tensors"].values()]


def push_and_pull(device="cpu"):
    bps.init()
    for name in FORMATS:
        wire, rank = bps.Wire(name), bps.rank()
        gradients = noise(0, bps.size(), 40, 30, 50).add(1).to(device)
        total = sum(bps.push_pull(each.T, name=name, compression=wire) for each in gradients[rank])
        exact = gradients.mean(0).sum(0).T
        assert 0 < (total - exact).norm() < 0.2 * exact.norm()

        with pytest.raises(ValueError, match="which a sum without a name cannot tell apart"):
            bps.push_pull(total, compression=wire)
        with pytest.raises(ValueError, match="which Horovod's collectives cannot tell apart"):
            bps.allreduce(total, name="x", compression=wire)
        with pytest.raises(ValueError, match="has 50 elements, but its residual has 1500"):
            bps.push_pull(total[:, 0], name=name, compression=wire)
        assert bps.push_pull(torch.ones(3).double(), name="f64", compression=wire).eq(1).all()

        # Most scripts save on rank 0 alone.
        first = bps.broadcast_object(wire.state_dict())
        fresh, copy = bps.Wire(name), pickle.loads(pickle.dumps(wire))
        fresh.load_state_dict(first)
        wire.load_state_dict(first)
        assert residuals_of(wire)[0].equal(residuals_of(copy)[0])
        bps.push_pull(0 * total, name=name, compression=fresh)
        assert residuals_of(fresh)[0].any() == (rank == 0)

    with pytest.raises(gradsum.Error, match="disagree about the use_count"):
        bps.push_pull(total, name=name, compression=wire if rank else fresh)
    print("was stopped", flush=True)


def test_named_sums_add_up_and_ranks_with_different_histories_are_stopped():
    ends = ranks.run(push_and_pull)
    assert all("was stopped" in end.log for end in ends), ranks.logs(ends)


def resume(device="cpu"):
    rank, _ = ranks.join("gloo")
    with pytest.raises(ValueError, match="which a process group cannot tell apart"):
        dist.new_group(backend="gradsum", pg_options=bps.Wire("topk"))

    def train(door, name, steps, state=None):
        bps.init()
        torch.manual_seed(0)
        layers = torch.nn.Sequential(torch.nn.Linear(20, 40), torch.nn.Linear(40, 1)).to(device)
        model, wire = layers, bps.Wire(name)
        optimizer = torch.optim.AdamW(layers.parameters(), lr=0.01)
        if door == "hook":
            hook = bps.HookState(compression=wire)
            model = training.hooked_ddp(hook, layers, training.Recipe())[0]
        else:
            optimizer = bps.DistributedOptimizer(optimizer, layers.named_parameters(), wire)
        holders = layers, optimizer, wire
        for holder, each in zip(holders, state or (), strict=bool(state)):
            holder.load_state_dict(each)
        for step in steps:
            inputs = noise(2 * step + rank, 16, 20).to(device)
            optimizer.zero_grad()
            loss = (model(inputs) - inputs[:, :1]).square().mean()
            loss.backward()
            optimizer.step()
        if door == "hook":
            dist.destroy_process_group(hook.group)
        bps.shutdown()
        return saved([holder.state_dict() for holder in holders]), loss

    for door, name in ("hook", "topk"), ("optimizer", "onebit"):
        (whole, loss), (half, early) = train(door, name, range(20)), train(door, name, range(2))
        assert loss < early / 2 and len(whole[2]["tensors"]) == 4
        resumed, _ = train(door, name, range(2, 20), half)
        torch.testing.assert_close(resumed[0], whole[0], rtol=0, atol=0)


def test_the_wrapper_and_the_hook_learn_and_resume_to_the_same_bits():
    ranks.succeed(resume)


def regroup():
    """Machine a is lost, and c replaces it. The script does not tell its state of the format."""
    wire, weight = bps.Wire("topk"), torch.nn.Parameter(torch.zeros(640))
    optimizer = bps.DistributedOptimizer(torch.optim.SGD([weight]), compression=wire)

    @bps.elastic.run
    def train(state):
        while state.together < 5:
            if me("a") and state.together == 3:
                die()
            if bps.size() == 1:
                call("c")
            before = residuals_of(wire) or [0]
            optimizer.zero_grad()
            weight.sum().backward()
            if bps.size() == 2:
                (residual,) = residuals_of(wire)
                assert (residual == (before[0] + 1) * (weight.grad == 0)).all() and residual.any()
                assert me("c") or not state.together or before[0].any()
                state.together += 1
            state.commit()

    train(bps.elastic.ObjectState(together=0))


def test_survivors_keep_their_residuals_through_a_regrouping(run):
    run(regroup, names="abc", workers=2, least=1, ends=[KILLED, 0, 0], GRADSUM_HOST_SCHEDULER=1)


def run_out_of_data():
    bps.init()
    weight = torch.nn.Parameter(torch.zeros(64))
    optimizer = bps.DistributedOptimizer(torch.optim.SGD([weight]), compression=bps.Wire("onebit"))
    if bps.rank() == 0:
        weight.sum().backward()
        optimizer.step()
    bps.join()


def test_horovods_join_is_refused_with_its_remedy():
    for end in ranks.run(run_out_of_data):
        assert end.status == 1 and "join() cannot take part in sums of onebit" in end.log, end.log
