"""Best stock is the fastest of several contenders. This tunes each of them for a case."""

from __future__ import annotations

from functools import partial
from typing import Any

from engine.runtime.graphs import shapes

from . import layouts, stock
from .layouts import Layout
from .measure import PADDED, STOCK, Build, Case, measure
from .stock_models import FLASH
from .workload import Workload

Options = dict[str, Any]  # The keywords of `stock.trainer`.
PACKED, GROUPED, COMPILED = f"{STOCK}packed", f"{STOCK}length groups", f"{STOCK}compiled"
_PACKINGS: dict[str, Layout] = {
    f"rows of {width} or the longest" if width else "rows of the longest": partial(
        layouts.pack, width=width
    )
    for width in (64, 0, 128, 256)
}
_GROUPINGS: dict[str, Layout] = {
    f"{count} groups" if count > 1 else "one group": partial(layouts.group, count=count)
    for count in (4, 1, 2, 6)
}


class Tuner:
    """Chooses among settings by timing them. Under `--quick` it takes the first that it is given."""

    def __init__(self, load: Workload, make: stock.Make, data: stock.Data) -> None:
        self._load, self._make, self._data = load, make, data

    def build(self, options: Options) -> Build:
        return partial(stock.trainer, self._make, self._data, **options)

    def fastest(self, choices: list[Options]) -> Options:
        wanted = any(map(self._load.wants, (PACKED, GROUPED, COMPILED)))
        if self._load.options.quick or not wanted or len(choices) == 1:
            return choices[0]
        builds = {str(number): self.build(options) for number, options in enumerate(choices)}
        results = measure(
            Case("tuning stock", "", builds, tolerance=1e-2), self._load.options.compute, 2
        )
        return choices[int(max(results, key=lambda name: results[name].get("high", 0)))]

    def _fastest_layout(self, named: dict[str, Layout], attention: str) -> Options:
        distinct: dict[object, Options] = {}
        for name, layout in named.items():
            key = tuple(shapes(layout(sample.sequences.lengths)) for sample in self._data.timed)
            remark = f"{name}, {attention} attention" if attention else name
            options = {"layout": layout, "attention": attention or "sdpa", "remark": remark}
            distinct.setdefault(key, options)
        return self.fastest(list(distinct.values()))

    def packed(self) -> Options:
        """With dropout on a CPU, the plain attention of `transformers` often beats SDPA."""
        kinds = ("sdpa", "eager") if self._load.on_gpu else ("eager", "sdpa")
        layout = next(iter(_PACKINGS.values()))
        attention = self.fastest([{"layout": layout, "attention": kind} for kind in kinds])[
            "attention"
        ]
        return self._fastest_layout(_PACKINGS, attention)

    def grouped(self, attention: str = "") -> Options:
        return self._fastest_layout(_GROUPINGS, attention)


def contenders(load: Workload, make: stock.Make, data: stock.Data) -> dict[str, Build]:
    """Every way in which `transformers` can take the step on this device."""
    tuner = Tuner(load, make, data)
    packed = tuner.packed()
    ways: dict[str, Options] = {
        PACKED: packed,
        GROUPED: tuner.grouped(packed["attention"]),
        PADDED: {},
    }
    if load.compiles:
        ways[COMPILED] = tuner.fastest([packed, ways[GROUPED]]) | {"compiled": True}
    if load.on_gpu:
        ways[f"{STOCK}flash attention"] = {"attention": FLASH}
    if load.on_gpu and load.compiles:
        ways[f"{STOCK}flash attention, compiled with CUDA graphs"] = {
            "attention": FLASH,
            "compiled": True,
        }
    return {name: tuner.build(options) for name, options in ways.items()}
