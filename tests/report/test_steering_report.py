import collections
import html.parser
import json

import langdims_jax as ld
from tests.helpers import ENGLISH, FRENCH, script_outputs

HOSTILE = '<script>alert(1)</script><img src="x" onerror="alert(2)"> {{ 7 * 7 }} $\\frac$ =1+1'


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = collections.defaultdict(list), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags[tag].append(dict(attributes))

    def handle_data(self, text):
        self.texts.append(text)


def test_the_page_stands_alone_draws_each_varied_axis_and_keeps_outputs_as_text(
    tiny, tmp_path, monkeypatch
):
    script_outputs(monkeypatch, lambda trial: [HOSTILE, "pr les " * 12, ""][trial.number])
    rows = [{"en": f"<b>{ENGLISH[n]}</b>", "fr": FRENCH[n], "ja": "猫がいる。"} for n in range(3)]
    (tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    grid = ld.Grid(["none", "paper"], "monolingual", [2, 3], [1], ks=[4, 8], anchors=[1, 2])
    folder = ld.sweep(
        tiny, "sample", tmp_path / "test.jsonl", "fr,ja", tmp_path, grid, None, ld.Decoding(1)
    )
    page = Page(ld.write_report(folder))

    assert HOSTILE in page.texts and rows[0]["en"] in page.texts
    assert not {"script", "link", "b", "iframe"} & page.tags.keys()
    assert all(image["src"].startswith("data:image/png") for image in page.tags["img"])
    assert {"looping", "empty", "not Japanese", "Overall", "A×B"} <= set(page.texts)
    captions = " ".join(image["alt"] for image in page.tags["img"])
    for part in (
        "(K 4, anchor 1,",
        "by K",
        "by anchor",
        "absolute difference",
        "languages share",
        "unsteered",
        "steered into French",
    ):
        assert part in captions
    assert "None is marked as best" in "".join(page.texts)
