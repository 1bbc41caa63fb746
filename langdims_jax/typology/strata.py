"""The confounds that a shuffle can hold fixed. This module imports no JAX or NumPy."""

import collections
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from langdims_jax.errors import InputError

if TYPE_CHECKING:
    from langdims_jax.typology.design import Group, Language

KINDS, USUAL = ("family", "genus", "area", "script"), ("family", "area", "script")
FEWEST_MOVABLE, FEWEST_ARRANGEMENTS = 6, 20
_OTHER_NAMES = {"families": "family", "macroarea": "area", "macro-area": "area", "region": "area"}


class Room(NamedTuple):
    """What a shuffle can do to one feature."""

    movable: int  # the languages whose block holds another value
    arrangements: int
    is_enough: bool  # for a p-value


class Strata(NamedTuple):
    """A shuffle moves values only among languages that agree in all of these."""

    kinds: tuple[str, ...] = ()

    @classmethod
    def named(cls, name: str) -> Strata:
        """From a name such as "family+script"."""
        parts = (part.strip().casefold() for part in name.split("+"))
        kinds = {_OTHER_NAMES.get(part, part) for part in parts}
        if not kinds <= set(KINDS):
            raise InputError(
                f"within has {name!r}, but takes {', '.join(KINDS)}, or several joined by +."
            )
        return cls(tuple(kind for kind in KINDS if kind in kinds))

    @property
    def name(self) -> str:
        return "+".join(self.kinds)

    @property
    def prefix(self) -> str:
        """Of its columns."""
        return "".join(f"{kind}_" for kind in self.kinds)

    @property
    def title(self) -> str:
        listed = re.sub(", (?!.*,)", " and ", ", ".join(self.kinds))
        return f"within {listed}" if listed else "among all languages"

    def blocks(self, languages: Sequence[Language]) -> list[str]:
        """A language whose confound is unknown gets a block of its own, and so stays put."""
        return [
            "\t".join(getattr(language.wals, kind) or f"#{n}" for kind in self.kinds)
            for n, language in enumerate(languages)
        ]

    def room(self, groups: Sequence[Group], blocks: Sequence[str]) -> Room:
        values = collections.Counter(x for group in groups for x in {blocks[n] for n in group})
        movable = sum(values[blocks[n]] > 1 for group in groups for n in group)
        arrangements = count_arrangements(groups, blocks)
        is_enough = movable >= FEWEST_MOVABLE and arrangements >= FEWEST_ARRANGEMENTS
        return Room(movable, arrangements, is_enough or not self.kinds)


def count_arrangements(groups: Sequence[Group], blocks: Sequence[str]) -> int:
    """How many different sets of groups a shuffle can give."""
    profiles = [tuple(sorted(blocks[language] for language in group)) for group in groups]

    def orders(items: Sequence[object]) -> int:
        return math.prod(map(math.factorial, collections.Counter(items).values()))

    everyone = [block for profile in profiles for block in profile]
    return orders(everyone) // math.prod(map(orders, profiles)) // orders(profiles)


def script_of(sentences: Iterable[str]) -> str:
    """That of most letters, by the first word of their Unicode names. Kana count as Han."""
    scripts: collections.Counter[str] = collections.Counter()
    for letter, count in collections.Counter("".join(sentences)).items():
        name = unicodedata.name(letter, "?").split()[0].title()
        scripts["Han" if name in ("Cjk", "Hiragana", "Katakana") else name] += (
            count * letter.isalpha()
        )
    return max(scripts, key=scripts.__getitem__, default="")
