"""The examples in the docs, run as they stand."""

import re
import shlex

import pytest
from helpers import ROOT, examples, write_corpus

from gcnn_lm.ablation.sweep_file import load_sweep
from gcnn_lm.cli.arguments import Parser
from gcnn_lm.config.layers import load_config
from gcnn_lm.model.language_model import outline

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_rescoring_and_beam_search_examples(train, tmp_path, monkeypatch, capsys):
    lines = ["we must keep the peace"] * 3 + ["the state of the union is strong", "an onion a piece"]
    train({"data.path": write_corpus(tmp_path / "text", train=lines * 20, valid=lines)}, "runs/demo")
    monkeypatch.chdir(tmp_path)
    for example in examples("using-a-model.md", "python"):
        exec(example, {})
    assert capsys.readouterr().out.splitlines() == [f"utterance-1 {lines[3]}", f"utterance-2 {lines[0]}", lines[0]]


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
        r"^ *(?:srun |python |gcnn-lm )+(train|evaluate|sweep|report|score|generate)(?:\.py)? (.*)", text, re.M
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
