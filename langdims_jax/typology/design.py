"""Which languages and features a study has, and why the others are left out."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from langdims_jax.data.languages import language_code
from langdims_jax.errors import InputError
from langdims_jax.typology.analysis import Analysis
from langdims_jax.typology.strata import USUAL, Strata
from langdims_jax.typology.wals import Wals, WalsLanguage

Group = tuple[int, ...]  # the languages that are averaged, by index, in rising order


class Language(NamedTuple):
    name: str  # as the corpus or the user writes it
    wals: WalsLanguage


class Feature(NamedTuple):
    id: str
    name: str
    group: str
    values: Mapping[str, Group]  # the languages with each value


class LeftOut(NamedTuple):
    kind: str  # language, feature, value or similarity
    name: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Design:
    languages: Sequence[Language]
    features: Sequence[Feature]
    left_out: Sequence[LeftOut]
    strata: Sequence[Strata] = ()  # the shuffles of SVCCA
    prediction_strata: Sequence[Strata] = ()


def match_languages(
    wals: Wals, names: Iterable[str], matches: Mapping[str, str], scripts: Mapping[str, str] = {}
) -> tuple[list[Language], list[LeftOut]]:
    """In the order of their codes, so that the order of the user's list changes no result."""
    by_code = {language_code(name): name for name in names}
    by_id = {row.glottocode: row for row in wals.languages.values() if row.id in wals.values}
    by_id |= {row.id.casefold(): row for row in wals.languages.values()}
    chosen = {}
    for lang, wals_id in matches.items():
        if language_code(lang) not in by_code:
            raise InputError(f"There is a match for {lang}, which is not among the languages.")
        if wals_id.casefold() not in by_id:
            raise InputError(f"WALS has no language with the code {wals_id!r}, given for {lang}.")
        chosen[language_code(lang)] = by_id[wals_id.casefold()]
    languages, left_out = [], []
    for code, name in sorted(by_code.items()):
        if row := chosen.get(code) or wals.match(name):
            languages.append(Language(name, row._replace(script=scripts.get(name, ""))))
        else:
            reason = (
                "WALS has no values under its ISO code or name; give a match if it has another."
            )
            left_out.append(LeftOut("language", name, reason))
    return languages, left_out


def feature_ids(wals: Wals, names: Iterable[str]) -> list[str]:
    known = {feature.casefold(): feature for feature in wals.features}
    names = [name.strip() for name in names if name.strip()]
    if unknown := [name for name in names if name.casefold() not in known]:
        example = "81A" if "81a" in known else next(iter(wals.features), "81A")
        raise InputError(f"WALS has no feature {', '.join(unknown)}. Write them like {example}.")
    return list(dict.fromkeys(known[name.casefold()] for name in names))


def choose_features(wals: Wals, analysis: Analysis) -> dict[str, str]:
    """Each wanted feature's group."""
    own: dict[str, str] = {}
    for group, names in analysis.groups.items():
        for feature in feature_ids(wals, names):
            if own.setdefault(feature, group) != group:
                raise InputError(f"{feature} is in two groups, {own[feature]} and {group}.")
    wanted = feature_ids(wals, analysis.features or own or wals.features)
    return {feature: own.get(feature, wals.features[feature].area) for feature in wanted}


def group_languages(wals: Wals, languages: Sequence[Language], feature: str) -> dict[str, Group]:
    """The languages with each value of a feature, the commonest value first."""
    holders = collections.defaultdict(list)
    for index, language in enumerate(languages):
        if value := wals.values.get(language.wals.id, {}).get(feature):
            holders[value].append(index)
    ordered = sorted(holders.items(), key=lambda item: (-len(item[1]), item[0]))
    return {value: tuple(group) for value, group in ordered}


def make_design(
    wals: Wals, languages: Sequence[Language], left_out: Sequence[LeftOut], analysis: Analysis
) -> Design:
    features, left_out = [], list(left_out)
    for feature, group in choose_features(wals, analysis).items():
        values = group_languages(wals, languages, feature)
        alone = {value: languages[held[0]].name for value, held in values.items() if len(held) == 1}
        shared = {value: held for value, held in values.items() if value not in alone}
        if not values:
            left_out.append(LeftOut("feature", feature, "No language of the study has a value."))
        elif len(shared) < 2:
            reason = "Fewer than two of its values are held by two or more languages."
            left_out.append(LeftOut("feature", feature, reason))
        elif alone and analysis.strict:
            reason = f"One language alone has the value {next(iter(alone))}."
            left_out.append(LeftOut("feature", feature, reason))
        else:
            features.append(Feature(feature, wals.features[feature].name, group, shared))
            left_out += [
                LeftOut("value", f"{feature}: {value}", f"Only {name} has it.")
                for value, name in alone.items()
            ]
    if not features:
        reasons = " ".join(f"{each.name}: {each.reason}" for each in left_out[:5])
        raise InputError(
            f"No feature can be scored on {len(languages)} languages; one needs two values with "
            f"two languages each. {reasons}"
        )
    return Design(languages, features, left_out, *_choose_strata(languages, analysis))


def _choose_strata(
    languages: Sequence[Language], analysis: Analysis
) -> tuple[list[Strata], list[Strata]]:
    """SVCCA's shuffles, and prediction's, which are cheap and so take each confound alone too."""
    for strata in analysis.strata:
        if len(set(strata.blocks(languages))) == len(languages):
            raise InputError(
                f"No two of the languages share their {' and '.join(strata.kinds)}, so none can be "
                f"shuffled {strata.title}. Add languages, or fill in that column of languages.csv."
            )
    known = [x for x in USUAL if any(getattr(language.wals, x) for language in languages)]
    together = Strata(tuple(known))
    chosen = [Strata(), *analysis.strata, *[together] * (analysis.within is None)]
    cheap = [Strata(), *(Strata((kind,)) for kind in known), together, *chosen]
    return [*dict.fromkeys(chosen)] * (analysis.draws != 0), [*dict.fromkeys(cheap)]
