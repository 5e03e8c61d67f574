"""Whatever a script does after wrapping, the ranks' weights stay equal or every rank raises."""

import contextlib
import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradsum
import gradsum.torch as bps
from gradsum.torch._averaging import digest
from gradsum.torch.cross_barrier import CrossBarrier
from python import changes, ranks


def gather(value):
    dist.all_gather_object(everyones := [None] * dist.get_world_size(), value)
    return everyones


def act_alike(seeds):
    rank, size = ranks.join("gloo")
    bps.init()
    for seed in seeds:
        setup, actions = changes.draw(seed)
        print(seed, setup, actions)
        weights = changes.Script(*setup, [rank]).run(actions + changes.ENDING)
        alone = changes.Script(*setup, range(size)).run(actions + changes.ENDING)
        assert weights == pytest.approx(alone, rel=0, abs=1e-10)
        assert gather(weights) == [weights] * size


def outcome(function):
    """Calls it in a job of its own. Returns every rank's result, or None if every rank raised."""
    result = error = None
    try:
        bps.init()  # which a rank may still be in when another fails
        result = function()
        bps.shutdown()
    except gradsum.Error as caught:
        error = str(caught)
        bps.shutdown()
    errors = gather(error)
    assert all(errors) or not any(errors), errors
    return (None, errors) if error else (gather(result), None)


def act_differently(seeds):
    rank, size = ranks.join("gloo")
    failures = 0
    for seed in seeds:
        setup, actions = changes.draw(seed)
        kinds = list(changes.ACTIONS)
        if "cross barrier" in setup:  # whose copy and original disagree only at the stall timeout
            kinds.remove("go_on_with_a_copy")
        actions = [action for action in actions if action[0] in kinds]
        if rank == seed // 3 % size:
            actions = changes.stray(seed, actions, kinds)
        print(seed, setup, actions)
        weights, errors = outcome(
            lambda s=setup, a=actions: changes.Script(*s, [rank]).run(a + changes.ENDING)
        )
        assert errors or weights == [weights[0]] * size
        assert not any("gave up" in error for error in errors or ())  # none waits for a deadline
        failures += bool(errors)
    print(f"{failures} of {len(seeds)} raised")
    assert 0 < failures < len(seeds)


def test_ranks_that_make_the_same_random_changes_get_one_processs_result():
    ranks.succeed(act_alike, range(60))


def test_ranks_that_make_different_random_changes_stay_equal_or_all_raise():
    ranks.succeed(act_differently, range(30), GRADSUM_STALL_TIMEOUT=20)


@pytest.mark.slow
@pytest.mark.parametrize("act", [act_alike, act_differently])
def test_many_random_changes_on_three_ranks(act):
    ranks.succeed(act, range(1000, 1200), machines=(0, 1, 2), GRADSUM_STALL_TIMEOUT=20)


def check_named_changes(rank, size):
    leftovers = [("backward", 1), ("backward", 2)]
    thaw = [("freeze", 0), ("unfreeze", 1), ("train_with_clipping", 0)]
    scripts = [
        *(
            [*leftovers, ("zero_grad", n), ("backward", 3), ("train_with_scaler", 1)]
            for n in [0, 4]
        ),
        [*leftovers, ("train_with_clipping", 5), *leftovers, ("step", 0)],
        100 * [("step", 0)],
        [("train", 0), *thaw, ("train_with_closure", 0)],
        *([("unfreeze", 0), (action, n), ("step", 0)] for action in changes.ACTIONS for n in [1]),
    ]
    for wrapper in changes.WRAPPERS:
        for actions in scripts:
            setup = "model", wrapper, 3, True
            weights = changes.Script(*setup, [rank]).run(actions + changes.ENDING)
            alone = changes.Script(*setup, range(size)).run(actions + changes.ENDING)
            assert weights == pytest.approx(alone, rel=0, abs=1e-10), (setup, actions)


def check_leftover_passes(rank, size):
    """The last pass of a step returns averaged gradients, however earlier passes were dropped."""
    model = nn.Linear(1, 1, bias=False)
    optimizer = bps.DistributedOptimizer(sgd(model), backward_passes_per_step=3)
    for clear in (
        optimizer.zero_grad,
        model.zero_grad,
        lambda: model.zero_grad(set_to_none=False),
        lambda: model.weight.grad.data.zero_(),
    ):
        for passes, expected in (2, 2 * (1 + 2 * rank)), (3, 6), (1, 1 + 2 * rank), (4, 8):
            for _ in range(passes):
                model(torch.tensor([1.0 + 2 * rank])).backward()
            assert model.weight.grad.item() == expected
            clear()


def check_lbfgs(rank, size):
    def fit(played, wrap):
        model = changes.Model("model")
        plain = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
        wrapped, optimizer = wrap(model, plain)

        def closure():
            optimizer.zero_grad()
            loss = sum(wrapped(changes.noise((2, 3), each)) for each in played) / len(played)
            loss.backward()
            return loss

        return optimizer.step(closure).item(), model.state_dict()

    alone = fit(range(size), lambda *pair: pair)
    for wrap in with_optimizer, with_ddp:
        torch.testing.assert_close(fit([rank], wrap), alone)


def check_idle_ranks(rank, size):
    """Rank 1 uses only the first optimizer's parameter, and then makes no backward pass at all."""
    weights = [nn.Parameter(torch.zeros(n)) for n in (1, 2)]
    optimizers = [bps.DistributedOptimizer(torch.optim.SGD([each], lr=1)) for each in weights]
    for used in weights[: 2 - rank], weights[: 2 - 2 * rank]:
        if used:
            sum(each.sum() for each in used).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert [each.tolist() for each in weights] == [[-1.5], [-1, -1]]


def check_dropped_wrapper(rank, size):
    weight = nn.Parameter(torch.zeros(1))
    bps.DistributedOptimizer(plain := torch.optim.SGD([weight], lr=1))
    (weight * rank).backward()
    plain.step()
    assert weight.item() == -0.5


def check_following_optimizer(rank, size):
    """A plain optimizer takes over, with a layer that is new. The wrapper may be gone by then."""
    for wrap, keeps_wrapper in itertools.product(WRAPS, [True, False]):
        net = nn.Sequential(nn.Linear(1, 1, bias=False))
        nn.init.ones_(net[0].weight).requires_grad_(False)
        kept = [wrap(net, sgd(net))][:keeps_wrapper]
        net.append(copy.deepcopy(net[0]).requires_grad_())
        optimizer = sgd(net)
        for _ in range(2):
            optimizer.zero_grad()
            net(torch.tensor([1.0 + 2 * rank])).backward()
            optimizer.step()
        assert net[1].weight.item() == 1 - 2 * 2, (wrap, kept)


def check_own_parameters(rank, size):
    model = bps.parallel.DistributedDataParallel(net := seeded(0))
    own = nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([own, *net.parameters()], lr=1)
    (model(torch.ones(2)) + rank * own).backward()
    optimizer.step()
    assert own.item() == -rank


def check_overflow_in_leftover_passes(rank, size):
    for wrap in WRAPS:
        net, scaler = seeded(0), torch.amp.GradScaler("cpu", init_scale=4)
        options = {} if wrap is with_ddp else {"backward_passes_per_step": 2}
        model, optimizer = wrap(net, sgd(net), **options)
        with getattr(model, "no_sync", contextlib.nullcontext)():
            scaler.scale(model(torch.full([2], torch.inf if rank else 1.0))).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 2 and net.weight.equal(seeded(0).weight)


def check_weights_moved_for_a_pass(rank, size):
    """As sharpness-aware minimization does."""
    model, optimizer = with_ddp(net := seeded(0), sgd(net))
    net.bias.data.fill_(rank)
    model(torch.ones(2)).backward()
    net.bias.data.zero_()
    optimizer.step()
    assert net.bias.item() == -1


def check_sharded_optimizer(rank, size):
    from torch.distributed.optim import ZeroRedundancyOptimizer  # slow, and only ranks need it

    net, alone = seeded(0), seeded(0)
    optimizer = ZeroRedundancyOptimizer(net.parameters(), torch.optim.SGD, lr=1)
    train(*with_ddp(net, optimizer), 2)
    torch.testing.assert_close(net.state_dict(), train(alone, sgd(alone), 2))


def check_unreadable_parameters(rank, size):
    for wrap in WRAPS[::2]:
        net, alone = seeded(0), seeded(0)
        optimizer = sgd(net)
        others = torch.eye(2).to_sparse(), torch.empty(2, device="meta")
        optimizer.add_param_group({"params": [nn.Parameter(each, False) for each in others]})
        torch.testing.assert_close(train(*wrap(net, optimizer), 2), train(alone, sgd(alone), 2))


def check_use_after_the_job(rank, size):
    model = bps.parallel.DistributedDataParallel(seeded(0)).requires_grad_(False)
    bps.shutdown()
    probe = nn.Sequential(model.module, head := seeded(0, 1))
    train(probe, sgd(probe), 1)
    assert head.bias.equal(seeded(0, 1).bias - 1)


def check_allowed_difference(rank, size):
    for wrap in WRAPS:
        net = seeded(0)
        model, optimizer = wrap(net, sgd(net))
        bps.allow_different_weights([net.bias])
        net.bias.data.fill_(rank)
        train(model, optimizer, 3)
        assert net.bias.item() == rank - 3


def check_compiled(rank, size):
    def fit(played, wrap):
        net = changes.Model("model")
        model, optimizer = wrap(net, sgd(net))
        if len(played) == 1:
            model = torch.compile(model, backend="eager")
        for step in range(3):
            optimizer.zero_grad()
            for each in played:
                (model(changes.noise((2, 3), step, each)) / len(played)).backward()
            optimizer.step()
        return net.state_dict()

    for wrap in WRAPS:
        torch.testing.assert_close(fit([rank], wrap), fit(range(size), lambda *pair: pair))


def make_changes():
    ranks.join("gloo")
    bps.init()
    for check in (
        check_named_changes,
        check_leftover_passes,
        check_lbfgs,
        check_idle_ranks,
        check_dropped_wrapper,
        check_following_optimizer,
        check_own_parameters,
        check_overflow_in_leftover_passes,
        check_weights_moved_for_a_pass,
        check_sharded_optimizer,
        check_unreadable_parameters,
        check_allowed_difference,
        check_compiled,
        check_use_after_the_job,
    ):
        check(bps.rank(), bps.size())


def test_each_kind_of_change_gives_one_processs_result():
    ranks.succeed(make_changes)


def seeded(seed, inputs=2, outputs=1):
    torch.manual_seed(seed)
    return nn.Linear(inputs, outputs)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=1)


def with_optimizer(net, plain, **options):
    return net, bps.DistributedOptimizer(plain, net.named_parameters(), **options)


def with_ddp(net, plain):
    return bps.parallel.DistributedDataParallel(net), plain


def with_cross_barrier(net, plain, **options):
    return net, CrossBarrier(net, plain, **options)


WRAPS = [with_optimizer, with_ddp, with_cross_barrier]


def train(model, optimizer, steps, inputs=2):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.ones(inputs)).sum().backward()
        optimizer.step()
    return copy.deepcopy(model.state_dict())


def forget_to_broadcast(rank, wrap):
    net = seeded(rank)
    train(*wrap(net, sgd(net)), 1)


def flip_a_bit_late(rank, wrap):
    net = seeded(0, 1500, 500)
    model, optimizer = wrap(net, sgd(net))
    train(model, optimizer, 4, 1500)
    net.weight.data.view(torch.int32)[321, 123] ^= rank << 15
    train(model, optimizer, 2, 1500)


def update_by_hand(rank, wrap):
    model = bps.parallel.DistributedDataParallel(net := seeded(0))
    for _ in range(2):
        model(torch.ones(2)).backward()
        net.bias.data += rank


def update_from_autograd_grad(rank, wrap):
    model = bps.parallel.DistributedDataParallel(net := seeded(0))
    for _ in range(2):
        net.weight.data -= torch.autograd.grad(model(torch.ones(2) + rank), net.weight)[0]


def zero_a_failed_pass_through_data(rank, wrap):
    model, optimizer = wrap(net := seeded(0), sgd(net))
    doomed = torch.ones(2, requires_grad=True).clone()
    doomed.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(doomed).backward()
    net.bias.grad.data.zero_()
    model(torch.ones(2)).backward()
    optimizer.step()


def add_pytorchs_ddp(rank, wrap):
    _, optimizer = wrap(net := seeded(0), sgd(net))
    train(DistributedDataParallel(net), optimizer, 1)


def freeze_on_one_rank(rank, wrap):
    net = seeded(0)
    model, optimizer = wrap(net, sgd(net))
    net.bias.requires_grad_(rank == 0)
    train(model, optimizer, 1)


def change_the_rate_on_one_rank(rank, wrap):
    model, optimizer = wrap(net := seeded(0), sgd(net))
    optimizer.param_groups[0]["lr"] = 1 + rank
    train(model, optimizer, 1)


def transpose_on_one_rank(rank, wrap):
    net = nn.ParameterDict({"weight": torch.ones((2, 3) if rank else (3, 2))})
    optimizer = wrap(net, sgd(net))[1]
    net["weight"].sum().backward()
    optimizer.step()
    net.state_dict()


def skip_a_step_on_one_rank(rank, wrap):
    model, optimizer = wrap(net := seeded(0), sgd(net))
    if rank == 1:
        model(torch.ones(2)).backward()
    train(model, optimizer, 2)


def change_a_gradient_in_flight(rank, wrap):
    model, optimizer = wrap(net := seeded(0), sgd(net))
    net.bias.register_post_accumulate_grad_hook(lambda p: p.grad.clamp_(0, 0.5) is None or None)
    train(model, optimizer, 1)


def sum_transposed(rank, name):
    bps.push_pull(torch.ones((2, 3) if rank else (3, 2)), name=name)


def disagree():
    rank, _ = ranks.join("gloo")
    for case, variants, words in [
        (forget_to_broadcast, WRAPS[::2], '"bias" and 1 more differ between ranks'),
        (flip_a_bit_late, WRAPS, '"weight" differ between ranks'),
        (update_by_hand, [None], '"bias" differ between ranks'),
        (update_from_autograd_grad, [None], '"weight" differ between ranks'),
        (zero_a_failed_pass_through_data, WRAPS, "call zero_grad() to drop them"),
        (add_pytorchs_ddp, WRAPS[::2], "Do not use PyTorch's DDP on the same parameters"),
        (freeze_on_one_rank, WRAPS[:2], "rank 0 has bias (float32[1] on cpu), but rank 1 has not"),
        (freeze_on_one_rank, WRAPS[2:], "had other tensors"),
        (change_the_rate_on_one_rank, WRAPS[:2], "lr=1.0 momentum=0.0"),
        (change_the_rate_on_one_rank, WRAPS[2:], "other tensors or options"),
        (transpose_on_one_rank, WRAPS[:1], "rank 1 has weight (float32[2, 3] on cpu)"),
        (transpose_on_one_rank, WRAPS[2:], "had other tensors"),
        (skip_a_step_on_one_rank, WRAPS[:2], "at step(), but rank 1 at the end of backward()"),
        (change_a_gradient_in_flight, WRAPS[:1], '"bias" was changed while it was being averaged'),
        (sum_transposed, [None, "name"], "the shapes differ"),
    ]:
        for variant in variants:
            _, errors = outcome(lambda case=case, variant=variant: case(rank, variant))
            assert errors and all(words in error for error in errors), (case, variant, errors)


def test_every_rank_is_told_what_differs():
    ranks.succeed(disagree, GRADSUM_STALL_TIMEOUT=20)


def wrap_again_after_a_failure():
    """Only rank 0 gets to make the second wrapper. The first one goes on beside a new namesake."""
    rank, _ = ranks.join("gloo")
    nets, wrapped = [seeded(0) for _ in range(3)], []

    def fail():
        wrapped.append(with_optimizer(nets[0], sgd(nets[0])))
        bps.push_pull(torch.ones(1))
        if rank == 0:
            with_optimizer(nets[1], sgd(nets[1]))
        sum_transposed(rank, None)

    def go_on():
        wrapped.append(with_optimizer(nets[2], sgd(nets[2])))
        sum((1 + 2 * rank) * (1 + i) * net.bias for i, net in enumerate(nets) if i != 1).backward()
        return [net.bias.grad.item() for net, _ in wrapped]

    assert outcome(fail)[1]
    assert outcome(go_on) == ([[2, 6]] * 2, None)


def test_wrappers_work_in_the_job_after_a_failed_one():
    ranks.succeed(wrap_again_after_a_failure, GRADSUM_STALL_TIMEOUT=20)


def drift_under_the_hook():
    rank, _ = ranks.join("gloo")
    state, net = bps.HookState(), nn.Sequential(seeded(0))
    model = DistributedDataParallel(net)
    model.register_comm_hook(state, bps.allreduce_hook)
    with model.join():  # in which the weights of a rank that has finished fall behind
        train(model, sgd(net), 2 + 3 * rank)
    train(model, sgd(net), 1)
    net[0].weight.data += rank
    with pytest.raises(RuntimeError, match='"0.weight" differ between ranks'):
        train(model, sgd(net), 1)


def test_the_hook_names_weights_that_differ():
    ranks.succeed(drift_under_the_hook)


def test_a_digest_sees_values_that_move_or_change_sign():
    def one_hot(position, value=1.0):
        return torch.zeros(10_000).index_fill_(0, torch.tensor(position), value)

    tensors = [one_hot(i) for i in (0, 1, 2, 2042, 4084, 9999)] + [one_hot(1, -1.0), None]
    assert len(set(digest.of_tensors(tensors))) == len(tensors)
    small, large = [torch.zeros(3)] * 40, torch.zeros(100_000)
    lists = [[*small, each, large] for each in tensors] + [[*small, None, large + 1]]
    assert len(set(map(digest.of_all, lists))) == len(lists)
    table = torch.randn(101, 51)
    for laid_out in table.t(), table.flatten()[1:], table[:1, :1].expand(1, 1), table[:0]:
        assert digest.of_tensors([laid_out]) == digest.of_tensors([laid_out.contiguous().clone()])
