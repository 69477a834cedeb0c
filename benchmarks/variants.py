"""The training rate of each gate, head and model kind, in FLOP/s and as a share of the default's.

FLOPs are those of the plain matrix products, forward and backward, so the Winograd form can exceed the machine's rate.
"""

import argparse
import tempfile
from pathlib import Path

import gcnn_lm
from benchmarks import common
from gcnn_lm.config.layers import load_config
from gcnn_lm.corpus.prepare import prepare
from gcnn_lm.gates import GATES
from gcnn_lm.model.hardware import tune_process
from gcnn_lm.model.heads import AdaptiveSoftmax

STEPS, WARM_UP = 12, 2
VARIANTS = {
    # An ungated unit has half the outputs, so a sweep widens it. These are timed at about that width.
    **{
        f"`{name}`": {"model.gate": name, "model.inner_width": 256 if gate.gate else 464}
        for name, gate in GATES.items()
    },
    "Full softmax": {"train.softmax_samples": None},
    "Adaptive softmax": {"model.cutoffs": [2000, 6000]},
    "Dilations": {"model.dilations": [1, 2, 4]},
    "Long kernel": {"model.long_kernel": 64},
    "Weight norm": {"model.weight_norm": True},
    "Gated residual": {"model.residual": "gated"},
    "Token memory": {"model.token_memory": True},
    "Sentence level": {"model.sentence_level": True},
    "LSTM": {"model.kind": "lstm"},
    "Pooled convolution": {"model.kind": "pool"},
    "Attention": {"model.kind": "attention"},
}


def flops_per_token(config):
    corpus = prepare(config.data)
    model = gcnn_lm.LanguageModelModule(config, corpus.codec).model
    head = model.head
    if isinstance(head, AdaptiveSoftmax):  # a tail counts for the share of tokens that reach it
        shares = corpus.counts[head.rank.argsort()] / corpus.counts.sum()
        weights = head.first.weight.numel() + sum(
            shares[start:stop].sum() * (narrow.weight.numel() + tail.weight.numel())
            for (start, stop), narrow, tail in zip(head.clusters, head.narrow, head.tails, strict=True)
        )
    else:
        weights = head.weight[: config.train.softmax_samples].numel()
    return 6 * (model.sizes()["stack_parameters"] + weights)


def flop_rate(*layers):
    with tempfile.TemporaryDirectory() as out:
        steps = {"train.max_steps": STEPS, "log.every": WARM_UP, "optim.warmup_steps": STEPS, "out": out}
        gcnn_lm.train(config := load_config(*layers, steps))
        return common.steady_tokens_per_second(out, WARM_UP) * flops_per_token(config)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ptb", type=Path, required=True, help="a folder with train.txt, valid.txt and test.txt")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    tune_process()
    with tempfile.TemporaryDirectory() as scratch:
        (valid := Path(scratch, "valid.txt")).write_text("the end of each run is not timed\n")
        data = {"data.path": options.ptb, "data.valid": valid, "data.tokenizer": "word"}
        rounds = [[flop_rate(data, variant) / 1e9 for variant in VARIANTS.values()] for _ in range(options.rounds)]
    common.print_header("Variant", "GFLOP/s", "Share of the default's")
    for index, name in enumerate(VARIANTS):
        shares = [rates[index] / rates[0] for rates in rounds]
        common.print_row(name, common.spread([rates[index] for rates in rounds]), common.spread(shares, ".0%"))


if __name__ == "__main__":
    main()
