import shutil
from pathlib import Path

import pytest

import langdims_jax as ld
from langdims_jax.cli import typology
from langdims_jax.cli.main import command_flags
from langdims_jax.data.corpus import corpus_languages
from langdims_jax.typology.batched import pairs_of
from langdims_jax.typology.design import make_design, match_languages
from tests.helpers import SHARED, needs_shared
from tests.studies import write_table

LANGS = ["eng", "fra", "German", "hi", "tur", "jpn", "nob", "kea"]


def design(wals, langs=LANGS, **choices):
    wals, analysis = ld.read_wals(wals), ld.Analysis(**choices)
    return make_design(wals, *match_languages(wals, langs, analysis.matches), analysis)


def test_everything_left_out_has_a_reason(wals):
    made = design(wals)
    assert [row.id for _, row in made.languages] == [
        "ger",
        "eng",
        "fre",
        "hin",
        "jpn",
        "nor",
        "tur",
    ]
    assert [(x.id, x.group) for x in made.features] == [("81A", "Word Order"), ("138A", "Lexicon")]
    assert made.features[0].values == {"SOV": (3, 4, 6), "SVO": (1, 2, 5)}
    assert [x[:2] for x in made.left_out] == [
        ("language", "kea"),
        ("value", "81A: None"),
        ("feature", "1A"),
    ]
    assert made.left_out[1].reason == "Only German has it."


def test_the_strict_rule_drops_the_whole_feature(wals):
    assert [feature.id for feature in design(wals, strict=True).features] == ["138A"]


def test_matches_and_groups_can_be_given(wals):
    made = design(wals, matches={"de": "GTI", "kea": "fin"}, groups={"Mine": ["81a"]})
    assert [(x.group, x.values) for x in made.features] == [
        ("Mine", {"SOV": (0, 3, 4, 7), "SVO": (1, 2, 5, 6)})
    ]


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"features": "999Z"}, "no feature 999Z"),
        ({"features": ["1A"]}, "No feature can be scored"),
        ({"matches": {"de": "xyz"}}, "no language with the code 'xyz'"),
        ({"matches": {"zu": "ger"}}, "not among the languages"),
        ({"groups": {"a": ["1A"], "b": ["1A"]}}, "two groups"),
        ({"draws": 2}, "draws"),
    ],
)
def test_bad_choices_are_refused(wals, choices, message):
    with pytest.raises(ld.InputError, match=message):
        design(wals, **choices)


def test_tables_saved_by_a_spreadsheet_read_the_same(wals, tmp_path):
    for table in (wals / "cldf").iterdir():
        header, body = table.read_text().replace(",", ";").split("\n", 1)
        (tmp_path / table.name).write_text(f"Title\n\n{header.upper()}\n;;\n{body}", "utf-8-sig")
    assert ld.read_wals(tmp_path) == ld.read_wals(wals)


@pytest.mark.parametrize(
    ("row", "message"), [("eng,81A,1,", "second value"), ("x,81A,1,", "unknown")]
)
def test_a_faulty_value_is_refused_by_line(wals, tmp_path, row, message):
    shutil.copytree(wals, tmp_path, dirs_exist_ok=True)
    with (tmp_path / "cldf" / "values.csv").open("a") as file:
        file.write(row)
    with pytest.raises(ld.InputError, match=rf"values.csv, line \d+: .*{message}"):
        ld.read_wals(tmp_path)


@needs_shared
def test_the_real_tables_give_the_reference_design(monkeypatch):
    wals, flores = ld.read_wals(SHARED / "wals"), corpus_languages(SHARED / "flores101")
    languages, left_out = match_languages(wals, flores, {})
    matched = {name: row.id for name, row in languages}
    assert len(flores) == 102
    assert [each.name for each in left_out] == ["kea"]
    expected = {"deu": "ger", "nob": "nor", "hrv": "scr", "srp": "scr", "zho_trad": "mnd"}
    assert expected.items() <= matched.items()

    monkeypatch.chdir(Path(__file__).parents[2])
    values = command_flags("typology")
    values(["typology", "--flagfile=experiments/typology/mbert.flags"])
    made = make_design(
        wals, *match_languages(wals, values.langs, {}), typology.analysis_from(values)
    )
    groups = [feature.values.values() for feature in made.features]
    assert (len(made.languages), len(groups)) == (69, 75)
    assert (sum(map(len, groups)), sum(len(pairs_of(each)) for each in groups)) == (238, 294)


def test_grambanks_tables_are_matched_by_name_and_give_families(tmp_path):
    rows = [
        ("stan1290", "French", "Indo-European"),
        ("mode1248", "Modern Greek", "Indo-European"),
        ("mand1415", "Mandarin Chinese", "Sino-Tibetan"),
        ("stan1318", "Standard Arabic", "Afro-Asiatic"),
        ("sout1528", "Serbian-Croatian-Bosnian", "Indo-European"),
        ("basq1248", "Basque", ""),
    ]
    header = "ID", "Glottocode", "Name", "Family_name", "ISO639P3code"
    write_table(tmp_path / "languages.csv", [header, *((x[0], *x, "") for x in rows)])
    write_table(tmp_path / "parameters.csv", [("ID", "Name"), ("GB020", "Articles")])
    values = [(row[0], "GB020", n % 2) for n, row in enumerate(rows)]
    write_table(tmp_path / "values.csv", [("Language_ID", "Parameter_ID", "Value"), *values])
    wals, analysis = ld.read_wals(tmp_path), ld.Analysis(within_families=True)
    found = [wals.match(lang) for lang in ("fra", "ell", "zho_simpl", "ara", "hrv", "eus")]
    assert [(x.id, x.family) for x in found] == [(x[0], x[2] or x[1]) for x in rows]
    apart, _ = match_languages(wals, ["fra", "zho", "ara", "eus"], {})
    with pytest.raises(ld.InputError, match="share their family"):
        make_design(wals, apart, [], analysis)


def test_grambank_brings_its_groups_areas_and_places(tmp_path, monkeypatch):
    tables, docs = (
        tmp_path / "grambank-1.0.3/cldf",
        tmp_path / "grambank-1.0.3/docs/feature_groupings",
    )
    tables.mkdir(parents=True)
    docs.mkdir(parents=True)
    header = "ID", "Name", "Macroarea", "Latitude", "Longitude", "Family_name", "lineage"
    row = (
        "stan1290",
        "French",
        "Eurasia",
        "48",
        "2,5",
        "Indo-European",
        "indo1319/clas1257/ital1284",
    )
    write_table(tables / "languages.csv", [header, row])
    write_table(tables / "parameters.csv", [("ID", "Name"), ("GB020", "Articles"), ("GB9", "New")])
    write_table(
        tables / "values.csv", [("Language_ID", "Parameter_ID", "Value"), (row[0], "GB020", 1)]
    )
    groups = [
        ("Feature_ID", "Main_domain", "Finer_grouping"),
        ("GB020", "nominal domain", "deixis"),
    ]
    write_table(docs / "feature_grouping_for_analysis.csv", groups)
    monkeypatch.setattr("langdims_jax.data.downloads._fetch", {"grambank": tmp_path}.get)
    grambank = ld.read_wals("Grambank")
    assert [feature.area for feature in grambank.features.values()] == ["deixis", "Other"]
    assert grambank.match("fr")[5:8] == ("indo1319/clas1257", "Eurasia", (48, 2.5))
