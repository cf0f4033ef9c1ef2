"""Runs the commands of the README and the walkthrough, and every page's Python, on small stand-ins."""

import importlib
import inspect
import re
import shlex
import shutil
import subprocess

import sentiwsp_kernels
from benchmarks.options import parse_options
from engine.config.presets import PRESETS

from ..support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def test_commands_and_snippets(models, reviews, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("reviews.csv", "unlabelled.csv"):
        shutil.copy(reviews, name)
    # A folder takes the place of the id of its name.
    for preset in ("tiny", "mini"):
        shutil.copytree(models / "bert", PRESETS[preset].discriminator)
    commands = blocks(PAGES[0], "sh") + blocks(ROOT / "docs/walkthrough.md", "sh")
    for line in "".join(commands).replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        if words[0] == "make":
            subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True)
        elif words[2] == "benchmarks":  # Its parts have their own tests.
            assert parse_options(words[3:]).quick
        else:
            importlib.import_module(words[2]).main(words[3:])
    assert '{"text": "A joy to watch.", "label": ' in capsys.readouterr().out
    for page in PAGES:
        for code in blocks(page, "python"):
            if not code.startswith("# engine/"):  # `test_recipes.py` runs those, as files.
                exec(code, {})
    assert capsys.readouterr().out.count("'scores'") == 2


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).is_file(), f"{page.name}: {target}"


def test_each_signature_of_an_op_can_be_called_as_it_is_shown():
    page, checked = (ROOT / "docs/ops.md").read_text("utf-8"), set()
    for name, shown in re.findall(r"`(\w+)(\([^`]*\))`", page):
        if name in sentiwsp_kernels.__all__:
            real = inspect.signature(getattr(sentiwsp_kernels, name)).parameters
            documented = inspect.signature(eval(f"lambda {shown[1:-1]}: None")).parameters
            for place, each in enumerate(documented.values()):
                assert (each.kind, each.default) == (
                    real[each.name].kind,
                    real[each.name].default,
                ), name
                assert each.kind == each.KEYWORD_ONLY or list(real)[place] == each.name
            checked.add(name)
    assert checked == {name for name in sentiwsp_kernels.__all__ if name.islower()}
