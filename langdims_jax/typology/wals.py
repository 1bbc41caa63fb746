"""Reads WALS or Grambank from its CLDF tables, and finds a language's row in it."""

import collections
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from langdims_jax.data.downloads import locate
from langdims_jax.data.languages import find_language, language_code, language_named
from langdims_jax.data.tables import read_table
from langdims_jax.errors import InputError

# Languages that WALS files under another ISO code.
_FILED_UNDER = {"nb": "nor", "nn": "nor", "hr": "hbs", "sr": "hbs", "ps": "pst"}
_UNGROUPED = "Other"
_GRAMBANK_GROUPS = "docs/feature_groupings/feature_grouping_for_analysis.csv"


class WalsLanguage(NamedTuple):
    id: str
    name: str
    family: str
    iso_codes: frozenset[str]
    glottocode: str = ""
    genus: str = ""
    area: str = ""
    place: tuple[float, float] | None = None  # latitude and longitude
    script: str = ""  # that of its sentences in a study


class WalsFeature(NamedTuple):
    id: str
    name: str
    area: str


@dataclasses.dataclass(frozen=True)
class Wals:
    languages: Mapping[str, WalsLanguage]
    features: Mapping[str, WalsFeature]
    values: Mapping[str, Mapping[str, str]]  # by language id, then feature id: the value's name

    def match(self, lang: str) -> WalsLanguage | None:
        """Of the rows with this language's ISO code, the one with most values."""
        code = language_code(lang).partition("-")[0]
        rows = [
            row
            for row in self.languages.values()
            if row.id in self.values
            and any(code == _base(iso) or iso == _FILED_UNDER.get(code) for iso in row.iso_codes)
        ]
        named = [row for row in rows if lang.casefold().partition("_")[0] in row.iso_codes]
        return max(named or rows, key=lambda row: len(self.values[row.id]), default=None)


def _base(iso: str) -> str:
    return (find_language(iso) or iso).partition("-")[0]


def read_wals(wals: str | os.PathLike[str] = "wals") -> Wals:
    """Reads a folder of CLDF tables, or a release that holds one. "wals" downloads v2020.4,
    "grambank" downloads v1.0.3, and "sample" is five features of the built-in languages."""
    path = locate(os.fspath(wals), ["wals", "grambank", "sample"], "WALS data")
    root = path if path.is_dir() else path.parent
    places = ("values.csv", "cldf/values.csv", "*/cldf/values.csv")
    if not (found := [file for place in places for file in sorted(root.glob(place))]):
        raise InputError(f"{path} has no values.csv, so it is not WALS in CLDF form.")
    folder = found[0].parent

    def names(table: str, column: str = "name") -> dict[str, str]:
        """A table that only adds labels may be missing."""
        file = folder / f"{table}.csv"
        return (
            {row["id"]: row[column] for _, row in _rows(file, "id", column)}
            if file.exists()
            else {}
        )

    areas, chapters, codes = names("areas"), names("chapters", "area_id"), names("codes")
    groups = {
        row["feature_id"]: row["finer_grouping"]
        for file in folder.parent.glob(_GRAMBANK_GROUPS)
        for _, row in _rows(file, "feature_id", "finer_grouping")
    }
    features = {}
    for _, row in _rows(folder / "parameters.csv", "id", "name"):
        group = groups.get(row["id"]) or areas.get(chapters.get(row["chapter_id"], ""), _UNGROUPED)
        features[row["id"]] = WalsFeature(row["id"], row["name"], group)
    languages = {each.id: each for each in _languages(folder / "languages.csv")}
    language_ids, feature_ids = ({key.casefold(): key for key in x} for x in (languages, features))
    values: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for place, row in _rows(folder / "values.csv", "language_id", "parameter_id", "value"):
        given = row["language_id"], row["parameter_id"]
        language, feature = (
            language_ids.get(given[0].casefold()),
            feature_ids.get(given[1].casefold()),
        )
        if not language or not feature:
            raise InputError(
                f"{place}: the language {given[0]!r} or feature {given[1]!r} is unknown."
            )
        if row["value"] not in ("", "?"):  # CLDF's marks for a missing value
            value = codes.get(row["code_id"] or f"{feature}-{row['value']}") or row["value"]
            if values[language].setdefault(feature, value) != value:
                raise InputError(f"{place}: {language} has a second value for {feature}.")
    return Wals(languages, features, dict(values))


def _languages(path: Path) -> Iterator[WalsLanguage]:
    """In a table without ISO codes, such as Grambank's, they follow from the names."""
    placed = list(_rows(path, "id", "name"))
    rows = [row for _, row in placed]
    codes = [f"{row['iso639p3code']} {row['iso_codes']}".casefold().split() for row in rows]
    if not any(codes):
        codes = [_codes_of(row["name"]) for row in rows]
    for (place, row), own in zip(placed, codes, strict=True):
        family = row["family"] or row["family_name"]
        # WALS puts creoles and sign languages in "other", which is no family.
        family = row["name"] if family in ("", "other") else family
        branch = "/".join(row["lineage"].split("/")[:2])  # Grambank has no genera
        yield WalsLanguage(
            *(row["id"], row["name"], family, frozenset(own), row["glottocode"]),
            *(row["genus"] or branch, row["macroarea"], _position(place, row)),
        )


def _position(place: str, row: Mapping[str, str]) -> tuple[float, float] | None:
    if not row["latitude"] or not row["longitude"]:
        return None
    try:
        north, east = (float(row[key].replace(",", ".")) for key in ("latitude", "longitude"))
    except ValueError as error:
        raise InputError(f"{place}: the latitude and longitude must be in degrees.") from error
    return north, east


def _codes_of(name: str) -> list[str]:
    """Glottolog's names, as in "Modern Greek", "Standard Malay" and "Serbian-Croatian-Bosnian"."""
    name = re.sub("^(Modern|Standard|Nuclear|Eastern(?= Armenian)|Western(?= Farsi)) ", "", name)
    parts = name.split("-") if name.startswith("Serbian-") else [name]
    return [code for part in parts if (code := language_named(part))]


def _rows(path: Path, *columns: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row's place, and its cells by column in lower case; a column it lacks is empty."""
    for row in read_table(
        path,
        lambda cells: set(columns) <= {cell.strip().casefold() for cell in cells},
        " and ".join(columns),
    ):
        cells = ((name.casefold(), cell.strip()) for name, cell in row.fields.items())
        yield row.place, collections.defaultdict(str, cells)
