"""Results as tables, in Markdown that also reads well on a terminal."""

from __future__ import annotations

from typing import Any

from .measure import ENGINE, PADDED, STOCK

Rows = list[list[str]]


def markdown(rows: Rows, padded: bool = True) -> str:
    widths = [max(map(len, column)) * padded for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * max(width, 3) for width in widths], *rows[1:]]
    lines = (" | ".join(map(str.ljust, row, widths)) for row in ruled)
    return "\n".join(f"| {line} |" for line in lines)


def _number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def ratio(case: dict[str, Any], name: str) -> float | None:
    """The engine's speed over that contender's; with no engine, that one's over the first."""
    rates = {each: result.get("rate") for each, result in case["results"].items()}
    above, below = (ENGINE, name) if ENGINE in rates else (name, next(iter(rates)))
    return rates[above] / rates[below] if above != below and rates[above] and rates[below] else None


def best_stock(case: dict[str, Any]) -> str | None:
    """The name of the fastest stock contender, if it and the engine both ran."""
    ratios = {name: ratio(case, name) for name in case["results"] if name.startswith(STOCK)}
    ran = {name: times for name, times in ratios.items() if times}
    return min(ran, key=ran.__getitem__, default=None)


def _times(value: float | None) -> str:
    return f"{value:.{1 if value >= 10 else 2}f}×" if value else ""


def summary_rows(cases: list[dict[str, Any]]) -> Rows:
    """A line for each training case. It has only its header if there is none."""
    rows = [
        ["case", "engine, a second", "against best stock", "against padded stock", "best stock"]
    ]
    for case in cases:
        if best := best_stock(case):
            failed = [
                n for n, r in case["results"].items() if n.startswith(STOCK) and "failed" in r
            ]
            caveat = f" ({len(failed)} of the ways did not run)" if failed else ""
            rows.append(
                [
                    f"{case['benchmark']}: {case['name']}",
                    f"{_number(case['results'][ENGINE]['rate'])} {case['unit']}",
                    _times(ratio(case, best)),
                    _times(ratio(case, PADDED)),
                    best.removeprefix(STOCK) + caveat,
                ]
            )
    return rows


def speed_rows(cases: list[dict[str, Any]], matrix_rate: float) -> Rows:
    rows = [["case", "contender", "a second", "spread", "ratio", "peak MiB", "matrix rate"]]
    for case in cases:
        title, failed = f"{case['benchmark']}: {case['name']}", {}
        # A stored file may join several runs, and a shared machine's rate drifts between them.
        peak = case.get("matrix_rate", matrix_rate)
        for name, result in case["results"].items():
            if "failed" in result:
                failed[name] = result["failed"]
                continue
            rate, times = result["rate"], ratio(case, name)
            rows.append(
                [
                    title,
                    f"{name} ({result['remark']})" if result["remark"] else name,
                    f"{_number(rate)} {case['unit']}",
                    f"±{(result['high'] - result['low']) / 2 / rate:.0%}"
                    if result["rounds"] > 1
                    else "one run",
                    _times(times),
                    f"{result['memory'] / 2**20:,.0f}",
                    f"{rate * case['flops'] / peak:.0%}" if case["flops"] else "",
                ]
            )
            title = ""
        for reason in dict.fromkeys(failed.values()):
            names = "; ".join(name for name in failed if failed[name] == reason)
            rows.append([title, names, f"not run: {reason[:60]}", "", "", "", ""])
            title = ""
    return rows


def heading(results: dict[str, Any]) -> str:
    machine = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    caveat = (
        f" Stock was {results['handicap']}, so best stock may be faster."
        if results.get("handicap")
        else ""
    )
    return (
        f"{machine['hardware']}; {machine['precision']} products at "
        f"{results['matrix_rate'] / 1e9:,.0f} GFLOP/s; {machine['kernels']} kernels; {versions}.{caveat}"
    )
