"""This process's place among a job's ranks, and how they agree with one another."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from pytorch_lightning.plugins.environments import SLURMEnvironment

from gcnn_lm.errors import GcnnError
from gcnn_lm.processes import stopping_at_once

T = TypeVar("T")


@dataclass
class Ranks:
    index: int = 0
    count: int = 1
    local_index: int = 0
    local_count: int = 1
    host_group: Any = None  # always gloo, so that agreeing never waits for a GPU

    @classmethod
    def from_launcher(cls) -> "Ranks | None":
        """The place that torchrun or srun gave this process, if one of them started it."""
        env = os.environ
        if "LOCAL_WORLD_SIZE" in env:
            return cls(*(int(env[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")))
        # SLURM_NTASKS is also set in a batch script's own shell, where only one process runs.
        if (count := int(env.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
            slurm = SLURMEnvironment(auto_requeue=False)
            env.update(MASTER_ADDR=slurm.main_address, MASTER_PORT=str(slurm.main_port))
            return cls(slurm.global_rank(), count, slurm.local_rank(), count // int(env["SLURM_STEP_NUM_NODES"]))
        return None

    @property
    def leads(self) -> bool:
        return self.index == 0

    @contextmanager
    def connected(self, device: torch.device) -> Iterator[None]:
        """Joins the process group before Lightning would, since the ranks must agree on the run folder first."""
        if self.count == 1:
            yield
            return
        place = {"RANK": self.index, "WORLD_SIZE": self.count, "LOCAL_RANK": self.local_index}
        os.environ.update({name: str(value) for name, value in place.items()})
        os.environ["GROUP_RANK"] = str(self.index // self.local_count)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        with stopping_at_once():  # another node may never come
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        self.host_group = dist.new_group(backend="gloo")
        try:
            yield
        except GcnnError:  # every rank raises these together; after any other error a clean-up could hang
            dist.destroy_process_group()
            raise
        dist.destroy_process_group()

    def gather(self, values: Sequence[float]) -> torch.Tensor:
        """Every rank's values: (ranks, values)."""
        table = torch.zeros(self.count, len(values), dtype=torch.float64)
        table[self.index] = torch.tensor(values, dtype=torch.float64)
        if self.count > 1:
            dist.all_reduce(table, group=self.host_group)
        return table

    def from_leader(self, action: Callable[[], T]) -> T:
        """Rank 0 acts, and every rank gets the result or raises the error."""
        if self.count == 1:
            return action()
        outcome: list[Any] = [None]
        if self.leads:
            try:
                outcome = [action()]
            except GcnnError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, group=self.host_group)
        if isinstance(outcome[0], GcnnError):
            raise outcome[0]
        return outcome[0]
