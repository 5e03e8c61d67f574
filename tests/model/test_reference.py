"""The model and its optimizers against Hugging Face's BERT and PyTorch."""

import json
import subprocess

import numpy as np
import pytest
import torch
from transformers import BertConfig, BertForPreTraining

from model.cases import random_batch, write_case

pytestmark = pytest.mark.sanitize

# What model-probe uses.
RATE, BETAS, EPSILON, DECAY = 1e-2, (0.9, 0.99), 1e-6, 0.1

SHAPES = {
    "tiny": {"vocab_size": 1001, "hidden_size": 128, "heads": 2, "intermediate_size": 512},
    "odd": {"vocab_size": 37, "hidden_size": 24, "heads": 4, "intermediate_size": 40},
}
SHAPES["tanh"] = SHAPES["tiny"] | {"hidden_act": "gelu_new"}


def reference_model(shape):
    """With biases and gains moved off 0 and 1, and attention sharp enough to matter."""
    fields = dict(SHAPES[shape])
    config = BertConfig(
        num_hidden_layers=2,
        num_attention_heads=fields.pop("heads"),
        max_position_embeddings=128,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
        **fields,
    )
    torch.manual_seed(0)
    model = BertForPreTraining(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model


def run_probe(folder, model, batches, *options):
    write_case(folder / "case", model.config, batches)
    for name, parameter in model.named_parameters():
        parameter.detach().numpy().tofile(folder / f"initial.{name}")
    command = ["model-probe", "--folder", folder, *options]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=300).stdout
    return [json.loads(line) for line in output.splitlines()]


def read(folder, prefix, name, like):
    return torch.from_numpy(np.fromfile(folder / f"{prefix}.{name}", np.float32)).view_as(like)


@pytest.mark.parametrize("threads", ["1", "2"])
@pytest.mark.parametrize("shape", SHAPES)
def test_loss_and_every_gradient_match_hugging_face(tmp_path, monkeypatch, shape, threads):
    """One thread multiplies with our own kernels, and several with OpenBLAS."""
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", threads)
    model = reference_model(shape)
    batch = random_batch([128, 1, 37, 64, 65, 2, 90], model.config.vocab_size, seed=1)
    [ours] = run_probe(tmp_path, model, [batch])

    theirs = model(
        input_ids=batch.tokens,
        token_type_ids=batch.types,
        attention_mask=batch.present,
        labels=batch.labels,
        next_sentence_label=batch.next_labels,
    )
    theirs.loss.backward()

    loss = ours["masked_loss"] + ours["next_loss"]
    assert loss == pytest.approx(theirs.loss.item(), rel=1e-6)
    assert ours["masked_correct"] == (theirs.prediction_logits.argmax(2) == batch.labels).sum()
    next_guesses = theirs.seq_relationship_logits.argmax(1)
    assert ours["next_correct"] == (next_guesses == batch.next_labels).sum()
    for name, parameter in model.named_parameters():
        gradient = read(tmp_path, "gradient0", name, parameter)
        np.testing.assert_allclose(gradient, parameter.grad, rtol=1e-4, atol=1e-6, err_msg=name)


class Lamb(torch.optim.Optimizer):
    """Algorithm 2 of You et al., "Large Batch Optimization for Deep Learning" (2020)."""

    def __init__(self, groups, lr, betas, eps):
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            (beta1, beta2), decay = group["betas"], group["weight_decay"]
            for x in group["params"]:
                state = self.state[x]
                t = state["t"] = state.get("t", 0) + 1
                m = state["m"] = beta1 * state.get("m", 0) + (1 - beta1) * x.grad
                v = state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * x.grad**2
                r = m / (1 - beta1**t) / ((v / (1 - beta2**t)).sqrt() + group["eps"]) + decay * x
                x -= group["lr"] * (x.norm() / r.norm() if decay else 1) * r


@pytest.mark.parametrize("clip", [0, 0.5])
@pytest.mark.parametrize(
    ("name", "optimizer_class"), [("adamw", torch.optim.AdamW), ("lamb", Lamb)]
)
def test_optimizer_follows_its_reference(tmp_path, name, optimizer_class, clip):
    """The reference is fed our gradients, so only the optimizers can differ."""
    model = reference_model("tiny")
    batches = [random_batch([20, 9, 31], model.config.vocab_size, seed) for seed in range(5)]
    reports = run_probe(tmp_path, model, batches, "--optimizer", name, "--clip", str(clip))

    parameters = dict(model.double().named_parameters())
    groups = [
        {"params": [p for p in parameters.values() if p.dim() == 2], "weight_decay": DECAY},
        {"params": [p for p in parameters.values() if p.dim() == 1], "weight_decay": 0},
    ]
    optimizer = optimizer_class(groups, lr=RATE, betas=BETAS, eps=EPSILON)
    for step, report in enumerate(reports):
        for key, parameter in parameters.items():
            parameter.grad = read(tmp_path, f"gradient{step}", key, parameter).double()
        norm = torch.nn.utils.clip_grad_norm_(parameters.values(), clip or float("inf"))
        assert norm > clip
        assert report["gradient_norm"] == pytest.approx(norm.item(), rel=1e-5)
        optimizer.step()

    assert len(reports) == len(batches)
    for key, parameter in parameters.items():
        ours = read(tmp_path, "final", key, parameter)
        np.testing.assert_allclose(ours, parameter.detach(), rtol=1e-5, atol=1e-7, err_msg=key)
