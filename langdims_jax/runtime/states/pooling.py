"""How a sentence's states become one vector. This module imports no JAX."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Pooling:
    """The mean over a sentence's tokens, without those that the tokenizer adds.

    Attributes:
        final_norm: pass the last layer through the model's final norm first, if it has one.
        skip_first_token: leave out position 0, whose massive activations would swamp the mean.
            By default that is done for a decoder without BOS.
    """

    final_norm: bool = False
    skip_first_token: bool | None = None


MEAN = Pooling()
