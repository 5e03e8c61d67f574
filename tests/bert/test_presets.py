"""Presets: that they mean what they do in PyYAML, reach `train`, and fail with their line."""

import json
import os
import pwd
import random
import re
import shutil

import pytest

from bert.driver import column, contents, refusal, succeed, train_command
from bert.typed import SAVED_FORMS
from rigs.programs import ROOT

yaml = pytest.importorskip("yaml")
pytestmark = pytest.mark.sanitize

SHIPPED = ROOT / "worker/apps/bert/presets/bert.yaml"
PRESETS = """\
# Türkçe
common: &common
  model: tiny
  device: cpu
  seq_len: 32
  steps: 9
  micro_batch: 1

quick:
  train:
    <<: *common
    steps: 3   # of 9
    global-batch: 1_0
    learning_rate: 2e-3
    optimizer: "lamb"
    micro_batch: null
    overwrite: yes
  eval:
    split: test
"""


def write(folder, text):
    path = folder / "presets.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def resolve(*options):
    return json.loads(succeed("gradsum-bert", "presets", *options).stdout)


def exactly(value):
    """Tells 1 from 1.0 and true, which == does not."""
    return json.dumps(value, sort_keys=True)


def bare_train(data, output, *options):
    return ["gradsum-bert", "train", "--data", data, "--output", output, *options]


def test_the_transformer_xl_presets_resolve_as_in_pyyaml(shared_data):
    path = shared_data / "transformer-xl-presets.yaml"
    expected = yaml.safe_load(path.read_text())
    assert exactly(resolve("--config-file", path)) == exactly(expected)
    one = resolve("--config-file", path, "--config", "8dgx2_16gpu_fp16")
    assert one == expected["8dgx2_16gpu_fp16"] and one["train"]["batch_size"] == 512


def test_scalars_have_pyyamls_types(tmp_path):
    words = """~ null NULL nULL yes No on OFF oN y n true False 0 -0 7 +7 -7 1_000 010 08 0x1F -0x1f
        0o7 1:60 _1 1.5 -1.5 1. .5 1_0.2_5 1e-4 1.e-4 1.0e4 1.0e+4 6.0E-3
        '7' "true" 16gpu a/b 9223372036854775807"""
    others = ["", "!!str 7", "!!float 1e-4", "|\n    two\n    lines", "[1, {a: b}]", "{}", "[]"]
    text = "p:\n" + "".join(f"  k{i}: {word}\n" for i, word in enumerate(words.split() + others))
    assert exactly(resolve("--config-file", write(tmp_path, text))) == exactly(yaml.safe_load(text))


def test_random_merges_follow_the_documented_order(tmp_path):
    """That is PyYAML 6.0.3's. 6.0.5 has another, so PyYAML cannot be the reference here."""
    rng = random.Random(0)
    text, expected = "m0: &m0 {a: 0}\n", {"m0": {"a": 0}}
    for i in range(1, 300):
        p, q, r, s, t = (f"m{rng.randrange(min(i, 12))}" for _ in range(5))
        merges = [
            (f"<<: *{p}", expected[p]),
            (f"<<: *{q}", expected[q]),
            (f"<<: [*{r}, *{s}]", expected[s] | expected[r]),
        ]
        others = [(f"{key}: {i}", {key: i}) for key in "abcdef"]
        others += [(f"g: *{t}", {"g": expected[t]}), (f"<<: {{b: -{i}}}", {"b": -i})]
        lines = rng.sample(rng.sample(merges, 2) + rng.sample(others, 2), 3)
        text += f"m{i}: &m{i}\n" + "".join(f"  {line}\n" for line, _ in lines)
        lines.sort(key=lambda line: not line[0].startswith("<<"))
        expected[f"m{i}"] = {key: value for _, keys in lines for key, value in keys.items()}
    assert resolve("--config-file", write(tmp_path, text)) == expected


def test_a_preset_trains_as_its_flags_would(tmp_path, corpus):
    preset = ("--config-file", write(tmp_path, PRESETS), "--config", "quick")
    succeed(*bare_train(corpus, tmp_path / "preset", *preset))
    flags = ("--steps", 3, "--global-batch", 10, "--learning-rate", 2e-3, "--optimizer", "lamb")
    succeed(*train_command(corpus, tmp_path / "flags", *flags))
    weights = [contents(tmp_path / name)["model.safetensors"] for name in ("preset", "flags")]
    assert weights[0] == weights[1]


def test_flags_win_wherever_they_stand(tmp_path, corpus):
    preset = ("--config-file", write(tmp_path, PRESETS), "--config", "quick")
    output = tmp_path / "out"
    succeed(*bare_train(corpus, output, "--steps", 2, *preset, "--learning-rate", 0.5))
    assert column(output, "learning_rate") == [0.5, 0.25]
    assert "give --overwrite" in refusal(*bare_train(corpus, output, *preset, "--overwrite=false"))
    succeed(*bare_train(corpus, output, *preset))
    assert column(output, "step") == [1, 2, 3]


def test_a_file_alone_gives_its_default_preset_which_needs_no_sections(tmp_path, corpus):
    own = f"data: {corpus}, output: {tmp_path}/out, global_batch: 2, steps: 2, seq-len: 8"
    path = write(tmp_path, PRESETS + f"default: {{<<: *common, {own}}}\n")
    succeed("gradsum-bert", "train", "--config-file", path)
    assert column(tmp_path / "out", "step") == [1, 2]
    lengths = zip(
        *(column(tmp_path / "out", f"{n}_per_s") for n in ("tokens", "sequences")), strict=True
    )
    assert all(tokens / sequences < 8.01 for tokens, sequences in lengths)


def test_a_tilde_is_the_home_folder(tmp_path, corpus, monkeypatch):
    home = tmp_path / "home [1]"
    shutil.copytree(corpus, home / "corpus")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    own = "data: ~/corpus, output: ~/runs/*~, global_batch: 2, steps: 2"
    path = write(tmp_path, PRESETS + f"default: {{<<: *common, {own}}}\n")
    succeed("gradsum-bert", "train", "--config-file", path)
    assert column(home / "runs/*~", "step") == [1, 2]
    assert not (tmp_path / "~").exists()

    user = pwd.getpwuid(os.getuid())
    path = write(
        tmp_path,
        f"default: {{data: ~{user.pw_name}/no-corpus, output: out, steps: 1, model: tiny}}",
    )
    said = refusal("gradsum-bert", "train", "--config-file", path)
    assert f"{user.pw_dir}/no-corpus is not a corpus" in said


def test_top_level_values_may_serve_aliases_and_other_programs(tmp_path):
    path = write(
        tmp_path,
        "version: 2\ndata: &d nowhere\ndefault: {data: *d, output: out, steps: 1, model: tiny}\n",
    )
    assert "nowhere is not a corpus" in refusal("gradsum-bert", "train", "--config-file", path)


def test_printing_presets_shows_a_key_that_has_lost_its_indentation(tmp_path):
    command = ("gradsum-bert", "presets", "--config-file", tmp_path / "presets.yaml")
    write(tmp_path, PRESETS.replace("    overwrite", "  overwrite"))
    for choice in (), ("--config", "quick"):
        assert "line 17: unknown key 'overwrite'; options are" in refusal(*command, *choice)
    assert succeed(*command, "--config", "common").stderr == ""
    write(tmp_path, PRESETS + "lr: 0.1\n")
    assert "line 20: 'lr' belongs to no preset" in succeed(*command).stderr


def test_every_flag_of_train_is_a_key(tmp_path):
    flags = set(
        re.findall(r"^  --([\w-]+)", succeed("gradsum-bert", "train", "--help").stdout, re.M)
    )
    keys = flags - {"help", "version", "config", "config-file"}
    assert len(keys) > 20
    path = write(tmp_path, "default:\n" + "".join(f"  {key}: ~\n" for key in keys))
    assert "--data is required" in refusal("gradsum-bert", "train", "--config-file", path)


def test_every_shipped_preset_is_accepted_and_has_the_same_global_batch(tmp_path):
    presets = resolve()
    assert exactly(presets) == exactly(yaml.safe_load(SHIPPED.read_text()))
    layouts = ["1", "2", "4", "8", "16", "2x8", "4x8", "8x8", "2x16", "4x16", "8x16"]
    for size in "base", "large":
        for layout in layouts:
            name = f"{size}_{layout}gpu"
            options = presets[name]["train"]
            assert options["model"] == size
            assert presets["recipe"].items() <= options.items()
            message = refusal(*bare_train(tmp_path / "none", tmp_path / "out", "--config", name))
            assert "none is not a corpus" in message


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_any_saved_form_gives_the_same_presets(tmp_path, form):
    path = write(tmp_path, SAVED_FORMS[form](PRESETS))
    assert resolve("--config-file", path) == yaml.safe_load(PRESETS)


def test_a_repeated_key_takes_its_last_value_with_a_warning(tmp_path):
    path = write(tmp_path, "p:\n  steps: 1\n  steps: 2\n")
    result = succeed("gradsum-bert", "presets", "--config-file", path)
    assert json.loads(result.stdout) == {"p": {"steps": 2}}
    assert "line 2: 'steps' is ignored, since line 3" in result.stderr


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seq_len", "seq_lne", "line 5: unknown key 'seq_lne'; the nearest known one is 'seq_len'"),
        (
            "learning_rate",
            "lr",
            "line 14: unknown key 'lr'; the nearest known one is 'learning_rate'",
        ),
        ("global-batch", "Global-Batch", "the nearest known one is 'global-batch'"),
        ("steps: 3", "warmup: 3", "the nearest known one is 'warmup_steps'"),
        ("  train:", "  trian:", "line 10: unknown key 'trian'; the nearest known one is 'train'"),
        ("    overwrite", "  overwrite", "line 17: unknown key 'overwrite'; options are indented"),
        ("split: test", "split: test\nseq-len: 8", "line 20: 'seq-len' belongs to no preset"),
        ("# Türkçe", "steps: 5", "line 1: 'steps' belongs to no preset"),
        ("split: test", "split: test\n<<: *common", "line 3: 'model' belongs to no preset"),
        ("steps: 3", "held_out: ~no-such-user/a", "~no-such-user, which is nobody's home"),
        ("steps: 3", "held_out: $HOME/a", "line 12: held_out has $HOME, but presets"),
        ("steps: 3", "held_out: /scratch/$USER/a", "has $USER, but presets have no variables"),
        ("steps: 3", "held_out: ~/a-${name}", "has ${name}, but presets have no variables"),
        ("steps: 3", "held_out: >\n      a", "line 12: held_out has a line break"),
        ("quick", "quik", "has no preset 'quick'; the nearest is --config quik"),
        ("steps: 3", "steps: 2.5", "line 12: steps takes a whole number from 1"),
        ("steps: 3", "steps: 010", "line 12: steps is 010, which YAML reads as 8"),
        ("steps: 3", "steps: 1:30", "line 12: steps takes a whole number from 1"),
        ("steps: 3", "steps: [3]", "line 12: steps takes one value"),
        ("2e-3", "0,002", "line 14: learning_rate takes a number"),
        (" 2e-3", "", "line 14: learning_rate has no value"),
        ("    overwrite", "\u00a0\u00a0overwrite", "line 17: a no-break space"),
        ("tiny", "huge", "line 3: model takes tiny|mini|base|large, not 'huge'"),
        ("yes", "maybe", "line 17: overwrite takes true or false"),
        ("*common", "*comon", "line 11: an alias, *NAME, needs a value marked &NAME"),
        (
            "  device: cpu",
            "  <<: *common",
            "line 4: an alias stands within the value that it names",
        ),
        ("*common", "common", "line 11: << takes a mapping"),
        ("quick:", "quick: &common", "line 9: this anchor is defined twice"),
        ("\nquick", "\n---\nquick", "line 9: a second document"),
        ("  model", "\tmodel", "line 3: found character that cannot start any token; YAML is"),
        ("  steps: 9", "   steps: 9", "line 6: mapping values are not allowed"),
        (
            '"lamb"',
            '"lamb',
            "line 19: found unexpected end of stream, while scanning a quoted scalar from line 15",
        ),
        ("cpu", "c\0pu", "line 4: control characters are not allowed"),
        ("cpu", '"c\\0pu"', "line 4: a value holds a zero byte"),
        ("cpu", "!!python/name:os.system ''", "line 4: cannot apply the tag"),
        ("device:", "[device]:", "line 4: a key cannot be a list"),
        (PRESETS, "# nothing\n", "line 1: no presets"),
        (PRESETS, "quick: 3\n", "line 1: 'quick' is not a preset"),
        (PRESETS, "quick:\n  train:\n", "line 2: the preset has no options"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_named_with_its_file_and_line(tmp_path, old, new, message):
    path = write(tmp_path, PRESETS.replace(old, new))
    flags = ("--config-file", path, "--config", "quick", "--steps", 1)
    said = refusal(*bare_train(tmp_path, tmp_path / "out", *flags))
    assert str(path) in said and message in said


def test_text_that_is_not_utf8_is_named_with_its_line(tmp_path):
    path = write(tmp_path, ("\n" + PRESETS).encode("latin-1"))
    assert f"{path}, line 2: byte 4 (0xFC)" in refusal(
        "gradsum-bert", "presets", "--config-file", path
    )


def test_limits_hold_exactly(tmp_path):
    def nested(depth):
        return "p:\n  " + "[" * (depth - 1) + "]" * (depth - 1)

    def flat(values):
        return "p:\n  [" + "a," * (values - 3) + "]"

    def padded(size):
        return "p: {}\n" + "#" * (size - 7) + "\n"

    for make, most, message in [
        (nested, 32, "line 2: nested more than 32 deep"),
        (flat, 100_000, "line 2: with its aliases written out, the file would pass 100000 values"),
        (padded, 4 << 20, "line 2: the file is longer than 4 MiB"),
    ]:
        assert "p" in resolve("--config-file", write(tmp_path, make(most)))
        path = write(tmp_path, make(most + 1))
        assert message in refusal("gradsum-bert", "presets", "--config-file", path)


@pytest.mark.parametrize(
    ("seed", "body", "line"),
    [("a", "[{0}, {0}]", 16), ("{a: b}", "{{<<: [{0}, {0}]}}", 15), ("a" * 2**20, "[{0}, {0}]", 3)],
    ids=["lists", "merges", "long text"],
)
def test_aliases_cannot_multiply_without_end(tmp_path, seed, body, line):
    levels = "".join(f"l{i}: &l{i} {body.format(f'*l{i - 1}')}\n" for i in range(1, 99))
    path = write(tmp_path, f"l0: &l0 {seed}\n{levels}")
    said = refusal("gradsum-bert", "presets", "--config-file", path)
    assert f"line {line}: with its aliases written out" in said


def test_a_file_given_as_the_preset_is_sent_to_its_flag(tmp_path):
    (tmp_path / "mine.yaml").write_text(PRESETS)
    said = refusal("gradsum-bert", "train", "--config", tmp_path / "mine.yaml")
    assert "is a file; give presets to --config-file" in said
