"""This process's place among a job's ranks, and how they agree with one another."""

import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from pytorch_lightning.plugins.environments import SLURMEnvironment

from gcnn_lm.errors import GcnnError
from gcnn_lm.processes import stopping_at_once

T = TypeVar("T")


class Ranks(NamedTuple):
    rank: int = 0
    total: int = 1
    device_index: int = 0
    on_this_node: int = 1

    @classmethod
    def from_launcher(cls) -> "Ranks | None":
        """The place that torchrun or srun gave this process, if one of them started it."""
        env = os.environ
        if "LOCAL_WORLD_SIZE" in env:
            return cls(*(int(env[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")))
        # SLURM_NTASKS is also set in a batch script's own shell, where only one process runs. So does only one in
        # the shell of `srun --pty bash`, unless another srun has started this process as a task.
        in_a_shell = "SLURM_PTY_PORT" in env or env.get("SLURM_JOB_NAME") in ("bash", "interactive")
        total = int(env.get("SLURM_STEP_NUM_TASKS", 1))
        if total == 1 or (in_a_shell and env.get("SLURM_TASK_PID") != str(os.getpid())):
            return None
        # Lightning's own SLURMEnvironment refuses `srun -n 4`, which sets no SLURM_NTASKS_PER_NODE.
        nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST", "127.0.0.1")
        env.setdefault("MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(nodes))
        env.setdefault("MASTER_PORT", str(15_000 + int(env["SLURM_JOB_ID"]) % 10_000))
        device_index = 0 if torch.cuda.device_count() == 1 else int(env["SLURM_LOCALID"])  # as with --gpus-per-task=1
        return cls(int(env["SLURM_PROCID"]), total, device_index, math.ceil(total / int(env["SLURM_STEP_NUM_NODES"])))

    @contextmanager
    def connected(self, device: torch.device) -> Iterator[None]:
        """Joins the process group before Lightning would, since the ranks must agree on the run folder first."""
        if self.total == 1:
            yield
            return
        if device.type == "cuda":
            torch.cuda.set_device(device)
        with stopping_at_once():  # another node may never come
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", rank=self.rank, world_size=self.total)
        try:
            yield
        except GcnnError:  # every rank raises these together; after any other error a clean-up could hang
            dist.destroy_process_group()
            raise
        dist.destroy_process_group()


def _is_alone() -> bool:
    return not (dist.is_available() and dist.is_initialized())


@functools.cache
def _host_group(world: Any) -> Any:
    """Always gloo, so that agreeing never waits for a GPU."""
    return dist.new_group(backend="gloo")


def gather(values: Sequence[float]) -> np.ndarray:
    """Every rank's values: (ranks, values)."""
    if _is_alone():
        return np.array([values], dtype=np.float64)
    table = np.zeros((dist.get_world_size(), len(values)))
    table[dist.get_rank()] = values
    with torch.inference_mode(False):
        dist.all_reduce(torch.from_numpy(table), group=_host_group(dist.group.WORLD))
    return table


def from_leader(action: Callable[[], T]) -> T:
    """Rank 0 acts, and every rank gets the result or raises the error."""
    if _is_alone():
        return action()
    outcome: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            outcome = [action()]
        except GcnnError as error:
            outcome = [error]
    with torch.inference_mode(False):
        dist.broadcast_object_list(outcome, group=_host_group(dist.group.WORLD))
    if isinstance(outcome[0], GcnnError):
        raise outcome[0]
    return outcome[0]
