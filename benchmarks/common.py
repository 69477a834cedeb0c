"""Running and timing commands, and printing what was measured."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

GCNN_LM = [sys.executable, "-m", "gcnn_lm"]


class Finished(NamedTuple):
    output: str
    seconds: float
    peak_gb: float


def run(*command, **environment):
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(
            [str(part) for part in command], stdout=log, stderr=log, env=os.environ | environment
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        log.seek(0)
        if status:
            sys.exit(f"{command} failed:\n{log.read()[-3000:]}")
        return Finished(log.read(), seconds, usage.ru_maxrss * 1024 / 1e9)


def train(out, *arguments):
    return run(*GCNN_LM, "train", *arguments, "--out", out)


def summary(out):
    return json.loads((Path(out) / "summary.json").read_text())


def evaluate(out, *arguments):
    printed = run(*GCNN_LM, "evaluate", out, "--json", *arguments).output.splitlines()
    return next(json.loads(line) for line in printed if line.startswith("{"))  # the rest are notices


def metrics(out):
    return [json.loads(line) for line in (Path(out) / "metrics.jsonl").read_text().splitlines()]


@contextmanager
def watching_gpu(out, device):
    """Gives a list that, afterwards, holds the share of time in which a kernel ran. On a CPU it stays empty."""
    done, shares, result = threading.Event(), [], []

    def watch():  # the first logged line ends start-up and compilation
        while not done.wait(0.2):
            if (path := out / "metrics.jsonl").exists() and path.stat().st_size:
                query = run("nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits")
                shares.append(float(query.output) / 100)

    if device == "cuda":
        threading.Thread(target=watch, daemon=True).start()
    yield result
    done.set()
    result += [statistics.mean(shares)] if shares else []


def steady_tokens_per_second(out, after_step):
    """Of a finished run, leaving out the first steps, in which buffers are allocated and kernels compiled."""
    rows = metrics(out)
    first = next(row for row in rows if row["step"] >= after_step)
    return (rows[-1]["tokens"] - first["tokens"]) / (rows[-1]["seconds"] - first["seconds"])


def seconds_of(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def product_rate(device, dtype, size):
    """The best FLOP/s of a square matrix product: the ceiling."""
    import torch

    a = torch.randn(size, size, device=device, dtype=dtype)
    repeats = 20 if a.is_cuda else 1

    def multiply():
        for _ in range(repeats):
            product = a @ a
        product[0, 0].item()  # waits for the device

    return repeats * 2 * size**3 / min(seconds_of(multiply) for _ in range(6))


def zipf_ids(count, vocabulary):
    shares = 1 / np.arange(1, vocabulary + 1)
    return np.random.default_rng(0).choice(vocabulary, count, p=shares / shares.sum())


def spread(values, style=",.0f"):
    """The median, and the range where there is more than one value."""
    extent = f" ({min(values):{style}} to {max(values):{style}})" if len(values) > 1 else ""
    return f"{statistics.median(values):{style}}{extent}"


def print_header(*titles):
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
