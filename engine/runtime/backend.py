"""Where and how a run computes: device, precision, kernels, ranks, and the shapes that suit them."""

from __future__ import annotations

import os
import platform
import re
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from sentiwsp_kernels import form_for

from ..config.topics import Compute
from ..data.ragged import Arrays, Ragged
from ..errors import UserError
from ..models.backbone import Backbone
from ..models.family import Family
from .process import keep_freed_memory
from .ranks import Ranks


def _device(name: str) -> torch.device:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise UserError(f"--device is {name}. Choose auto, cpu, cuda or cuda:N.")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    if index >= (count := torch.cuda.device_count()):
        raise UserError(
            f"GPU {index} was asked for, but PyTorch sees {count} here. Check --device."
        )
    return torch.device("cuda", index)


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


@dataclass(frozen=True)
class Backend:
    device: torch.device
    dtype: torch.dtype
    graphs: bool = False
    ranks: Ranks = field(default_factory=Ranks)
    micro_batch_size: int | None = None

    @classmethod
    def choose(cls, device_name: str = "auto", precision: str = "auto") -> Backend:
        """Changes nothing in the process, so a library may call it."""
        device = _device(device_name)
        try:
            interpreted = form_for(device) == "triton" and device.type == "cpu"
        except ValueError as error:
            raise UserError(str(error)) from None
        if precision not in ("auto", "bf16", "fp32"):
            raise UserError(f"The precision is {precision}. Choose auto, bf16 or fp32.")
        if interpreted and precision == "bf16":
            raise UserError("Triton's interpreter gets bf16 products wrong. Pass --precision fp32.")
        half = precision == "bf16" or (
            precision == "auto" and _has_bf16(device) and not interpreted
        )
        return cls(device, torch.bfloat16 if half else torch.float32)

    @classmethod
    def for_command(cls, compute: Compute) -> Backend:
        """Also sets the process up: the kernels, the allocator and the stream."""
        if compute.kernels != "auto":
            os.environ["SENTIWSP_KERNELS"] = compute.kernels
        chosen = cls.choose(compute.device, compute.precision)
        if chosen.on_gpu:
            torch.cuda.set_device(chosen.device)
            # Graphs can't be captured on the default stream, and the refresher's must yield to this.
            torch.cuda.synchronize()
            torch.cuda.set_stream(torch.cuda.Stream(priority=-1))
        else:
            keep_freed_memory()
        graphs = chosen.can_capture and not compute.no_cuda_graphs
        return replace(chosen, graphs=graphs, micro_batch_size=compute.micro_batch_size)

    def for_family(self, family: Family) -> Backend:
        """Leaves out what the model can't do. `describe` then says what is left."""
        dtype = self.dtype if family.has_bf16 else torch.float32
        return replace(self, dtype=dtype, graphs=self.graphs and family.cuda_graphs)

    @property
    def on_gpu(self) -> bool:
        return self.device.type != "cpu"

    @property
    def can_capture(self) -> bool:
        """The PyTorch implementation of attention reads lengths on the host, which a graph can't."""
        return self.on_gpu and form_for(self.device) == "triton"

    def describe(self) -> str:
        name = (
            torch.cuda.get_device_name(self.device)
            if self.device.type == "cuda"
            else f"{torch.get_num_threads()} threads"
        )
        return (
            f"device: {self.device} ({name}), ranks: {self.ranks.size}, "
            f"precision: {'fp32' if self.dtype == torch.float32 else 'bf16'}, "
            f"kernels: {form_for(self.device)}, CUDA graphs: {'on' if self.graphs else 'off'}"
        )

    def round_tokens(self, count: int) -> int:
        """Each new size costs a GPU one graph, and a CPU one set-up for every matrix product."""
        least, steps_an_octave = (256, 8) if self.on_gpu else (16, 64)
        step = max(least, (1 << count.bit_length()) // (2 * steps_an_octave))
        return max(-(-count // step), 1) * step

    def round_sequences(self, count: int) -> int:
        return -(-count // 32) * 32 if self.on_gpu else count

    def pack(self, texts: Ragged, *backbones: Backbone) -> Arrays:
        """`texts` as one batch in a rounded shape, with whatever else `backbones` read."""
        batch = texts.packed(self.round_tokens, self.round_sequences(len(texts)))
        for backbone in backbones:
            batch |= backbone.extra_arrays(
                texts, len(batch["ids"]), len(batch["first"]), self.on_gpu
            )
        return batch

    def micro_batches(self, lengths: np.ndarray) -> list[np.ndarray]:
        """This rank's rows of a global batch, in as many passes as memory asks for."""
        mine = self.ranks.share(lengths)
        passes = -(-len(mine) // (self.micro_batch_size or max(len(mine), 1)))
        return np.array_split(mine, passes) if passes else []

    def staged(self, values: np.ndarray | Tensor) -> Tensor:
        """The values as a tensor. For a GPU it is in pinned memory, so that its copy does not block."""
        if isinstance(values, Tensor):
            return values
        tensor = torch.from_numpy(values)
        return tensor.pin_memory() if self.device.type == "cuda" else tensor

    def put(self, arrays: Arrays) -> dict[str, Tensor]:
        return {
            n: self.staged(values).to(self.device, non_blocking=True)
            for n, values in arrays.items()
        }

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def peak_memory(self) -> int:
        """The most bytes that PyTorch has held on a GPU, or that the process has had resident."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_reserved(self.device)
        try:
            import resource
        except ImportError:  # Windows has no such module, and keeps the peak itself.
            import psutil

            held = psutil.Process().memory_info()
            return int(getattr(held, "peak_wset", held.rss))

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
            1 if platform.system() == "Darwin" else 1024
        )
