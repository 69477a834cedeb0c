import json
import math
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import KINDS, finish, random_model, sentences, start, write_corpus
from torch.testing import assert_close

import gcnn_lm
from gcnn_lm.config import DataConfig
from gcnn_lm.corpus.prepare import prepare
from gcnn_lm.inference.sampling import Sampling
from gcnn_lm.inference.scoring import Line, LineScorer
from gcnn_lm.runs.weights import save_model

LINES = ["w1 w2 w3 w1 w2 w4 w1 w9 w1 w3 w2", "", "w5", "w1 w2 zzz", "w5"]


@pytest.fixture(params=KINDS)
def model(request, tmp_path):
    """Every kind of model with random weights, through its files."""
    text = write_corpus(tmp_path / "text", train=[" ".join(f"w{n}" for n in range(21))] * 2, valid=["w1"])
    network = random_model(**KINDS[request.param]).float()
    save_model(tmp_path, network, prepare(DataConfig(path=str(text), tokenizer="word")).codec, {})
    loaded, tokens = gcnn_lm.load(tmp_path, device="cpu"), torch.arange(9)[None]
    assert_close(*(m.head.log_probs(m(tokens)[0][0]) for m in (loaded.model, network)))
    return loaded


def stepwise(model, ids):
    values, state = [], None
    for previous, token in zip([model.end_id, *ids], ids, strict=False):
        log_probs, state = model.step([previous], state)
        values.append(log_probs[0, token].item())
    return values


def test_scores_equal_single_steps_in_any_batch_and_context(model):
    for context in ("", "w7 w1\nw2"):
        before = model.encode(context + "\n") if context else []
        for line, score in zip(LINES, model.score(LINES, context=context), strict=True):
            assert score.token_ids == model.encode(line + "\n")
            assert score.token_logprobs == pytest.approx(
                stepwise(model, before + score.token_ids)[len(before) :], abs=1e-4
            )
            assert score.logprob == pytest.approx(sum(score.token_logprobs))
            assert score.logprob == pytest.approx(model.score([line], context=context)[0].logprob, abs=1e-4)


def test_a_long_context_makes_the_batches_of_short_lines_smaller():
    model, rows = random_model(long_kernel=1024), []
    _, context = model(torch.ones(1, 2000, dtype=torch.int64))
    model.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    assert len(LineScorer(model, context).log_probs([Line([3])] * 200)) == sum(rows) == 200
    assert max(rows) * 1023 < 100_000  # vectors that are copied at once


def test_a_state_can_be_forked_and_reordered(model):
    state, beams = None, torch.tensor([[0, 3, 4, 3, 5], [0, 6, 0, 7, 6]])
    for column in beams.T:
        _, state = model.step(column, state)
    log_probs, _ = model.step([3, 6, 3], state.select(torch.tensor([1, 1, 0])))
    expected = [stepwise(model, [*beams[row, 1:].tolist(), token, 9])[-1] for row, token in ((1, 3), (1, 6), (0, 3))]
    assert log_probs[:, 9].tolist() == pytest.approx(expected, abs=1e-4)


def test_greedy_generation_follows_the_full_pass(model):
    ids = [model.end_id, *model.encode("w1 w2")]
    for _ in range(12):
        ids.append(int(model.model.head.log_probs(model.model(torch.tensor([ids]))[0][0])[-1].argmax()))
    assert "w1 w2" + model.generate("w1 w2", max_tokens=12, temperature=0) == model.decode(ids[1:])


def test_a_line_of_any_length(run):
    model, line = gcnn_lm.load(run), " ".join(sentences(1000))
    short, long = model.score(["the s1", line])
    assert (short.tokens, long.tokens) == (3, len(line.split()) + 1)
    assert long.perplexity == pytest.approx(model.perplexity(line))


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [0.15, 0.5, 0.05, 0.3]),
        ({"temperature": 0.5}, [0.15**2, 0.25, 0.05**2, 0.09]),
        ({"temperature": 1e-9}, [0, 1, 0, 0]),
        ({"top_k": 3}, [0.15, 0.5, 0, 0.3]),
        ({"top_p": 0.7}, [0, 0.5, 0, 0.3]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
    ],
)
def test_sampling_draws_from_the_stated_distribution(options, weights):
    random, sampling = np.random.default_rng(0), Sampling(**options)
    counts = Counter(sampling.draw(np.log([0.15, 0.5, 0.05, 0.3]), random) for _ in range(4000))
    assert [counts[token] / 4000 for token in range(4)] == pytest.approx(np.array(weights) / sum(weights), abs=0.025)
    assert all(weights[token] for token in counts)


def test_generate_is_seeded(command, run):
    def generate(*options):
        return command("generate", run, "--prompt", "the s3", "--max_tokens", 40, *options)[1]

    assert generate("--top_k", 1).startswith("the s3 v3 ")
    assert generate("--seed", 1, "--samples", 2).split("---\n") == [generate("--seed", 1), generate("--seed", 2)]
    assert generate("--seed", 1) != generate("--seed", 2)


def test_characters_are_streamed_whole(train, tmp_path):
    line = "नमस्ते 你好 🙂"
    changes = {"data.path": write_corpus(tmp_path / "text", train=[line] * 40, valid=[line]), "data.tokenizer": "byte"}
    model = gcnn_lm.load(train(changes | {"train.max_steps": 120}))
    assert list(model.stream("न", temperature=0, max_tokens=len(line.encode()) - 2)) == [*line[1:], "\n"]


def scored(command, run, tmp_path, content, *options):
    (tmp_path / "lines").write_bytes(content.encode())
    code, out, err = command("score", run, *options, tmp_path / "lines")
    assert code == 0
    return [json.loads(line) for line in out.splitlines()], err


def test_score_prints_an_object_for_each_line(command, run, tmp_path):
    rows, _ = scored(command, run, tmp_path, "\ufeffthe s1 v1 o2\r\n\r\nthe zz\rzz", "--per_token")
    assert [(row["tokens"], row["unknown"]) for row in rows] == [(5, 0), (1, 0), (4, 2)]
    assert rows[0]["pieces"] == ["the", "s1", "v1", "o2", "\n"]
    assert rows[0]["perplexity"] == pytest.approx(math.exp(-sum(rows[0]["token_logprobs"]) / 5))
    options = ["--ids", "--no_end_token", "--unknown_penalty", 3]
    others, _ = scored(command, run, tmp_path, "007 the s1 v1 o2\nb\nc\tthe zz zz\n\n", *options)
    assert [row["id"] for row in others] == ["007", "b", "c", ""]
    assert others[1] == {"id": "b", "logprob": 0, "tokens": 0, "unknown": 0, "perplexity": None}
    assert others[2]["logprob"] == pytest.approx(sum(rows[2]["token_logprobs"][:-1]) - 6, abs=1e-4)


def test_crlf_lines_score_alike_where_a_cr_would_be_a_token(command, train, tmp_path):
    run = train({"data.tokenizer": "byte"})
    assert scored(command, run, tmp_path, "a b\r\n\r\n") == scored(command, run, tmp_path, "a b\n\n")


def test_score_warns_once_about_unknown_words(command, run, tmp_path):
    text = "\n".join(sentences(200))
    assert scored(command, run, tmp_path, text.upper())[1].count("unknown") == 1
    assert scored(command, run, tmp_path, text)[1] == ""


def test_a_short_text_of_unknown_words_draws_a_notice(command, run, tmp_path):
    assert "100% of the words in the text are unknown" in scored(command, run, tmp_path, "THE S1")[1]
    assert "a line of the text" in scored(command, run, tmp_path, "\n".join([*sentences(50), "THE S1", ""]))[1]
    assert "the context are unknown" in scored(command, run, tmp_path, "the", "--context", "THE S1")[1]
    assert "the prompt are unknown" in command("generate", run, "--prompt", "THE S1")[2]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("docs.jsonl", '{"id": "a", "text": "the s1"}\n{"id": "b", "text": ""}\n{"id": "c", "text": "v2"}\n'),
        ("docs.csv", "id,text\na,the s1\nb,\nc,v2\n"),
        ("wrapped.txt", "<s> the s1 </s>\n<s> </s>\n<s> v2 </s>\n"),
    ],
)
def test_score_reads_the_text_and_not_its_wrapping(command, run, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    found = [json.loads(line) for line in command("score", run, tmp_path / name)[1].splitlines()]
    assert found == scored(command, run, tmp_path, "the s1\n\nv2\n")[0]


def test_lines_have_a_perplexity_and_other_lists_are_refused(run):
    model = gcnn_lm.load(run)
    assert model.perplexity(["the s1", "<s> v1 </s>\n"]) == model.perplexity("the s1\nv1")
    assert model.score("s1", context=["the"])[0].logprob == pytest.approx(model.score("s1", context="the")[0].logprob)
    for call in (lambda: model.score("a", context=["b", "c"]), lambda: model.generate(["a"]), lambda: model.score([1])):
        with pytest.raises(gcnn_lm.UserError, match="must be one string"):
            call()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_behind_standard_output_is_named(run, corpus):
    with Path("/dev/full").open("w") as full:
        code, _, err = finish(start("score", run, corpus / "valid.txt", stdout=full))
    assert (code, err) == (2, "gcnn-lm score: cannot write to standard output: No space left on device.\n")


def test_score_answers_line_by_line_and_ends_quietly(run):
    job = start("score", run, stdin=subprocess.PIPE)
    for line in ("the s1", "the"):
        print(line, file=job.stdin, flush=True)
        assert json.loads(job.stdout.readline())["tokens"] == len(line.split()) + 1
    job.stdout.close()
    print("the", file=job.stdin, flush=True)
    assert (job.wait(60), job.stderr.read()) == (0, "")


def test_a_moved_run_works_without_its_corpus_lightning_or_datasets(train, tmp_path):
    text = write_corpus(tmp_path / "text", book=sentences(99))
    run = train({"data.path": text, "data.cache": tmp_path / "cache", "data.tokenizer": "bpe"})
    expected = gcnn_lm.load(run).score("the s1")[0].logprob
    shutil.move(run, tmp_path / "moved")
    for folder in (text, tmp_path / "cache"):
        shutil.rmtree(folder)
    script = (
        "import sys, gcnn_lm; print(gcnn_lm.load(sys.argv[1]).score('the s1')[0].logprob);"
        "assert not {'pytorch_lightning', 'datasets', 'wandb'} & set(sys.modules)"
    )
    code, out, err = finish(start("-c", script, tmp_path / "moved", command=[sys.executable]))
    assert code == 0 and float(out) == pytest.approx(expected), err


def test_help_imports_nothing_heavy():
    for arguments in (["--help"], ["train", "--help"], ["sweep", "--help"], ["score", "--help"]):
        code, out, err = finish(start(*arguments, command=[sys.executable, "-X", "importtime", "-m", "gcnn_lm"]))
        assert code == 0 and "usage" in out and "torch" not in err


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("damage", ["missing", "damaged"])
def test_a_broken_model_is_named(refused, run, tmp_path, name, damage):
    path = shutil.copytree(run / "model", tmp_path / "model") / name
    path.unlink() if damage == "missing" else path.write_bytes(path.read_bytes()[:-40])
    assert f"{path} is {damage}" in refused("generate", tmp_path)


def test_other_mistakes(refused, run, tmp_path):
    assert "holds no model" in refused("generate", tmp_path)
    assert "cannot read" in refused("score", run, tmp_path / "none.txt")
    (tmp_path / "latin.txt").write_bytes(b"caf\xe9\n")
    assert "--encoding" in refused("score", run, tmp_path / "latin.txt")
    (tmp_path / "wide.txt").write_bytes("the s1\n".encode("utf-16-le"))
    assert "--encoding utf-16-le" in refused("score", run, tmp_path / "wide.txt")
    (tmp_path / "long.jsonl").write_text('{"text": "two\\nlines"}')
    assert "not one line" in refused("score", run, tmp_path / "long.jsonl")
    for option, value in (("temperature", -1), ("top_p", 0), ("top_p", 1.5), ("top_k", 0), ("samples", 0)):
        assert option in refused("generate", run, f"--{option}={value}")
    path = shutil.copytree(run / "model", tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    assert "Upgrade" in refused("generate", tmp_path)
