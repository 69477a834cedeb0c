import re

import pytest
import yaml
from helpers import BOTTLENECK, flags

from gcnn_lm import UserError, cli
from gcnn_lm.config.layers import SETTINGS, load_config
from gcnn_lm.model.language_model import outline


def test_defaults_then_files_then_flags(command, tmp_path):
    (tmp_path / "a.yaml").write_text("\ufeffbase: small\r\nmodel: {depth: 3, kernel: 5}\r\noptim.lr: 1e-2\r\nlog:\r\n")
    (tmp_path / "b.yaml").write_text("model:\n  depth: 7\n  gate: relu\n")
    files = ["--config", tmp_path / "a.yaml", "--config", tmp_path / "b.yaml"]
    code, out, _ = command("train", "--model.gate", "gtu", *files, "--data.path", "007", "--out=1e3", "--print_config")
    printed = yaml.safe_load(out)
    assert (code, printed["optim"]["lr"], printed["out"]) == (0, 0.01, "1e3")
    assert [printed["model"][name] for name in ("gate", "depth", "kernel")] == ["gtu", 7, 5]
    assert [printed["data"][name] for name in ("path", "tokenizer")] == ["007", "word"]


def test_a_printed_config_loads_as_the_same(command, tmp_path):
    settings = {"model.blocks": BOTTLENECK, "train.max_seconds": 5, "optim.clip": None, "train.devices": 2}
    (tmp_path / "a.yaml").write_text(command("train", *flags(settings), "--print_config")[1])
    assert load_config(tmp_path / "a.yaml") == load_config(settings)
    assert outline(load_config(settings).model).receptive_field == 1 + 4 + 2


def test_a_later_budget_replaces_all_earlier_ones():
    train = load_config({"train.max_steps": 5, "train.max_seconds": 9}, {"train.max_epochs": 2}, {"seed": 1}).train
    assert (train.max_steps, train.max_epochs, train.max_seconds) == (None, 2, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model.gat glu", "Did you mean '--model.gate'"),
        ("--model.gate gluu", "Did you mean 'glu'"),
        ("--config smal", "Did you mean 'small'"),
        ("--config none.yaml", "does not exist"),
        ("--model.depth two", "model.depth"),
        ("--model.depth 0", "model.depth must be at least 1"),
        ("--model.dropout 1", "below 1"),
        ("--optim.lr .nan", "optim.lr"),
        ("--train.devices 0", "at least 1"),
        ("--train.max_steps null", "no budget"),
        ("--data.encoding utf9", "utf9"),
        ("--model.cutoffs [20,10]", "must rise"),
        ('--model.blocks [{"layers":[]}]', "no layers"),
        ('--model.blocks [{"layers":[{"kernal":3}]}]', "kernal"),
        ("--model.token_memory true --model.embedding_width 8", "Make them equal"),
        ("--model.token_memory true --model.sentence_level true", "across lines"),
        ("--model.token_memory true --model.memory_period 128", "shorter than train.window"),
        ("--config gcnn-8 --model.depth 2", "unset model.depth"),
        ("--model.weight_norm", "needs a value"),
        ("--model.kind lstm --model.gate gtu", "model.gate has no effect with model.kind lstm"),
        ("--model.kind lstm --model.kernel 3", "model.kernel has no effect"),
        ("--model.kind lstm --model.dilations [1,2]", "model.dilations has no effect"),
        ("--model.residual gated --model.residual_scale 0.5", "model.residual_scale has no effect"),
        ("--model.memory_period 8", "model.memory_period has no effect"),
        ("--config gcnn-8 --model.width 64", "model.width has no effect"),
        ("--model.kind lsmt", "Did you mean 'lstm'"),
        ("--model.depth 10000000", "at most 2000"),
        ('--model.blocks [{"repeat":2000,"layers":[{},{}]}]', "at most 2000 layers"),
        ("--train.batch_size 100000000", "at most 67,108,864 tokens"),
        ("--data.vocab_size 100000000000", "to 10,000,000"),
        ("--model.head adaptive --model.tie_embeddings true", "cannot be true"),
    ],
)
def test_bad_settings_are_refused_with_their_reason(refused, arguments, message):
    assert message in refused("train", *arguments.split(), "--print_config")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("model: {widht: 3}", "Did you mean 'model.width'"),
        ("gate: gtu", "Did you mean 'model.gate'"),
        ("model: [", "not readable YAML"),
        ("- a", "'name: value'"),
        ("base: bad.yaml", "its own base"),
    ],
)
def test_a_bad_file_is_named(refused, tmp_path, content, message):
    (tmp_path / "bad.yaml").write_text(content)
    error = refused("train", "--config", tmp_path / "bad.yaml")
    assert message in error and "bad.yaml" in error


def test_texts_in_place_of_a_path_get_a_short_message():
    with pytest.raises(UserError, match="CorpusDataModule") as error:
        load_config({"data.train": ["some text"] * 100_000})
    assert len(str(error.value)) < 200


def test_help_leads_with_the_main_flags(capsys):
    with pytest.raises(SystemExit):
        cli.run(["train", "--help"])
    out = capsys.readouterr().out
    assert re.findall(r"^  (--\S+)", out.split("Main settings:")[1].split("\n\n")[0], re.M)[:2] == [
        "--config",
        "--data.path",
    ]
    assert all(f"--{name} " in out for name in SETTINGS)
