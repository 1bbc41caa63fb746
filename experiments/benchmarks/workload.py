"""What both sides of a benchmark run: a model, prompts, a control and their limits."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

# Width, MLP width, layers, heads, key-value heads, vocabulary.
SHAPES = {
    "llama-2-7b": (4096, 11008, 32, 32, 32, 32000),
    "llama-2-13b": (5120, 13824, 40, 40, 40, 32000),
    "llama-2-70b": (8192, 28672, 80, 64, 8, 32000),
    "llama-3-8b": (4096, 14336, 32, 32, 8, 128256),
    "aya-23-8b": (4096, 14336, 32, 32, 8, 256000),
    "gemma-2-9b": (3584, 14336, 42, 16, 8, 256000),
    "tiny": (128, 256, 4, 4, 2, 1000),
}
_FAMILIES = {
    "aya-23-8b": {"model_type": "cohere", "tie_word_embeddings": True},
    "gemma-2-9b": {"model_type": "gemma2", "head_dim": 256, "tie_word_embeddings": True},
}
T5_SHAPES = {
    "small": {},
    "base": {"d_model": 768, "d_ff": 2048, "num_layers": 12, "num_heads": 12},
    "tiny": {"d_model": 32, "d_ff": 64, "num_layers": 1, "num_heads": 2},
}
MAX_NEW_TOKENS = 128
REPETITION_PENALTY = 1.1


def real(
    folder: Path,
    model: str,
    corpus: str,
    count: int,
    layer: int,
    alpha: float,
    template: str = "plain",
    method: str = "paper",
    texts: str | None = None,
    tokens: list[str] | None = None,
) -> dict:
    """FLORES devtest sentences or the lines of `texts` in a template, steered into French.

    With `tokens`, lines are joined into sources whose lengths span that range.
    """
    import langdims_jax as ld

    loaded = ld.load_model(model)
    control = ld.find_control(loaded, corpus, "fr", ld.Recipe(method, layer=layer, alpha=alpha))
    control.save(folder / "control.safetensors")
    test = ld.read_corpus(corpus, ["en", "fr"], split="devtest")
    lines = Path(texts).read_text("utf-8").splitlines() if texts else []
    if tokens:
        pieces = zip(lines, map(len, loaded.encode(lines)), strict=True)
        lines = [_join(pieces, size) for size in np.linspace(*map(int, tokens), count)]
    pairs = random.Random(0).sample([(x, x) for x in lines] or test.pairs("en", "fr"), count)
    rows = (json.dumps({"en": source, "fr": reference}) for source, reference in pairs)
    (folder / "test.jsonl").write_text("\n".join(rows))
    prompts = [ld.fill_template(template, source) for source, _ in pairs]
    return {"model": str(loaded.checkpoint.folder), "prompts": prompts, "lengths": None}


def _join(pieces: Iterator[tuple[str, int]], size: float) -> str:
    lines = []
    while size > 0:
        line, tokens = next(pieces)
        lines.append(line)
        size -= tokens
    return " ".join(lines)


def synthetic(folder: Path, shape: str, count: int) -> dict:
    """Random weights never stop by themselves, so each output's length is drawn in advance.

    Prompts are 16 shared tokens, a sentence of about 30 and 4 more. Outputs are about 1.3 times
    their sentence, and one in twenty runs on to the limit, as a loop does.
    """
    import langdims_jax as ld
    from langdims_jax.steering.control import LanguageControl, model_record

    width, _, layers, *_, vocabulary = SHAPES[shape]
    _write_random_checkpoint(folder / "model", shape)
    rng = np.random.default_rng(0)
    language = LanguageControl(
        rng.permutation(width)[: width // 10], rng.normal(size=width // 10), layers * 19 // 32, 0.4
    )
    record = model_record(ld.LanguageModel(folder / "model"))
    ld.Control({"fr": language}, record).save(folder / "control.safetensors")

    sentences = rng.lognormal(np.log(29), 0.35, count).astype(int)
    lengths = np.minimum(sentences * rng.lognormal(np.log(1.3), 0.25, count), MAX_NEW_TOKENS)
    lengths[19::20] = MAX_NEW_TOKENS
    tokens = [[*range(16), *rng.integers(vocabulary, size=n), *range(4)] for n in sentences]
    prompts = [" ".join(f"w{token}" for token in prompt) for prompt in tokens]
    return {
        "model": str(folder / "model"),
        "prompts": prompts,
        "lengths": [int(n) for n in lengths],
    }


def config_of(shape: str) -> dict:
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads"
    sizes = zip([*names.split(), "num_key_value_heads", "vocab_size"], SHAPES[shape], strict=True)
    family = _FAMILIES.get(shape, {"model_type": "llama"})
    return {"max_position_embeddings": 8192, **family, **dict(sizes)}


def _write_random_checkpoint(folder: Path, shape: str) -> None:
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**config_of(shape), eos_token_id=None)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    write_word_tokenizer(folder, config.vocab_size)


def write_word_tokenizer(folder: Path, vocabulary: int) -> None:
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(vocabulary)}, unk_token="w0")
    pipeline = tokenizers.Tokenizer(words)
    pipeline.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=pipeline).save_pretrained(folder)


class Rows(NamedTuple):
    model: str
    prompts: list[str]
    lengths: list[int] | None  # forced output lengths
    settings: list[tuple[int, float] | tuple[()]]  # layer and alpha; empty for the control's own


def save(folder: Path, work: dict) -> None:
    (folder / "workload.json").write_text(json.dumps(work))


def load(folder: Path, count: int, settings: list | None = None) -> Rows:
    """The first `count` prompts, each under every one of `settings`."""
    work = json.loads((folder / "workload.json").read_text())
    cells = [(number, tuple(each)) for number in range(count) for each in settings or [()]]
    return Rows(
        work["model"],
        [work["prompts"][number] for number, _ in cells],
        work["lengths"] and [work["lengths"][number] for number, _ in cells],
        [setting for _, setting in cells],
    )
