"""Corpora and prompts in the forms that the field keeps them in."""

import datetime
import gzip
import json
import tracemalloc

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import langdims_jax as ld
from langdims_jax.data.corpus import corpus_languages
from langdims_jax.data.examples import Wanted, read_examples
from langdims_jax.data.languages import language_key, language_name
from langdims_jax.data.prompts import read_prompts

PAIRS = [("Good morning", "Ẹ káàárọ̀"), ("Thanks, friend", "O ṣeun, ọ̀rẹ́")]
ROWS = [{"en": en, "yor": yo} for en, yo in PAIRS]
NESTED = [{"id": n, "translation": row} for n, row in enumerate(ROWS)]
TSV = "en\tyo\n" + "".join(f"{en}\t{yo}\n" for en, yo in PAIRS)
OTHER = "en\tyo\nOther\tMíràn\n"
TMX = """<?xml version="1.0" encoding="{}"?><!DOCTYPE tmx SYSTEM "tmx14.dtd"><tmx><header/><body>
<tu><tuv xml:lang="EN-US"><seg>Good <bpt>&lt;b></bpt><hi>morning</hi><ept>&lt;/b></ept></seg></tuv>
<tuv xml:lang="yo"><seg>Ẹ káàárọ̀</seg></tuv></tu>
<tu><tuv xml:lang="en-US"><seg>Alone</seg></tuv></tu>
<tu><tuv lang="yo"><seg>O ṣeun, ọ̀rẹ́</seg></tuv>
<tuv lang="en-US"><seg>Thanks, friend</seg></tuv></tu>
</body></tmx>"""


def lines(rows):
    return "\n".join(map(json.dumps, rows))


def texts(side, order=1):
    return [{"id": n, "text": pair[side]} for n, pair in enumerate(PAIRS)][::order]


def write(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(exist_ok=True)
        if name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(content), path)
        else:
            content = content.encode() if isinstance(content, str) else content
            path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return path


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append([x[0] if isinstance(x, tuple) else x for x in row])
            for cell, given in zip(sheet[sheet.max_row], row, strict=False):
                cell.number_format = given[1] if isinstance(given, tuple) else cell.number_format
    book.active = len(sheets) - 1
    book.save(path)
    return path


def pairs(path):
    return ld.read_corpus(path, ["en", "yo"]).pairs("en", "yo")


FILES = {
    "nested.jsonl": lines(NESTED),
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(NESTED, indent=2),
    "wrapped.json": json.dumps({"data": ROWS}, indent=2),
    "fenced.json": f"```json\n{json.dumps(ROWS)}\n```\n",
    "fenced.tsv": f"```\n{TSV}```",
    "lines.json": lines(ROWS),
    "pairs.tsv.gz": TSV,
    "nested.jsonl.gz": lines(NESTED),
    "flat.parquet": [row | {"when": datetime.date(2020, 1, 1)} for row in ROWS],
    "nested.parquet": NESTED,
    "memory.tmx": TMX.format("UTF-8"),
    "wide.tmx.gz": TMX.format("UTF-16").encode("utf-16"),
    "from Excel.txt": TSV,
    "yor.txt": "".join(f"{en}\t{yo}\tCC-BY 2.0 (France) Attribution\n" for en, yo in PAIRS),
    "pasted.tsv": "en\tyo\n{}\t{}\nYO\ten\n{}\t{}\n".format(*PAIRS[0], *PAIRS[1][::-1]),
}
FOLDERS = {
    "splits": {"test.tsv": OTHER, "train.tsv": TSV, "README.md": "About"},
    "one table": {"pairs.tsv": TSV},
    "shards": {
        "data/test-00000-of-00001.parquet": [{"en": "a", "yo": "b"}],
        **{f"data/train-0000{n}-of-00002.parquet": [row] for n, row in enumerate(NESTED)},
    },
    "named by pair": {"train.en-yo.jsonl": lines(NESTED)},
    "gzipped": {
        "train.en.gz": "\n".join(x["en"] for x in ROWS),
        "train.yo.gz": "\n".join(x["yor"] for x in ROWS),
    },
    "flores+": {"dev/eng_Latn.parquet": texts(0), "dev/yor_Latn.parquet": texts(1, -1)},
    "flores+ lines": {"dev/eng_Latn.jsonl": lines(texts(0)), "dev/yor_Latn.jsonl": lines(texts(1))},
    "tatoeba": {"yor.txt": FILES["yor.txt"], "_about.txt": "About"},
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_its_pairs(tmp_path, name):
    assert pairs(write(tmp_path, {name: FILES[name]})) == PAIRS


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_gives_its_pairs_as_a_corpus_and_as_a_test_set(tmp_path, name):
    write(tmp_path, FOLDERS[name])
    assert pairs(tmp_path) == PAIRS
    found = read_examples([str(tmp_path)], Wanted(["yo"], "en", ("train", "dev")))["yo"]
    assert [each[:2] for each in found] == PAIRS
    if name != "tatoeba":
        assert set(map(language_key, corpus_languages(tmp_path))) == {"en", "yo"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"yor.txt": "Hi\tBáwo\nGo\tLọ\n"}, "has columns"),
        ({"train.parquet.gz": b"x"}, "as Parquet"),
        ({"train.tmx": "<tmx><tu>"}, "as TMX"),
        ({"train.json": '[\n{"en": "a"},\n{"en"}]'}, "line 3"),
        ({"train.tsv": 'en\tyo\n"a\nb"\tc\nd\n'}, "line 2: a quotation closes in a later"),
        ({"train.csv": "en,yo\na,#N/A\n"}, "line 2: `yo` holds #N/A"),
    ],
)
def test_what_cannot_be_read_is_refused_truthfully(tmp_path, files, message):
    write(tmp_path, files)
    with pytest.raises(ld.InputError, match=message):
        pairs(tmp_path)


def test_a_cut_archive_is_refused(tmp_path):
    (path := tmp_path / "x.tsv.gz").write_bytes(gzip.compress(TSV.encode())[:-9])
    with pytest.raises(ld.InputError, match="Cannot read"):
        pairs(path)


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ("en", "src.eng"),
        ("en-GB", "ref.eng-GB"),
        ("Portuguese", "ref.por"),
        ("pt_BR", "ref.por-BR"),
        ("Norwegian", "nob_Latn.dev"),
        ("nn", "nno_Latn.dev"),
        ("Pashto", "pbt_Arab.dev"),
        ("azb", "azb_Arab.dev"),
        ("Azerbaijani", "azj_Latn.dev"),
        ("Quechua", "quy_Latn.dev"),
        ("Tagalog", "tgl_Latn.dev"),
        ("Catalan", "cat_Latn.dev"),
        ("cat_Latn_vale1252", "cat_Latn_vale1252.dev"),
    ],
)
def test_the_closest_name_wins(tmp_path, wanted, expected):
    flores = (
        "nob_Latn nno_Latn pbt_Arab azb_Arab azj_Latn quy_Latn tgl_Latn cat_Latn cat_Latn_vale1252"
    )
    names = [
        "src.eng",
        "ref.eng-GB",
        "ref.por",
        "ref.por-BR",
        *(f"{x}.dev" for x in flores.split()),
    ]
    write(tmp_path, {name: name for name in names})
    assert ld.read_corpus(tmp_path, [wanted], optional=["en", "pt"])[wanted] == [expected]


def test_a_related_language_or_another_script_does_not_stand_in(tmp_path):
    write(tmp_path, {"ind_Latn.dev": "a", "zho_Hant.dev": "b"})
    for lang in ("Malay", "Chinese"):
        with pytest.raises(ld.InputError, match=f"has no {lang}"):
            ld.read_corpus(tmp_path, [lang])


def test_src_and_tgt_are_plain_names(tmp_path):
    path = write(tmp_path, {"x.csv": "SRC,tgt,ref\na,b,c"})
    assert ld.read_corpus(path, ["src", "tgt"], any_name=True).pairs("src", "tgt") == [("a", "b")]
    assert [language_name(language_key(x)) for x in ("src", "tgt", "ref")] == ["src", "tgt", "ref"]


def test_a_workbook_gives_all_of_its_visible_rows(tmp_path):
    header = "en", "yo"
    sheets = {"hidden": [header, ("old", "old")], "a": [header, PAIRS[0]], "notes": [["en"], ["x"]]}
    assert pairs(workbook(tmp_path / "x.xlsx", **sheets, b=[header[::-1], PAIRS[1][::-1]])) == PAIRS


def test_cells_are_read_as_they_are_shown(tmp_path):
    shown = {"50%": (0.5, "0%"), "007": (7, "000"), "1,234.50": (1234.5, "#,##0.00"), "TRUE": True}
    shown |= {"0.3": 0.1 + 0.2, "-3": (-2.5, "0"), "12.5%": (0.125, "0.0%")}
    rows = [[cell, datetime.date(2020, 1, 2)] for cell in shown.values()]
    path = workbook(tmp_path / "x.xlsx", a=[["prompt", "date"], *rows])
    assert [row.text("prompt") for row in read_prompts(path)] == list(shown)


@pytest.mark.parametrize("cell", ["#N/A", "=A1&A2", datetime.date(2020, 1, 2), (5, '"$"0')])
def test_a_cell_whose_text_is_unknown_is_refused(tmp_path, cell):
    with pytest.raises(ld.InputError, match="line 2: `yo` holds"):
        pairs(workbook(tmp_path / "x.xlsx", a=[["en", "yo"], ["a", cell]]))


@pytest.mark.parametrize(
    "rows",
    [
        [('"Hello', 'Báwo"'), ("b", "c")],
        [("a", '"One'), ('two"', "b")],
        [("a", '"One'), ("b", "two"), ("c", 'three"')],
        [('"Quoted."', "a"), ('He said "hi"', "b")],
    ],
)
def test_quotation_marks_in_a_tsv_stay_as_typed(tmp_path, rows):
    assert (
        pairs(write(tmp_path, {"x.tsv": "\n".join(map("\t".join, [("en", "yo"), *rows]))})) == rows
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.csv", "prompt\nDear Sir,\na;b|c\td\n"),
        ("x.csv", "prompt\nDear Sir,\nPrompt\na;b|c\td\n"),
        ("x.txt", 'My sheet\t\nid\tPrompt\n1\t"Dear Sir,"\n2\t"a;b|c\td"\n'),
        ("x.txt", 'prompt\n"Dear Sir,"\n"a;b|c\td"\n'),
        ("x.txt.gz", "Dear Sir,\na;b|c\td\n"),
    ],
)
def test_prompts_stay_as_typed(tmp_path, name, content):
    rows = read_prompts(write(tmp_path, {name: content}))
    assert [row.text("prompt") for row in rows] == ["Dear Sir,", "a;b|c\td"]


def test_a_table_takes_little_more_memory_than_its_wanted_text(tmp_path):
    rows = (
        f"{n}\t{'english ' * 12}{n}\t{'yoruba ' * 12}{n}\t{'note ' * 9}\n" for n in range(20_000)
    )
    path = write(tmp_path, {"x.tsv": "id\ten\tyo\tnote\n" + "".join(rows)})
    ld.read_corpus("sample", ["en", "English"])  # the names of languages load once
    tracemalloc.start()
    ld.read_corpus(path, ["en", "yo"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * path.stat().st_size
