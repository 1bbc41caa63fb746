"""Rewrites the two pages beside this file from the code."""

import annotationlib
import dataclasses
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import langdims_jax as ld
from langdims_jax.cli import help as cli_help
from langdims_jax.cli.main import command_flags

_NOTICE = "This page is generated from the code by `docs/reference/generate.py`."
_TOPICS = {
    "steering": "Steering",
    "runtime": "Models",
    "metrics": "Scores",
    "typology": "Typology",
    "finetune": "Fine-tuning",
    "report": "Reports",
}


def commands() -> Iterator[str]:
    yield f"# Commands\n\n{_NOTICE}"
    for name, command in cli_help.COMMANDS.items():
        yield f"## {name}\n\n{command.summary}\n\n```sh\n{cli_help.example(name)}\n```"
        for heading, members in cli_help.grouped(name, command_flags(name)).items():
            rows = (f"| `--{key}` | {_plain(text)} |" for key, text in members.items())
            yield "\n".join([f"| {heading} | Meaning |", "|---|---|", *rows])


def api() -> Iterator[str]:
    yield f"# Python API\n\n{_NOTICE} Every name is in `langdims_jax`."
    found = {name: getattr(ld, name) for name in sorted(ld.__all__, key=str.casefold)}
    topic = {x: _TOPICS.get(y.__module__.split(".")[1], "Other") for x, y in found.items()}
    for heading in (*_TOPICS.values(), "Other"):
        yield f"## {heading}"
        for name in (name for name in found if topic[name] == heading):
            yield f"### {name}\n\n```text\n{_outline(name, found[name])}\n```"


def _outline(name: str, value: Any) -> str:
    if not callable(value):
        return f"{name} = {value!r}"
    is_error = inspect.isclass(value) and issubclass(value, Exception)
    parts = [name if is_error else _call(name, value)]
    if (text := inspect.cleandoc(value.__doc__ or "")) and not text.startswith(f"{name}("):
        parts.append(text)
    members = vars(value).items() if inspect.isclass(value) else ()
    methods = [
        f"{_call(f'.{key}', member)}\n    {inspect.getdoc(member).splitlines()[0]}"
        for key, member in members
        if inspect.isfunction(member) and key[0] != "_" and member.__doc__
    ]
    return "\n\n".join([*parts, *methods])


def _call(name: str, function: Any) -> str:
    """The signature with its defaults. Annotations are left to an editor, which can follow them."""
    signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    parameters = [
        each.replace(annotation=each.empty, default=_shown(each.default))
        for each in signature.parameters.values()
        if each.name != "self"
    ]
    return name + inspect.Signature(parameters).format(max_width=90 - len(name))


class _Text(str):
    __repr__ = str.__str__


def _shown(default: Any) -> Any:
    if inspect.isfunction(default):
        return _Text("...")
    is_long = dataclasses.is_dataclass(default) or len(repr(default)) > 70
    return _Text(f"{type(default).__name__}(...)") if is_long else default


def _plain(text: str) -> str:
    return re.sub(r"<\w+>\S*|--\w+|\\n|\{\w+\}", r"`\g<0>`", text).replace("|", r"\|")


def pages() -> dict[Path, str]:
    made = {"commands.md": commands(), "api.md": api()}
    return {Path(__file__).with_name(x): "\n\n".join(parts) + "\n" for x, parts in made.items()}


if __name__ == "__main__":
    for path, content in pages().items():
        path.write_text(content, "utf-8")
