"""What is done to a source before the network reads it, in training and after."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

from langdims_jax.errors import InputError
from langdims_jax.finetune.data.lexicon import Lexicon
from langdims_jax.finetune.data.pairs import tidy
from langdims_jax.finetune.draft.drafter import Drafter, Knowledge
from langdims_jax.models.loading.checkpoint import Checkpoint
from langdims_jax.store.files import Fields

PREPARATION, VERSION = "preparation.json", 2  # version 1 has no draft


@dataclasses.dataclass(frozen=True)
class Preparation:
    remove_spaces: bool = False
    substitutions: dict[str, list[str]] | None = None
    draft: Fields | None = None  # a drafter's `Knowledge`

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        stored = dict(checkpoint.read_json(PREPARATION))
        if stored.pop("version", 1) > VERSION:
            raise InputError(f"{checkpoint.name} is of a newer format; upgrade langdims.")
        return cls(**stored)

    def stored(self) -> Fields:
        return dataclasses.asdict(self) | {"version": VERSION}

    @functools.cached_property
    def drafter(self) -> Drafter | None:
        return Drafter(Knowledge(**self.draft)) if self.draft else None

    def clean(self, text: str) -> str:
        return tidy(text).replace(" ", "") if self.remove_spaces else tidy(text)

    def inputs(self, sources: Sequence[str], drafts: Sequence[str] = ()) -> list[str]:
        """Each clean source, followed by its draft or its substitutions if there are any."""
        if self.substitutions:
            drafts = list(map(Lexicon(self.substitutions).substitute, sources))
        if not drafts:
            return list(sources)
        return [f"{source} | {draft}" for source, draft in zip(sources, drafts, strict=True)]
