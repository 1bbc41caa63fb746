"""What both sides of the typology benchmarks run on."""

import csv
import json
from pathlib import Path

import numpy as np
import workload

_LANGUAGES, _WIDTH, _VOCABULARY = 69, 768, 119_547


def model_and_corpus(folder: Path, sentences: int, languages: int, encoder_layers: int) -> dict:
    """Lengths are spread as mBERT's are in FLORES: 49 tokens on average."""
    import transformers
    from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES

    transformers.BertModel(
        transformers.BertConfig(vocab_size=_VOCABULARY, num_hidden_layers=encoder_layers)
    ).save_pretrained(folder / "model")
    workload.write_word_tokenizer(folder / "model", _VOCABULARY)
    rng, langs = np.random.default_rng(0), FAIRSEQ_LANGUAGE_CODES["m2m100"][:languages]
    langs = [lang if lang != "ns" else "nso" for lang in langs]
    (folder / "corpus").mkdir()
    for lang in langs:
        lengths = rng.lognormal(rng.normal(np.log(45), 0.25), 0.35, sentences).clip(2, 500)
        lines = (" ".join(f"w{n}" for n in rng.integers(1, _VOCABULARY, int(x))) for x in lengths)
        (folder / "corpus" / f"{lang}.txt").write_text("\n".join(lines))
    return {"model": str(folder / "model"), "corpus": str(folder / "corpus"), "langs": langs}


def vectors(
    folder: Path, sentences: int, study: str | None = None, embeddings: str | None = None
) -> dict:
    """Saves one layer of each language, and each feature's groups of languages."""
    if study:
        matrices, sets = _of_study(Path(study), Path(embeddings or f"{study}/embeddings"))
    else:
        matrices, sets = _random(sentences)
    np.save(folder / "vectors.npy", matrices)
    (folder / "sets.json").write_text(json.dumps(sets))
    pairs = sum(len(groups) * (len(groups) - 1) // 2 for groups in sets)
    return {"matrices": sum(map(len, sets)), "pairs": pairs, "shape": matrices.shape[1:]}


def _of_study(study: Path, embeddings: Path) -> tuple[np.ndarray, list]:
    with (study / "languages.csv").open(encoding="utf-8") as file:
        langs = [row["lang"] for row in csv.DictReader(file)]
    matrices = np.stack([np.load(embeddings / f"{lang}.npy", "r")[-1] for lang in langs])
    features = json.loads((study / "study.json").read_bytes())["settings"]["features"]
    return matrices, [list(values.values()) for values in features.values()]


def _random(sentences: int) -> tuple[np.ndarray, list]:
    """A shared meaning and each language's own noise, whose means keep about 370 directions."""
    rng = np.random.default_rng(0)
    scales = np.arange(1, _WIDTH + 1, dtype="f4") ** -0.4 * np.geomspace(
        1, 0.12, _WIDTH, dtype="f4"
    )
    rotation = np.linalg.qr(rng.normal(size=(_WIDTH, _WIDTH)))[0].astype("f4")
    meaning = rng.standard_normal((sentences, _WIDTH), "f4") * scales @ rotation
    matrices = np.empty((_LANGUAGES, sentences, _WIDTH), "f4")
    for matrix in matrices:
        matrix[:] = meaning + rng.standard_normal(meaning.shape, "f4") * scales**0.7 @ rotation / 2
    sets = []
    for values in [2] * 24 + [3] * 25 + [4] * 18 + [5] * 6 + [6] * 2:
        ends = np.cumsum(2 + rng.multinomial(25, rng.dirichlet(np.ones(values))))
        groups = np.split(rng.permutation(_LANGUAGES), ends)[:-1]
        sets.append([sorted(group.tolist()) for group in groups])
    return matrices, sets


def load_vectors(folder: Path) -> tuple[np.ndarray, list[list[tuple[int, ...]]]]:
    sets = json.loads((folder / "sets.json").read_text())
    return np.load(folder / "vectors.npy", "r"), [sorted(map(tuple, groups)) for groups in sets]
