"""Shapes and weights that come from Hugging Face, and models that go back to it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bert.data.test_tokenizer import LINES
from bert.driver import (
    contents,
    dump_batches,
    prepare,
    read_metrics,
    read_shard,
    refusal,
    succeed,
    tokenize,
)
from rigs.programs import ROOT

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")
reference = pytest.importorskip("bert.reference")
ids_of = reference.ids_of

# Nothing here is as in any of our own sizes.
SHAPE = {
    "vocab_size": 168,
    "hidden_size": 72,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "intermediate_size": 40,
    "max_position_embeddings": 40,
    "type_vocab_size": 3,
    "layer_norm_eps": 1e-3,
    "initializer_range": 0.1,
    "hidden_dropout_prob": 0.2,
    "attention_probs_dropout_prob": 0.05,
}
WORDS = "bert.embeddings.word_embeddings.weight"
POSITIONS = "bert.embeddings.position_embeddings.weight"
BIAS = "bert.encoder.layer.1.output.dense.bias"
MENTIONS = "<doc>Gradsum has a Parameter Server, and gradsums 机器学习."


def train(data, output, *options, length=32):
    """One step that changes no weight. Later options win."""
    return [
        *("gradsum-bert", "train", "--data", data, "--output", output, "--device", "cpu"),
        *("--seq-len", length, "--global-batch", 8, "--steps", 1, "--learning-rate", 0, *options),
    ]


def tensors(folder):
    return safetensors.load((folder / "model.safetensors").read_bytes())


def store(folder, weights):
    safetensors.save_file(weights, folder / "model.safetensors")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes, indent=2))


def first_losses(output):
    line = read_metrics(output)[0]
    return line["mlm_loss"], line["nsp_loss"]


@pytest.fixture(scope="module")
def saved(corpus, tmp_path_factory):
    """A random model as Transformers saves it, with no tensor left at zeros or ones."""
    folder = tmp_path_factory.mktemp("saved")
    torch.manual_seed(0)
    model = transformers.BertForPreTraining(transformers.BertConfig(**SHAPE))
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    shutil.copy(corpus / "vocab.txt", folder)
    (folder / "tokenizer_config.json").write_text('{\n  "do_lower_case": true\n}')
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    """A copy to change."""
    return shutil.copytree(saved, tmp_path / "from")


@pytest.fixture(scope="module")
def weights(saved):
    """By the names that Transformers has in memory, whatever it writes."""
    return {name: weight.data for name, weight in reference.load(saved).named_parameters()}


def imported(corpus, folder, *options):
    """The weights that training starts from, and the notices."""
    output = (folder if folder.is_dir() else folder.parent).parent / "out"
    log = succeed(*train(corpus, output, "--init-from", folder, *options)).stderr
    return tensors(output), log


def differing(actual, expected):
    assert actual.keys() == expected.keys()
    return {name for name in actual if not torch.equal(actual[name], expected[name].float())}


def test_a_model_of_any_shape_loads_in_transformers_with_our_loss(tmp_path, corpus, held_out):
    (tmp_path / "shape.json").write_text(json.dumps(SHAPE))
    options = ("--steps", 20, "--learning-rate", 1e-2, "--held-out", held_out)
    options += ("--held-out-samples", 16, "--model-config", tmp_path / "shape.json")
    succeed(*train(corpus, tmp_path / "out", *options))

    model = reference.load(tmp_path / "out")
    assert SHAPE.items() <= model.config.to_dict().items()
    last = read_metrics(tmp_path / "out")[-1]
    theirs = reference.evaluate(model, dump_batches(held_out, 32, 16)[0])
    assert (last["held_out_mlm_loss"], last["held_out_nsp_loss"]) == pytest.approx(theirs, rel=1e-5)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    ours = tokenize(corpus / "vocab.txt", ["[CLS] The [MASK] of. [SEP]"])[0]
    assert tokenizer("The [MASK] of.")["input_ids"] == ours


def test_the_first_loss_is_hugging_faces_on_every_rank(tmp_path, corpus, saved):
    job = ("gradsum", "run", "--workers", 2, "--procs", 1, "--")
    succeed(*job, *train(corpus, tmp_path, "--init-from", saved, "--dropout", 0))
    theirs = reference.evaluate(reference.load(saved), dump_batches(corpus, 32, 8)[0])
    assert first_losses(tmp_path) == pytest.approx(theirs, rel=1e-5)


@pytest.fixture
def with_python(monkeypatch):
    """Puts a Python that has huggingface_hub first on PATH."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def published(kind, name):
    try:
        return kind.from_pretrained(f"google-bert/bert-base-{name}")
    except OSError as error:
        pytest.skip(f"bert-base-{name} cannot be downloaded: {error}")


def continue_and_compare(tmp_path, source, length):
    """Prepares, trains and exports, and checks the ids and the first loss against Transformers."""
    lines = [*(ROOT / "docs/architecture.md").read_text().split("\n"), *LINES[:7], MENTIONS]
    (tmp_path / "text").write_text("\n".join([*lines, *[MENTIONS] * 300]))
    data, output = tmp_path / "corpus", tmp_path / "out"
    prepare(tmp_path / "text", data, "--vocab", source)
    log = succeed(*train(data, output, "--init-from", source, "--dropout", 0, length=length)).stderr
    assert "note:" not in log

    expected = ids_of(source, lines)
    assert expected == tokenize(source, lines) == tokenize(output, lines) == ids_of(output, lines)
    stored = [id for document in read_shard(data / "shard-00000.bin") for s in document for id in s]
    assert stored == sum([*expected, *[expected[-1]] * 300], [])
    batch = dump_batches(data, length, 8)[0]
    theirs = reference.evaluate(transformers.BertForPreTraining.from_pretrained(source), batch)
    print(f"\n{source}: ours {first_losses(output)}, Hugging Face's {theirs}")
    assert first_losses(output) == pytest.approx(theirs, abs=1e-4)
    assert reference.evaluate(reference.load(output), batch) == pytest.approx(theirs, abs=1e-6)
    shutil.rmtree(output)
    return batch


def save_anew(folder, model, tokenizer, added):
    if added:
        tokenizer.add_tokens(["gradsum", "Parameter Server", "学习"])
        tokenizer.add_special_tokens({"extra_special_tokens": ["<doc>"]})
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    assert not (folder / "vocab.txt").exists()
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "added"), [("uncased", False), ("multilingual-cased", False), ("cased", True)]
)
def test_bert_base_saved_anew_is_continued_as_by_transformers(tmp_path, name, added):
    model = published(transformers.BertForPreTraining, name)
    tokenizer = published(transformers.AutoTokenizer, name)
    continue_and_compare(tmp_path, save_anew(tmp_path / name, model, tokenizer, added), 128)
    shutil.rmtree(tmp_path / name)


@pytest.mark.slow
def test_a_model_is_fetched_by_its_name(tmp_path, with_python):
    published(transformers.AutoConfig, "uncased")
    continue_and_compare(tmp_path, "google-bert/bert-base-uncased", 128)


def test_a_name_is_looked_up_in_hugging_faces_cache(tmp_path, corpus, saved, weights, with_python):
    cached = tmp_path / "cache/models--us--small"
    shutil.copytree(saved, cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("a" * 40)
    offline = ("env", "HF_HUB_OFFLINE=1", f"HF_HUB_CACHE={cached.parent}")
    succeed(*offline, *train(corpus, tmp_path / "out", "--init-from", "us/small"))
    assert not differing(tensors(tmp_path / "out"), weights)
    said = refusal(*offline, "gradsum-bert", "tokenize", "--vocab", "us/other")
    assert "there is no us/other here, and it cannot be fetched from the hub" in said


def test_a_model_with_added_tokens_is_continued_as_by_transformers(tmp_path, saved):
    tokenizer = transformers.AutoTokenizer.from_pretrained(saved)
    source = save_anew(tmp_path / "source", reference.load(saved), tokenizer, added=True)
    batch = continue_and_compare(tmp_path, source, 32)
    assert any(id >= 160 for sample in batch for id in sample.unmasked)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_weights_of_each_type_arrive_exactly(corpus, folder, weights, dtype):
    narrow = {name: weight.to(dtype, copy=True) for name, weight in weights.items()}
    narrow[BIAS][:4] = torch.tensor([2**-24, -(2**-15), 65504, 0])
    store(folder, narrow)
    found, log = imported(corpus, folder)
    assert not differing(found, narrow) and "note:" not in log


@pytest.mark.sanitize
def test_old_names_and_tied_twins_are_found(corpus, folder, weights):
    def old(name):
        name = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        name = name.replace("predictions.bias", "predictions.decoder.bias")
        return name.replace(WORDS, "cls.predictions.decoder.weight")

    buffer = {"bert.embeddings.position_ids": torch.arange(40)[None]}
    store(folder, {old(name): weight for name, weight in weights.items()} | buffer)
    found, log = imported(corpus, folder)
    assert not differing(found, weights) and "note:" not in log
    store(folder, tensors(folder) | {WORDS: weights[WORDS]})
    assert not differing(imported(corpus, folder, "--overwrite")[0], weights)


@pytest.mark.sanitize
def test_weights_in_several_files_arrive_exactly(tmp_path, corpus, folder, saved, weights):
    (folder / "model.safetensors").unlink()
    reference.load(saved).save_pretrained(folder, max_shard_size="100KB")
    found, log = imported(corpus, folder)
    assert not differing(found, weights) and "note:" not in log
    _, second, *_ = sorted(folder.glob("model-*"))
    second.unlink()
    assert second.name in refusal(*train(corpus, tmp_path / "new", "--init-from", folder))


@pytest.mark.sanitize
@pytest.mark.parametrize("kind", ["BertModel", "BertForMaskedLM", "BertForSequenceClassification"])
def test_heads_that_another_class_lacks_start_afresh(tmp_path, corpus, folder, weights, kind):
    getattr(transformers, kind).from_pretrained(folder).save_pretrained(folder)
    found, log = imported(corpus, folder)
    lacks = ("cls.seq_relationship.", "bert.pooler.") if kind == "BertForMaskedLM" else "cls."
    succeed(*train(corpus, tmp_path / "fresh", "--model-config", folder))
    fresh = {name: w for name, w in tensors(tmp_path / "fresh").items() if name.startswith(lacks)}
    assert not differing(found, weights | fresh)
    assert "start afresh" in log and all(name in log for name in fresh)
    assert ("does not use: classifier." in log) == (kind == "BertForSequenceClassification")


@pytest.mark.sanitize
def test_a_longer_sequence_adds_fresh_positions(corpus, folder, weights):
    found, log = imported(corpus, folder, "--seq-len", 64)
    assert torch.equal(found[POSITIONS][:40], weights[POSITIONS])
    assert float(found[POSITIONS][40:].std()) == pytest.approx(SHAPE["initializer_range"], rel=0.1)
    assert "has 40 positions; the other 24 start afresh" in log


@pytest.mark.slow
def test_the_command_that_is_offered_converts_a_pickle(tmp_path, corpus, folder, weights):
    torch.save(reference.load(folder).state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    said = refusal(*train(corpus, tmp_path / "out", "--init-from", folder))
    command = said.splitlines()[-1].replace("python", sys.executable, 1)
    subprocess.run(command, shell=True, check=True, timeout=300)
    assert (folder / "pytorch_model.bin").exists()
    assert not differing(imported(corpus, folder)[0], weights)


@pytest.mark.sanitize
def test_tokenizer_json_stands_in_for_vocab_txt(tmp_path, text, corpus, folder, weights):
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    (folder / "vocab.txt").unlink()
    assert not differing(imported(corpus, folder / "tokenizer.json")[0], weights)
    prepare(text, tmp_path / "other", "--vocab-size", 99)
    said = refusal(*train(tmp_path / "other", tmp_path / "new", "--init-from", folder))
    assert "(160 tokens) and the corpus (99 tokens) differ from id 99 on" in said


def swap_last_tokens(folder):
    *rest, a, b = (folder / "vocab.txt").read_text().splitlines()
    (folder / "vocab.txt").write_text("\n".join([*rest, b, a]))


def rewrite(change):
    def damage(folder):
        path = folder / "model.safetensors"
        path.write_bytes(change(path.read_bytes()))

    return damage


def replace_bias(tensor):
    return lambda folder: store(folder, tensors(folder) | {BIAS: tensor})


def add_tensor(name, *shape):
    return lambda folder: store(folder, tensors(folder) | {name: torch.ones(shape)})


DAMAGE = {
    "differ from id 158 on": swap_last_tokens,
    "has no vocab.txt or tokenizer.json": lambda f: (f / "vocab.txt").unlink(),
    "the model is cased, unlike the corpus (do_lower_case)": lambda f: edit_json(
        f / "tokenizer_config.json", do_lower_case=False
    ),
    "config.json: No such file": lambda f: (f / "config.json").unlink(),
    "model.safetensors: No such file": lambda f: (f / "model.safetensors").unlink(),
    "has pytorch_model.bin, but no model.safetensors; make one with": lambda f: (
        f / "model.safetensors"
    ).rename(f / "pytorch_model.bin"),
    "lacks bert.encoder.layer.3.": lambda f: edit_json(f / "config.json", num_hidden_layers=4),
    "is [168, 72], but the model's config.json makes it [176, 72]": lambda f: edit_json(
        f / "config.json", vocab_size=176
    ),
    "has bert.encoder.layer.2.": lambda f: edit_json(f / "config.json", num_hidden_layers=2),
    "has bert.encoder.layer.0.attention.self.distance_embedding.weight, which": add_tensor(
        "bert.encoder.layer.0.attention.self.distance_embedding.weight", 79, 24
    ),
    f"cls.predictions.decoder.weight differs from {WORDS}": add_tensor(
        "cls.predictions.decoder.weight", 168, 72
    ),
    "cls.predictions.decoder.bias differs": add_tensor("cls.predictions.decoder.bias", 168),
    "describes an adapter": lambda f: (f / "adapter_config.json").write_text("{}"),
    "is cut short before the end of": rewrite(lambda data: data[:-1]),
    "is cut short; fetch it again": rewrite(lambda data: data[:100]),
    "has a damaged header": rewrite(lambda data: data.replace(b"{", b"?", 1)),
    "is damaged": rewrite(lambda data: data.replace(b'"shape"', b'"shap_"')),
    "has 288 bytes for 72 values of F16": rewrite(
        lambda data: data.replace(b'"F32","shape":[72]', b'"F16","shape":[72]')
    ),
    "is not a safetensors file": rewrite(lambda data: b"<!DOCTYPE html>"),
    "is a Git LFS pointer": rewrite(lambda data: b"version https://git-lfs.github.com/spec/v1"),
    f"{BIAS} is I8": replace_bias(torch.zeros(72, dtype=torch.int8)),
    f"{BIAS} is [72, 1]": replace_bias(torch.zeros(72, 1)),
    f"of {BIAS} is not finite": replace_bias(torch.full([72], torch.inf, dtype=torch.float16)),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("message", DAMAGE)
def test_a_folder_that_does_not_fit_is_refused_with_the_cause(tmp_path, corpus, folder, message):
    DAMAGE[message](folder)
    (tmp_path / "out").mkdir()
    assert message in refusal(*train(corpus, tmp_path / "out", "--init-from", folder))
    assert not contents(tmp_path / "out")


@pytest.mark.sanitize
def test_an_output_folder_holds_one_runs_files(tmp_path, corpus, saved):
    output = tmp_path / "out"
    succeed(*train(corpus, output, "--init-from", saved, "--steps", 2, "--checkpoint-every", 1))
    (output / "checkpoint-1").rename(output / "checkpoint-1.damaged")
    foreign = ["tokenizer.json", "added_tokens.json", "special_tokens_map.json"]
    foreign += ["pytorch_model.bin", "model-00001-of-00002.safetensors"]
    for name in foreign:
        (tmp_path / name).mkdir()
        for place in output, tmp_path / name:
            (place / name).write_text("{}")
        assert f"{name} exists" in refusal(*train(corpus, tmp_path / name, "--model", "tiny"))
    (output / "notes.txt").write_text("mine")
    before = contents(output)
    for source in ("--init-from", output), ("--model-config", output / "config.json"):
        assert "which it starts from" in refusal(*train(corpus, output, *source, "--overwrite"))
    assert contents(output) == before

    anew = train(corpus, output, "--model", "tiny", "--steps", 4)
    succeed(*anew, "--overwrite", "--stop-after", 3)
    left = {path.name for path in output.iterdir()}
    assert left == {"checkpoint-3", "metrics.jsonl", "notes.txt", "tensorboard"}
    assert len(list((output / "tensorboard").iterdir())) == 1
    (output / "tokenizer.json").write_text("{}")
    succeed(*anew, "--resume")
    assert not (output / "tokenizer.json").exists()


@pytest.mark.sanitize
def test_a_model_never_replaces_another_corpuss_vocabulary(tmp_path, text, corpus):
    prepare(text, tmp_path, "--vocab-size", 99)
    before = contents(tmp_path)
    said = refusal(*train(corpus, tmp_path, "--model", "tiny", "--overwrite"))
    assert "is another corpus's" in said and contents(tmp_path) == before
