"""Runs this trainer and fairseq's fconv_lm in turn, on the CPU, with the same layer shapes and batch."""

import argparse
import json
import re
import tempfile
from pathlib import Path

import torch

import gcnn_lm
from benchmarks import common
from benchmarks.common import GCNN_LM, run, seconds_of, spread
from gcnn_lm.model.hardware import choose_precision, describe_hardware, tune_process

CPU = torch.device("cpu")
SMALL = (
    "--arch fconv_lm --decoder-embed-dim 256 --decoder-layers [(256,4)]*4 --tokens-per-sample 256 --max-tokens 2048 "
    "--dropout 0.1 --optimizer adam --adam-betas (0.9,0.99) --lr 0.003 --clip-norm 1 --weight-decay 0.1"
)
GCNN_14 = (
    "--arch fconv_lm_dauphin_wikitext103 --adaptive-softmax-cutoff 10000,20000 --criterion adaptive_loss "
    "--tokens-per-sample 128 --max-tokens 1024 --dropout 0.2 --optimizer nag --lr 1 --clip-norm 0.1 "
    "--weight-decay 5e-6 --no-save --ddp-backend legacy_ddp"
)
# The best of three tries on Penn Treebank. The schedule spans six epochs, and validation is best after the fifth.
TO_ITS_BEST = "--lr-scheduler polynomial_decay --warmup-updates 50 --total-num-update 2724 --max-epoch 5 --no-save"
COMMON = "--task language_modeling --cpu --num-workers 0 --log-format json"
GENERATED_TOKENS = 200


class Contest:
    """Each method gives one round of (work, ours, fairseq's); more is better where the unit is tokens/s."""

    def __init__(self, options, scratch):
        self.options, self.scratch = options, scratch

    def fairseq(self, program, *arguments):
        return run(self.options.fairseq / "bin" / program, *arguments, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1")

    def fresh_folder(self):
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def binarise(self, corpus, out):
        splits = [part for name in ("train", "valid", "test") for part in (f"--{name}pref", corpus / f"{name}.txt")]
        return self.fairseq("fairseq-preprocess", "--only-source", *splits, "--destdir", out, "--workers", 2)

    def binarised(self, corpus):
        if not (out := self.scratch / f"binarised-{corpus.name}").exists():
            self.binarise(corpus, out)
        return out

    def train_both(self, corpus, preset, peer_flags, steps, warm_up):
        ours, theirs = self.fresh_folder(), self.fresh_folder()
        budget = ["--train.max_steps", steps, "--log.every", warm_up, "--train.devices", "cpu"]
        our_job = common.train(ours, "--config", preset, "--data.path", corpus, *budget)
        peer_job = self.fairseq(
            "fairseq-train",
            self.binarised(corpus),
            *f"{COMMON} --disable-validation {peer_flags}".split(),
            *["--max-update", steps, "--log-interval", warm_up, "--save-dir", theirs],
        )
        rows = [json.loads(row) for row in re.findall(r"train_inner \| (\{.*\})", peer_job.output)][1:]
        peer_speed = len(rows) / sum(1 / float(row["wps"]) for row in rows)
        speeds = common.steady_tokens_per_second(ours, warm_up), peer_speed
        return speeds, (our_job.peak_gb, peer_job.peak_gb), ours, theirs / "checkpoint_last.pt"

    def small(self):
        ptb = self.options.ptb
        speeds, _, ours, theirs = self.train_both(ptb, "small", SMALL, steps=30, warm_up=5)
        yield "Training `small`, tokens/s", *speeds

        peer_flags = ["--cpu", "--max-tokens", 2048, "--tokens-per-sample", 256, "--context-window", 12]
        report = self.fairseq("fairseq-eval-lm", self.binarised(ptb), "--path", theirs, *peer_flags).output
        peer_speed = float(re.search(r"\(([\d.]+) tokens/s\)", report)[1])
        text = (ptb / "test.txt").read_text()
        for precision in dict.fromkeys(["fp32", choose_precision("auto", CPU)]):
            model = gcnn_lm.load(ours, device="cpu", precision=precision)
            speed = len(model.encode(text)) / seconds_of(lambda model=model: model.perplexity(text))
            yield f"Evaluating `small` in {precision}, tokens/s", speed, peer_speed

        model, script = gcnn_lm.load(ours, device="cpu"), Path(__file__).with_name("fairseq_generation.py")
        seconds = [seconds_of(lambda: model.generate(max_tokens=GENERATED_TOKENS)) for _ in range(2)][-1]
        peer_speed = float(
            self.fairseq("python", script, theirs, self.binarised(ptb), GENERATED_TOKENS).output.split()[-1]
        )
        yield "Generating with `small`, tokens/s", GENERATED_TOKENS / seconds, peer_speed

    def gcnn14(self):
        # Our run ends by validating, and the peer's does not. A short split spares minutes and is not timed.
        corpus = self.scratch / "wikitext2"
        corpus.mkdir(exist_ok=True)
        for name in ("train", "valid", "test"):
            lines = (self.options.wikitext2 / f"{name}.txt").read_bytes().splitlines(keepends=True)
            (corpus / f"{name}.txt").write_bytes(b"".join(lines if name == "train" else lines[:40]))
        speeds, memory, _, _ = self.train_both(corpus, "gcnn-14", GCNN_14, steps=6, warm_up=2)
        yield "Training `gcnn-14` on WikiText-2, tokens/s", *speeds
        yield "The same, peak memory, GB", *memory

    def race(self):
        """Our seconds include preparing the corpus; the peer's do not."""
        out, ptb = self.fresh_folder(), self.options.ptb
        cold = ["--data.path", ptb, "--data.cache", self.fresh_folder(), "--train.devices", "cpu"]
        ours = common.train(out, "--config", "ptb-quick", *cold)
        theirs = self.fairseq("fairseq-train", self.binarised(ptb), *f"{COMMON} {SMALL} {TO_ITS_BEST}".split())
        epochs = [json.loads(row) for row in re.findall(r"valid \| (\{.*\})", theirs.output)]
        yield "`ptb-quick` and fairseq's best run, whole process, seconds", ours.seconds, theirs.seconds
        best = min(float(epoch["valid_ppl"]) for epoch in epochs)
        yield "The same, validation perplexity", common.summary(out)["valid_perplexity"], best

    def prepare(self):
        corpus = self.fresh_folder()
        for name, copies in (("train", 3), ("valid", 1), ("test", 1)):
            (corpus / f"{name}.txt").write_bytes((self.options.wikitext2 / f"{name}.txt").read_bytes() * copies)
        settings = ["--data.path", corpus, "--data.tokenizer", "word", "--data.cache", self.fresh_folder()]
        megabytes = sum(path.stat().st_size for path in corpus.iterdir()) / 1e6
        ours, theirs = run(*GCNN_LM, "prepare", *settings), self.binarise(corpus, self.fresh_folder())
        yield f"Preparing {megabytes:.0f} MB of words, whole process, seconds", ours.seconds, theirs.seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fairseq", type=Path, required=True, help="the environment that holds bin/fairseq-train")
    parser.add_argument("--ptb", type=Path, required=True, help="a folder with train.txt, valid.txt and test.txt")
    parser.add_argument("--wikitext2", type=Path, help="likewise; needed for gcnn14 and prepare")
    parser.add_argument("--only", nargs="+", choices=["small", "gcnn14", "race", "prepare"])
    parser.add_argument("--rounds", type=int, default=3, help="of everything but the race")
    options = parser.parse_args()
    tune_process()
    precision = choose_precision("auto", CPU)
    ceiling = common.product_rate(CPU, torch.bfloat16 if precision == "bf16" else torch.float32, 2048)
    print(f"{describe_hardware(CPU)}; training in {precision}, whose product runs at {ceiling / 1e9:.0f} GFLOP/s\n")
    common.print_header("Work", "gcnn-lm", "fairseq", "Advantage")
    with tempfile.TemporaryDirectory() as scratch:
        contest = Contest(options, Path(scratch))
        for name in options.only or ["small", *["gcnn14", "prepare"] * bool(options.wikitext2), "race"]:
            count = 1 if name == "race" else options.rounds  # a race takes half an hour
            for rounds in zip(*(list(getattr(contest, name)()) for _ in range(count)), strict=True):
                (work, *_), ours, theirs = zip(*rounds, strict=True)
                is_cost = not work.endswith("tokens/s")
                ratios = [b / a if is_cost else a / b for a, b in zip(ours, theirs, strict=True)]
                style = ".2f" if is_cost else ",.0f"
                common.print_row(work, spread(ours, style), spread(theirs, style), spread(ratios, ".2f"))


if __name__ == "__main__":
    main()
