"""Everything that a run reads, checked before any training."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from langdims_jax.data.languages import ENGLISH, find_language, language_key
from langdims_jax.data.prompts import read_prompts
from langdims_jax.errors import InputError
from langdims_jax.finetune.data.lexicon import Lexicon, read_lexicon
from langdims_jax.finetune.data.pairs import (
    Pair,
    Splits,
    read_pairs,
    sample,
    split_as_formerly,
    split_pairs,
    tidy,
    without_sources_of,
)
from langdims_jax.finetune.training import MOST_DRAFTED, Materials
from langdims_jax.store.files import Fields
from langdims_jax.store.identity import digest

SPLIT_BY = "split_by"


class Data:
    def __init__(self, materials: Materials, seed: int, stored: Fields | None = None) -> None:
        """A run that resumes has `stored` settings, and keeps the defaults that it began with."""
        is_former = stored is not None and SPLIT_BY not in stored  # of a release up to 0.4
        self.materials, self.seed = materials, seed
        names = materials.source, materials.target
        self.langs = [(is_former and find_language(name)) or language_key(name) for name in names]
        self.warmup_langs = [
            language_key(x) for x in materials.warmup_langs or (self.langs[0], ENGLISH)
        ]
        cleaning = materials.remove_source_spaces, materials.drop_containing
        pairs, cleaned = read_pairs(materials.corpus, names, materials.split, *cleaning)
        split = split_as_formerly if is_former else split_pairs
        train, validation, test = split(sample(pairs, materials.pairs, seed), seed)
        if materials.test_corpus:
            others, (test, _) = (
                [*train, *test],
                read_pairs(materials.test_corpus, names, None, *cleaning),
            )
            train, validation = (without_sources_of(test, x) for x in (others, validation))
        self.splits = Splits(train, validation[: materials.held_out], test[: materials.held_out])
        targets = {pair.target for pair in train}
        self.counts = cleaned | {name: len(x) for name, x in self.splits._asdict().items()}
        self.counts["test_targets_in_train"] = sum(x.target in targets for x in self.splits.test)

        held_out = {text for pair in (*validation, *test) for text in pair}
        self.warmup = self._read_warmup(held_out)
        self.monolingual = self._read_monolingual(known=targets | held_out)
        self.lexicon, self.is_former = self._read_lexicon(), is_former

        suits = bool(self.lexicon) and not materials.substitute and len(train) <= MOST_DRAFTED
        usual = suits if stored is None else bool(stored.get("draft"))
        self.has_draft = usual if materials.draft is None else materials.draft
        self.entries: Mapping[str, Sequence[str]] = {}  # those that the draft may use
        if self.lexicon and self.has_draft:
            self.entries = self.lexicon.without([*validation, *test]).words
            sizes = (sum(map(len, x.values())) for x in (self.lexicon.words, self.entries))
            self.counts["entries_withheld"] = next(sizes) - next(sizes)

    def settings(self) -> Fields:
        """The content, so that the files may move."""
        content = {
            "corpus": self.splits,
            "warmup_corpus": self.warmup,
            "monolingual": self.monolingual,
            "lexicon": self.lexicon and self.lexicon.words,
        }
        settings = dataclasses.asdict(self.materials) | {"draft": self.has_draft}
        settings |= {} if self.is_former else {SPLIT_BY: "hash"}
        del settings["test_corpus"]  # which is among the splits
        return settings | {key: digest(x) for key, x in content.items()}

    def training_texts(self) -> list[str] | None:
        """What a trimmed vocabulary is fitted to."""
        if not self.materials.trim:
            return None
        return [
            text for pair in (*self.splits.train, *self.warmup) for text in pair
        ] + self.monolingual

    def _read_warmup(self, held_out: set[str]) -> list[Pair]:
        if not self.materials.warmup_corpus:
            return []
        pairs, _ = read_pairs(self.materials.warmup_corpus, self.warmup_langs)
        if set(self.warmup_langs) == set(self.langs):  # it could teach the test's answers
            pairs = [pair for pair in pairs if held_out.isdisjoint(pair)]
        return sample(pairs, self.materials.warmup_pairs, self.seed)

    def _read_monolingual(self, known: set[str]) -> list[str]:
        path, column = self.materials.monolingual, self.materials.target
        if not path:
            return []
        rows = read_prompts(Path(path).expanduser(), [column])
        lines = dict.fromkeys(tidy(row.text(column) or "") for row in rows)
        if not (new := [line for line in lines if line and line not in known]):
            raise InputError(f"{path} has no sentence that the corpus lacks.")
        return new

    def _read_lexicon(self) -> Lexicon | None:
        given = self.materials
        if not given.lexicon:
            return None
        columns = given.lexicon_source or given.source, given.lexicon_target or given.target
        return read_lexicon(Path(given.lexicon).expanduser(), *columns, given.lexicon_filter)
