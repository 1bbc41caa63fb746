"""Which options of a config.json are refused: those that could change the arithmetic."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from langdims_jax.errors import InputError

# Options that are implemented for these values only.
_FIXED = {"hidden_act": ("silu", "swish"), "partial_rotary_factor": (1.0,), "is_causal": (True,)}
# Configs carry all sorts of notes, which no implementation reads. An option that is not
# implemented counts only if it is switched on, and its name speaks of a part of the network.
_ARITHMETIC = re.compile(
    r"rope|rotary|alibi|norm|attention|attn|qk|window|cap(ping)?\b|clip|scal(e|ing)|multiplier|"
    r"bias|(\b|_)act(ivation)?(\b|_)|expert|moe|quant|compress|parallel_(res|block)|position|"
    r"is_decoder|pruned|layer_types"
)
# Of those, the ones that only concern training, speed, or what is returned.
_INERT = re.compile(
    r"^_|dropout|pdrop|layerdrop|flash|implementation|cache|output_|init|loss|grad|unsloth|"
    r"^transformers\.js|^(max_window_layers|sliding_window(_size)?|n_positions)$|"
    r"max_position|^(pooler|decoder|classifier|sbert)_"
)


def is_harmless(key: str, value: Any) -> bool:
    if key in _FIXED:
        return value in _FIXED[key] or value is None
    if key == "layer_types":
        return set(value or ()) <= {"full_attention"}
    return not value or not _ARITHMETIC.search(key) or bool(_INERT.search(key))


def check_options(
    raw: Mapping[str, Any], sizes: Sequence[str], is_implemented: Callable[[str, Any], bool]
) -> None:
    if missing := [key for key in sizes if not isinstance(raw.get(key), int)]:
        raise InputError(f"config.json lacks {', '.join(missing)}.")
    if refused := [
        f"{key}={value!r}"
        for key, value in raw.items()
        if key not in sizes and not is_implemented(key, value)
    ]:
        raise InputError(f"config.json sets options that are not implemented: {'; '.join(refused)}")
