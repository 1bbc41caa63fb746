import copy
import hashlib
import tarfile

import pytest
from sacrebleu.dataset import DATASETS

import langdims_jax as ld
from langdims_jax.data.examples import Wanted, read_examples
from tests.helpers import ENGLISH, FRENCH, SHARED, needs_shared

WANTED = Wanted(["fr"], "en", ("devtest", "test"))


def pairs(sets, wanted=WANTED):
    found = read_examples(list(map(str, sets)), wanted)
    return {code: [each[:2] for each in examples] for code, examples in found.items()}


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Points one of sacrebleu's sets at an archive on disk, in its publisher's layout."""

    def point(name, direction, count):
        dataset, archive = copy.copy(DATASETS[name]), tmp_path / f"{name}.tgz"
        with tarfile.open(archive, "w:gz") as tar:
            for member, word in zip(
                dataset.langpairs[direction], ("source", direction), strict=True
            ):
                text = "".join(f'<seg id="{n}"> {name} {word} {n} </seg>\n' for n in range(count))
                (tmp_path / "member").write_text(text)
                tar.add(tmp_path / "member", member)
        dataset.data, dataset.md5 = [archive.as_uri()], None
        dataset._outdir, dataset._rawdir = str(tmp_path / name), str(tmp_path / name / "raw")
        monkeypatch.setitem(DATASETS, name, dataset)
        return archive

    return point


def test_wmt_and_iwslt_come_through_sacrebleu_for_the_languages_that_they_have(publish):
    publish("wmt14", "en-fr", 150)
    publish("wmt18", "en-zh", 150)
    publish("iwslt17", "en-ja", 30)
    found = pairs(["WMT"], WANTED._replace(codes=["fr", "zh"]))
    for code, year in (("fr", 14), ("zh", 18)):
        assert len(set(found[code])) == 100
        assert all(ref == src.replace("source", f"en-{code}") for src, ref in found[code])
        assert found[code][0][0].startswith(f"wmt{year} source")
    assert len(pairs(["iwslt2017"], WANTED._replace(codes=["ja"]))["ja"]) == 30
    with pytest.raises(ld.InputError, match="no Spanish examples in wmt"):
        pairs(["wmt"], WANTED._replace(codes=["fr", "es"]))


def test_a_failed_download_is_named(publish):
    publish("wmt14", "en-fr", 3).unlink()
    with pytest.raises(ld.InputError, match="sacrebleu could not fetch wmt14"):
        pairs(["wmt14"])


@pytest.mark.parametrize(
    "text",
    [
        "en,fr\nOne,Un\nTwo,Deux",
        "source,English,French\nnews,One,Un\nweb,Two,Deux",
        "My test\n\nSOURCE;Reference\nOne;Un\n\nTwo;Deux\n",
        "source,reference,lang\nOne,Un,French\nOne,Eins,de\nTwo,Deux,fra",
    ],
)
def test_tables_of_either_kind_give_the_same_examples(tmp_path, text):
    (tmp_path / "test.csv").write_text(text)
    assert pairs([tmp_path / "test.csv"]) == {"fr": [("One", "Un"), ("Two", "Deux")]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("query,reply\nWhy,So", "no rows under `source` and `reference`"),
        ("source,answer\nWhy,So", "line 2 has no `reference`"),
        ("source,reference\nWhy,So\nHow,", "line 3: the reference is empty"),
        ("source,reference,lang\nWhy,So,de", "nothing from English into French"),
    ],
)
def test_a_table_that_is_no_test_set_is_refused(tmp_path, text, message):
    (tmp_path / "test.csv").write_text(text)
    with pytest.raises(ld.InputError, match=message):
        pairs([tmp_path / "test.csv"])


def test_a_folders_test_split_is_preferred_and_taken_whole(tmp_path):
    for split, part in (("train", slice(5)), ("test", slice(5, 9))):
        for lang, lines in (("en", ENGLISH), ("fr", FRENCH)):
            (tmp_path / f"{split}.{lang}").write_text("\n".join(lines[part]))
    assert pairs([tmp_path])["fr"] == list(zip(ENGLISH[5:9], FRENCH[5:9], strict=True))


@needs_shared
def test_flores_and_the_papers_own_test_pairs():
    wanted = WANTED._replace(codes=["fr", "es"], reference_field="refer")
    papers, flores = (
        pairs([SHARED / name], wanted) for name in ("llama2-13b-outputs", "flores200")
    )
    assert [len(each) for each in (*papers.values(), *flores.values())] == [300, 100, 1012, 1012]


def test_an_archive_that_fails_its_checksum_is_fetched_again(publish):
    archive = publish("wmt14", "en-fr", 3)
    good = archive.read_bytes()
    DATASETS["wmt14"].md5 = [hashlib.md5(good).hexdigest()]
    archive.write_bytes(good[:-9])
    with pytest.raises(ld.InputError, match="could not fetch wmt14"):
        pairs(["wmt14"])
    archive.write_bytes(good)
    assert len(pairs(["wmt14"])["fr"]) == 3
