"""Wire formats through each of the package's doors."""

import functools

import pytest
import torch
import torch.distributed as dist

import gradsum.torch as bps
from python import ranks, training


def values_of(rank):
    return torch.randn(1000, generator=torch.Generator().manual_seed(rank))


def check_is_rounded(found, exact):
    assert 0 < (found - exact).abs().max() < exact.abs().max() / 30


def use_the_backend():
    for mistake in "bf16", bps.Compression.bf16:
        with pytest.raises(TypeError, match="pg_options must be like"):
            dist.init_process_group(
                "gradsum", store=dist.HashStore(), rank=0, world_size=1, pg_options=mistake
            )
    dist.init_process_group("gradsum", pg_options=bps.Wire("bf16"))
    own = values_of(dist.get_rank())
    expected = (values_of(0).bfloat16().float() + values_of(1).bfloat16()).bfloat16().float()
    whole, at_root, half = own.clone(), own.clone(), torch.empty(500)
    dist.all_reduce(whole)
    dist.reduce(at_root, dst=1)
    dist.reduce_scatter(half, list(own.chunk(2)))
    assert whole.equal(expected) and half.equal(expected.chunk(2)[dist.get_rank()])
    assert at_root.equal([own, expected][dist.get_rank()])

    most, doubles = own.clone(), own.double()
    dist.all_reduce(most, dist.ReduceOp.MAX)
    dist.all_reduce(doubles)
    assert most.equal(values_of(0).maximum(values_of(1)))
    assert doubles.equal(values_of(0).double() + values_of(1))


def test_a_groups_format_applies_to_its_sums_of_float32_alone():
    ranks.succeed(use_the_backend)


def push_and_pull():
    bps.init()
    own, exact = values_of(bps.rank()), (values_of(0) + values_of(1)) / 2
    first, second = (bps.push_pull(own, name="x", compression=bps.Compression.int8) for _ in "ab")
    check_is_rounded(first, exact)
    assert not first.equal(second)
    check_is_rounded(bps.push_pull_inplace(own.clone(), wire=bps.Wire("fp16")), exact)
    with pytest.raises(TypeError, match="wire must be like"):
        bps.push_pull_async(own, wire="int8")

    def steps_from(start):
        clock = [start]
        wire = bps.Wire("int8", step=lambda: clock[0])
        for clock[0] in range(start, 2):
            for name in "y", None, None:
                yield tuple(bps.push_pull(own, name=name, compression=wire).tolist())

    whole_run = list(steps_from(0))
    assert len(set(whole_run)) == 6 and list(steps_from(1)) == whole_run[3:]


def test_int8_differs_from_use_to_use_and_repeats_from_a_given_step():
    ranks.succeed(push_and_pull)


def share_a_wire_among_groups():
    wire = bps.Wire("int8", step=lambda: 7)
    dist.init_process_group("gradsum", pg_options=wire)
    first_alone = dist.new_group([0], pg_options=wire)
    own = values_of(dist.get_rank())
    if dist.get_rank() == 0:
        dist.all_reduce(own, group=first_alone)
    dist.all_reduce(own)
    check_is_rounded(own, values_of(0) + values_of(1))


def test_one_wire_with_a_step_serves_groups_of_different_ranks():
    ranks.succeed(share_a_wire_among_groups)


def train_in_int8():
    rank, _ = ranks.join("gloo")
    bps.init()
    int8 = bps.Compression.int8

    def hooked(layer):
        return training.hooked_ddp(bps.HookState(compression=int8), layer, training.Recipe())[0]

    for wrap in functools.partial(bps.parallel.DistributedDataParallel, compression=int8), hooked:
        layer = torch.nn.Linear(1000, 1, bias=False)
        model = wrap(layer)
        model(values_of(rank)).sum().backward()
        check_is_rounded(layer.weight.grad[0], (values_of(0) + values_of(1)) / 2)
    dist.destroy_process_group()


def test_the_wrappers_and_the_hook_send_gradients_in_their_format():
    ranks.succeed(train_in_int8)


def test_a_wrong_format_or_step_is_refused():
    with pytest.raises(ValueError, match="one of exact, bf16, fp16, int8, onebit, topk, not 'f16'"):
        bps.Wire("f16")
    with pytest.raises(TypeError, match="step must be a function"):
        bps.Wire("int8", step=3)
