"""Prepares ever larger files and trains on them, watching resident memory apart from mapped files. Linux only."""

import argparse
import re
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks import common


def watch(*arguments):
    start, peak = time.perf_counter(), 0
    process = subprocess.Popen([*common.GCNN_LM, *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        peak = max(peak, int(found[1]) if found else 0)
        time.sleep(0.02)
    assert process.returncode == 0
    return f"{time.perf_counter() - start:.1f}", f"{peak * 1024 / 1e9:.2f}"


def measure(text, gigabytes, tokenizer):
    with tempfile.TemporaryDirectory() as scratch:
        with (large := Path(scratch, "large.txt")).open("wb") as file:
            while file.tell() < gigabytes * 1e9:
                file.write(text)
        data = ["--data.path", large, "--data.tokenizer", tokenizer, "--data.cache", Path(scratch, "cache")]
        preparing = watch("prepare", *data)
        _, training_peak = watch("train", *data, "--train.max_steps", 10, "--out", Path(scratch, "run"))
        common.print_row(f"{large.stat().st_size / 1e6:,.0f}", *preparing, training_peak)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file, repeated up to each size")
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[0.03, 0.3, 3])
    parser.add_argument("--tokenizer", default="word")
    options = parser.parse_args()
    common.print_header("MB", "Preparing, seconds", "Preparing, peak GB", "Training, peak GB")
    for gigabytes in options.gigabytes:
        measure(options.text.read_bytes(), gigabytes, options.tokenizer)


if __name__ == "__main__":
    main()
