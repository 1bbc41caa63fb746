"""One sentence's search, greedy or with beams. Beams share the slots of their common past."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from langdims_jax.errors import require_range


@dataclasses.dataclass(frozen=True)
class BeamSearch:
    """With one beam it is greedy. Beams stop, and are ranked, as transformers' are by default."""

    max_new_tokens: int = 128
    num_beams: int = 1
    length_penalty: float = 1.0

    def __post_init__(self) -> None:
        require_range("max_new_tokens", self.max_new_tokens, 1, 1024)
        require_range("num_beams", self.num_beams, 1, 32)
        require_range("length_penalty", self.length_penalty, -10, 10)

    @property
    def candidates(self) -> int:
        """Twice the beams, so that enough go on even if each could end."""
        return 1 if self.num_beams == 1 else 2 * self.num_beams


class Beam(NamedTuple):
    score: float
    tokens: list[int]  # from the start token on
    slots: list[int]


class Beams:
    def __init__(self, search: BeamSearch, start: int, end: int, slots: list[int]) -> None:
        """It uses the first `num_beams` × `max_new_tokens` of the slots."""
        self._search, self._end, self.slots = search, end, slots
        self.running = [Beam(0.0, [start], slots[:1])]
        self._finished: list[tuple[float, list[int]]] = []

    @property
    def best(self) -> list[int]:
        return self._finished[0][1]

    def advance(
        self, scores: Float[np.ndarray, "running count"], tokens: Int[np.ndarray, "running count"]
    ) -> None:
        search, length = self._search, len(self.running[0].tokens)
        width, penalty = search.num_beams, length**search.length_penalty
        totals = scores + np.array([[beam.score] for beam in self.running], np.float32)
        going: list[Beam] = []
        for rank, index in enumerate(np.argsort(-totals, None, "stable")[: search.candidates]):
            parent, total = self.running[index // totals.shape[1]], float(totals.flat[index])
            grown = [*parent.tokens, int(tokens.flat[index])]
            if grown[-1] == self._end or length == search.max_new_tokens:
                if rank < width:
                    self._finished.append((total / penalty, grown[1:]))
            elif len(going) < width:
                slot = self.slots[length * width + len(going)]
                going.append(Beam(total, grown, [*parent.slots, slot]))
        self._finished = sorted(self._finished, key=lambda each: -each[0])[:width]
        is_full = len(self._finished) == width
        beaten = going and is_full and going[0].score / penalty <= self._finished[-1][0]
        self.running = [] if beaten else going
