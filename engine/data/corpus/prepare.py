"""Writes a token store: reads in this process, and codes sentences on every core."""

from __future__ import annotations

import hashlib
import multiprocessing
import os
import signal
import sys
import threading
from collections import Counter, deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ...batching import batched_by_size
from .sentences import Coded, Recipe, SentenceCoder
from .sources import Source

_JOB = 2**20  # characters
_JOBS_WORTH_A_POOL = 8
_coder: SentenceCoder  # A worker's own.


def _start_worker(coder: type[SentenceCoder], recipe: Recipe) -> None:
    global _coder

    def leave_with_parent() -> None:  # A pool's workers would outlive a `kill -9`.
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=leave_with_parent, daemon=True).start()
    _coder = coder(recipe)


def _code(job: list[str]) -> Coded:
    return _coder(job)


def _coded(
    jobs: Iterator[list[str]], coder: type[SentenceCoder], recipe: Recipe
) -> Generator[Coded]:
    """Results in order, with only a few jobs in flight so that memory stays flat."""
    first = list(islice(jobs, _JOBS_WORTH_A_POOL))
    if len(first) < _JOBS_WORTH_A_POOL:
        yield from map(coder(recipe), first)
        return
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    if sys.platform == "win32":
        cores = min(cores, 61)  # Windows allows a pool no more.
    # A fork would inherit torch's threads and the lock on the store.
    with ProcessPoolExecutor(
        cores, multiprocessing.get_context("spawn"), _start_worker, (coder, recipe)
    ) as pool:
        pending: deque[Future[Coded]] = deque()
        for job in chain(first, jobs):
            pending.append(pool.submit(_code, job))
            if len(pending) > 2 * cores:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def write_store(
    source: Source,
    recipe: Recipe,
    folder: Path,
    coder: type[SentenceCoder] = SentenceCoder,
    targets: np.ndarray | None = None,
) -> dict[str, Any]:
    """Writes `codes.bin` and `sentences.bin`, and returns their counts and digest.

    `targets` has a row for each document. Each of its sentences gets that row in `targets.bin`.
    """
    digest, counts, sentences = hashlib.sha256(), Counter[str](), []
    jobs = batched_by_size(source.documents(), lambda document: len(document) + 1, _JOB)
    with (
        (folder / "codes.bin").open("wb") as codes_file,
        (folder / "sentences.bin").open("wb") as records_file,
        closing(_coded(jobs, coder, recipe)) as results,
        tqdm(desc="preparing", unit=" sentences", unit_scale=True, delay=3, mininterval=2) as bar,
    ):
        for codes, records, wordless, unknown, seen, per_document in results:
            if targets is not None:
                sentences.append(per_document)
            records["start"] = counts["tokens"] + records["length"].cumsum() - records["length"]
            codes_file.write(codes.data)
            records_file.write(records.tobytes())
            digest.update(codes.data)
            counts.update(
                sentences=len(records),
                tokens=len(codes),
                wordless=wordless,
                unknown=unknown,
                seen=seen,
            )
            counts.update({name: int(records[name].sum()) for name in ("words", "sentiment")})
            bar.update(len(records))
            if source.stop_after and counts["sentences"] >= source.stop_after:
                break
        for file in (codes_file, records_file):
            file.flush()
            os.fsync(file.fileno())
    if targets is not None:
        targets.astype(np.float32).repeat(np.concatenate(sentences), 0).tofile(
            folder / "targets.bin"
        )
    return {**counts, "digest": digest.hexdigest()[:16]}
