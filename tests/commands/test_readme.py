"""Runs the README's commands, and the Python in every page, on small stand-ins for their inputs."""

import importlib
import re
import shlex
import shutil
import subprocess

from benchmarks.options import parse_options

from ..support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def test_commands_and_snippets(models, reviews, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("reviews.csv", "unlabelled.csv"):
        shutil.copy(reviews, name)
    # A folder takes the place of the id of its name.
    shutil.copytree(models / "bert", "sentence-transformers/all-MiniLM-L6-v2")
    for line in "".join(blocks(PAGES[0], "sh")).replace("\\\n", "").splitlines():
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
