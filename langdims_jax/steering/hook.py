"""A langdims control as forward hooks for a transformers model. It needs only PyTorch.

with steer(model, "fr"):
    model.generate(...)
"""

import contextlib
import functools
import json
from collections.abc import Iterator
from typing import Any

import torch

CONTROL = json.loads("{}")


@contextlib.contextmanager
def steer(model: Any, lang: str | None = None) -> Iterator[None]:
    """A control with one language needs no `lang`."""
    languages, decoder, seen = CONTROL["languages"], model.get_decoder(), {}
    if (lang := lang or ", ".join(languages)) not in languages:
        raise ValueError(f"Give one of the languages {', '.join(languages)}.")

    def note_positions(_: Any, args: tuple, kwargs: dict) -> None:
        positions = kwargs["position_ids"] if "position_ids" in kwargs else args[1]
        part = "prompt" if (positions == 0).any() else "output"
        is_wanted = CONTROL["positions"] in ("both", part)
        seen["edited"] = ((positions > 0) | CONTROL["edit_first_token"])[..., None] & is_wanted

    def apply(edit: dict, _: Any, inputs: tuple, output: Any = None) -> None:
        states, indices = inputs[0] if output is None else output, edit["indices"]
        new, values = (
            states.to(torch.float32, copy=True),
            torch.tensor(edit["values"]).to(states.device),
        )
        new[..., indices] = values + (0 if edit["operation"] == "overwrite" else new[..., indices])
        if edit["operation"] == "add_keeping_norm":
            new *= states.float().norm(dim=-1, keepdim=True) / new.norm(dim=-1, keepdim=True)
        states.copy_(torch.where(seen["edited"].to(states.device), new, states))

    with contextlib.ExitStack() as hooks:
        add = hooks.enter_context
        add(decoder.rotary_emb.register_forward_pre_hook(note_positions, with_kwargs=True))
        for edit in languages[lang]:
            module, hook = decoder.get_submodule(edit["module"]), functools.partial(apply, edit)
            add(
                (
                    module.register_forward_pre_hook
                    if edit["before"]
                    else module.register_forward_hook
                )(hook)
            )
        yield
