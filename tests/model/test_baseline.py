"""The throughput benchmark, and the PyTorch model that it compares with."""

import json
import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import BertConfig, BertForPreTraining

from benchmarks import bert_throughput
from benchmarks.bert_pytorch import TUNED, USUAL, Bert, Operations, Packed
from model.cases import Shape, random_batch


def hugging_face_twin(baseline, config):
    twin = BertForPreTraining(config).eval()
    embeddings, heads = twin.bert.embeddings, twin.cls
    pairs = [
        (embeddings.word_embeddings, baseline.words),
        (embeddings.position_embeddings, baseline.positions),
        (embeddings.token_type_embeddings, baseline.types),
        (heads.predictions.transform.dense, baseline.transform[0]),
        (twin.bert.pooler.dense, baseline.next[0]),
        (heads.seq_relationship, baseline.next[2]),
    ]
    for theirs, ours in zip(twin.bert.encoder.layer, baseline.layers, strict=True):
        pairs += [(theirs.attention.output.dense, ours.merge), (theirs.output.dense, ours.shrink)]
        pairs += [(theirs.intermediate.dense, ours.expand)]
        for index, name in enumerate(["query", "key", "value"]):
            state = {key: value.chunk(3)[index] for key, value in ours.qkv.state_dict().items()}
            getattr(theirs.attention.self, name).load_state_dict(state)
    for theirs, ours in pairs:
        theirs.load_state_dict(ours.state_dict())
    return twin


@pytest.mark.parametrize("tuning", [USUAL, TUNED], ids=["usual", "tuned"])
@pytest.mark.parametrize("lengths", [[12, 12], [12, 5, 9]])
def test_the_baseline_computes_what_hugging_face_does(lengths, tuning):
    config = BertConfig(
        vocab_size=64,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=48,
    )
    torch.manual_seed(0)
    baseline = Bert(config, dropout=0, tuning=tuning)
    for parameter in baseline.parameters():
        parameter.data *= 10 if parameter.dim() == 2 else 1
    batch = random_batch(lengths, config.vocab_size, seed=0)
    twin = hugging_face_twin(baseline, config)
    expected = twin(
        input_ids=batch.tokens,
        token_type_ids=batch.types,
        attention_mask=batch.present,
        labels=batch.labels,
        next_sentence_label=batch.next_labels,
    ).loss
    loss = baseline(Packed(batch, "cpu"))
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    (loss + expected).backward()
    words, layer = twin.bert.embeddings.word_embeddings, twin.bert.encoder.layer[0]
    torch.testing.assert_close(baseline.words.weight.grad, words.weight.grad)
    torch.testing.assert_close(baseline.layers[0].shrink.bias.grad, layer.output.dense.bias.grad)


def test_the_baselines_own_dropout_has_its_rate_and_scale():
    torch.manual_seed(0)
    dropped = Operations(0.1, TUNED).drop(torch.ones(501, 499))
    assert dropped.unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert (dropped == 0).float().mean().item() == pytest.approx(0.1, abs=0.003)


def test_the_benchmark_runs_without_a_gpu(tmp_path):
    options = "--device cpu --models tiny --lengths 16 --tokens 64 --vocab-size 128 --steps 1"
    options += " --no-targets --json out.json"
    command = [sys.executable, bert_throughput.__file__, *options.split()]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=300)
    rows = json.loads((tmp_path / "out.json").read_text())
    assert [row["layout"] for row in rows] == ["full", "ragged"]
    assert all(row["gradsum"] > 0 and row["eager"] > 0 for row in rows)


def test_large_is_judged_by_its_worst_ratio_to_torch_compile(capsys):
    def rows(*ratios):
        base = {"model": "base", "eager_ratio": 2, "compiled": 1, "compiled_ratio": 1}
        return [base, *(base | {"model": "large", "compiled_ratio": ratio} for ratio in ratios)]

    bert_throughput.judge(rows(1.3, 1.15), "cuda")
    assert "1.150 times torch.compile, and meets" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="1.140 times torch.compile, and misses .* 1.15"):
        bert_throughput.judge(rows(1.3, 1.14), "cuda")


@pytest.mark.slow
def test_the_baseline_compiles_whole_and_only_twice_for_ragged_batches():
    """With the GPU's attention, on tensors that have only shapes."""
    backend = CompileCounterWithBackend("aot_eager")
    with torch.device("meta"):
        model = Bert(Shape(64, 64, 3, 1, 64)).bfloat16()
    model.compile_parts(whole=True, backend=backend)
    for seed, lengths in enumerate([[32, 9, 20], [32, 30, 20], [32, 8, 8], [32, 32, 31]]):
        model(Packed(random_batch(lengths, 64, seed), "meta")).backward()
    assert backend.frame_count == 2 * 3
