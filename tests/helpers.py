"""What several test files share: a learnable corpus, tiny models, and ways to run the commands."""

import json
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

from gcnn_lm.config import ModelConfig
from gcnn_lm.gates import GATES
from gcnn_lm.model.language_model import LanguageModel

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "gcnn_lm"]
VOCABULARY = 23

TINY = {
    "data.tokenizer": "word",
    "model.width": 16,
    "model.depth": 2,
    "train.batch_size": 8,
    "train.window": 16,
    "train.max_steps": 30,
    "train.devices": "cpu",
    "train.precision": "fp32",
    "train.threads": 1,
    "optim.lr": 0.01,
    "optim.warmup_steps": 3,
    "log.every": 5,
}

BOTTLENECK = [
    {
        "layers": [
            {"kernel": 1, "channels": 4},
            {"kernel": 3, "channels": 4, "dilation": 2},
            {"kernel": 1, "channels": 10},
        ]
    },
    {"layers": [{"kernel": 2, "channels": 6}], "repeat": 2},
]
EXPLICIT = {"blocks": BOTTLENECK, "depth": ModelConfig.depth}
SHAPES = {
    "plain": {},
    "kernel-1": {"kernel": 1},
    "dilated": {"kernel": 3, "dilations": [1, 3]},
    "bottleneck": EXPLICIT,
    "paper": EXPLICIT | {"projection": False, "norm": "none", "weight_norm": True, "residual_scale": 0.7},
}
KINDS = {
    **SHAPES,
    **{gate: {"gate": gate} for gate in GATES if gate != "glu"},
    "gated-residual": {"residual": "gated"},
    "no-residual": {"residual": "none"},
    "token-memory": {"token_memory": True, "memory_period": 3},
    "sentences": {"sentence_level": True, "dilations": [1, 2]},
    "long": {"long_kernel": 11},
    "long-sentences": {"long_kernel": 11, "sentence_level": True},
    "long-resized": {"long_kernel": 2, "embedding_width": 6, "tie_embeddings": False},
    "long-tied": {"long_kernel": 11, "embedding_width": 6, "tie_embeddings": False, "tie_long_kernel": True},
    "long-memory": {"long_kernel": 11, "token_memory": True, "memory_period": 3},
    "adaptive": {"cutoffs": [5, 12]},
    "lstm": {"kind": "lstm", "inner_width": 6},
    "lstm-memory": {"kind": "lstm", "token_memory": True, "memory_period": 4},
    "lstm-sentences": {"kind": "lstm", "sentence_level": True},
    "ngrams": {"ngrams": [50, 31]},
    "ngram-sentences": {"ngrams": [50, 31], "sentence_level": True},
    "feed-forward": {"feed_forward": 1.5},
    "pool": {"kind": "pool", "inner_width": 67, "feed_forward": 2, "gate": "swiglu"},
    "pool-ungated": {"kind": "pool", "gate": "tanh", "kernel": 1},
    "pool-memory": {"kind": "pool", "token_memory": True, "memory_period": 4},
    "pool-sentences": {"kind": "pool", "sentence_level": True},
    "attention": {"kind": "attention", "inner_width": 67, "feed_forward": 2},
    "attention-sentences": {"kind": "attention", "sentence_level": True},
}


def randomise(model, seed=0):
    """With its zero projections a fresh model is the identity, and would pass any structural test."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data.normal_(std=parameter.shape[-1] ** -0.5, generator=generator)
    return model


def random_model(window=8, **settings):
    model = LanguageModel(ModelConfig(**{"width": 8, "depth": 2} | settings), VOCABULARY, end_id=0, window=window)
    model.head.start_from_unigrams(random_tokens(VOCABULARY, seed=9))
    return randomise(model).double().eval()


def random_tokens(*shape, seed=0, vocabulary=VOCABULARY):
    return torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(seed))


def sentences(count, seed=0):
    """Each verb follows from its subject, so a model that uses context beats the unigram."""
    rng = random.Random(seed)
    subjects = [rng.randrange(8) for _ in range(count)]
    return [f"the s{s} v{s} {'very ' * rng.randrange(3)}o{rng.randrange(12)}" for s in subjects]


def write_corpus(folder, **splits):
    folder.mkdir(parents=True, exist_ok=True)
    for name, lines in splits.items():
        (folder / f"{name}.txt").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return folder


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def flags(settings):
    return [f"--{name}={json.dumps(v) if isinstance(v, list | bool | None) else v}" for name, v in settings.items()]


def start(*arguments, command=COMMAND, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*command, *map(str, arguments)], **pipes | options)


def finish(process, timeout=180):
    """The exit code, standard output and standard error."""
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return process.returncode, out, err


def wait_until(condition, process, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.0005)


def metrics(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def logged_steps(run):
    path = Path(run) / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def summary(run):
    return json.loads((Path(run) / "summary.json").read_text())


def last_weights(run):
    weights = torch.load(Path(run) / "checkpoints" / "last.ckpt", weights_only=True)["state_dict"]
    return {name.removeprefix("model."): weight for name, weight in weights.items()}


def best_weights(run):
    return load_file(Path(run) / "model" / "model.safetensors")


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)
