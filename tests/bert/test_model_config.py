"""`train --model-config`: config.json as people save it, and as they get it wrong."""

import json

import pytest

from bert.driver import contents, refusal, succeed
from bert.typed import SAVED_FORMS

pytestmark = pytest.mark.sanitize

CONFIG = """\
{
  "notes": {"hidden_size": "Türkçe \\" {", "list": ["hidden_size"]},
  "model_type": "bert", "pooler_fc_size": 768, "top_k": 50, "_mine": 1,
  "hidden_act": "gelu",
  "hidden_size": 16,
  "num_attention_heads": 2,
  "num_hidden_layers": 1,
  "intermediate_size": 24.0,
  "hidden_dropout_prob": 0
}
"""


def train(corpus, folder, config, *options):
    folder.mkdir(exist_ok=True)
    (folder / "my.json").write_bytes(config if isinstance(config, bytes) else config.encode())
    return [
        *("gradsum-bert", "train", "--data", corpus, "--output", folder / "out", "--overwrite"),
        *("--device", "cpu", "--seq-len", 16, "--global-batch", 2, "--steps", 1),
        *("--model-config", folder / "my.json", *options),
    ]


def trained(corpus, folder, config, *options):
    succeed(*train(corpus, folder, config, *options))
    return {name: data for name, data in contents(folder / "out").items() if "metrics" not in name}


def test_what_is_left_out_is_as_in_bert_base(tmp_path, corpus):
    saved = json.loads(trained(corpus, tmp_path, CONFIG)["config.json"])
    given = {"hidden_size": 16, "intermediate_size": 24, "hidden_dropout_prob": 0}
    usual = {"vocab_size": 160, "max_position_embeddings": 512, "attention_probs_dropout_prob": 0.1}
    assert (given | usual).items() <= saved.items()


def test_the_tanh_gelu_is_trained_and_saved_under_any_of_its_names(tmp_path, corpus):
    exact = trained(corpus, tmp_path, CONFIG)
    approximate = trained(corpus, tmp_path, CONFIG, "--gelu", "tanh")
    assert json.loads(exact["config.json"])["hidden_act"] == "gelu"
    assert json.loads(approximate["config.json"])["hidden_act"] == "gelu_new"
    assert approximate["model.safetensors"] != exact["model.safetensors"]
    for name in "new", "pytorch_tanh", "python_tanh", "fast", "accurate":
        config = CONFIG.replace('"gelu"', f'"gelu_{name}"')
        assert trained(corpus, tmp_path, config) == approximate, name
    assert trained(corpus, tmp_path, config, "--gelu", "erf") == exact


@pytest.mark.parametrize(("first", "then"), [("erf", "tanh"), ("tanh", "erf")])
def test_a_run_is_not_resumed_with_the_other_gelu(tmp_path, corpus, first, then):
    command = [word for word in train(corpus, tmp_path, CONFIG) if word != "--overwrite"]
    command += ["--steps", 2, "--resume", "--stop-after", 1]
    succeed(*command, "--gelu", first)
    assert refusal(*command, "--gelu", then).count("tanh GELU") == 1
    assert "resuming from" in succeed(*command, "--gelu", first).stderr


def test_an_embedding_size_that_changes_nothing_is_accepted(tmp_path, corpus):
    succeed(*train(corpus, tmp_path, CONFIG.replace('"gelu"', '"gelu", "embedding_size": 16')))


def test_a_key_that_transformers_only_carries_along_gets_a_notice(tmp_path, corpus):
    saved = CONFIG.replace('"gelu"', '"gelu", "transformers_version": "4.30.2", "run_name": "a"')
    assert "run_name has no effect" in succeed(*train(corpus, tmp_path, saved)).stderr
    for key in "is_causal", "quantization_config", "pre_layer_norm", "rope_theta":
        assert f"{key} is" in refusal(*train(corpus, tmp_path, saved.replace("run_name", key)))


def test_a_flag_for_the_shape_replaces_a_presets_other_way_of_giving_it(tmp_path, corpus):
    (tmp_path / "presets.yaml").write_text("default: {model_config: missing.json}")
    *command, _, _ = train(corpus, tmp_path, CONFIG)
    succeed(*command, "--config-file", tmp_path / "presets.yaml", "--model", "tiny")
    assert json.loads((tmp_path / "out/config.json").read_text())["hidden_size"] == 128


def test_any_saved_form_gives_the_same_model(tmp_path, corpus):
    expected = trained(corpus, tmp_path, CONFIG)
    for form, save in SAVED_FORMS.items():
        assert trained(corpus, tmp_path / form, save(CONFIG)) == expected, form


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"bert"', '"roberta"', ', line 3: model_type is "roberta", but only "bert"'),
        ('"gelu"', '"quick_gelu"', ', line 4: hidden_act is "quick_gelu"'),
        ('"gelu"', '"gelu", "position_embedding_type": "relative_key"', ", line 4: position_emb"),
        ('"gelu"', '"gelu", "is_decoder": true', ", line 4: is_decoder is true"),
        ('"gelu"', '"gelu", "add_cross_attention": true', ", line 4: add_cross_attention is"),
        ('"gelu"', '"gelu", "tie_word_embeddings": false', ", line 4: tie_word_embeddings is"),
        ('"gelu"', '"gelu", "pruned_heads": {"0": [1]}', ", line 4: pruned_heads is"),
        ('"gelu"', '"gelu", "vocab_size": 159', ", line 4: vocab_size is 159, but"),
        ('"gelu"', '"gelu", "embedding_size": 8', ", line 4: embedding_size is 8.0, but must"),
        ('"gelu"', '"gelu", "use_relative_position": true', ", line 4: use_relative_position is"),
        ('"gelu"', '"gelu", "pre_layer_norm": true', ", line 4: pre_layer_norm is true, but gra"),
        ('"gelu"', '"gelu", "auto_map": {"AutoModel": "a.B"}', ", line 4: auto_map is"),
        ('"gelu"', '"gelu", "hidden.size": 8', ", line 4: hidden.size is 8.0, but gradsum does"),
        ("16", '"16"', ', line 5: hidden_size is "16", but must be a number'),
        ("16", "16.5", ", line 5: hidden_size is 16.5, but must be a whole number"),
        ("16", "4294967312", ", line 5: hidden_size is 4294967312"),
        ("16", "8192", ", line 5: hidden_size is 8192, but must be from 8 to 4096"),
        (": 2,", ": 3,", ", line 5: hidden_size (16) must be a multiple of num_attention_heads"),
        (": 0\n", ": 1.5\n", ", line 9: hidden_dropout_prob is 1.5"),
        (": 0\n", ": 0,\n", ", line 10: string or '}' expected"),
        (": 0\n}", ": 0", ", line 9: '}' expected"),
        ("num_hidden_layers", "hidden_size", ", line 7: duplicate object key"),
        (CONFIG, "", ", line 1: '[' or '{' expected"),
        (CONFIG, "[]", ", line 1: a list"),
        (CONFIG, '{"do_lower_case": true}', " has no model_type"),
    ],
    ids=lambda text: text[-24:],
)
def test_a_mistake_is_named_with_its_file_and_line(tmp_path, corpus, old, new, message):
    assert f"my.json{message}" in refusal(*train(corpus, tmp_path, CONFIG.replace(old, new)))
    assert not (tmp_path / "out").exists()


def test_text_that_is_not_utf8_is_named_with_its_line(tmp_path, corpus):
    assert "my.json, line 2: byte" in refusal(*train(corpus, tmp_path, CONFIG.encode("latin-1")))


def test_limits_hold_exactly(tmp_path, corpus):
    def nested(depth):
        return CONFIG.replace('"gelu"', '"gelu", "_x": ' + "[" * (depth - 1) + "]" * (depth - 1))

    def padded(size):
        return CONFIG.encode().rjust(size)

    for make, most, message in [
        (nested, 2048, "line 4: maximum parsing depth"),
        (padded, 4 << 20, "line 10: the file is longer than 4 MiB"),
    ]:
        succeed(*train(corpus, tmp_path, make(most)))
        assert message in refusal(*train(corpus, tmp_path, make(most + 1)))
