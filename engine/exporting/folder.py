"""Writes an export's folder. It appears only when it is whole and has passed its check."""

from __future__ import annotations

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import onnx

from ..atomic import scratch_folder, write_json, write_text
from ..config.settings import Say
from ..data import tokenizer
from ..errors import UserError
from ..inference.onnx_model import FORMAT, GRAPH, WEIGHTS, Sessions, checksum_of
from ..inference.torch_model import TorchModel
from ..models.inputs import EXPORT_RECORD, is_export
from ..models.pretrained import Pretrained
from ..reporting.card import stored_history
from ..reporting.pages import TEMPLATES
from . import int8
from .checking import Check, Checker
from .classifier import to_onnx
from .sample import Sample

# The record goes last, so an export that is stopped halfway fails its checksum.
_FILES = (GRAPH, WEIGHTS, *tokenizer.FILES, "config.json", "README.md", EXPORT_RECORD)
_FLOAT_TOLERANCE = 2e-3  # Of a score, or as a share of a regression's largest number.


def check_output(output: Path, overwrite: bool) -> None:
    if is_export(str(output)):
        if not overwrite:
            raise UserError(f"{output} holds an export. Pass --overwrite to replace it.")
    elif output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} is not empty, and holds no export. Choose another --output.")


def _save(model: onnx.ModelProto, folder: Path) -> None:
    """The weights go in a file of their own, since the graph's can't be larger than 2 GiB."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)  # Saving takes the weights out of it.
    (folder / WEIGHTS).write_bytes(b"")
    for constant in copy.graph.initializer:
        if len(constant.raw_data) >= 1024:  # Smaller ones include shapes, which must stay.
            onnx.external_data_helper.set_external_data(constant, WEIGHTS)
    onnx.save(copy, folder / GRAPH)


class _Trials:
    """Tries forms of the model in one folder, which keeps the last of them."""

    def __init__(self, folder: Path, original: TorchModel, sample: Sample, say: Say) -> None:
        self._folder, self._last_type, self._say = folder, original.tokenizer.last_type, say
        self._checker = Checker(original, sample)

    def _sessions(self, model: onnx.ModelProto) -> Sessions:
        _save(model, self._folder)
        return Sessions(self._folder / GRAPH, self._last_type)

    def in_float(self, model: onnx.ModelProto) -> Check:
        check = self._checker.check(self._sessions(model))
        if not check.largest_gap <= _FLOAT_TOLERANCE * self._checker.largest_score:
            raise UserError(
                f"The ONNX model does not compute what the original does, so it was not kept: {check}."
            )
        return check

    def in_int8(self, model: onnx.ModelProto) -> tuple[Check, list[str]] | None:
        """Keeps ever more weights in float until the check passes, and returns their names.

        If it never does, the folder is left with the model in float.
        """
        weights, spared = int8.quantisable(model), 0
        while spared < len(weights):
            check = self._checker.check(self._sessions(int8.quantised(model, weights[spared:])))
            self._say(f"int8 for {len(weights) - spared} of {len(weights)} weights: {check}")
            if check.close_enough:
                return check, weights[:spared]
            if not spared:
                self._say("that is too far off, so each weight is tried by itself")
                weights = self._checker.by_harm(
                    self._sessions(int8.switchable(model, weights)), weights
                )
            spared = max(spared + 1, min(2 * spared, spared + len(weights) // 4))
        self._say("warning: int8 changes too much wherever it is used, so the export is in fp32")
        _save(model, self._folder)
        return None


def _write_tokenizer(folder: Path, source: Pretrained, max_length: int) -> None:
    """It cuts and pads by itself, so a program needs no other file."""
    ours, built = source.tokenizer, source.tokenizer.build()
    built.enable_truncation(max_length)
    pad, side = ours.special("pad"), "left" if ours.cls_last else "right"
    built.enable_padding(direction=side, pad_id=pad, pad_token=built.id_to_token(pad))
    write_text(folder / "tokenizer.json", built.to_str())
    config = ours.portable_config(source.family.reads_token_types)
    write_json(folder / "tokenizer_config.json", config | {"model_max_length": max_length})


def _write_beside(
    folder: Path, source: Pretrained, original: TorchModel, record: dict[str, Any]
) -> None:
    _write_tokenizer(folder, source, original.inputs.max_length)
    config = {key: value for key, value in source.config.items() if key != "_name_or_path"}
    write_json(folder / "config.json", config | original.task.config())
    card = TEMPLATES.get_template("export.md.jinja").render(
        record=record,
        history=stored_history(config),
        problem=original.task.problem,
    )
    write_text(folder / "README.md", card)
    write_json(folder / EXPORT_RECORD, record)


def export(
    source: Pretrained, original: TorchModel, sample: Sample, output: Path, quantise: bool, say: Say
) -> None:
    """`original` is the model of `source`, in fp32 on a CPU."""
    inputs, target = original.inputs, output.resolve()
    assert original.classifier is not None
    model = to_onnx(original.classifier, inputs.max_length, inputs.aspects is not False)
    target.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(target) as staged:
        say(f"checking against the original on {sample.name}")
        trials = _Trials(staged, original, sample, say)
        check = trials.in_float(model)
        say(f"fp32: {check}")
        quantised = trials.in_int8(model) if quantise else None
        check, spared = quantised or (check, [])
        if spared:
            say(f"kept in float: {', '.join(spared)}")
        record = {
            "format": FORMAT,
            "precision": "int8" if quantised else "fp32",
            "kept_in_float": spared,
            "inputs": asdict(inputs),
            "check": {"on": sample.name, "result": str(check)} | asdict(check),
            "checksum": checksum_of(staged),
        }
        _write_beside(staged, source, original, record)
        if target.exists():  # It may hold other files of the user's, which stay.
            for name in _FILES:
                shutil.move(staged / name, target / name)  # It may be on another disk.
        else:
            staged.rename(target)
    size = sum((target / name).stat().st_size for name in _FILES)
    say(f"done: {output}, {size / 2**20:,.1f} MiB")
