"""The `gcnn-lm` command: arguments and printing only. Each command imports its heavy libraries after parsing."""

import argparse
import errno
import importlib
import os
import signal
import subprocess
import sys
from typing import NoReturn

from gcnn_lm.errors import GcnnError, Stopped, UserError, out_of_memory
from gcnn_lm.processes import on_stop_signal, raise_stopped, show_notices

COMMANDS = {
    "prepare": "tokenize a corpus ahead of training",
    "train": "train a model, or continue its run",
    "evaluate": "print the perplexity and gradient diagnostics of runs",
    "sweep": "compare gates, or any settings, fairly",
    "report": "report on a sweep, or on any runs",
    "score": "print the log-probability of each line, word or document",
    "generate": "sample text from a model",
    "export": "write a model as ONNX, which runs without torch",
}
OUT_OF_MEMORY = "Beside a full GPU, use --device cpu; in evaluate, lower --chunk; in a sweep, use fewer --workers."


def main(arguments: list[str] | None = None) -> NoReturn:
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    sys.exit(run(sys.argv[1:] if arguments is None else arguments))


def run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "gcnn-lm", description="Train, compare and use gated convolutional language models."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose in COMMANDS.items():
        commands.add_parser(name, help=purpose)
    command = parser.parse_args(arguments[:1]).command
    show_notices()
    try:
        with on_stop_signal(raise_stopped), out_of_memory(OUT_OF_MEMORY):
            importlib.import_module(f"gcnn_lm.cli.{command}").run(arguments[1:])
            sys.stdout.flush()
    except GcnnError as error:
        print(f"gcnn-lm {command}: {error}", file=sys.stderr)
        if isinstance(error, Stopped) and signal.Signals(error.signal_number).name == "SIGUSR1":
            _requeue()
        return error.exit_code
    except OSError as error:  # every file that we open names itself in a UserError, so this is standard output
        if error.filename or error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # keeps Python's last flush from complaining
        if error.errno != errno.EPIPE:  # that is a reader who has had enough
            print(f"gcnn-lm {command}: cannot write to standard output: {error.strerror}.", file=sys.stderr)
            return UserError.exit_code
    return 0


def _requeue() -> None:
    env = os.environ
    if "SLURM_JOB_ID" in env and env.get("RANK", env.get("SLURM_PROCID", "0")) == "0":
        array = env.get("SLURM_ARRAY_JOB_ID")  # one task's job id is that of the whole array
        job = f"{array}_{env['SLURM_ARRAY_TASK_ID']}" if array else env["SLURM_JOB_ID"]
        try:
            subprocess.run(["scontrol", "requeue", job], check=False)
        except FileNotFoundError:
            print("gcnn-lm: scontrol is not on the path, so the job was not requeued", file=sys.stderr)
