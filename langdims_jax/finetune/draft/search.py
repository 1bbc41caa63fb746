"""Beam search from left to right, over the ways to translate each run of a source's words."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from langdims_jax.finetune.draft.ngrams import EDGE, CharacterModel

_OPTIONS = 12  # that are tried for each run of words


class Option(NamedTuple):
    start: int
    end: int
    text: str
    features: dict[str, float]


class Path(NamedTuple):
    score: float
    text: str
    state: str  # of the language model
    fluency: float  # its log-probability
    options: tuple[Option, ...]


def best_paths(
    options: Sequence[Option],
    weights: dict[str, float],
    model: CharacterModel,
    spaced: bool,
    width: int,
) -> list[Path]:
    """The best different texts, best first. Every word must have an option of its own."""
    trust, length = weights["fluency"], max((option.end for option in options), default=0)
    runs: list[dict[int, dict[str, tuple[float, Option]]]] = [{} for _ in range(length + 1)]
    for option in options:
        score = sum(weights[name] * value for name, value in option.features.items())
        rivals = runs[option.end].setdefault(option.start, {})
        if option.text not in rivals or score > rivals[option.text][0]:
            rivals[option.text] = score, option

    def alone(entry: tuple[float, Option]) -> float:
        return entry[0] + trust * model.extend(" ", entry[1].text)[0]

    beams = [[Path(0.0, "", model.start, 0.0, ())]]
    for end in range(1, length + 1):
        found: dict[str, tuple[float, str, str, float, Path, Option]] = {}
        for start, rivals in runs[end].items():
            for own, option in heapq.nlargest(_OPTIONS, rivals.values(), alone):
                for path in beams[start]:
                    piece = _joined(model, path, option.text) if spaced else option.text
                    fluency, state = model.extend(path.state, piece)
                    score, text = path.score + own + trust * fluency, path.text + piece
                    if text not in found or score > found[text][0]:
                        found[text] = score, text, state, fluency, path, option
        beams.append(
            [
                Path(score, text, state, path.fluency + fluency, (*path.options, option))
                for score, text, state, fluency, path, option in heapq.nlargest(
                    width, found.values()
                )
            ]
        )
    ended = [
        path._replace(score=path.score + trust * last, fluency=path.fluency + last)
        for path in beams[-1]
        for last in [model.extend(path.state, EDGE)[0]]
    ]
    return sorted(ended, key=lambda path: -path.score)


def _joined(model: CharacterModel, path: Path, piece: str) -> str:
    """Words are set apart. Beside punctuation, the language model says whether a space goes."""
    if not piece or not path.text:
        return piece
    spaced = f" {piece}"
    if piece[0].isalnum() and path.text[-1].isalnum():
        return spaced
    return max(piece, spaced, key=lambda text: model.extend(path.state, text)[0])
