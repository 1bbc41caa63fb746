"""Writes a Llama-family model with a byte-level BPE tokenizer, such as SmolLM2, for llama.cpp.

    python experiments/benchmarks/to_gguf.py HuggingFaceTB/SmolLM2-360M-Instruct model.gguf

llama.cpp's own converter is only in its source tree. The weights are float32, or bfloat16 if
that word follows.
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np

import langdims_jax as ld


def write_gguf(name: str, path: str | Path, dtype: str = "float32") -> None:
    model, writer = ld.LanguageModel(name), gguf.GGUFWriter(path, "llama")
    config, tensors = model.config, model.checkpoint.tensors
    assert config.family == "llama" and config.rope.kind == "default"
    writer.add_block_count(config.layers)
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_rope_freq_base(config.rope.theta)
    writer.add_layer_norm_rms_eps(config.norm_eps)

    pipeline = model.tokenizer.pipeline
    special, ids = pipeline.get_added_tokens_decoder(), range(config.vocab_size)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([pipeline.id_to_token(token) for token in ids])
    writer.add_token_types(
        [gguf.TokenType.CONTROL if n in special else gguf.TokenType.NORMAL for n in ids]
    )
    writer.add_token_merges([" ".join(x) for x in json.loads(pipeline.to_str())["model"]["merges"]])
    writer.add_eos_token_id(min(model.checkpoint.end_tokens))
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    for stored in tensors.shapes:
        array = tensors.read(stored).astype(np.float32)
        if stored.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbours, not halves
            halves = array.reshape(-1, 2, config.head_dim // 2, config.width)
            array = halves.swapaxes(1, 2).reshape(array.shape)
        is_rounded = dtype == "bfloat16" and array.ndim == 2
        kind = gguf.GGMLQuantizationType["BF16" if is_rounded else "F32"]
        renamed = names.get_name(stored, try_suffixes=[".weight"])
        writer.add_tensor(renamed, gguf.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    write_gguf(*sys.argv[1:])
