"""Prepares a large file and trains on it, watching the resident memory that is not mapped files. Linux only."""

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
    common.print_row(arguments[0], f"{time.perf_counter() - start:.0f}", f"{peak * 1024 / 1e9:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file, repeated up to the size")
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--tokenizer", default="bpe")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        text, large = options.text.read_bytes(), Path(scratch, "large.txt")
        with large.open("wb") as file:
            while file.tell() < options.gigabytes * 1e9:
                file.write(text)
        data = ["--data.path", large, "--data.tokenizer", options.tokenizer, "--data.cache", Path(scratch, "cache")]
        common.print_header("Command", "Seconds", "Peak GB")
        watch("prepare", *data)
        watch("train", *data, "--train.max_steps", 50, "--out", Path(scratch, "run"))


if __name__ == "__main__":
    main()
