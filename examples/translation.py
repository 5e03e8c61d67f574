"""A Transformer learns to translate English digits into German ones. The script starts its own
processes, ties its weights, accumulates gradients, and evaluates on rank 0 alone.

python examples/translation.py [PROCESSES]
"""

import contextlib
import socket
import sys

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.multiprocessing.spawn import spawn
from torch.nn.parallel import DistributedDataParallel

import gradsum.torch  # noqa: F401 (it registers the backend)

ENGLISH = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
GERMAN = ["null", "eins", "zwei", "drei", "vier", "fünf", "sechs", "sieben", "acht", "neun"]
WORDS = [*ENGLISH, *GERMAN, "<start>"]
LENGTH, WIDTH = 4, 32
STEPS, PASSES = 90, 2


class Translator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(len(WORDS), WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.transformer = nn.Transformer(WIDTH, 2, 1, 1, 2 * WIDTH, dropout=0, batch_first=True)
        self.output = nn.Linear(WIDTH, len(WORDS))
        self.output.weight = self.words.weight

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """Scores each word of the target, given the words before it."""
        before = nn.functional.pad(target[:, :-1], (1, 0), value=WORDS.index("<start>"))
        causal = nn.Transformer.generate_square_subsequent_mask(LENGTH, source.device)
        inputs = (self.words(each) + self.positions for each in (source, before))
        scores: Tensor = self.output(self.transformer(*inputs, tgt_mask=causal) / WIDTH**0.5)
        return scores


def sentences(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    english = torch.randint(len(ENGLISH), (count, LENGTH), device=device)
    return english, english + len(ENGLISH)


@torch.no_grad()
def evaluate(model: Translator, step: int, device: torch.device) -> None:
    source, target = sentences(200, device)
    guess = torch.zeros_like(target)
    for i in range(LENGTH):
        guess[:, i] = model(source, guess)[:, i].argmax(-1)
    loss = nn.functional.cross_entropy(model(source, target).mT, target)
    sample = " -> ".join(" ".join(WORDS[word] for word in row[0]) for row in (source, guess))
    print(f"step {step}: loss {loss:.3f}, {(guess == target).float().mean():.0%} right; {sample}")


def train(rank: int, size: int, port: int) -> None:
    dist.init_process_group("gradsum", f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
    device = (
        torch.device("cuda", rank) if torch.cuda.device_count() >= size else torch.device("cpu")
    )
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    translator = Translator().to(device)
    model = DistributedDataParallel(translator)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    for step in range(STEPS + 1):
        if rank == 0 and step % 30 == 0:
            evaluate(translator, step, device)  # the others wait in their next allreduce
        optimizer.zero_grad()
        for i in range(PASSES):
            with model.no_sync() if i < PASSES - 1 else contextlib.nullcontext():
                source, target = sentences(16, device)
                loss = nn.functional.cross_entropy(model(source, target).mT, target)
                (loss / PASSES).backward()
        optimizer.step()
    dist.destroy_process_group()


def main() -> None:
    size = int(sys.argv[1]) if len(sys.argv) > 1 else 2
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        spawn(train, (size, holder.getsockname()[1]), nprocs=size)


if __name__ == "__main__":
    main()
