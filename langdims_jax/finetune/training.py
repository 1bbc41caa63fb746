"""The choices of a fine-tuning run. This module imports no JAX, so flags are checked at once."""

import dataclasses
from collections.abc import Sequence

from langdims_jax.errors import InputError, require_range

MODEL = "google/mt5-base"
CHECKPOINT_SECONDS = 600.0
EPOCHS, MOST_DRAFTED = 30, 20_000
NETWORK, DRAFT, GLOSS = "network", "draft", "gloss"
SYSTEMS = {
    NETWORK: "the fine-tuned network",
    DRAFT: "the draft from the dictionary and the pairs",
    GLOSS: "the word-by-word gloss",
}
BASELINES = {
    GLOSS: SYSTEMS[GLOSS],
    "nearest": "the nearest training sentence",
    "copy": "a copy of the source",
}


@dataclasses.dataclass(frozen=True)
class Training:
    """How each stage is optimised. But for max_length, the defaults are the paper's.

    Attributes:
        batch_size: the pairs of one optimiser step, over all devices and accumulated parts.
        accumulate: read each batch in this many parts, which saves memory.
        max_epochs: the learning rate falls to zero at their end. By default 30, or fewer where the
            network only corrects a draft.
        warmup_share: the share of steps over which the learning rate rises.
        patience: stop after this many epochs without a better validation loss.
        keep_last: keep the model as it is at the stop, as the paper does, and not the best.
        dropout: by default, the model's own rate.
        max_length: truncate each side at this many tokens. The paper takes 50.
    """

    learning_rate: float = 5e-4
    batch_size: int = 16
    accumulate: int = 1
    max_epochs: int | None = None
    warmup_share: float = 0.01
    patience: int = 3
    keep_last: bool = False
    dropout: float | None = None
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    max_length: int = 512
    seed: int = 0

    def __post_init__(self) -> None:
        require_range("max_epochs", self.epochs, 1)
        for name in ("batch_size", "patience"):
            require_range(name, getattr(self, name), 1)
        for name in ("learning_rate", "max_grad_norm"):
            require_range(name, getattr(self, name), 1e-12)
        require_range("accumulate", self.accumulate, 1, self.batch_size)
        require_range("warmup_share", self.warmup_share, 0, 0.9)
        require_range("dropout", self.dropout or 0, 0, 0.9)
        require_range("weight_decay", self.weight_decay, 0)
        require_range("max_length", self.max_length, 4, 512)
        require_range("seed", self.seed, 0, 2**31 - 1)

    @property
    def epochs(self) -> int:
        return EPOCHS if self.max_epochs is None else self.max_epochs


@dataclasses.dataclass(frozen=True)
class Materials:
    """What a run learns from, and how that is prepared.

    Attributes:
        corpus: a table with a column for each of the two languages, or a folder of aligned files.
        source, target: language codes, or the names of those columns or files.
        split: which files to read, where a folder has several.
        pairs: use only this many, drawn at random.
        test_corpus: pairs to test on, in place of a tenth of the corpus.
        remove_source_spaces, drop_containing: the paper's cleaning.
        warmup_corpus: for a first stage of one epoch, each pair in a random direction.
        warmup_langs: its two languages; by default the source and English.
        lexicon: a table of words, with a column for each of the two languages.
        lexicon_source, lexicon_target: the names of those columns, if they differ.
        lexicon_filter: COLUMN=VALUE, such as pos=noun, to use only some of its rows.
        lexicon_tokens: how many of its commonest words become tokens.
        draft: make a first translation from the lexicon and the pairs, for the network to correct.
            By default it is on with a lexicon, no `substitute` and up to 20,000 training pairs.
        substitute: follow each source with a copy in which dictionary words are translated.
        monolingual: a file of target sentences, which are back-translated into more pairs.
        trim: drop the vocabulary's pieces that no training text uses, except single characters.
        held_out: validate and test on at most this many pairs each.
    """

    corpus: str
    source: str
    target: str
    split: str | None = None
    pairs: int | None = None
    remove_source_spaces: bool = False
    drop_containing: str | None = None
    warmup_corpus: str | None = None
    warmup_langs: Sequence[str] | None = None
    warmup_pairs: int | None = None
    lexicon: str | None = None
    lexicon_source: str | None = None
    lexicon_target: str | None = None
    lexicon_filter: str | None = None
    lexicon_tokens: int = 6
    substitute: bool = False
    monolingual: str | None = None
    trim: bool = False
    held_out: int = 2000
    test_corpus: str | None = None
    draft: bool | None = None

    def __post_init__(self) -> None:
        for name, lowest in {
            "pairs": 10,
            "warmup_pairs": 1,
            "lexicon_tokens": 0,
            "held_out": 1,
        }.items():
            if getattr(self, name) is not None:
                require_range(name, getattr(self, name), lowest)
        if self.warmup_langs is not None and len(self.warmup_langs) != 2:
            raise InputError("warmup_langs must be two languages.")
        for name in ("substitute", "draft"):
            if getattr(self, name) and not self.lexicon:
                raise InputError(f"{name} needs a lexicon.")
        if self.substitute and self.draft:
            raise InputError("Give either substitute or draft.")
        if self.lexicon_filter and "=" not in self.lexicon_filter:
            raise InputError("lexicon_filter must have the form COLUMN=VALUE.")
