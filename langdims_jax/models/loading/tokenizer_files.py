"""Builds a tokenizer's pipeline from a model's files, as the model was trained with it.

transformers builds it, and is corrected where it departs from the files.
"""

import json
from pathlib import Path
from typing import Any

import tokenizers

from langdims_jax.data.downloads import SAMPLE
from langdims_jax.errors import InputError
from langdims_jax.models.loading.checkpoint import BYTE_TOKENIZER
from langdims_jax.store.files import Fields

# Before version 5, transformers gave these a BOS unless their files said otherwise.
_WITH_BOS = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "CohereTokenizer")


def load_reference(folder: Path, as_stored: bool = False) -> Any:
    import transformers

    kind = transformers.TokenizersBackend if as_stored else transformers.AutoTokenizer
    try:
        return kind.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain exceptions
        raise InputError(f"The tokenizer in {folder} does not load: {error}") from error


def describe_tokenizer(folder: Path, reference: Any, is_decoder: bool) -> Fields:
    """The "pipeline" as JSON text, and the tokens that end an output."""
    is_bytes = type(reference).__name__ == BYTE_TOKENIZER
    pipeline = _of_bytes(reference) if is_bytes else _plain(reference.backend_tokenizer)
    if is_decoder:
        pipeline = _faithful(folder, pipeline)
        _mark_start_only(folder, pipeline, reference.bos_token)
    ends = {reference.eos_token_id, _end_of_turn(reference, pipeline)} - {None}
    return {"pipeline": pipeline.to_str(), "end_tokens": sorted(ends)}


def _of_bytes(reference: Any) -> tokenizers.Tokenizer:
    """ByT5's, which transformers has only in Python: three special tokens, and then the bytes."""
    special = {n: token.content for n, token in reference.added_tokens_decoder.items()}
    pieces = [(special.get(n, f"<0x{n - 3:02X}>"), 0.0) for n in range(max(259, 1 + max(special)))]
    # A text that spells the name of a byte's token must still be read byte by byte.
    pipeline = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 2, byte_fallback=True))
    pipeline.pre_tokenizer = tokenizers.pre_tokenizers.Split("<", "isolated")
    decoders = tokenizers.decoders
    pipeline.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    pipeline.add_special_tokens(list(special.values()))
    pipeline.post_processor = tokenizers.processors.TemplateProcessing(
        f"$A {reference.eos_token}", special_tokens=[(reference.eos_token, reference.eos_token_id)]
    )
    return pipeline


def _plain(pipeline: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    pipeline.no_padding()
    pipeline.no_truncation()
    return pipeline


def _faithful(folder: Path, built: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """transformers rebuilds a tokenizer by its class's name: a Llama's as BPE, whatever it is."""
    texts = [x for path in SAMPLE.glob("*.txt") for x in path.read_text("utf-8").split("\n")[:20]]

    def tokens(pipeline: tokenizers.Tokenizer) -> list[list[int]]:
        return [x.ids for x in pipeline.encode_batch_fast(texts, add_special_tokens=False)]

    if (folder / "tokenizer.json").is_file():
        expected = tokens(_plain(tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))))
    elif (folder / "tokenizer.model").is_file():
        import sentencepiece

        expected = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode(
            texts
        )
    else:
        return built
    if tokens(built) == expected:
        return built
    stored = _plain(load_reference(folder, as_stored=True).backend_tokenizer)
    return max(built, stored, key=lambda x: sum(map(list.__eq__, tokens(x), expected, strict=True)))


def _mark_start_only(folder: Path, pipeline: tokenizers.Tokenizer, bos: str | None) -> None:
    """A prompt starts with BOS if the model wants one, and never ends its document."""
    path = folder / "tokenizer_config.json"
    stated = json.loads(path.read_bytes()) if path.is_file() else {}
    sample = pipeline.encode("a")
    first = sample.special_tokens_mask.index(0) if 0 in sample.special_tokens_mask else 0
    start = sample.ids[:first]
    obeys = str(stated.get("tokenizer_class")).removesuffix("Fast") in _WITH_BOS
    wanted = stated.get("add_bos_token")
    if wanted is False and obeys:
        start = []
    elif (wanted or obeys) and not start and (mark := pipeline.token_to_id(bos or "")) is not None:
        start = [mark]
    marks = [(f"start{n}", token) for n, token in enumerate(start)]
    pipeline.post_processor = tokenizers.processors.TemplateProcessing(
        single=[*(name for name, _ in marks), "$A"], special_tokens=marks
    )


def _end_of_turn(reference: Any, pipeline: tokenizers.Tokenizer) -> int | None:
    """The special token with which the chat template closes an answer."""
    turns = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "ANSWER"}]
    try:
        _, answered, after = reference.apply_chat_template(turns, tokenize=False).partition(
            "ANSWER"
        )
    except Exception:  # there is none, or it fails, which is reported if it is ever used
        return None
    added = pipeline.get_added_tokens_decoder().items() if answered else ()
    return next((n for n, x in added if x.special and after.lstrip().startswith(x.content)), None)
