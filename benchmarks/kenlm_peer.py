"""KenLM's 5-gram on the tokens of a prepared corpus."""

import re
import subprocess

import numpy as np

from benchmarks import common


def measure(programs, corpus, scratch):
    """`programs` is the folder of lmplz, build_binary and query."""
    for name in ("train", "valid", "test"):
        stream = np.asarray(corpus.split(name).stream)
        lines = np.split(stream, np.flatnonzero(stream == corpus.codec.end_id))[1:-1]
        (scratch / name).write_text("".join(" ".join(map(str, line[1:].tolist())) + "\n" for line in lines))
    arpa, binary = scratch / "model.arpa", scratch / "model.bin"
    options = ["-o", 5, "--discount_fallback", "-S", "40%", "-T", scratch, "--text", scratch / "train", "--arpa", arpa]
    seconds = (
        common.run(programs / "lmplz", *options).seconds + common.run(programs / "build_binary", arpa, binary).seconds
    )

    def perplexity(name):
        with (scratch / name).open() as text:
            printed = subprocess.run(
                [programs / "query", "-v", "summary", binary], stdin=text, capture_output=True, check=True
            )
        return float(re.search(rb"Perplexity including OOVs:\s+(\S+)", printed.stdout)[1])

    found = {"seconds": seconds, "valid": perplexity("valid"), "test": perplexity("test")}
    speed = corpus.split("train").tokens / common.seconds_of(lambda: perplexity("train"))
    return found | {"megabytes": binary.stat().st_size / 1e6, "tokens_per_second": speed}
