"""How tokens are chosen and when an output ends."""

import dataclasses
from collections.abc import Sequence

from langdims_jax.errors import InputError, require_range


@dataclasses.dataclass(frozen=True)
class Decoding:
    """Greedy, with no penalty, unless told otherwise.

    Attributes:
        max_new_tokens: an output also ends at an end token and when the context is full.
        stop: strings that end an output and are left out of it.
        repetition_penalty: as in transformers, over prompt and output. 1 is none.
        temperature: 0 is greedy; above that, tokens are sampled.
        top_k: sample from this many likeliest tokens. 0 is all.
        top_p: sample from the likeliest tokens that hold this much probability.
        seed: with the prompt, it fixes the sample.
    """

    max_new_tokens: int = 128
    stop: Sequence[str] = ()
    repetition_penalty: float = 1.0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
        object.__setattr__(self, "stop", stop)
        require_range("max_new_tokens", self.max_new_tokens, 1)
        require_range("repetition_penalty", self.repetition_penalty, 0.01)
        require_range("temperature", self.temperature, 0)
        require_range("top_k", self.top_k, 0)
        require_range("top_p", self.top_p, 0, 1)
        if "" in stop:
            raise InputError("A stop string is empty.")
        if not self.temperature and (self.top_k or self.top_p < 1):
            raise InputError("top_k and top_p apply to sampling; set a temperature above 0.")


PAPER_DECODING = Decoding(max_new_tokens=128, stop=("\n",), repetition_penalty=1.1)
"""How the authors of the dimensions paper decode."""
