"""Runs cells on examples. Cells share batches, and a bounded number of them is in memory."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from langdims_jax.data.examples import Example
from langdims_jax.models.sites import Site
from langdims_jax.runtime.decoding import Decoding
from langdims_jax.runtime.generate.completing import complete
from langdims_jax.steering.edits import MAX_ROWS, EditSpec
from langdims_jax.steering.generation import steered_requests
from langdims_jax.steering.measure.measurements import Measurements
from langdims_jax.steering.search.grid import Cell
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


class Placement(NamedTuple):
    """The choices of a `Recipe` that say where edits apply."""

    site: str
    positions: str
    edit_first_token: bool | None


@dataclasses.dataclass(frozen=True)
class TrialRunner:
    measurements: Measurements
    placement: Placement
    decoding: Decoding
    batch_size: int | None = None

    def encode(self, cell: Cell, examples: Iterable[Example]) -> list[list[int]]:
        return self.measurements.prompts(cell.lang, list(examples), cell.kind.names_language)

    def spec(self, cell: Cell, like: EditSpec | None = None) -> EditSpec:
        """`like` is of the same pattern, whose values are then shared."""
        language = like.language if like else self.measurements.derive(cell)
        site, positions, first_token = self.placement
        alpha, first = 1.0 if cell.alpha is None else cell.alpha, cell.kind.takes_first_token
        return EditSpec(
            language, Site[site.upper()], cell.layer, alpha, positions, first(first_token)
        )

    def run(self, work: Iterable[Work], impatient: bool = False) -> Iterator[Trial]:
        """Yields trials as they finish. If `impatient`, rambling outputs are cut short."""
        for chunk in self._chunks(work):
            specs, patterns = dict[Cell, EditSpec](), dict[Cell, EditSpec]()
            for cell, _ in chunk:
                specs[cell] = patterns[cell.pattern] = self.spec(cell, patterns.get(cell.pattern))
            # A prompt's cells stay together, so that they share the layers below their edits.
            numbers = sorted({number for _, examples in chunk for number in examples})
            size = _PROMPTS_AT_ONCE // len(chunk)
            for start in range(0, len(numbers), size):
                some = numbers[start : start + size]
                part = [(cell, {n: all_[n] for n in some if n in all_}) for cell, all_ in chunk]
                yield from self._complete(part, specs, impatient)

    def _chunks(self, work: Iterable[Work]) -> Iterator[list[Work]]:
        """As many cells as the edit's tables hold."""
        depth = self.measurements.model.config.layers
        chunk, rows = list[Work](), dict[Cell, int]()
        for cell, examples in work:
            if not examples:
                continue
            needed = 1 if "layer" in cell.kind.axes else depth
            key = cell._replace(alpha=None)
            if len(chunk) == _CELLS_AT_ONCE or sum((rows | {key: needed}).values()) >= MAX_ROWS:
                yield chunk
                chunk, rows = [], {}
            chunk.append((cell, examples))
            rows[key] = needed
        if chunk:
            yield chunk

    def _complete(
        self, work: Sequence[Work], specs: Mapping[Cell, EditSpec], impatient: bool
    ) -> Iterator[Trial]:
        model, most = self.measurements.model, self.decoding.max_new_tokens
        asked = [(cell, *numbered) for cell, examples in work for numbered in examples.items()]
        prompts = [tokens for cell, each in work for tokens in self.encode(cell, each.values())]
        limits = [most] * len(asked)
        if impatient:  # loops would take most of the time
            references = model.tokenizer.encode([each.reference or "" for _, _, each in asked])
            limits = [min(most, 2 * len(tokens) + 8) for tokens in references]
        steered = [specs[cell] for cell, _, _ in asked]
        edit, requests = steered_requests(model.config, prompts, steered, limits)
        for done in complete(model, requests, self.decoding, edit, self.batch_size):
            rambles = not done.ended and limits[done.request] < most
            yield Trial(*asked[done.request], done.output, rambles)
