"""Which of a run's systems `translate` uses, and how far its text can be trusted."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from langdims_jax.errors import InputError
from langdims_jax.finetune.draft.search import Path
from langdims_jax.finetune.training import DRAFT, NETWORK
from langdims_jax.models.loading.checkpoint import Checkpoint

CHOICE, VERSION = "choice.json", 1


@dataclasses.dataclass(frozen=True)
class Chosen:
    """
    Attributes:
        lost_to: the baselines that scored higher on the test pairs.
        confidence: the slope and intercept that turn `sureness` into an expected chrF.
    """

    system: str
    langs: Sequence[str] = ()
    lost_to: Sequence[str] = ()
    confidence: Sequence[float] = ()
    version: int = VERSION

    @classmethod
    def read(cls, checkpoint: Checkpoint, has_draft: bool) -> Self:
        stored = checkpoint.read_json(CHOICE) or {"system": DRAFT if has_draft else NETWORK}
        if stored.get("version", VERSION) > VERSION:
            raise InputError(f"{checkpoint.name} is of a newer format; upgrade langdims.")
        return cls(**stored)

    def expected_chrf(self, sureness: float) -> float:
        return float(np.clip(np.polyval(self.confidence, sureness), 0, 100))


def sureness(drafts: Sequence[Path], familiarity: float) -> float:
    """The best draft's score for each character, or else the likeness to a training source."""
    return drafts[0].score / (len(drafts[0].text) + 1) if drafts else familiarity


def fit_confidence(surenesses: Sequence[float], chrfs: Sequence[float]) -> list[float]:
    """The least-squares line, which never falls: a few pairs may show that by chance."""
    x, y = np.array(surenesses), np.array(chrfs)
    if not x.std() or not y.std():
        return [0.0, float(y.mean())]
    slope = max(np.corrcoef(x, y)[0, 1], 0.1) * y.std() / x.std()
    return [float(slope), float(y.mean() - slope * x.mean())]
