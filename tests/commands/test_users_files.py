"""A file reads the same in every command, and a run says what it chose, cut or could not read."""

import json
import re

import pytest

from engine import evaluate, predict
from engine.errors import UserError

from ..support import CASES, documents_of, python, request_for, run, summary


@pytest.fixture(scope="module")
def model(flags, tmp_path_factory):
    """It was trained on the second of two columns of prose, and the second of two of classes."""
    folder = tmp_path_factory.mktemp("survey")
    rows = (f"It was fine {n},It was dull {n},{n % 3},{n % 2}\n" for n in range(30))
    (folder / "a.csv").write_text("Pros,Cons,Floor,Liked\n" + "".join(rows))
    columns = "--text-column cons --label-column 3 --max-length 8"
    said = run(f"{flags['finetune']} --train {folder}/a.csv {columns}", folder / "run")
    assert 'text from column "Cons", label from column "Liked"' in said
    return folder / "run/model"


def predicted(capsys, model, *arguments):
    predict.main(["--model", str(model), *map(str, arguments)])
    printed = capsys.readouterr()
    return [json.loads(line) for line in printed.out.splitlines()], printed.err


def test_a_model_remembers_its_columns(model, capsys):
    path = model.parents[1] / "a.csv"
    assert 'text from column "Cons"' in predicted(capsys, model, "--input", path)[1]
    assert (
        'text from column "Pros"' in predicted(capsys, model, "--input", path, "--text-column=0")[1]
    )
    evaluate.main(["--model", str(model), "--test", str(path)])
    assert 'label from column "Liked"' in capsys.readouterr().err
    evaluate.main(["--model", str(model), "--test", str(CASES / "other-names.tsv")])
    assert json.loads(capsys.readouterr().out)["cut"] == 4


@pytest.mark.parametrize(
    "name",
    [
        "blank-row.csv",
        "table.txt",
        "stray-quotes.csv",
        "one-column.csv",
        "headerless.csv",
        "other-names.tsv",
        "hidden-sheet.xlsx",
    ],
)
def test_prediction_and_pretraining_read_the_same_texts(name, model, capsys):
    documents = documents_of(request_for(data=str(CASES / name)))
    rows, _ = predicted(capsys, model, "--input", CASES / name)
    assert [next(iter(row.values())) for row in rows] == documents
    assert [row["label"] is not None for row in rows] == [bool(text) for text in documents]


def test_the_output_never_replaces_the_input(model, tmp_path):
    (path := tmp_path / "x.csv").write_text("text\nGood tea\n")
    with path.open() as source:
        done = python(
            "-m", "engine.predict", "--model", model, "--output", path, stdin=source, check=False
        )
    assert done.returncode == 1 and "is the input" in done.stderr
    assert path.read_text() == "text\nGood tea\n"


def test_a_bilstms_length_follows_the_data_and_cuts_are_counted(tmp_path):
    rows = (f"{'a fine film ' * 50}{n},{n % 2}\n" for n in range(20))
    (path := tmp_path / "a.csv").write_text("text,label\n" + "".join(rows))
    chosen = f"--phase finetune --model bilstm --train {path} --steps 1 --batch-size 2"
    assert "max length: 160 tokens; texts cut to it: 0 train" in run(chosen, tmp_path / "a")
    run(f"{chosen} --max-length 48", tmp_path / "b")
    assert summary(tmp_path / "b")["cut"] == {"train": 20, "valid": 0, "test": 0}


def test_a_vocabulary_that_does_not_fit_is_named(flags, tmp_path):
    said = run(f"{flags['finetune']} --train {CASES}/emoji-only.csv", tmp_path)
    assert (
        re.search(r"vocabulary does not fit.*\[UNK\].*--model", said) and "train longer" not in said
    )
    assert "vocabulary does not fit" in (tmp_path / "report.html").read_text()
    (path := tmp_path / "emoji.txt").write_text("😍 😡\n", "utf-8")
    with pytest.raises(UserError, match="vocabulary does not fit"):
        run(f"{flags['word']} --data {path}", tmp_path / "word")


def test_a_lexicon_that_does_not_fit_is_named(flags, tmp_path):
    lines = (f"La comida estaba muy buena y el servicio fue lento {n}.\n" for n in range(30))
    (path := tmp_path / "es.txt").write_text("".join(lines))
    (words := tmp_path / "words.txt").write_text("buena\nlento\n")
    cause = r"lexicon is English, and does not fit.*--lexicon"
    assert re.search(cause, run(f"{flags['word']} --data {path}", tmp_path / "a"))
    with pytest.raises(UserError, match=cause):
        run(f"{flags['sentence']} --data {path}", tmp_path / "b")
    assert "does not fit" not in run(
        f"{flags['word']} --data {path} --lexicon {words}", tmp_path / "c"
    )
    assert "lexicon does not fit" in run(f"{flags['word']} --lexicon {words}", tmp_path / "d")
    assert "does not fit" not in run(flags["word"], tmp_path / "e")
