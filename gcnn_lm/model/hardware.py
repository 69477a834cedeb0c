"""Chooses the device, the precision and the threads."""

import ctypes
import functools
import logging
import os
import platform
import shutil
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gcnn_lm.errors import UserError
from gcnn_lm.processes import usable_threads

log = logging.getLogger(__name__)

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
CUDA_12_INSTALL = "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu126"


def choose_device(wanted: str | int, index: int = 0, training: bool = False) -> torch.device:
    """Beside a GPU that torch cannot use, training is refused, and anything else goes on on the CPU."""
    if wanted == "cpu":
        return torch.device("cpu")
    if wanted == "mps" or (wanted == "auto" and torch.backends.mps.is_available()):
        if not (problem := _fault_of("mps")):
            return torch.device("mps", 0)
        if wanted == "mps":
            raise UserError(f"mps was asked for, but torch cannot use it: {problem}. Ask for cpu.")
    if torch.cuda.is_available() and index >= torch.cuda.device_count():
        raise UserError(f"{index + 1} GPUs are needed, but {torch.cuda.device_count()} found. Ask for fewer ranks.")
    if not torch.cuda.is_available() and not _has_nvidia_gpu():
        if wanted == "cuda":
            raise UserError("cuda was asked for, but torch finds no GPU. In Docker, add --gpus all; or ask for cpu.")
        return torch.device("cpu")
    if not (problem := _fault_of(f"cuda:{index}")):
        return torch.device("cuda", index)
    message = (
        f"there is a GPU, but torch {torch.__version__} cannot use it: {problem}. "
        f"For an older driver or card, or in place of a CPU build, install the CUDA 12 build: {CUDA_12_INSTALL}"
    )
    if training or wanted == "cuda":
        raise UserError(f"{message} ; or pass {'--train.devices' if training else '--device'} cpu.")
    log.warning("running on the CPU: %s", message)
    return torch.device("cpu")


def _has_nvidia_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):  # hidden by the user, or by SLURM
        return False
    if program := shutil.which("nvidia-smi"):
        return subprocess.run([program, "-L"], capture_output=True, check=False).stdout.startswith(b"GPU ")
    return any(Path("/dev").glob("nvidia[0-9]*"))


def _fault_of(device: str) -> str | None:
    """torch calls a card available even if it has no kernels for it, so only running one can tell."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError) as error:  # a CPU build raises the latter
        return str(error).strip().partition("\n")[0].rstrip(".")
    return None


@functools.cache
def compiler_fault(device: torch.device) -> str | None:
    """Why torch.compile does not work here, as without a C compiler or Triton; None if it does."""
    try:
        torch.compile(lambda x: x.sin() + 1, fullgraph=True)(torch.ones(8, device=device))
    except Exception as error:  # its back ends raise errors of many types
        return " ".join(str(error).split("\n\n")[0].split())[:300]
    return None


def choose_precision(wanted: str, device: torch.device) -> str:
    if wanted != "auto":
        return wanted
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"  # AMX implies it


@contextmanager
def tf32(allowed: bool, device: torch.device) -> Iterator[None]:
    """Whether a GPU may round the inputs of fp32 products to 10 bits. cuDNN does so by default."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn] if device.type == "cuda" else []
    before = [backend.allow_tf32 for backend in backends]
    for backend in backends:
        backend.allow_tf32 = allowed
    try:
        yield
    finally:
        for backend, earlier in zip(backends, before, strict=True):
            backend.allow_tf32 = earlier


@contextmanager
def evaluating_in(precision: str, device: torch.device) -> Iterator[None]:
    half = HALF_TYPES.get(precision)
    with tf32(False, device), torch.autocast(device.type, half) if half else without_autocast(device):
        yield


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if _autocasts(device) else nullcontext()


def _autocasts(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def product_dtype(x: Tensor) -> torch.dtype:
    """The type in which matrix products with `x` run."""
    return torch.get_autocast_dtype(x.device.type) if _autocasts(x.device) else x.dtype


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """Copies to the device without waiting for it. Whole numbers become int64."""
    x = torch.from_numpy(np.array(values, dtype=np.int64 if values.dtype.kind in "iu" else None, order="C"))
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x.to(device)


@contextmanager
def using_threads(threads: int | None, sharers: int = 1) -> Iterator[None]:
    """By default, this process's share of the cores, and no more than it has been given."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads or max(1, min(before, usable_threads() // sharers)))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def tune_process() -> None:
    """For processes of our own. A library's caller keeps its threads and its allocator."""
    torch.set_num_threads(min(torch.get_num_threads(), usable_threads()))
    if platform.libc_ver()[0] == "glibc":
        # By default glibc hands each large buffer back to the kernel, and every step pays to fault it in again.
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)


def describe_hardware(device: torch.device) -> dict[str, Any]:
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else processor
    return {"device": device.type, "name": name, "threads": torch.get_num_threads()}
