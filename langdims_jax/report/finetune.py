"""A fine-tuning run's report.html, alone or beside other runs."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from langdims_jax.data.languages import language_name
from langdims_jax.finetune.run import METRICS, VERSION
from langdims_jax.finetune.training import BASELINES, NETWORK, SYSTEMS
from langdims_jax.metrics.translation import LABELS
from langdims_jax.report.figures import house_style
from langdims_jax.report.page import Picture, write_page
from langdims_jax.store.files import Fields
from langdims_jax.store.record import read_record

_POINTS, _ENOUGH = 300, 100


def read_metrics(run: str | os.PathLike[str]) -> Fields:
    path = Path(run).expanduser() / METRICS
    return read_record(path, "is missing or damaged, so that run is not finished", VERSION)


def write_finetune_report(
    run: str | os.PathLike[str], compare: Sequence[str | os.PathLike[str]] = ()
) -> Path:
    """Writes report.html into a finished run's folder, with the runs in `compare` beside it."""
    folders = list(dict.fromkeys(Path(each).expanduser().resolve() for each in (*compare, run)))
    is_clear = len({folder.name for folder in folders}) == len(folders)
    runs = {x.name if is_clear else str(x): read_metrics(x) for x in folders}
    own, path = read_metrics(run), Path(run).expanduser() / "report.html"
    with house_style():
        losses = _losses(runs)
    write_page(
        path,
        "finetune.html",
        own=own,
        runs=runs,
        alike={name: x for name, x in runs.items() if x["test_set"] == own["test_set"]},
        source=language_name(own["source"]),
        target=language_name(own["target"]),
        labels={key: label for key, label in LABELS.items() if key in own["scores"]["model"]},
        systems=SYSTEMS | BASELINES,
        verdict=verdict(own),
        losses=losses,
        record=json.dumps({key: own.get(key) for key in ("model", "flags", "versions")}, indent=1),
    )
    return path


def verdict(metrics: Fields) -> list[str]:
    """Whether the translator beats its baselines, what it is, and what would help most."""
    leads, system = metrics["chrf_lead"], metrics.get("system", NETWORK)
    strongest = min((name for name in BASELINES if name in leads), key=lambda x: leads[x]["value"])
    lead, low, high = leads[strongest].values()
    answer = "beats" if low > 0 else "loses to" if high < 0 else "is not clearly better than"
    lines = [
        f"The translator {answer} its strongest baseline, {BASELINES[strongest]}: its chrF differs "
        f"by {lead:+.1f} (paired 95% interval {low:+.1f} to {high:+.1f}, on {metrics['n']} pairs)."
    ]
    if NETWORK in leads:
        network, draft = (metrics["scores"][x]["chrf"]["value"] for x in (NETWORK, "draft"))
        lines.append(
            f"It gives {SYSTEMS[system]}, which was chosen on the validation pairs. Alone, the "
            f"network scores {network:.1f} and the draft {draft:.1f}."
        )
    if halved := metrics.get("halved"):
        more = "sentence pairs" if halved["pairs"] >= halved["dictionary"] else "dictionary entries"
        lines.append(
            f"More {more} should help most: the draft owes {halved['pairs']:.1f} chrF to the "
            f"second half of the pairs, and {halved['dictionary']:.1f} to that of the dictionary."
        )
    elif low <= 0:
        lines.append("A dictionary should help most: give --lexicon, and leave --draft on.")
    if metrics["n"] < _ENOUGH:
        lines.append("So few test pairs show only large differences; --test_corpus can add more.")
    return lines


def _losses(runs: dict[str, Fields]) -> Picture:
    kinds = list(dict.fromkeys(stage["name"] for run in runs.values() for stage in run["stages"]))
    kinds.sort(key="main".__eq__)
    figure = Figure(figsize=(1.5 + 4.5 * len(kinds), 3.6))
    panels = dict(zip(kinds, figure.subplots(1, len(kinds), squeeze=False)[0], strict=True))
    marks = []
    for number, run in enumerate(runs.values()):
        for stage in run["stages"]:
            axes, colour, epochs = panels[stage["name"]], f"C{number}", stage["epochs"]
            parts = np.array_split(stage["losses"], min(_POINTS, len(stage["losses"])))
            ends = np.cumsum([len(part) for part in parts]) * epochs / len(stage["losses"])
            axes.plot(ends, [part.mean() for part in parts], colour, alpha=0.35, linewidth=1)
            [mark] = axes.plot(
                np.arange(len(stage["validation"])) + 1, stage["validation"], f"{colour}.-"
            )
            if stage["validation"]:
                kept = stage["kept_epoch"]
                axes.plot(kept, stage["validation"][kept - 1], f"{colour}*", markersize=13)
            axes.set(title=stage["name"], xlabel="epoch", ylabel="loss a token")
        marks.append(mark)
    figure.legend(marks, list(runs), loc="outside right center")
    caption = (
        "Training loss (pale), validation loss (dots), and the epoch that is kept (star). "
        "Losses under different vocabularies are not comparable."
    )
    return Picture.of(caption, figure)
