"""A small WALS, corpus and encoder."""

import csv
import random

import pytest

from tests.encoders import make_encoder
from tests.helpers import ENGLISH

# WALS code, ISO code, family, and the values of 81A, 138A and 1A.
ROWS = [
    ("eng", "eng", "Indo-European", "2", "2", "1"),
    ("fre", "fra", "Indo-European", "2", "2", "1"),
    ("ger", "deu", "Indo-European", "7", "2", "1"),
    ("gti", "deu", "Indo-European", "1", "", ""),
    ("hin", "hin", "Indo-European", "1", "1", "1"),
    ("tur", "tur", "Altaic", "1", "1", "2"),
    ("jpn", "jpn", "Japanese", "1", "1", ""),
    ("fin", "fin", "Uralic", "2", "2", ""),
    ("nor", "nor", "Indo-European", "2", "?", ""),
    ("amh", "amh", "Afro-Asiatic", "1", "1", ""),
]


def write_table(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


@pytest.fixture(scope="session")
def wals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wals") / "cldf"
    folder.mkdir()
    features = [("81A", "Order <b>", "81"), ("138A", "=Tea", "138"), ("1A", "Consonants", "1")]
    values = [
        (row[0], feature[0], value, f"{feature[0]}-{value}")
        for row in ROWS
        for feature, value in zip(features, row[3:], strict=True)
        if value
    ]
    tables = {
        "languages": [
            ("ID", "ISO639P3code", "Family", "Name"),
            *((*x[:3], x[0].title()) for x in ROWS),
        ],
        "parameters": [("ID", "Name", "Chapter_ID"), *features],
        "chapters": [("ID", "Area_ID"), ("81", "6"), ("138", "9"), ("1", "1")],
        "areas": [("ID", "Name"), ("6", "Word Order"), ("9", "Lexicon"), ("1", "Phonology")],
        "codes": [("ID", "Name"), ("81A-1", "SOV"), ("81A-2", "SVO"), ("81A-7", "None")],
        "values": [("Language_ID", "Parameter_ID", "Value", "Code_ID"), *values],
    }
    for name, rows in tables.items():
        write_table(folder / f"{name}.csv", rows)
    return folder.parent


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """English with other words dropped for each language; one in a script that the model lacks."""
    folder = tmp_path_factory.mktemp("corpus")
    for lang in ("eng", "fra", "deu", "hin", "tur", "jpn", "fin", "nob", "kea"):
        rng = random.Random(lang)
        lines = (" ".join(rng.sample(line.split()[:5], 4)) for line in ENGLISH[:60])
        (folder / f"{lang}.txt").write_text("\n".join(lines), encoding="utf-8")
    (folder / "amh.txt").write_text("አማርኛ ቋንቋ\n" * 60, encoding="utf-8")
    (folder / "README.txt").write_text("About these files.")
    return folder


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return make_encoder(tmp_path_factory.mktemp("bert"))
