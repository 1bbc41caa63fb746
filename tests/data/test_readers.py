import csv
import io
import json

import openpyxl
import pytest

import langdims_jax as ld
from langdims_jax.data import text
from langdims_jax.data.corpus import corpus_languages
from langdims_jax.data.downloads import SAMPLE
from langdims_jax.data.languages import language_code
from langdims_jax.data.prompts import read_prompts
from tests.helpers import SHARED, needs_shared

PAIRS = [
    ('"Well," she said; no.', "« Eh bien », dit-elle ; non."),
    ("NA", "null"),
    ("007", "a\u2028b"),
    ('He said "hi"', "Il a dit salut"),
]


def delimited(rows, delimiter=","):
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return content.getvalue()


CLEAN = [("en", "fr"), *PAIRS]
TABLES = {
    "clean.csv": delimited(CLEAN),
    "semicolons.csv": delimited(CLEAN, ";"),
    "windows.CSV": "\ufeff" + delimited(CLEAN).replace("\n", "\r\n").rstrip(),
    "titled.csv": delimited([("English sentences", "French sentences"), ("French",), (), *CLEAN]),
    "gaps.csv": delimited([CLEAN[0], ("", ""), *PAIRS, (), ("only one side", "")]),
    "names.csv": delimited([("id", " ENGLISH ", "fra_Latn"), *((1, *pair) for pair in PAIRS)]),
    "spreadsheet.tsv": delimited(CLEAN, "\t"),
    "raw.tsv": "".join(f"{en}\t{fr}\n" for en, fr in CLEAN),
    "rows.jsonl": "\n\n".join(json.dumps({"en": a, "fr": b}, ensure_ascii=False) for a, b in PAIRS),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(TABLES[name].encode())
    assert ld.read_corpus(tmp_path / name, ["en", "fr"]).pairs("en", "fr") == PAIRS


def test_xlsx(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in [("My corpus",), (), *CLEAN]:
        sheet.append(row)
    book.save(tmp_path / "corpus.xlsx")
    assert ld.read_corpus(tmp_path / "corpus.xlsx", ["en", "fr"]).pairs("en", "fr") == PAIRS


def test_an_open_quotation_mark_in_a_tsv_swallows_no_row(tmp_path):
    (tmp_path / "c.tsv").write_text('en\tfr\n"One\tUn\ntwo"\tdeux\n')
    pairs = ld.read_corpus(tmp_path / "c.tsv", ["en", "fr"]).pairs("en", "fr")
    assert pairs == [('"One', "Un"), ('two"', "deux")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.csv", b"en,fr\nHi, you,Salut\n", "line 2: 3 cells under 2 columns"),
        ("c.csv", b'en,fr\na,b\n"open,c\nd,e\n', "line 3: a quotation mark"),
        ("c.csv", b"en,fr\na,caf\xe9\n", "line 2: not UTF-8"),
        ("c.csv", b"en,fr,French\na,b,c\n", "fr and French name one language"),
        ("c.csv", b"en,de\na,b\n", "no French"),
        ("c.csv", b"a,b\n", "no header row"),
        ("c.csv", b"text,lang\nSalut,fr\nHi,en\nOui,fr\n", "a column for each language"),
        ("c.csv", b"en,fr\n", "empty"),
        ("c.jsonl", b'{"en": "a", "fr": "b"}\n{"en"\n', "line 2: not a line of JSON"),
        ("c.jsonl", b'{"en": "a", "fr": [1]}\n', "line 1: `fr` must be text"),
        ("c.xlsx", b"text", "xlsx"),
    ],
)
def test_bad_tables_name_file_line_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ld.InputError, match=message) as error:
        ld.read_corpus(tmp_path / name, ["en", "fr"])
    assert name in str(error.value)


@pytest.mark.parametrize(
    "names",
    [
        ("en.txt", "fr.txt"),
        ("train.en", "train.fr"),
        ("a.en-fr.en", "a.en-fr.fr"),
        ("eng_Latn.devtest", "FRENCH.TXT"),
    ],
)
def test_folders_stay_aligned_across_blank_lines(tmp_path, names):
    (tmp_path / names[0]).write_bytes("\ufeffone\r\n\r\nth\u2028ree\r\n\r\n".encode())
    (tmp_path / names[1]).write_bytes(b"un\ndeux\ntrois")
    (tmp_path / f"._{names[1]}").write_bytes(b"\0")
    pairs = ld.read_corpus(tmp_path, ["en", "fr"]).pairs("en", "fr")
    assert pairs == [("one", "un"), ("th\u2028ree", "trois")]


def test_splits(tmp_path):
    for split in ("test", "valid"):
        (tmp_path / f"{split}.fr").write_text(split)
    with pytest.raises(ld.InputError, match="several French files"):
        ld.read_corpus(tmp_path, ["fr"])
    (tmp_path / "train.fr").write_text("train")
    assert ld.read_corpus(tmp_path, ["fr"])["fr"] == ["train"]
    assert ld.read_corpus(tmp_path, ["fr"], split="test")["fr"] == ["test"]


def test_languages_from_different_splits_are_not_paired(tmp_path):
    for name in ("train.en", "test.en", "test.fr"):
        (tmp_path / name).write_text(name)
    assert ld.read_corpus(tmp_path, ["en", "fr"]).pairs("en", "fr") == [("test.en", "test.fr")]


@needs_shared
def test_flores_defaults_to_dev():
    assert len(ld.read_corpus(SHARED / "flores200", ["Chinese", "ar"])["zh"]) == 997
    assert len(ld.read_corpus(SHARED / "flores200", ["ko"], split="devtest")["ko"]) == 1012


def test_the_sample_is_aligned_and_in_its_languages():
    langs = [path.stem for path in SAMPLE.glob("*.txt")]
    corpus = ld.read_corpus("sample", langs)
    assert len(langs) == 10
    for lang in langs:
        assert len(set(corpus[lang])) == 100 and ld.score(corpus[lang], lang).acc >= 90


def test_prompts(tmp_path):
    (tmp_path / "p.txt").write_text("one, two\n\nthree\n")
    (tmp_path / "p.csv").write_text('Title\nPrompt\n"one, two"\n\nthree\n')
    (tmp_path / "semicolon_locale.csv").write_text("prompt\none, two\nthree\n")
    for name, lines in [("p.txt", [1, 3]), ("p.csv", [3, 5]), ("semicolon_locale.csv", [2, 3])]:
        rows = read_prompts(tmp_path / name)
        assert [row.text("prompt") for row in rows] == ["one, two", "three"]
        assert [row.line for row in rows] == lines


@pytest.mark.parametrize(
    ("code", "names"),
    [
        ("fr", ["fr", "FRA", "fre", "fra_Latn", "FRA_LATN", "french", " French", "fr-CA"]),
        ("zh", ["zho_Hans", "cmn", "Chinese", "zho_simpl", "zh-CN"]),
        ("zh-Hant", ["zho_Hant", "zho_trad", "zh-TW"]),
        ("ja", ["jpn_Jpan", "Japanese"]),
        ("ko", ["kor_Hang", "Korean"]),
        ("ar", ["arb_Arab", "ara"]),
    ],
)
def test_language_names(code, names):
    assert {language_code(name) for name in names} == {code}


@pytest.mark.parametrize("name", ["", "xx", "Frenchish", "French sentences", "und", "12"])
def test_unknown_languages(name):
    with pytest.raises(ld.InputError, match="Unknown language"):
        language_code(name)


def test_flores_languages_that_share_a_code_are_told_apart(tmp_path):
    for name in ("pes_Arab", "prs_Arab", "eng_Latn"):
        (tmp_path / f"{name}.dev").write_text(name)
    assert corpus_languages(tmp_path) == ["eng_Latn", "pes_Arab"]
    for lang, expected in {"Persian": "pes_Arab", "PRS_Arab": "prs_Arab"}.items():
        assert ld.read_corpus(tmp_path, [lang])[lang] == [expected]


def test_a_cell_may_hold_a_newline(tmp_path):
    pairs = [("one\ntwo", "un\ndeux"), ("three", "trois")]
    for name, separator in (("c.csv", ";"), ("c.tsv", "\t")):
        (tmp_path / name).write_text(delimited([CLEAN[0], *pairs], separator), newline="\r\n")
        assert ld.read_corpus(tmp_path / name, ["en", "fr"]).pairs("en", "fr") == pairs


def test_a_workbook_with_a_far_styled_cell_and_a_nameless_column(tmp_path):
    book = openpyxl.Workbook()
    for row in [CLEAN[0], *((*pair, "a note") for pair in PAIRS)]:
        book.active.append(row)
    book.active["XFD100000"].style = "Title"
    book.save(tmp_path / "c.xlsx")
    assert ld.read_corpus(tmp_path / "c.xlsx", ["en", "fr"]).pairs("en", "fr") == PAIRS


def test_input_past_the_limits_is_refused(tmp_path, monkeypatch):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(3 << 29)
    with pytest.raises(ld.InputError, match="huge.txt holds 1.5 GiB"):
        read_prompts(tmp_path / "huge.txt")
    for name in ("long.txt", "long.csv"):
        (tmp_path / name).write_text("prompt\n" + "a" * (text.LONGEST_TEXT + 1))
        with pytest.raises(ld.InputError, match="line 2: a text of 1,048,577 characters"):
            [row.text("prompt") for row in read_prompts(tmp_path / name)]
    openpyxl.Workbook().save(tmp_path / "packed.xlsx")
    monkeypatch.setattr(text, "LARGEST_FILE", (tmp_path / "packed.xlsx").stat().st_size)
    with pytest.raises(ld.InputError, match="packed.xlsx holds"):
        read_prompts(tmp_path / "packed.xlsx")
