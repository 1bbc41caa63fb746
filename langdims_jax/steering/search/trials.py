"""How cells and examples become requests."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from langdims_jax.data.examples import Example
from langdims_jax.models.sites import Site
from langdims_jax.runtime.decoding import Decoding
from langdims_jax.steering.edits import MAX_ROWS, MAX_SPECS, EditSpec
from langdims_jax.steering.measure.measurements import Measurements
from langdims_jax.steering.recipe import ON_DRIFT
from langdims_jax.steering.search.grid import Cell
from langdims_jax.steering.templates import speaks_of_code
from langdims_jax.store.generations import Output
from langdims_jax.store.journal import Journal

type Trials = Journal[tuple[Cell, str]]
_CELLS_A_PROMPT = 128  # that share its lower layers; they go to one copy together


class Trial(NamedTuple):
    cell: Cell
    number: int
    example: Example
    output: Output
    rambles: bool  # it was stopped at twice its reference's length


class Prompt(NamedTuple):
    example: Example
    tokens: list[int]
    limit: int  # on its output
    instructed: list[int] | None = None  # what is tried on a drift


class Placement(NamedTuple):
    """The choices of a `Recipe` that say where edits apply."""

    site: str
    positions: str
    edit_first_token: bool | None
    steer: str
    task: str

    @property
    def protects(self) -> bool:
        return self.task == "chat"


@dataclasses.dataclass(frozen=True)
class TrialMaker:
    measurements: Measurements
    placement: Placement
    decoding: Decoding
    batch_size: int | None = None

    def encode(self, cell: Cell, examples: Iterable[Example]) -> list[list[int]]:
        return self.measurements.prompts(cell.lang, list(examples), cell.kind.names_language)

    def spec(self, cell: Cell, like: EditSpec | None = None) -> EditSpec:
        """`like` is of the same pattern, whose values are then shared."""
        language = like.language if like else self.measurements.derive(cell)
        site, positions, first_token, steer, _ = self.placement
        alpha, first = 1.0 if cell.alpha is None else cell.alpha, cell.kind.takes_first_token
        if (on_drift := steer == ON_DRIFT and len(language.indices) > 0) and not like:
            language = language.having(evidence=self.measurements.evidence(cell))
        where = Site[site.upper()], cell.layer, alpha, positions, first(first_token)
        return EditSpec(language, *where, on_drift, self.placement.protects)

    def specs(self, cells: Iterable[Cell]) -> dict[Cell, EditSpec]:
        specs, patterns = dict[Cell, EditSpec](), dict[Cell, EditSpec]()
        for cell in cells:
            specs[cell] = patterns[cell.pattern] = self.spec(cell, patterns.get(cell.pattern))
        return specs

    def prompts(
        self, code: str, named: bool, examples: Sequence[Example], impatient: bool
    ) -> list[Prompt]:
        """If `impatient`, rambling outputs are cut short: loops would take most of the time."""
        limits = [most := self.decoding.max_new_tokens] * len(examples)
        if impatient:
            encode = self.measurements.model.tokenizer.encode
            references = encode([each.reference or "" for each in examples])
            limits = [min(most, 2 * len(each) + 8) for each in references]
        tokens = self.measurements.prompts(code, examples, named)
        if self.placement.steer == ON_DRIFT and self.placement.task == "chat" and not named:
            told = zip(examples, self.measurements.prompts(code, examples, named=True), strict=True)
            instructed = [None if speaks_of_code(each.source) else own for each, own in told]
            return list(map(Prompt, examples, tokens, limits, instructed, strict=True))
        return list(map(Prompt, examples, tokens, limits, strict=True))

    def fit_together(self, cells: Iterable[Cell]) -> bool:
        """Whether the tables of one edit hold them all."""
        depth, distinct = self.measurements.model.config.layers, set(cells)
        rows = {x._replace(alpha=None): 1 if "layer" in x.kind.axes else depth for x in distinct}
        return len(distinct) < MAX_SPECS and sum(rows.values()) < MAX_ROWS

    def chunks(self, cells: Iterable[Cell]) -> Iterator[list[Cell]]:
        """Like cells go together: they share tables, compiled programs and prompts."""
        chunk = list[Cell]()
        for cell in sorted(cells, key=lambda cell: cell.kind.on_neurons):
            if len(chunk) == _CELLS_A_PROMPT or (chunk and not self.fit_together([*chunk, cell])):
                yield chunk
                chunk = []
            chunk.append(cell)
        if chunk:
            yield chunk
