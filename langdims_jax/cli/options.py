"""Flags that several commands share."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from langdims_jax.errors import InputError

if TYPE_CHECKING:
    from langdims_jax.runtime.model import LanguageModel

Result = dict[str, Any]


def definer(values: flags.FlagValues) -> Callable[..., Any]:
    """`define(flags.DEFINE_string, name, default, help)`, on one command's flags."""
    return functools.partial(_define, values)


def _define(values: flags.FlagValues, kind: Callable[..., Any], *arguments: Any) -> None:
    kind(*arguments, flag_values=values, module_name=__name__)


def define_model_flags(values: flags.FlagValues, default: str | None = None) -> None:
    define = definer(values)
    define(flags.DEFINE_string, "model", default, "A Hugging Face Hub id or a folder.")
    define(flags.DEFINE_string, "revision", None, "A branch, tag or commit on the Hub.")
    define(flags.DEFINE_string, "dtype", None, "float32 or bfloat16. The default suits the device.")
    define(flags.DEFINE_integer, "devices", 1, "How many devices each layer is split over.")


def require(values: flags.FlagValues, *names: str) -> None:
    if missing := [f"--{name}" for name in names if not values[name].value]:
        raise InputError(f"Give {' and '.join(missing)}.")


def fields_of(kind: type, values: flags.FlagValues) -> dict[str, Any]:
    """The flags that bear the names of a dataclass's fields."""
    return {field.name: values[field.name].value for field in dataclasses.fields(kind)}


def open_model(values: flags.FlagValues) -> "LanguageModel":
    from langdims_jax.runtime.model import LanguageModel

    return LanguageModel(values.model, values.dtype, values.revision, values.devices)


def as_path(text: str) -> Path:
    """A shell leaves the ~ in --flag=~/file as it is."""
    return Path(text).expanduser()


def with_newlines(text: str) -> str:
    return text.replace("\\n", "\n")
