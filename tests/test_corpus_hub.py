"""The Hub's two entry points are replaced; the streams are real `datasets` ones."""

import itertools
import types

import datasets
import httpx
import huggingface_hub
import pytest

from gcnn_lm.config import DataConfig
from gcnn_lm.corpus import rules
from gcnn_lm.corpus.prepare import prepare


def refusal(status):
    response = httpx.Response(status, request=httpx.Request("GET", "http://localhost/"))
    return huggingface_hub.errors.HfHubHTTPError(f"{status} from the server", response=response)


def endless():
    for number in itertools.count():
        yield {"text": f"w{number % 7} and more\n" if number % 2 else ""}


@pytest.fixture
def hub(monkeypatch):
    def load_dataset(name, subset, revision, streaming):
        hub.calls.append((name, subset, revision, streaming))
        return {split: make() for split, make in hub.splits.items()}

    valid = datasets.Dataset.from_dict({"text": ["w1 and", "", "w2"]})
    splits = {
        "train": lambda: datasets.IterableDataset.from_generator(endless),
        "validation": valid.to_iterable_dataset,
    }
    hub = types.SimpleNamespace(calls=[], splits=splits)
    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda *_, **__: types.SimpleNamespace(sha="abc123"))
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return hub


def test_an_endless_stream_is_capped_and_cached(hub):
    config = DataConfig(path="someone/stream", subset="en", tokenizer="word", max_tokens=4, keep_empty_rows=True)
    corpus = prepare(config)
    assert (corpus.split("train").tokens, corpus.split("valid").tokens) == (4, 6)
    assert prepare(config).manifest["hub_revision"] == "abc123"
    assert hub.calls == [("someone/stream", "en", "abc123", True)]


def test_endless_validation_and_test_streams_are_capped_too(hub, monkeypatch):
    monkeypatch.setitem(rules.RULES, 2, rules.RULES[2]._replace(uncapped_words=5000))
    hub.splits |= dict.fromkeys(["validation", "test"], hub.splits["train"])
    corpus = prepare(DataConfig(path="someone/endless", tokenizer="word", max_tokens=1000))
    assert [corpus.split(name).tokens for name in ("train", "valid", "test")] == [1000] * 3


@pytest.mark.parametrize(
    ("error", "code", "words"),
    [
        (refusal(429), 1, "may pass"),
        (refusal(503), 1, "may pass"),
        (httpx.ConnectTimeout("timed out"), 1, "may pass"),
        (refusal(401), 2, "HF_TOKEN"),
        (refusal(404), 2, "Check --data."),
    ],
)
@pytest.mark.parametrize("flag", ["--data.path", "--data.tokenizer"])
def test_a_fault_that_may_pass_exits_1(command, corpus, monkeypatch, error, code, words, flag):
    def fail(*_, **__):
        raise RuntimeError("wrapped by another library") from error

    monkeypatch.setattr(huggingface_hub, "dataset_info", fail)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    found, _, err = command("prepare", "--data.path", corpus, flag, "someone/busy")
    assert found == code and words in err


fetched, failing = [], set()


def sharded(shards):
    for shard in shards:
        if shard in failing:
            raise refusal(503)
        fetched.append(shard)
        yield from ({"text": f"row {shard} {row}"} for row in range(700))


def test_a_broken_download_goes_on_where_it_was(hub, command, tmp_path):
    hub.splits["train"] = lambda: datasets.IterableDataset.from_generator(sharded, gen_kwargs={"shards": [*range(6)]})
    arguments = ["prepare", "--data.path", "someone/shards", "--data.tokenizer", "byte", "--data.cache", tmp_path]
    failing.add(4)
    assert command(*arguments)[0] == 1
    failing.clear()
    fetched.clear()
    code, out, _ = command(*arguments)
    assert (code, fetched) == (0, [2, 3, 4, 5])
    corpus = prepare(DataConfig(path=out.strip()))
    lines = corpus.codec.decode(corpus.split("train").stream[1:]).splitlines()
    assert lines == [f"row {shard} {row}" for shard in range(6) for row in range(700)]
    assert not any(tmp_path.glob(".*.download"))
