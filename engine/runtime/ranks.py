"""The processes of a `torchrun` launch. With one process, every call here does nothing."""

from __future__ import annotations

import heapq
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import Interrupted, UserError, first_line


@contextmanager
def peers_alive() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise Interrupted(f"Another rank has stopped ({first_line(error)}).") from None


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    host_group: Any = None  # gloo, for agreements that must not wait for a GPU
    began_group: bool = False  # Otherwise the default group is the caller's, and outlives the run.

    @classmethod
    def join(cls, device: torch.device) -> Ranks:
        size, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
        if size == 1:
            return cls()
        if begins := not dist.is_initialized():
            # The launcher's store outlives a restart, and holds the dead workers' addresses.
            store, _, _ = next(dist.rendezvous("env://"))
            store = dist.PrefixStore(f"attempt{restarts()}", store)
            on_gpu = device.type == "cuda"
            dist.init_process_group(
                "nccl" if on_gpu else "gloo",
                store=store,
                rank=rank,
                world_size=size,
                device_id=device if on_gpu else None,
            )
        return cls(rank, size, dist.new_group(backend="gloo"), begins)

    def leave(self) -> None:
        if self.size > 1:
            dist.destroy_process_group(None if self.began_group else self.host_group)

    @property
    def writes(self) -> bool:
        return self.rank == 0

    def sum(self, values: Tensor) -> Tensor:
        """Adds `values` up over all ranks, in place."""
        if self.size > 1:
            with peers_alive():
                dist.all_reduce(values, group=self.host_group if values.is_cpu else None)
        return values

    def any(self, *flags: bool) -> list[bool]:
        return (
            list(flags) if self.size == 1 else self.sum(torch.tensor(flags).int()).bool().tolist()
        )

    def on_writer[T](self, work: Callable[[], T]) -> T:
        """Runs `work` on one rank. Every rank gets its result, or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.writes:
            try:
                outcome[0] = work()
            except (UserError, OSError) as error:
                outcome[1] = error if isinstance(error, Interrupted) else UserError(str(error))
        with peers_alive():
            dist.broadcast_object_list(
                outcome, 0, group=self.host_group, device=torch.device("cpu")
            )
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def share(self, lengths: np.ndarray) -> np.ndarray:
        """This rank's rows. The longest left goes to the rank with the fewest tokens so far."""
        if self.size == 1:
            return np.arange(len(lengths))
        loads, mine = [(0, rank) for rank in range(self.size)], []
        order = np.argsort(-lengths, kind="stable")
        for row, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + length, rank))
            if rank == self.rank:
                mine.append(row)
        return np.array(sorted(mine), np.int64)


def restarts() -> int:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
