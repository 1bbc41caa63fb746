"""A sweep's table for a test of questions, or of open prompts."""

import statistics
from collections.abc import Sequence

from langdims_jax.metrics.intervals import Estimate
from langdims_jax.metrics.questions import QUESTION_SHARES
from langdims_jax.steering.measure.relevance import with_language_success
from langdims_jax.steering.sweeps.folder import SweepFolder
from langdims_jax.steering.sweeps.results import OVERALL, TableRow, resample_answers
from langdims_jax.steering.sweeps.task import GOLD, OPEN


def answer_columns(
    folder: SweepFolder, rows: Sequence[TableRow]
) -> list[dict[str, Estimate | float]]:
    """Each row's figures over all languages, by their headings."""
    found: list[dict[str, Estimate | float]] = [{} for _ in rows]
    whole = {n: row for n, row in enumerate(rows) if OVERALL in row.scores}
    if folder.kind == GOLD:
        resampled = {n: resample_answers(folder, row.cells) for n, row in whole.items()}
        told = next((resampled[n] for n, x in whole.items() if x.key.kind.names_language), None)
        for n, own in resampled.items():
            found[n] |= {label: own.estimate(name) for name, label in QUESTION_SHARES.items()}
            if told and told is not own:
                found[n]["Lead over the instruction"] = own.lead_over(told, "both_right")
    elif folder.kind == OPEN:
        judged = folder.relevance
        for n, row in whole.items():
            if judged.keys() >= set(row.cells):
                acc = row.scores[OVERALL].estimate("acc")
                mean = statistics.fmean(judged[cell]["relevance"] for cell in row.cells)
                score = with_language_success(acc.value, [mean])["steering_score"]
                found[n] |= {"Right language": acc, "Relevance": mean, "Harmonic mean": score}
    return found
