"""No phase trains on a validation or test text, and a sample of Hub data is fair."""

import re
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.config.arguments import parse
from engine.data.corpus.codes import ID
from engine.data.corpus.corpus import open_corpus
from engine.data.files.opening import Reading
from engine.data.labelled.held_out import HeldOut
from engine.data.labelled.splits import load_splits
from engine.data.tokenizer import Tokenizer
from engine.errors import UserError

from ..support import CASES, documents_of, request_for, run, splits_of, stop_before


def write(path, numbers, labelled=True, spelling="Review {} is here."):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = (spelling.format(n) + (f",{n % 2}" if labelled else "") for n in numbers)
    path.write_text("\n".join(["text,label" if labelled else "text", *rows]))
    return str(path)


def numbers(texts):
    return {int(n) for text in texts for n in re.findall(r"\d+", text)}


def split_numbers(settings):
    splits = load_splits(settings.labelled, Reading.of(settings.files, print))
    return [numbers(e.text for e in part) for part in (splits.train, splits.valid, splits.test)]


@given(*[st.sets(st.integers(0, 30), min_size=1)] * 2)
def test_the_splits_share_no_text(tmp_path, valid, test):
    settings = request_for(
        train=write(tmp_path / "a.csv", range(10, 60)),
        valid=write(tmp_path / "b.csv", valid, spelling="REVIEW  {} is here ."),
        test=write(tmp_path / "c.csv", test),
        folds=0,
    )
    trained, validated, tested = split_numbers(settings)
    assert tested == test and validated >= valid - test and validated
    assert trained == set(range(10, 60)) - valid - test - validated and not validated & test
    assert numbers(documents_of(settings)) == trained


def test_training_on_the_test_file_is_refused(tmp_path):
    path = write(tmp_path / "a.csv", range(20))
    with pytest.raises(UserError, match="Nothing is left to learn"):
        split_numbers(request_for(train=path, test=path))


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train.csv", "test.csv"),
        ("plain_text/train-00000-of-00001.csv", "plain_text/test-00000-of-00001.csv"),
        ("train/part.csv", "Test/part.csv"),
        ("drugsComTrain_raw.csv", "drugsComTest_raw.csv"),
        ("reviews.csv", "test.csv"),
    ],
)
def test_a_folders_splits_stay_apart(train, test, tmp_path):
    write(tmp_path / train, range(25))
    write(tmp_path / test, range(20, 30))
    trained, validated, tested = split_numbers(request_for(train=str(tmp_path)))
    assert (trained | validated, tested) == (set(range(20)), set(range(20, 30)))
    assert numbers(documents_of(request_for(data=str(tmp_path)))) == set(range(20))


def test_unlabelled_splits(tmp_path):
    write(tmp_path / "train.csv", range(25))
    write(tmp_path / "test.csv", range(20, 30), labelled=False)
    write(tmp_path / "unsupervised.csv", range(28, 40), labelled=False)
    trained, validated, tested = split_numbers(request_for(train=str(tmp_path)))
    assert (trained | validated, tested) == (set(range(20)), set())
    assert numbers(documents_of(request_for(data=str(tmp_path)))) == {*range(20), *range(30, 40)}


def test_imdbs_own_layout(tmp_path):
    for n, folder in enumerate(
        ["train/pos", "train/neg", "train/unsup", "test/pos", "test/neg"] * 4
    ):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / f"{n}_7.txt").write_text(f"Review {n} is here.")
    (tmp_path / "train/urls_pos.txt").write_text("http://example.org/91\nhttp://example.org/92\n")
    trained, validated, tested = split_numbers(request_for(train=str(tmp_path)))
    assert {n % 5 for n in trained | validated} == {0, 1} and {n % 5 for n in tested} == {3, 4}
    assert numbers(documents_of(request_for(data=str(tmp_path)))) == {
        n for n in range(20) if n % 5 < 3
    }


@pytest.mark.parametrize("classes", [["bus", "car", "train"], ["bug", "docs", "test"]])
def test_a_class_may_have_a_splits_name(classes, tmp_path):
    for n, label in enumerate(classes * 3):
        (tmp_path / label).mkdir(exist_ok=True)
        (tmp_path / label / f"test{n}.txt").write_text(f"Ticket {n} is here.")
    splits = splits_of(train=str(tmp_path))
    assert splits.labels == classes and len(splits.train + splits.valid) == 9


def test_a_corpus_folder_holds_only_its_text(tmp_path):
    assert documents_of(request_for(data=str(CASES / "corpus-with-readme"))) == ["Good tea."]
    assert documents_of(request_for(data=str(CASES / "train-and-test"))) == ["Good", "Bad"]
    for name in ("a test drive.txt", "b.txt"):
        (tmp_path / name).write_text("Good.")
    assert documents_of(request_for(data=str(tmp_path))) == ["Good."] * 2


@pytest.mark.parametrize("where", ["flag", "table"])
def test_every_phase_keeps_the_validation_texts_out(where, tmp_path):
    path = write(tmp_path / "a.csv", range(40))
    (config := tmp_path / "a.toml").write_text(f'[finetune]\ntrain = "{path}"')
    labelled = f"--train={path}" if where == "flag" else f"--config={config}"
    *pretraining, finetune = parse(["--phase=all", f"--data={path}", labelled, "--folds=0"])
    trained = split_numbers(finetune)[0]
    assert len(trained) == 36 and all(
        numbers(documents_of(each)) == trained for each in pretraining
    )


def test_a_rating_never_gives_away_the_label_of_a_row_that_is_scored(tmp_path):
    everything, few = write(tmp_path / "a.csv", range(90)), write(tmp_path / "b.csv", range(40))
    command = ["--phase", "polarity", "finetune", "--rating-column=label", f"--train={few}"]
    polarity, finetune = parse([*command, f"--data={everything}"])
    assert split_numbers(finetune)[0] == set(range(40))
    assert numbers(documents_of(polarity)) == set(range(40, 90))
    for data in ([], [f"--data={few}"]):
        polarity, finetune = parse([*command, *data])
        trained, validated, _ = split_numbers(finetune)
        assert len(validated) == 4 and numbers(documents_of(polarity)) == trained


def test_a_corpus_may_join_or_split_the_held_out_texts():
    first, second = (
        "The soup came cold, and an hour after we sat down.",
        "We will not be going back there any time soon.",
    )
    held = HeldOut([f"{first} {second} Awful.", "Fine."])
    assert held.removed_from(first.upper()) == held.removed_from(" fine .") == ""
    assert held.removed_from(f"A title. {second} Awful. Fine.") == "A title. Awful. Fine."


@pytest.fixture
def hub(monkeypatch):
    """A data set on the Hub that is sorted by label. `online` says whether it can be reached."""
    import datasets

    hub = SimpleNamespace(online=True, shards=1)
    texts = [f"A {word} film, number {n}." for word in ("bad", "good") for n in range(20_000)]

    def reached(result):
        if not hub.online:
            raise ConnectionError("offline mode is enabled")
        return result

    data = datasets.Dataset.from_dict({"text": texts})
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *_, **__: reached(data.to_iterable_dataset(hub.shards))
    )
    monkeypatch.setattr(
        "huggingface_hub.dataset_info", lambda *_, **__: reached(SimpleNamespace(sha="abc"))
    )
    return hub


@pytest.mark.parametrize("shards", [1, 100])
def test_a_sample_of_hub_data_is_fair(shards, hub):
    hub.shards, tokenizer = shards, Tokenizer.bundled()
    settings = request_for(data=f"someone/reviews{shards}", max_sentences=1000, max_length=32)
    corpus = open_corpus(settings.corpus_request(), tokenizer, print)
    assert len(corpus) == 1000
    assert 440 < (corpus.codes & ID == tokenizer.vocabulary["good"]).sum() < 560


def test_a_run_on_hub_data_resumes_with_no_network(hub, flags, tmp_path, monkeypatch):
    chosen = f"{flags['word']} --data someone/films --max-sentences 50 --save-every 1"
    with stop_before(monkeypatch, 3):
        run(chosen, tmp_path)
    hub.online = False
    assert "resuming from step 3" in run(chosen, tmp_path)
    with pytest.raises(UserError, match="offline mode"):
        run(f"{chosen} --data someone/other --overwrite", tmp_path)
