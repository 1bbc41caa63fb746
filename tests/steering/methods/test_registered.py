import sys

import numpy as np
import pytest

import langdims_jax as ld
from langdims_jax.steering import methods

FIXED = {"layer": 2, "alpha": 1.0, "sentences": 8}


def difference(target, source):
    return (target - source).mean(1)


def test_a_registered_difference_of_means_is_diffmean(tiny):
    ld.register_method("mine", difference)
    mine, theirs = (
        ld.find_control(tiny, "sample", "fr", ld.Recipe(x, **FIXED), cost_sentences=4)["fr"]
        for x in ("mine", "diffmean")
    )
    assert mine.values == pytest.approx(theirs.values[theirs.values != 0], abs=1e-4)
    assert mine.cost and mine.cost == pytest.approx(theirs.cost, 1e-3)


def test_its_sweep_refuses_other_code_and_opens_without_it(tiny, tmp_path):
    def sweep():
        grid = ld.Grid(["mine"], layers=[2], alphas=[1], sentences=[4])
        ld.sweep(
            tiny,
            "sample",
            ld.Task("sample", test_sentences=2),
            "fr",
            tmp_path,
            grid,
            decoding=ld.Decoding(2),
        )

    ld.register_method("mine", difference, label="My own")
    sweep()
    sweep()
    ld.register_method("mine", lambda target, source: target.mean(1))
    with pytest.raises(ld.InputError, match="the code of mine"):
        sweep()
    methods.REGISTERED.clear()
    methods.get_method.cache_clear()
    assert '<th scope="row">mine' in ld.write_report(tmp_path).read_text("utf-8")


def test_an_entry_point_gives_the_command_line_a_method(cli, tiny_folder, tmp_path, monkeypatch):
    (info := tmp_path / "plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[langdims.methods]\nmine = my_plugin:fit\n")
    (tmp_path / "my_plugin.py").write_text("def fit(target, source): return target.mean(1)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(methods, "_entry_points", methods._entry_points.__wrapped__)
    monkeypatch.delitem(sys.modules, "langdims_jax.cli.find", raising=False)  # it lists the names
    flags = [f"--{name}={value}" for name, value in FIXED.items()]
    flags += [f"--model={tiny_folder}", "--dtype=float32", "--mesh=1", f"--out={tmp_path}/c"]
    found = cli("find", *flags, "--corpus=sample", "--langs=fr", "--method=mine")
    assert found["languages"]["fr"]["method"] == "mine"


@pytest.mark.parametrize(
    ("name", "fit", "cause"),
    [
        ("paper", difference, "name of its own"),
        ("mine", lambda target, source: target[0, 0], r"shape \(5, 64\), but gave \(64,\)"),
        ("mine", lambda target, source: target[:, 0] * np.nan, "NaN"),
    ],
)
def test_bad_methods_are_refused(name, fit, cause, tiny):
    with pytest.raises(ld.InputError, match=cause):
        ld.register_method(name, fit)
        ld.find_control(tiny, "sample", "fr", ld.Recipe(name, **FIXED))
