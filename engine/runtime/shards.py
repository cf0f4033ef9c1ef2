"""Which part of the flat buffers each rank updates, and the traffic between ranks around an update.

The buffer is cut into buckets: the matrices of a few layers each, and then all the rest. A rank owns
an equal share of every bucket. A bucket's gradients are summed into their owners while the backward
pass goes on through the layers below, and after the update each rank sends out its new weights.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..models.copies import FlatLayout
from ..models.encoder import LAYERS_TOGETHER, Encoder
from .backend import Backend
from .ranks import peers_alive


@dataclass
class _Bucket:
    whole: slice
    own: slice
    # A graph can hold no collective. It records this event when it has finished the bucket.
    event: Any
    passes: int = 0  # Those of this step that have finished it.


class Shards:
    def __init__(
        self, layout: FlatLayout, encoders: Sequence[Encoder], grads: Tensor, backend: Backend
    ) -> None:
        self.ranks, self._grads = backend.ranks, grads
        self._stream = None
        if backend.graphs and self.ranks.size > 1 and grads.is_cuda:
            self._stream = torch.cuda.Stream()
        self._graphs = backend.graphs
        self._buckets: list[_Bucket] = []  # In the order that a backward pass finishes them.
        self._sent: list[Any] = []
        self._passes: int | None = None
        for encoder in reversed(encoders) if self.ranks.size > 1 else ():
            by_layer = {}
            for first in reversed(range(0, len(encoder.layers), LAYERS_TOGETHER)):
                blocks = encoder.layers[first : first + LAYERS_TOGETHER]
                by_layer[first] = self._add(layout.span([w for b in blocks for w in b.matrices()]))
            encoder.on_finished = partial(self._finished, by_layer)
        if self.ranks.size == 1:
            self._add(slice(0, layout.in_blocks))
        self._add(slice(layout.in_blocks, layout.size))
        self.own = [bucket.own for bucket in self._buckets]
        self.sizes = [own.stop - own.start for own in self.own]

    def _add(self, whole: slice) -> _Bucket:
        size = (whole.stop - whole.start) // self.ranks.size
        start = whole.start + self.ranks.rank * size
        event = torch.cuda.Event(external=True) if self._stream else None
        self._buckets.append(_Bucket(whole, slice(start, start + size), event))
        return self._buckets[-1]

    def _send_next(self) -> None:
        """Every rank sends the buckets in the same order, whenever it sends them."""
        bucket = self._buckets[len(self._sent)]
        own, whole = self._grads[bucket.own], self._grads[bucket.whole]
        with peers_alive():
            self._sent.append(dist.reduce_scatter_tensor(own, whole, async_op=True))

    def _finished(self, by_layer: dict[int, _Bucket], layers: range, alone: bool) -> None:
        for bucket in (by_layer[number] for number in layers if number in by_layer):
            if bucket.event:
                bucket.event.record()
            elif self._passes is not None and not self._graphs:
                if bucket.passes == self._passes:
                    raise RuntimeError("A step took more backward passes than it has micro-batches")
                bucket.passes += alone
        while self._passes and self._buckets[len(self._sent)].passes == self._passes:
            self._send_next()

    @contextmanager
    def overlapping(self, passes: int) -> Iterator[None]:
        """The block takes a step's `passes` backward passes, and buckets go out as they are done."""
        self._passes = passes
        for bucket in self._buckets:
            bucket.passes = 0
        if self._stream:  # For a bucket that no pass touches, and whose event is thus an old one.
            self._stream.wait_stream(torch.cuda.current_stream())
        try:
            yield
        finally:
            self._passes = None
        # The host is ahead of the graphs that it has queued, so these wait on the device.
        for bucket in self._buckets[:-1] if self._stream else ():
            with torch.cuda.stream(self._stream):
                torch.cuda.current_stream().wait_event(bucket.event)
                self._send_next()

    def sum_gradients(self) -> None:
        """After this, the gradients that this rank owns are the sums over all ranks."""
        while self.ranks.size > 1 and len(self._sent) < len(self._buckets):
            self._send_next()
        with peers_alive():
            while self._sent:
                self._sent.pop(0).wait()

    def share_weights(self, weights: Tensor) -> None:
        with peers_alive():
            for bucket in self._buckets:
                dist.all_gather_into_tensor(weights[bucket.whole], weights[bucket.own])

    def gathered(self, mine: Tensor) -> Tensor:
        """A whole flat buffer on the host, from each rank's values for `own`, laid end to end."""
        flat = torch.empty(len(self._grads), device="cpu")
        with peers_alive():
            for bucket, part in zip(self._buckets, mine.split(self.sizes), strict=True):
                whole = part.new_empty(len(part) * self.ranks.size)
                dist.all_gather_into_tensor(whole, part)
                flat[bucket.whole] = whole
        return flat
