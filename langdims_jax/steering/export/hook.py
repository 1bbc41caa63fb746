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
def steer(model: Any, lang: Any = None, prompt_length: Any = None) -> Iterator[None]:
    """A control with one language needs no `lang`.

    A control that edits only the prompt, or only the output, sees where the prompt ends when
    `generate` uses its cache. Otherwise give `prompt_length`: a number, or one for each row.
    """
    languages, decoder, seen = CONTROL["languages"], model.get_decoder(), {}
    asked = (lang or ", ".join(languages)).strip().casefold()
    if not (code := CONTROL["names"].get(asked) or CONTROL["names"].get(asked.replace("_", "-"))):
        raise ValueError(f"Give one of the languages {', '.join(languages)}.")

    def note_positions(_: Any, args: tuple, kwargs: dict) -> None:
        cache = kwargs.get("cache", kwargs.get("past_key_values"))  # its name in older releases
        positions = _positions(args, kwargs, cache)
        seen["edited"] = (positions > 0) | CONTROL["edit_first_token"]
        if CONTROL["positions"] == "both":
            return
        early = int(CONTROL["positions"] == "answer")  # which starts at the prompt's last token
        if prompt_length is not None:
            ends = torch.as_tensor(prompt_length).to(positions).reshape(-1, 1)
            is_prompt = positions < ends - early
        elif cache is not None:
            is_prompt = (positions == 0).any() & (positions <= positions[:, -1:] - early)
        else:
            raise ValueError(
                f"This control edits only the {CONTROL['positions']}, and without generate's cache "
                "nothing shows where the prompt ends. Give steer a prompt_length."
            )
        seen["edited"] = seen["edited"] & (is_prompt == (CONTROL["positions"] == "prompt"))

    def apply(edit: dict, _: Any, inputs: tuple, output: Any = None) -> None:
        states, indices = inputs if output is None else output, edit["indices"]
        states = states[0] if isinstance(states, tuple) else states  # as transformers 4's blocks
        new = states.to(torch.float32, copy=True)
        values = torch.tensor(edit["values"]).to(states.device)
        if edit["operation"] == "clamp":  # the values hold alpha
            reached = new[..., indices] @ values / (values @ values).clamp(min=1e-30)
            values = values * (1 - edit["alpha"] * reached[..., None])
        new[..., indices] = values + (0 if edit["operation"] == "overwrite" else new[..., indices])
        if edit["operation"] == "add_keeping_norm":
            new *= states.float().norm(dim=-1, keepdim=True) / new.norm(dim=-1, keepdim=True)
        states.copy_(torch.where(seen["edited"].to(states.device)[..., None], new, states))

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(decoder.register_forward_pre_hook(note_positions, with_kwargs=True))
        for edit in languages[code]:
            module = decoder.get_submodule(edit["module"])
            add = (
                module.register_forward_pre_hook if edit["before"] else module.register_forward_hook
            )
            hooks.enter_context(add(functools.partial(apply, edit)))
        yield


def _positions(args: tuple, kwargs: dict, cache: Any) -> Any:
    """Of the tokens of one pass, counted from each row's first that is no padding."""
    if kwargs.get("position_ids") is not None:
        return kwargs["position_ids"]
    inputs = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    tokens, mask = next(x for x in inputs if x is not None), kwargs.get("attention_mask")
    if isinstance(mask, torch.Tensor) and mask.ndim == 2:
        return mask.long().cumsum(-1)[:, -tokens.shape[1] :] - 1
    past = 0 if cache is None else cache.get_seq_length()
    return past + torch.arange(tokens.shape[1], device=tokens.device)[None]
