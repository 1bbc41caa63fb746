import csv
import sys

import langdims_jax as ld
from langdims_jax.steering import methods

NEGATED = """
from langdims_jax.steering.methods import diffmean

def derive(measured, cell):
    added = diffmean.derive(measured, cell)
    return added.having(values=-added.values)

METHOD = diffmean.METHOD._replace(label="Negated means", derive=derive)
"""


def test_a_new_method_is_one_file(tiny, tmp_path, monkeypatch):
    (tmp_path / "negated.py").write_text(NEGATED)
    monkeypatch.setattr(methods, "__path__", [*methods.__path__, str(tmp_path)])
    ours, theirs = (
        ld.find_control(tiny, "sample", "fr", ld.Recipe(name, layer=2, alpha=1, sentences=4))["fr"]
        for name in ("negated", "diffmean")
    )
    assert (ours.values == -theirs.values).all()
    grid, task = ld.Grid(["negated"], budget=2), ld.Task("sample", test_sentences=2)
    recipe, decoding = ld.Recipe(sentences=4, tuning_sentences=2), ld.Decoding(max_new_tokens=2)
    folder = ld.sweep(tiny, "sample", task, "fr", tmp_path / "out", grid, recipe, decoding)
    rows = csv.DictReader((folder.path / "results.csv").read_text().splitlines())
    assert [row["split"] for row in rows] == ["test", "validation", "validation"]
    assert "Negated means" in ld.write_report(folder).read_text()
    del sys.modules[f"{methods.__name__}.negated"]
