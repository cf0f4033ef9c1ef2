"""Opens a folder as the kind of model that it holds. Only a checkpoint brings torch with it."""

from __future__ import annotations

from dataclasses import replace

from ..config.topics import Compute
from ..models.inputs import is_export
from .model import Model


def open_model(
    name: str, compute: Compute, revision: str | None = None, owns_process: bool = False
) -> Model:
    """A command `owns_process`, and may change its allocator, its kernels and its stream."""
    if is_export(name):
        from .onnx_model import OnnxModel

        return OnnxModel.open(name, compute, revision)

    from ..models.pretrained import Pretrained
    from ..runtime.backend import Backend
    from .torch_model import TorchModel

    # The backend comes first, since a bad device must not wait for a download.
    if owns_process:
        backend = Backend.for_command(compute)
    else:
        backend = Backend.choose(compute.device, compute.precision)
        backend = replace(backend, graphs=backend.can_capture and not compute.no_cuda_graphs)
    return TorchModel.on(Pretrained.open(name, revision), backend, compute.precision)
