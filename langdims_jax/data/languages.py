"""One code for a language, however it is written: `fr`, `fra`, `fra_Latn` and `French` are `fr`."""

import functools
import re
from collections.abc import Iterable

import langcodes
from langcodes.data_dicts import LIKELY_SUBTAGS

from langdims_jax.errors import InputError

ENGLISH = "en"
AUTO_LANG = "auto"  # stands for the language that the user writes in
_FLORES_101 = {"zho_simpl": "zh", "zho_trad": "zh-hant"}
_CODE = re.compile(r"[a-z]{2,3}([-_]([a-z]{4}|[a-z]{2}|\d{3})){0,2}")
_VARIETY = re.compile(r"_[a-z]{4}\d{4}$")  # a Glottocode, as in FLORES+'s cat_Latn_vale1252
# These are ISO codes too, but as the name of a column or a file they mean what they seem to.
_PLAIN_NAMES = frozenset("src tgt trg ref hyp in out dev val raw txt".split())  # noqa: SIM905
# The variety that stands for a language in FLORES, where the two have different codes.
_STAND_INS = {"no": "nb", "ps": "pbt", "qu": "quy", "ff": "fuv", "tl": "fil", "tmh": "taq"}


def is_auto(name: object) -> bool:
    return str(name).strip().casefold() == AUTO_LANG


def language_code(name: str) -> str:
    """The BCP 47 code: the language, and its script where that is not the usual one."""
    code = find_language(name)
    if code is None:
        raise InputError(f"Unknown language {name!r}. Write it like fr, fra, fra_Latn or French.")
    return code


@functools.cache
def find_language(name: str) -> str | None:
    language = _parse(name)
    if language is None or language.language is None:
        return None
    language = language.prefer_macrolanguage()
    base = langcodes.Language.make(language.language)
    script = language.maximize().script
    usual = script == base.maximize().script or script == "Hang"  # FLORES's name for Korean's
    return base.to_tag() if usual else f"{base.to_tag()}-{script}"


def language_named(name: str) -> str | None:
    """The code for an English name alone, so that the language Ami is not read as the code ami."""
    language = _from_name(name.strip().casefold())
    return language.language if language else None


def is_language(name: str) -> bool:
    """Whether a column or a file of this name holds a known language."""
    return name.strip().casefold() not in _PLAIN_NAMES and find_language(name) is not None


def language_key(name: str) -> str:
    """The code, or for a language that has none, its name in lower case."""
    return language_code(name) if is_language(name) else name.strip().casefold()


def spellings(code: str) -> list[str]:
    """The usual ways to write a language, in lower case and with hyphens."""
    language = langcodes.Language.get(code)
    script, three = language.maximize().script, language.to_alpha3()
    names = code, language.display_name(), f"{three}-{script}", three
    return [name.casefold() for name in names if find_language(name) == code]


def closest_names(wanted: str, names: Iterable[str]) -> list[str]:
    """Those of `names` that best name a language: `por` before `por-BR`, unless that is wanted."""
    ranks = {name: rank for name in names if (rank := _distance(wanted, name)) is not None}
    return sorted(name for name, rank in ranks.items() if rank == min(ranks.values()))


def _distance(wanted: str, name: str) -> tuple[bool, ...] | None:
    code, own = language_key(wanted), language_key(name)
    if not is_language(wanted) or not is_language(name):
        return () if code.replace(" ", "_") == own.replace(" ", "_") else None
    base = own.partition("-")[0]
    # Where a language's usual script is not known, any will do.
    if code != own and base != _STAND_INS.get(code) and (code != base or code in LIKELY_SUBTAGS):
        return None
    asked, found = ((_parse(x), _VARIETY.findall(x.casefold())) for x in (wanted, name))
    differ = (getattr(asked[0], x) != getattr(found[0], x) for x in ("territory", "language"))
    return code != own, *differ, asked[1] != found[1]


def language_name(code: str) -> str:
    return langcodes.Language.get(code).display_name() if is_language(code) else code


@functools.cache
def _parse(name: str) -> langcodes.Language | None:
    name = _VARIETY.sub("", name.strip().casefold())
    name = _FLORES_101.get(name, name)
    return _from_code(name) or _from_name(name)


def _from_code(name: str) -> langcodes.Language | None:
    if _CODE.fullmatch(name) and langcodes.tag_is_valid(name):
        return langcodes.Language.get(name)
    return None


def _from_name(name: str) -> langcodes.Language | None:
    def look_up(text: str) -> langcodes.Language | None:
        try:
            return langcodes.find(text, "en")
        except LookupError:
            return None

    # langcodes takes anything that starts with a name, such as the title "French sentences".
    language = look_up(name)
    if language and look_up(name[:-1]) == language:
        return language if language.display_name().casefold() == name else None
    return language
