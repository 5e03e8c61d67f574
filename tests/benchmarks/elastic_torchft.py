"""One replica of elastic.py's torchft job: `elastic_torchft.py PROGRESS BATCH LENGTH VOCABULARY`.
It trains BERT-mini on random tokens, and adds a line to PROGRESS when its batch has counted."""

import os
import sys
from typing import Any

import torch
import torchft
from torch._C._distributed_c10d import TCPStore
from transformers import BertConfig, BertForPreTraining


def average_gradients(manager: Any, model: torch.nn.Module) -> None:
    """torchft 0.2.0's DistributedDataParallel fails an assertion when Gloo loses a peer."""
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    manager.allreduce(flat).wait()
    for gradient, mean in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
        gradient.copy_(mean.view_as(gradient))


def main() -> None:
    batch, length, vocabulary = map(int, sys.argv[2:])
    shape = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = BertConfig.from_dict(shape | {"intermediate_size": 1024, "vocab_size": vocabulary})
    model = BertForPreTraining(config)
    adamw = torch.optim.AdamW(model.parameters(), lr=5e-4)

    def load(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        adamw.load_state_dict(state["optimizer"])

    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(),
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": adamw.state_dict()},
        min_replica_size=2,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        replica_id=str(os.getpid()),
    )
    optimizer = torchft.Optimizer(manager, adamw)
    has_joined = False
    with open(sys.argv[1], "a", buffering=1) as progress:
        while True:
            tokens = torch.randint(vocabulary, (batch, length))
            labels = tokens.masked_fill(torch.rand(batch, length) > 0.15, -100)
            committed = manager.batches_committed()
            optimizer.zero_grad()
            result = model(tokens, labels=labels, next_sentence_label=torch.randint(2, (batch,)))
            result.loss.backward()
            average_gradients(manager, model)
            optimizer.step()
            if manager.batches_committed() > committed and manager.is_participating():
                progress.write(f'{{"step": {manager.current_step()}}}\n')
                if not has_joined:
                    print("joined as a replica", flush=True)
                has_joined = True


if __name__ == "__main__":
    main()
