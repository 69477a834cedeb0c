"""The examples in the docs, run as they stand."""

import json
import re
import shlex
import sys

import pytest
from helpers import ROOT, examples, sentences, write_corpus

import gcnn_lm
from gcnn_lm.ablation.sweep_file import load_sweep
from gcnn_lm.cli.arguments import Parser
from gcnn_lm.config.layers import load_config
from gcnn_lm.model.language_model import outline

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


PEACE = ["we must keep the peace"] * 3 + ["the state of the union is strong", "an onion a piece"]
SHORT = ["--train.max_steps", 3, "--train.batch_size", 2, "--model.width", 32, "--data.vocab_size", 300]


@pytest.fixture
def shell(command, tmp_path, monkeypatch):
    """Runs a page's commands in an empty folder, with `more` added to those that train. Returns their output."""
    monkeypatch.chdir(tmp_path)

    def run(page, *more):
        printed = []
        for line in "".join(examples(page, "bash")).splitlines():
            program, name, *arguments = shlex.split(line)
            code, out, err = command(name, *arguments, *(more if name in ("train", "sweep") else ()))
            assert (program, code) == ("gcnn-lm", 0), err
            printed.append(out)
        return printed

    return run


def test_the_walkthrough(shell, tmp_path):
    write_corpus(tmp_path / "speeches", **{f"speech-{number}": sentences(20, number) for number in range(50)})
    (tmp_path / "gates.yaml").write_text(examples("walkthrough.md", "yaml")[0])
    trained, evaluated, _, swept = shell("walkthrough.md", *SHORT)
    assert "validation perplexity" in trained and "bits per byte" in evaluated and "is best on validation" in swept
    assert (tmp_path / "runs" / "gates" / "figures" / "saturation.svg").exists()


def test_the_library_page(shell, corpus, tmp_path, monkeypatch, capsys):
    (tmp_path / "demo").write_text(f"data: {{path: {corpus}, tokenizer: word}}")  # a file wins over a preset
    own_trainer, in_memory, plugins = examples("library.md", "python")
    exec(own_trainer.replace("=500", "=4").replace("=100", "=2"), {})
    assert "test_perplexity" in capsys.readouterr().out and gcnn_lm.load("my-model").record["step"] == 4
    exec(in_memory, {})
    assert capsys.readouterr().out == "300\n"
    (tmp_path / "mine.py").write_text(plugins)
    assert "mine:RunningMean" in shell("library.md", *SHORT)[2]
    del sys.modules["mine"]


def test_each_use_of_a_model(shell, train, tmp_path, capsys):
    pytest.importorskip("onnxruntime"), pytest.importorskip("lm_eval")
    train({"data.path": write_corpus(tmp_path / "text", train=PEACE * 20, valid=PEACE)}, "runs/demo")
    write_corpus(tmp_path, sentences=PEACE)
    (tmp_path / "documents.jsonl").write_text(
        json.dumps({"id": "first", "text": PEACE[0], "bad": "peace the must we keep"})
    )
    task = {
        "task": "pairs",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": "documents.jsonl", "cache_dir": "c"},
    }
    task |= {"test_split": "train", "output_type": "multiple_choice", "doc_to_text": "", "doc_to_target": 0}
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks" / "pairs.yaml").write_text(json.dumps(task | {"doc_to_choice": "{{[text, bad]}}"}))
    words, continued, documents, exported = shell("using-a-model.md")
    assert "\tpeace\t17\t22\t" in words and continued.count("logprob") == 5
    assert "\tfirst\t" in documents and "in int8" in exported
    for example in examples("using-a-model.md", "python"):
        exec(example, {})
    expected = [f"utterance-1 {PEACE[3]}", f"utterance-2 {PEACE[0]}", PEACE[0], PEACE[0], "1.0"]
    assert capsys.readouterr().out.splitlines() == expected


def test_the_yaml_examples_load(tmp_path):
    def saved(page):
        (tmp_path / "example.yaml").write_text(examples(page, "yaml")[0])
        return str(tmp_path / "example.yaml")

    assert load_config(saved("training.md")).train.max_epochs == 10
    assert outline(load_config(saved("models.md")).model).receptive_field == 1 + 4 + 3 * 8
    assert len(load_sweep(saved("sweeps.md")).arms) == 4


class Parsed(BaseException):
    pass


def test_every_documented_command_parses(command, monkeypatch):
    read = Parser.read

    def read_and_stop(parser, arguments):
        read(parser, arguments)
        raise Parsed

    monkeypatch.setattr(Parser, "read", read_and_stop)
    text = "\n".join(page.read_text() for page in PAGES)
    found = re.findall(
        r"^ *(?:srun |python |gcnn-lm )+(train|evaluate|sweep|report|score|generate|export|prepare)(?:\.py)? (.*)",
        text,
        re.M,
    )
    assert len(found) > 10
    for name, arguments in found:
        with pytest.raises(Parsed):
            pytest.fail(command(name, *shlex.split(arguments, comments=True))[2])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
