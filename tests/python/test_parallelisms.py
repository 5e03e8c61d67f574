"""PyTorch's ways to spread a model train to the same weights under gradsum as under Gloo."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed import pipelining
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from python import ranks

SIZE, WIDTH = 4, 8


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(WIDTH, 14), nn.Tanh(), nn.Linear(14, WIDTH))


def train(model, step=None):
    """Returns the weights after three steps, in which each rank has inputs of its own."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(100 + dist.get_rank())
    for _ in range(3):
        optimizer.zero_grad()
        inputs = torch.randn(12, WIDTH)
        step(inputs) if step else model(inputs).square().mean().backward()
        assert all(parameter.grad is not None for parameter in model.parameters())
        optimizer.step()
    return weights(model)


def weights(model):
    tensors = model.state_dict().values()
    return [each.full_tensor() if isinstance(each, DTensor) else each for each in tensors]


def pipeline(_):
    model = network(rank := dist.get_rank())
    stage = pipelining.PipelineStage(model, rank, SIZE, torch.device("cpu"))
    schedule = pipelining.Schedule1F1B(stage, SIZE, loss_fn=nn.functional.mse_loss)

    def step(inputs):
        schedule.step(*[inputs][rank:], target=inputs if rank == SIZE - 1 else None)

    return train(model, step)


def experts(_):
    """Each rank has one. Tokens go to them in uneven numbers, and none from rank 1 to rank 0."""
    model = nn.ModuleList([network(), network(1 + dist.get_rank())])

    def exchange(rows, received, sent):
        return functional.all_to_all_single_autograd(rows, received, sent, dist.group.WORLD)

    def step(tokens):
        choices = torch.randint(int(dist.get_rank() == 1), SIZE, [len(tokens)])
        sent = choices.bincount(minlength=SIZE)
        dist.all_to_all_single(received := torch.empty_like(sent), sent)
        sent, received = sent.tolist(), received.tolist()
        rows = exchange(model[0](tokens[choices.argsort(stable=True)]), received, sent)
        (exchange(model[1](rows), sent, received) - tokens).square().mean().backward()

    return train(model, step)


def sparse_embedding(_):
    layers = network()
    model = DistributedDataParallel(nn.Sequential(nn.Embedding(50, WIDTH, sparse=True), layers))
    return train(model, lambda _: model(torch.randint(50, [9])).square().mean().backward())


def compiled_ddp(_, compiler="eager"):
    torch.compiler.reset()
    return train(torch.compile(DistributedDataParallel(network()), backend=compiler))


def ddp_compiled_by_inductor(folder):
    return compiled_ddp(folder, "inductor")


def sharded(seed, mesh):
    model = network(seed)
    for module in model[0], model:
        fully_shard(module, mesh=mesh)
    return model


def fsdp2_with_checkpoints(folder):
    mesh = init_device_mesh("cpu", (SIZE,))
    saved = train(model := sharded(0, mesh))
    # As under Gloo, the saving thread's collectives need a group of their own.
    saving = checkpoint.async_save(
        model.state_dict(), checkpoint_id=folder, process_group=dist.new_group()
    )
    trained = train(model)
    saving.result()
    checkpoint.load((loaded := sharded(1, mesh)).state_dict(), checkpoint_id=folder)
    torch.testing.assert_close(weights(loaded), saved, rtol=0, atol=0)

    whole = network(2).state_dict() if dist.get_rank() == 0 else {}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(loaded, whole, options=options)
    torch.testing.assert_close(weights(loaded), weights(network(2)), rtol=0, atol=0)
    return trained


def hsdp(_):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    return train(sharded(0, mesh))


def compare(recipes, folder):
    torch.set_default_dtype(torch.float64)
    results = {}
    for backend in "gloo", "gradsum":
        position = {"rank": int(os.environ["RANK"]), "world_size": SIZE}
        dist.init_process_group(backend, f"file://{folder}/{backend}-store", **position)
        results[backend] = {recipe.__name__: recipe(folder / backend) for recipe in recipes}
        dist.barrier()
        dist.destroy_process_group()
    torch.testing.assert_close(results["gradsum"], results["gloo"], rtol=0, atol=1e-12)


def test_pipelines_experts_sparse_embeddings_compiled_ddp_fsdp2_and_hsdp(tmp_path):
    recipes = [pipeline, experts, sparse_embedding, compiled_ddp, fsdp2_with_checkpoints, hsdp]
    ranks.succeed(compare, recipes, tmp_path, machines=(0, 0, 1, 1))


@pytest.mark.slow
def test_ddp_compiled_by_inductor(tmp_path):
    ranks.succeed(compare, [ddp_compiled_by_inductor], tmp_path, machines=(0, 1, 2, 3))


QUICK_CASES = """
    all_reduce_coalesced_product all_to_all_single_unequal_split_group all_gather_v_cuda
    batch_isend_irecv_gloo_tags ddp_join_model_equivalence sparse_all_reduce_sum
    send_recv_any_source_autograd_profiler
"""


def run_pytorchs_suite(*words):
    script = Path(__file__).with_name("pytorch_suite.py")
    end = subprocess.run([sys.executable, script, *words], capture_output=True, text=True)
    assert end.returncode == 0, end.stdout + end.stderr
    return end.stdout


def test_some_of_pytorchs_own_cases():
    names = QUICK_CASES.split()
    pattern = f"^test_({'|'.join(names)})$"
    report = run_pytorchs_suite("--setups", "server", "-k", pattern)
    assert report.count("server: pass") == len(names), report


@pytest.mark.slow
def test_all_of_pytorchs_own_cases_that_pass_under_gloo():
    run_pytorchs_suite()
