"""The process group under a real Manager and lighthouse of torchft's."""

import contextlib
import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from cluster.jobs import reserve_port
from python import ranks

torchft = pytest.importorskip("torchft", reason="torchft is not installed")

STEPS = 6


def be_replica(number, lighthouse):
    """Replica 0 is killed within a step. Replica 3 comes after that, and is healed."""
    from gradsum.torch.torchft import ProcessGroupGradsum

    while number == 3 and not os.path.exists(os.environ["KILLED"]):
        time.sleep(0.01)
    patience = timedelta(seconds=ranks.PATIENCE)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1, bias=False).double()
    start, sgd = model.weight.detach().clone(), torch.optim.SGD(model.parameters(), lr=1)
    manager = torchft.Manager(
        ProcessGroupGradsum(patience),
        model.load_state_dict,
        model.state_dict,
        min_replica_size=2,
        use_async_quorum=False,
        timeout=patience,
        quorum_timeout=patience,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=str(number),
        hostname="127.0.0.1",
    )
    wrapped = torchft.DistributedDataParallel(manager, model)
    optimizer = torchft.Optimizer(manager, sgd)
    while manager.current_step() < STEPS:
        optimizer.zero_grad()
        if number == 0 and manager.current_step() == 2:
            open(os.environ["KILLED"], "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        # The mean of 0, 1 and 2 is 1, and that of 1, 2 and 3 is 2.
        wrapped(torch.tensor([1.0, number]).double()).backward()
        optimizer.step()
    print("moved by", (start - model.weight).round(decimals=6).tolist())
    manager.shutdown(wait=False)


def begin(lighthouse):
    be_replica(int(os.environ["NUMBER"]), lighthouse)


@pytest.mark.slow
def test_replicas_go_on_through_a_kill_and_heal_a_replacement(tmp_path):
    from torchft._torchft import LighthouseServer

    with contextlib.ExitStack() as cleanup:
        port = reserve_port(cleanup)
        server = LighthouseServer(bind=f"127.0.0.1:{port}", min_replicas=3)
        cleanup.callback(server.shutdown)
        variables = [{"NUMBER": i, "KILLED": tmp_path / "killed"} for i in range(4)]
        ends = ranks.run_each(begin, [f"http://127.0.0.1:{port}"], variables)
    assert [end.status for end in ends] == [-signal.SIGKILL, 0, 0, 0], ranks.logs(ends)
    assert all("moved by [[6.0, 10.0]]" in end.log for end in ends[1:]), ranks.logs(ends)
