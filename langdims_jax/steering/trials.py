"""Runs cells on examples. Cells share batches, and a bounded number of them is in memory."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from langdims_jax.data.examples import Example
from langdims_jax.models.sites import Site
from langdims_jax.runtime.decoding import Decoding
from langdims_jax.runtime.engine import complete
from langdims_jax.steering.edits import MAX_ROWS, Setting
from langdims_jax.steering.evidence import Evidence
from langdims_jax.steering.generation import steered_requests
from langdims_jax.steering.grid import Cell
from langdims_jax.steering.lessons import prompts_of
from langdims_jax.steering.methods import derive
from langdims_jax.steering.recipe import METHODS
from langdims_jax.store.generations import Output

Work = tuple[Cell, Mapping[int, Example]]  # the examples, by their number
_CELLS_AT_ONCE = 128
_PROMPTS_AT_ONCE = 8192


class Trial(NamedTuple):
    cell: Cell
    number: int
    example: Example
    output: Output
    rambles: bool  # it was stopped at twice its reference's length


@dataclasses.dataclass(frozen=True)
class Runner:
    evidence: Evidence
    decoding: Decoding
    batch_size: int | None = None

    def encode(self, cell: Cell, examples: Iterable[Example]) -> list[list[int]]:
        model, recipe = self.evidence.model, self.evidence.recipe
        return prompts_of(model, recipe, cell.lang, list(examples), named=cell.method == "named")

    def setting(self, cell: Cell, like: Setting | None = None) -> Setting:
        """`like` is a setting of the same pattern, whose values are then shared."""
        recipe = self.evidence.recipe
        return Setting(
            like.language if like else derive(self.evidence, cell),
            Site[recipe.site.upper()],
            cell.layer,
            1.0 if cell.alpha is None else cell.alpha,
            recipe.positions,
            recipe.edits_first_token(cell.method),
        )

    def run(self, work: Iterable[Work], impatient: bool = False) -> Iterator[Trial]:
        """Yields trials as they finish. If `impatient`, rambling outputs are cut short."""
        for chunk in self._chunks(work):
            settings, patterns = dict[Cell, Setting](), dict[Cell, Setting]()
            for cell, _ in chunk:
                settings[cell] = patterns[cell.pattern] = self.setting(
                    cell, patterns.get(cell.pattern)
                )
            # A prompt's cells stay together, so that they share the layers below their edits.
            numbers = sorted({number for _, examples in chunk for number in examples})
            size = _PROMPTS_AT_ONCE // len(chunk)
            for start in range(0, len(numbers), size):
                some = numbers[start : start + size]
                part = [(cell, {n: all_[n] for n in some if n in all_}) for cell, all_ in chunk]
                yield from self._complete(part, settings, impatient)

    def _chunks(self, work: Iterable[Work]) -> Iterator[list[Work]]:
        """As many cells as the edit's tables hold."""
        depth = self.evidence.model.config.layers
        chunk, rows = list[Work](), dict[Cell, int]()
        for cell, examples in work:
            if not examples:
                continue
            needed = 1 if "layer" in METHODS[cell.method].axes else depth
            key = cell._replace(alpha=None)
            if len(chunk) == _CELLS_AT_ONCE or sum((rows | {key: needed}).values()) >= MAX_ROWS:
                yield chunk
                chunk, rows = [], {}
            chunk.append((cell, examples))
            rows[key] = needed
        if chunk:
            yield chunk

    def _complete(
        self, work: Sequence[Work], settings: Mapping[Cell, Setting], impatient: bool
    ) -> Iterator[Trial]:
        model, most = self.evidence.model, self.decoding.max_new_tokens
        asked = [(cell, *numbered) for cell, examples in work for numbered in examples.items()]
        prompts = [tokens for cell, each in work for tokens in self.encode(cell, each.values())]
        limits = [most] * len(asked)
        if impatient and self.evidence.recipe.task != "chat":  # loops would take most of the time
            references = model.tokenizer.encode([each.reference or "" for _, _, each in asked])
            limits = [min(most, 2 * len(tokens) + 8) for tokens in references]
        steered = [settings[cell] for cell, _, _ in asked]
        edit, requests = steered_requests(model.config, prompts, steered, limits)
        for done in complete(model, requests, self.decoding, edit, self.batch_size):
            rambles = not done.ended and limits[done.request] < most
            yield Trial(*asked[done.request], done.output, rambles)
