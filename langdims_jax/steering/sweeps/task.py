"""What a sweep is tested on."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from langdims_jax.errors import InputError, require_range
from langdims_jax.steering.recipe import COST_SENTENCES, JUDGE

TRANSLATIONS, GOLD, OPEN = "translations", "questions with answers", "open prompts"


@dataclasses.dataclass(frozen=True)
class Task:
    """A set is a corpus, a table with sources and references, or a name such as "wmt14".

    Attributes:
        test: the sets that scores are reported on. With none, only dimensions are measured.
        validation: the sets that settings are chosen on; by default held-out corpus sentences.
        test_sentences: how many to draw from each set for each language. The default is 100 from
            a public set, and all of your own.
        source_field, reference_field: the columns of a table.
        lid_model: a fastText model such as lid.176.bin, in place of the bundled lid.176.ftz.
        cost_sentences: on how many test sentences the cost of each cell is measured. 0 is none.
        ask_in_source: where questions come in several languages, ask them in the source language.
        judge: the sentence encoder that judges the relevance of answers to open prompts.
    """

    test: Sequence[str] = ()
    validation: Sequence[str] = ()
    test_sentences: int | None = None
    source_field: str = "source"
    reference_field: str = "reference"
    lid_model: str | None = None
    cost_sentences: int = COST_SENTENCES
    ask_in_source: bool = False
    judge: str = JUDGE

    def __post_init__(self) -> None:
        for name in ("test", "validation"):
            sets = getattr(self, name) or ()
            listed = [sets] if isinstance(sets, str | os.PathLike) else sets
            object.__setattr__(self, name, tuple(map(os.fspath, filter(None, listed))))
        if self.lid_model:
            object.__setattr__(self, "lid_model", str(path := Path(self.lid_model).expanduser()))
            if not path.is_file():
                raise InputError(f"The lid_model {path} is no file.")
        if self.test_sentences is not None:
            require_range("test_sentences", self.test_sentences, 1)
        require_range("cost_sentences", self.cost_sentences, 0)
