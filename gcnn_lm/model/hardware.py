"""Chooses the device, the precision and the threads."""

import ctypes
import logging
import platform
from typing import Any

import torch
from torch import Tensor

from gcnn_lm.errors import UserError
from gcnn_lm.processes import usable_cores

log = logging.getLogger(__name__)

_MACHINE_THREADS = torch.get_num_threads()  # before anything here changes it; heeds OMP_NUM_THREADS


def choose_device(wanted: str | int, index: int = 0) -> torch.device:
    if wanted != "cpu" and torch.cuda.is_available():
        if index >= torch.cuda.device_count():
            raise UserError(f"{index + 1} GPUs are needed, but {torch.cuda.device_count()} found. Ask for fewer ranks.")
        return torch.device("cuda", index)
    if wanted == "cuda":
        raise UserError("cuda was asked for, but torch finds no GPU. In Docker, add --gpus all; or ask for cpu.")
    if wanted != "cpu" and torch.version.cuda:
        log.warning("this is a CUDA build of torch, but it finds no GPU: running on the CPU")
    return torch.device("cpu")


def choose_precision(wanted: str, device: torch.device) -> str:
    if wanted != "auto":
        return wanted
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()  # processors with AMX have it too
    return "bf16" if native else "fp32"


def autocast(precision: str, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16")


def product_dtype(x: Tensor) -> torch.dtype:
    """The type in which matrix products with `x` run."""
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def upload(x: Tensor, device: torch.device) -> Tensor:
    """Copies a host tensor without waiting for the device."""
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x


def tune_process(threads: int | None = None, sharers: int = 1) -> None:
    torch.set_num_threads(threads or max(1, min(_MACHINE_THREADS, usable_cores() // sharers)))
    if platform.libc_ver()[0] == "glibc":
        # By default glibc hands each large buffer back to the kernel, and every step pays to fault it in again.
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)


def describe_hardware(device: torch.device) -> dict[str, Any]:
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else processor
    return {"device": device.type, "name": name, "threads": torch.get_num_threads()}
