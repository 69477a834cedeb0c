"""GCNN-14 with 267,735 Zipf-distributed words: real training steps against the product rate and plain PyTorch."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from benchmarks import common
from gcnn_lm.config.layers import load_config
from gcnn_lm.model.hardware import choose_device, choose_precision, describe_hardware

VOCABULARY = 267_735


class PlainModel(nn.Module):
    """The same network as one would first write it."""

    def __init__(self, config):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width := config.input_width)
        self.convolutions, self.skips = nn.ModuleList(), nn.ModuleList()
        for (layer,) in config.stack:
            self.convolutions.append(weight_norm(nn.Conv1d(width, 2 * layer.channels, layer.kernel)))
            self.skips.append(
                nn.Identity() if width == layer.channels else weight_norm(nn.Conv1d(width, layer.channels, 1))
            )
            width = layer.channels
        self.head = nn.AdaptiveLogSoftmaxWithLoss(width, VOCABULARY, config.cutoffs)

    def forward(self, windows):
        x = F.dropout(self.embedding(windows[:, :-1]), 0.2).mT
        for convolution, skip in zip(self.convolutions, self.skips, strict=True):
            branch = F.glu(convolution(F.pad(x, (convolution.kernel_size[0] - 1, 0))), dim=1)
            x = (skip(x) + F.dropout(branch, 0.2)) * 0.5**0.5
        with torch.autocast("cpu", enabled=False):
            return self.head(x.mT.flatten(0, 1).float(), windows[:, 1:].flatten()).loss

    def flops_per_token(self, ids):
        """Of the forward and backward products; a tail counts for the share of tokens that reach it."""

        def weights(module):
            return sum(parameter.numel() for parameter in module.parameters())

        bounds = zip(self.head.cutoffs, self.head.cutoffs[1:], self.head.tail, strict=False)
        tails = sum(((ids >= start) & (ids < stop)).mean() * weights(tail) for start, stop, tail in bounds)
        return 6 * (weights(self.convolutions) + weights(self.skips) + weights(self.head.head) + tails)


def plain_speed(model, batches, precision):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.99, nesterov=True, fused=True)
    torch.set_float32_matmul_precision("high")

    def steps(batches):
        for windows in batches:
            with torch.autocast(windows.device.type, torch.bfloat16, enabled=precision == "bf16"):
                loss = model(windows)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimiser.step()
            optimiser.zero_grad()
        loss.item()  # waits for the device

    warm_up, timed = batches.chunk(2)
    steps(warm_up)
    return timed[..., 1:].numel() / common.seconds_of(lambda: steps(timed))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu only tries the script out")
    parser.add_argument("--batch_size", type=int, default=64)
    parser.add_argument("--window", type=int, default=256)
    parser.add_argument("--steps", type=int, default=60, help="the first half is not timed")
    if parser.parse_args().device == "cpu":
        parser.set_defaults(batch_size=1, window=128, steps=2)
    options = parser.parse_args()
    device, shape = choose_device(options.device), (options.steps, options.batch_size, options.window + 1)
    on_gpu, precision = device.type == "cuda", choose_precision("auto", device)
    ceiling = common.product_rate(
        device, torch.bfloat16 if precision == "bf16" else torch.float32, 8192 if on_gpu else 1024
    )
    ids = common.zipf_ids(8_000_000, VOCABULARY)

    with tempfile.TemporaryDirectory() as scratch:
        for name, words in (("train", ids), ("valid", ids[:1000]), ("words", range(VOCABULARY - 2))):
            Path(scratch, name).write_text(("\n" if name == "words" else " ").join(map(str, words)))
        common.train(
            out := Path(scratch, "run"),
            *["--config", "gcnn-14", "--data.path", scratch, "--data.vocab", Path(scratch, "words")],
            *["--train.batch_size", options.batch_size, "--train.window", options.window, "--optim.lr", 0.1],
            *["--train.max_steps", options.steps, "--log.every", options.steps // 2, "--train.devices", options.device],
        )
        speeds = {"gcnn-lm": common.steady_tokens_per_second(out, options.steps // 2)}

    model = PlainModel(load_config("gcnn-14").model).to(device)
    batches = torch.from_numpy(np.resize(ids, shape)).to(device)
    for eager in ("tf32", "bf16") if on_gpu else ("fp32",):
        speeds[f"plain PyTorch, {eager}"] = plain_speed(model, batches, eager)
    if on_gpu:
        speeds["plain PyTorch, bf16, compiled"] = plain_speed(torch.compile(model), batches, "bf16")
    print(f"{describe_hardware(device)}; its {precision} product runs at {ceiling / 1e12:.2f} TFLOP/s\n")
    common.print_header("Trainer", "Tokens/s", "Share of the product rate")
    for name, speed in speeds.items():
        common.print_row(name, f"{speed:,.0f}", f"{speed * model.flops_per_token(ids) / ceiling:.0%}")


if __name__ == "__main__":
    main()
