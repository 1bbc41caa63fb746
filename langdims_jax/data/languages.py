"""One code for a language, however it is written: `fr`, `fra`, `fra_Latn` and `French` are `fr`."""

import functools
import re

import langcodes

from langdims_jax.errors import InputError

ENGLISH = "en"
_FLORES_101 = {"zho_simpl": "zh", "zho_trad": "zh-hant"}
_CODE = re.compile(r"[a-z]{2,3}([-_]([a-z]{4}|[a-z]{2}|\d{3})){0,2}")


def language_code(name: str) -> str:
    """The BCP 47 code: the language, and its script where that is not the usual one."""
    code = find_language(name)
    if code is None:
        raise InputError(f"Unknown language {name!r}. Write it like fr, fra, fra_Latn or French.")
    return code


@functools.cache
def find_language(name: str) -> str | None:
    name = name.strip().casefold()
    name = _FLORES_101.get(name, name)
    language = _from_code(name) or _from_name(name)
    if language is None or language.language is None:
        return None
    language = language.prefer_macrolanguage()
    base = langcodes.Language.make(language.language)
    script = language.maximize().script
    usual = script == base.maximize().script or script == "Hang"  # FLORES's name for Korean's
    return base.to_tag() if usual else f"{base.to_tag()}-{script}"


def language_key(name: str) -> str:
    """The code, or for a language that has none, its name in lower case."""
    return find_language(name) or name.strip().casefold()


def language_name(code: str) -> str:
    return langcodes.Language.get(code).display_name() if find_language(code) else code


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
