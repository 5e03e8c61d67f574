"""Scripts in jobs that regroup. Ranks cause the faults themselves, at fixed places."""

import contextlib
import itertools
import os
import signal
import threading
import time
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import gradsum
import gradsum.torch as hvd
from cluster.jobs import make_job
from python import ranks
from rigs.lab import SECRET

SAMPLES, BATCH = 37, 3  # one sample is left over, by two ranks and by three
KILLED, CUT_SHORT = -signal.SIGKILL, 128 + signal.SIGTERM


@pytest.fixture
def run(tmp_path):
    """Each letter of `names` is a machine. Those beyond `workers` join once they are called."""

    def run(function, *arguments, names, workers, least=2, procs=1, ends, **more):
        with contextlib.ExitStack() as cleanup:
            # With this timeout, only a closed connection can be noticed in time.
            more = {"GRADSUM_SECRET": SECRET, "GRADSUM_TIMEOUT": 600} | more
            job = make_job(cleanup, workers, procs=procs, GRADSUM_MIN_WORKERS=least, **more)
            if "GRADSUM_HOST_SCHEDULER" not in more:
                job.start_scheduler()
            variables = [
                job.variables
                | {"DMLC_WORKER_ID": i % workers, "BYTEPS_LOCAL_RANK": local, "NAME": name}
                | {"GRADSUM_MACHINE_KEY": f"{tmp_path.name} {os.getpid()} {name}"}
                | {"FOLDER": tmp_path, "IS_LATE": "1" * (i >= workers)}
                for i, name in enumerate(names)
                for local in range(procs)
            ]
            found = ranks.run_each(begin, [function, *arguments], variables)
            assert [end.status for end in found] == ends, ranks.logs(found)
            return [end.log for end in found]

    return run


def me(name):
    return os.environ["NAME"] == name


def call(name):
    open(f"{os.environ['FOLDER']}/{name}", "w").close()


def await_call(name):
    deadline = time.monotonic() + 2 * ranks.PATIENCE
    while not os.path.exists(f"{os.environ['FOLDER']}/{name}"):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


def begin(function, *arguments):
    if os.environ["IS_LATE"]:
        await_call(os.environ["NAME"])
    hvd.init()
    function(*arguments)


def count_samples(lose):
    """Each weight counts how often its sample was trained on. Machine a is lost in the third step,
    and d replaces it."""
    model = nn.ParameterList([torch.zeros(SAMPLES)])
    plain = torch.optim.SGD(model.parameters(), lr=1, maximize=True)
    optimizer = hvd.DistributedOptimizer(plain, model.named_parameters(), op=hvd.Sum)
    sampler = hvd.elastic.ElasticSampler(range(SAMPLES))
    loader = DataLoader(range(SAMPLES), BATCH, sampler=sampler)
    state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, epoch=0, sizes=[], resets=[])
    state.register_reset_callbacks([lambda: state.resets.append(hvd.size() // hvd.local_size())])

    @hvd.elastic.run
    def train(state):
        while state.resets != [2, 3] or not state.epoch or sampler.processed_num:
            for i, batch in enumerate(loader):
                optimizer.zero_grad()
                model[0][batch].sum().backward()
                optimizer.step()
                sampler.record_batch(i, BATCH)
                state.sizes.append(hvd.cross_size())
                if me("a") and i == 2 and hvd.local_rank() == 0:
                    lose()
                if state.sizes.count(2) == 2:
                    call("d")
                state.commit() if i % 2 == 0 else state.check_host_updates()
            state.epoch += 1
            assert model[0].tolist() == [state.epoch] * SAMPLES
            sampler.set_epoch(state.epoch)
        return "done"

    assert train(state) in ("done", None if me("d") else "done")
    assert hvd.allgather_object(os.environ["NAME"])[:: hvd.local_size()] == ["b", "c", "d"]
    print("steps before the loss:", state.sizes.index(2))


def crash():
    try:
        raise ValueError("a bug")
    finally:
        hvd.shutdown()


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize(
    ("lose", "procs", "status", "kept"),
    [(die, 1, KILLED, 1), (crash, 1, 1, 1), (terminate, 2, 0, 3)],
)
def test_each_sample_counts_once_through_a_loss_and_a_join(run, lose, procs, status, kept):
    ends = [status] * procs + [0] * 3 * procs
    logs = run(
        count_samples,
        lose,
        names="abcd",
        workers=3,
        procs=procs,
        ends=ends,
        GRADSUM_HOST_SCHEDULER=1,
    )
    assert all(f"steps before the loss: {kept}\n" in log for log in logs[procs:])


def wrap(kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    if kind == "crossing":
        optimizer = hvd.cross_barrier.CrossBarrier(model, optimizer, model.named_parameters())
    elif kind == "accumulating":
        optimizer = hvd.DistributedOptimizer(optimizer, backward_passes_per_step=2)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return hvd.elastic.TorchState(model, optimizer, schedule=schedule, step=0)


def take_step(state, rank, size):
    state.optimizer.zero_grad()
    rows = torch.arange(state.step, state.step + 48.0).double().sin().view(2, 6, 4)
    for part in rows:
        state.model(part[rank::size]).square().mean().backward()
    state.optimizer.step()
    state.schedule.step()
    state.step += 1


def train_through_faults(kind):
    """b dies within backward(). Then a dies as rank 0, when it has sent half of the state."""
    state, alone = wrap(kind), wrap("plain")

    @hvd.elastic.run
    def train(state):
        while state.step < 6:
            if me("b") and state.step == 3:
                state.model[0].weight.register_hook(die)
            take_step(state, hvd.rank(), hvd.size())
            state.commit()

    def on_reset():
        if me("a"):
            with torch.no_grad():
                state.model[0].weight.fill_(torch.nan)
            mock.patch("gradsum.torch.broadcasts.broadcast_optimizer_state", die).start()
        elif hvd.size() == 1:
            call("d")

    state.register_reset_callbacks([on_reset])
    train(state)
    while alone.step < 6:
        take_step(alone, 0, 1)
    torch.testing.assert_close(state.model.state_dict(), alone.model.state_dict())
    assert hvd.size() == 2


@pytest.mark.parametrize("kind", ["accumulating", "crossing"])
def test_training_is_undisturbed_by_half_a_step_half_a_transfer_and_a_wait(run, kind):
    run(train_through_faults, kind, names="abcd", workers=3, ends=[KILLED, KILLED, 0, 0])


def begin_as_scripts_do():
    """Of the replacements for a, only e can join."""
    torch.manual_seed(ord(os.environ["NAME"]))
    plain, teacher = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), nn.Linear(1, 1)
    plain.register_buffer("positions", torch.arange(3), persistent=False)
    model = hvd.parallel.DistributedDataParallel(plain)
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.GradScaler("cpu", 8, 2, 0.5, 1)
    hvd.broadcast_parameters(plain.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    if me("c"):
        hvd.broadcast_parameters(teacher.state_dict(), root_rank=0)
    if me("d"):
        hvd.broadcast_object(0)
    state = hvd.elastic.TorchState(model, optimizer, scaler=scaler, step=0)
    if me("f"):
        hvd.elastic.run(print)(state)
    callees = iter("cdfe")
    state.register_reset_callbacks([lambda: hvd.size() == 1 and call(next(callees))])

    @hvd.elastic.run
    def train(state):
        while state.step < 4:
            optimizer.zero_grad()
            scaler.scale(model(torch.rand(3, 4)).square().mean()).backward()
            scaler.unscale_(optimizer)
            if me("a") and state.step == 2:
                die()
            hvd.barrier()
            scaler.step(optimizer)
            scaler.update()
            state.step += 1
            state.commit()

    train(state)
    found = hvd.allgather_object((plain[0].weight.tolist(), scaler.get_scale()))
    assert found == [(found[0][0], 8 * 2**4)] * 2


def test_replacement_skips_the_first_broadcasts_or_fails_alone(run):
    logs = run(begin_as_scripts_do, names="abcdef", workers=2, ends=[KILLED, 0, 1, 1, 0, 1])
    assert 'has missed the broadcast of "bias"' in logs[2]
    assert "cannot start a broadcast: this rank joined a running job" in logs[3]
    assert "has come to print(), but the job is in" in logs[5]


def use_process_sets():
    fixed = hvd.add_process_set([1, 2])
    weight = nn.Parameter(torch.zeros(()))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight]), op=hvd.Sum, process_set=fixed)

    @hvd.elastic.run
    def train(state):
        even = hvd.add_process_set(range(0, hvd.size(), 2))
        optimizer.zero_grad()
        (weight * 10 ** hvd.rank()).backward()
        count = even.included() and hvd.allreduce(torch.ones(()), op=hvd.Sum, process_set=even)
        state.found.append(hvd.allgather_object((weight.grad.item(), int(count))))
        state.commit()
        hvd.barrier()
        if me("a"):
            die()

    train(state := hvd.elastic.ObjectState(found=[]))
    assert state.found == [[(1, 2), (110, 0), (110, 2)], [(1, 1), (10, 0)]]


def test_process_sets_follow_the_new_ranks(run):
    run(use_process_sets, names="abc", workers=3, ends=[KILLED, 0, 0])


def train_alone(delay):
    state = hvd.elastic.ObjectState(step=0)
    state.register_reset_callbacks(
        [threading.Timer(delay, terminate).start if delay else terminate]
    )

    @hvd.elastic.run
    def train(_):
        assert hvd.size() == 2
        hvd.barrier()
        die() if me("a") else hvd.barrier()

    train(state)
    raise AssertionError("it did not leave")


@pytest.mark.parametrize("delay", [0, 0.3])
def test_machine_that_waits_for_others_leaves_on_sigterm(run, delay):
    run(train_alone, delay, names="ab", workers=2, ends=[KILLED, CUT_SHORT])


def stop_all():
    @hvd.elastic.run
    def train(state):
        terminate()
        state.commit()

    train(hvd.elastic.ObjectState())


def test_job_that_gets_sigterm_everywhere_does_not_seem_to_have_finished(run):
    run(stop_all, names="ab", workers=2, ends=[CUT_SHORT] * 2)


def lose_a_parent():
    """b's child lives until c has heard of the loss. a's loader is terminated along with a."""

    @hvd.elastic.run
    def train(_):
        if hvd.size() == 1:
            return
        batches = iter(DataLoader(range(99), num_workers=1, multiprocessing_context="fork"))
        next(batches)
        hvd.barrier()
        if me("a"):
            terminate()
            os.system(f"kill {batches._workers[0].pid}")  # it takes its parent's for no fault
            await_call("nobody")
        if me("b") and hvd.size() == 2:
            if os.fork() == 0:
                await_call("heard")
                os._exit(0)
            die()
        hvd.barrier()

    train(hvd.elastic.ObjectState())
    call("heard")


def test_forked_children_hide_no_loss_and_spoil_no_sigterm(run):
    run(lose_a_parent, names="abc", workers=3, least=1, ends=[CUT_SHORT, KILLED, 0])


def lose_the_first_state():
    if me("a"):
        await_call("b")
        await_call("c")
        die()
    call(os.environ["NAME"])
    hvd.elastic.run(print)(hvd.elastic.ObjectState(step=0))


def test_job_does_not_start_afresh_in_place_of_the_checkpoint_that_rank_0_had(run):
    logs = run(lose_the_first_state, names="abc", workers=3, ends=[KILLED, 1, 1])
    assert all("rank 0 was lost before it had given its state" in log for log in logs[1:])


def ignore_regrouping():
    state = wrap("accumulating")
    with pytest.raises(
        gradsum.Error, match=r"has regrouped, as worker 0 .* was lost.*elastic\.run"
    ):
        for step in itertools.count():
            if me("a") and step == 2:
                die()
            take_step(state, hvd.rank(), hvd.size())
    with pytest.raises(gradsum.Error, match="regrouped"):
        hvd.allreduce(torch.ones(1))


def test_script_that_is_not_elastic_is_told_of_a_regrouping(run):
    run(ignore_regrouping, names="abc", workers=3, ends=[KILLED, 0, 0])


def resize():
    weight = nn.Parameter(torch.zeros(()))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), op=hvd.Sum)

    def step():
        hvd.broadcast_parameters([weight], root_rank=0)
        optimizer.zero_grad()
        weight.backward()
        optimizer.step()
        return -weight.item()

    if not os.environ["IS_LATE"]:
        assert step() == 3
        hvd.suspend()
        if not me("c"):
            return
        hvd.resume(num_workers=1, num_servers=0, global_rank=0)
        assert (hvd.rank(), step()) == (0, 4)
        hvd.suspend()
        with pytest.raises(ValueError, match="at most its DMLC_NUM_WORKER=3"):
            hvd.resume(num_workers=4, num_servers=0)
        call("d")
        with mock.patch("gradsum._regrouping.listeners", [lambda _: call("e")]):
            hvd.resume(num_workers=3, num_servers=0, global_rank=0)
    assert step() == 7


def test_suspend_and_resume_change_the_size_of_one_job(run):
    run(resize, names="abcde", workers=3, least=1, ends=[0] * 5)


def keep_a_fixed_sampler():
    train = hvd.elastic.run(lambda _: None)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        train(hvd.elastic.ObjectState())
    sampler = DistributedSampler(range(9), hvd.size(), hvd.rank())
    with (
        pytest.warns(UserWarning, match="skip some samples")
        if me("a")
        else contextlib.nullcontext()
    ):
        train(hvd.elastic.ObjectState(count=len(sampler)))


def test_sampler_that_cannot_follow_the_ranks_is_warned_of(run):
    run(keep_a_fixed_sampler, names="ab", workers=2, ends=[0, 0])


def shares(sampler, size, batch):
    def share(rank):
        with mock.patch.multiple(hvd.ops, rank=lambda: rank, size=lambda: size, max_size=lambda: 5):
            loader = DataLoader(sampler.dataset, batch, sampler=sampler, collate_fn=list)
            assert len(batches := list(loader)) == len(loader)
            return batches

    return list(zip(*map(share, range(size)), strict=True))


@pytest.mark.parametrize(("size", "batch"), [(1, 4), (3, 1), (3, 2), (4, 3)])
def test_ranks_take_equally_many_steps_and_repeat_a_sample_only_if_they_must(size, batch):
    for count in range(30):
        steps = shares(hvd.elastic.ElasticSampler(range(count)), size, batch)
        seen = [index for step in steps for own in step for index in own]
        repeats = -count % size if batch == 1 or count < size else 0
        assert set(seen) == set(range(count)) and len(seen) == count + repeats


def commit_in_a_plain_job():
    hvd.init()
    state = hvd.elastic.ObjectState(ranks=[hvd.rank()])

    @hvd.elastic.run
    def train(state, more):
        state.ranks.append(more)
        state.commit()
        state.ranks.clear()
        state.check_host_updates()
        state.restore()
        return state.ranks

    assert train(state, more=7) == [0, 7]


def test_elastic_script_runs_in_a_job_that_is_not():
    ranks.succeed(commit_in_a_plain_job)


def take_local_steps():
    """Machine a is lost with a fragment in flight, and c replaces it."""
    torch.manual_seed(ord(os.environ["NAME"]))
    model = nn.Linear(4, 16)
    plain = torch.optim.AdamW(model.parameters(), lr=0.01)
    optimizer = hvd.LocalSteps(plain, sync_every=16, compression=hvd.Wire("int8"))
    state = hvd.elastic.TorchState(model, optimizer, sizes=[])

    @hvd.elastic.run
    def train(state):
        while 1 not in state.sizes or state.sizes[-20:] != [2] * 20:
            optimizer.zero_grad()
            model(torch.randn(3, 4)).square().mean().backward()
            optimizer.step()
            state.sizes.append(hvd.size())
            if me("a") and len(state.sizes) == 7:
                die()
            if state.sizes.count(1) == 3:
                call("c")
            state.commit()
        outer = optimizer.state_dict()["local_steps"]
        assert outer["turns"] == len(state.sizes) // 2
        first, second = hvd.allgather_object([torch.cat(outer["anchors"]), model.weight])
        assert torch.equal(first[0], second[0]) and not torch.equal(first[1], second[1])
        optimizer.finish()

    train(state)
    assert torch.equal(*hvd.allgather_object(model.weight))


def test_local_steps_keep_one_anchor_through_a_loss_and_a_join(run):
    run(take_local_steps, names="abc", workers=2, least=1, ends=[KILLED, 0, 0])
