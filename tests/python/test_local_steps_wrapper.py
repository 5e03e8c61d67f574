"""gradsum.torch.LocalSteps, against one process that plays every rank."""

import copy
import io

import pytest
import torch
from torch import nn

import gradsum
import gradsum.torch as bps
from python import ranks


def make(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 19), nn.Tanh(), nn.Linear(19, 1))
    model.gain = nn.Parameter(torch.tensor(1.0))
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def loss_of(model, rank, step):
    inputs = torch.randn(4, 5, generator=torch.Generator().manual_seed(1000 * rank + step))
    return (nn.Sequential(*model)(inputs) * model.gain - inputs[:, :1]).square().mean()


def train(model, optimizer, rank, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, rank, step).backward()
        optimizer.step()


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def fragment_numbers(model):
    numbers = [torch.zeros(p.shape or 1) for p in model.parameters()]
    for each in numbers:
        for number, rows in enumerate(each.tensor_split(8)):
            rows.fill_(number)
    return torch.cat([each.flatten() for each in numbers])


def play_all(size, steps, gap):
    """The ranks' weights, with a turn every `gap` steps and PyTorch's own Nesterov step."""
    played = [make() for _ in range(size)]
    masks = [fragment_numbers(played[0][0]) == number for number in range(8)]
    anchors = [weights(played[0][0])[mask] for mask in masks]
    outer = [torch.optim.SGD([each], lr=0.7, momentum=0.9, nesterov=True) for each in anchors]
    sent = None
    for turn in range(1, steps // gap + 1):
        for rank, pair in enumerate(played):
            train(*pair, rank, range((turn - 1) * gap, turn * gap))
        now, back = torch.stack([weights(model) for model, _ in played]), (turn - 1) % 8
        if sent is not None:
            anchors[back].grad = anchors[back] - sent.mean(0)
            outer[back].step()
            now[:, masks[back]] += anchors[back] - sent
        sent = now[:, masks[turn % 8]]
        for vector, (model, _) in zip(now, played, strict=True):
            nn.utils.vector_to_parameters(vector.clone(), model.parameters())
    return now


def assert_equal_everywhere(model):
    assert all(torch.equal(each, weights(model)) for each in bps.allgather_object(weights(model)))


def follow_the_reference():
    model, plain = make()
    optimizer = bps.LocalSteps(plain, sync_every=16, outer_lr=0.7, outer_momentum=0.9)
    assert isinstance(optimizer, torch.optim.AdamW)
    train(model, optimizer, bps.rank(), range(40))
    expected = play_all(bps.size(), 40, gap=2)
    assert (expected[0] - expected[1]).abs().max() > 1e-2
    torch.testing.assert_close(weights(model), expected[bps.rank()], rtol=0, atol=1e-4)


def end_at_the_mean():
    model, plain = make()
    optimizer = bps.LocalSteps(plain, sync_every=1000)
    train(model, optimizer, bps.rank(), range(5))
    mean = bps.push_pull(weights(model))
    optimizer.finish()
    torch.testing.assert_close(weights(model), mean)


def wrapped(seed, wire):
    model, plain = make(seed)
    return model, bps.LocalSteps(plain, 12, bps.Wire(wire), 0.7, 0.9)


def train_on(model, optimizer):
    train(model, optimizer, bps.rank(), range(17, 32))
    optimizer.finish()
    assert_equal_everywhere(model)
    return weights(model)


def resume_to_the_same_bits():
    saved, expected = {wire: io.BytesIO() for wire in ("int8", "onebit", "topk")}, {}
    for wire, file in saved.items():
        model, optimizer = wrapped(0, wire)
        train(model, optimizer, bps.rank(), range(17))
        torch.save([model.state_dict(), optimizer.state_dict()], file)
        expected[wire] = train_on(model, optimizer)
    bps.shutdown()
    bps.init()
    for wire, file in saved.items():
        pair = wrapped(1, wire)
        for holder, state in zip(pair, torch.load(io.BytesIO(file.getvalue())), strict=True):
            holder.load_state_dict(state)
        assert torch.equal(train_on(*pair), expected[wire]), wire


def end_equal_from_unequal_weights_and_steps():
    model, plain = make(seed=bps.rank())
    optimizer = bps.LocalSteps(plain, 3, bps.Compression.bf16)
    train(model, optimizer, bps.rank(), range(4))
    bps.broadcast_optimizer_state(optimizer, root_rank=1)
    model, optimizer = copy.deepcopy((model, optimizer))
    train(model, optimizer, bps.rank(), range(7 * bps.rank()))
    optimizer.finish()
    assert_equal_everywhere(model)


def keep_turns_through_skipped_steps():
    """The barrier would otherwise wait for a rank that is waiting for a fragment."""
    model, plain = make()
    optimizer, scaler = bps.LocalSteps(plain, 8), torch.amp.GradScaler("cpu", init_scale=64)
    for step in range(6):
        optimizer.zero_grad()
        poison = torch.inf if bps.rank() == 1 and step < 3 else 1
        scaler.scale(loss_of(model, bps.rank(), step) * poison).backward()
        scaler.step(optimizer)
        scaler.update()
        bps.barrier()
    assert optimizer.state_dict()["local_steps"]["turns"] == 6
    optimizer.finish()
    assert weights(model).isfinite().all()


def leave_frozen_weights_alone():
    model, plain = make()
    frozen = model[0].requires_grad_(False)
    before = weights(frozen)
    optimizer = bps.LocalSteps(plain, 8, bps.Wire("onebit"))
    train(model, optimizer, bps.rank(), range(20))
    optimizer.finish()
    assert torch.equal(weights(frozen), before)


def notice_different_outer_steps():
    model, plain = make()
    optimizer = bps.LocalSteps(plain, 8, outer_lr=1 - bps.rank() / 4)
    train(model, optimizer, bps.rank(), range(3))
    with pytest.raises(gradsum.Error, match="give all the same outer_lr"):
        optimizer.finish()


def check_all():
    bps.init()
    resume_to_the_same_bits()
    follow_the_reference()
    end_at_the_mean()
    end_equal_from_unequal_weights_and_steps()
    keep_turns_through_skipped_steps()
    leave_frozen_weights_alone()
    notice_different_outer_steps()
    for options in (0,), (2.5,), (8, bps.Compression.none, 0.7, 1):
        with pytest.raises(ValueError, match="must be"):
            bps.LocalSteps(make()[1], *options)


def test_local_steps():
    ranks.succeed(check_all, machines=(0, 1))
