import re
from pathlib import Path

import langdims_jax as ld

MANUAL = (Path(__file__).parents[1] / "docs" / "python.md").read_text(encoding="utf-8")


def test_the_python_examples_run(tiny_folder, tmp_path, monkeypatch):
    code = "\n".join(re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL))
    code = re.sub(r'"HuggingFaceTB/.*?"', repr(str(tiny_folder)), code)
    monkeypatch.chdir(tmp_path)
    exec(re.sub(r"layer=\d+", "layer=2", code).replace("[21, 23]", "[2, 3]"), names := {})
    assert names["edited"].shape == names["states"].shape[1:]


def test_every_public_name_loads_and_is_documented():
    assert all(getattr(ld, name) and name in MANUAL for name in ld.__all__)
