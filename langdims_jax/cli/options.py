"""Flags that several commands share."""

import dataclasses
import decimal
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

import langdims_jax as ld
from langdims_jax.cli.flag_table import Choice, Flags, Repeated
from langdims_jax.errors import InputError
from langdims_jax.runtime.decoding import Decoding
from langdims_jax.runtime.states.pooling import Pooling
from langdims_jax.steering.recipe import POSITIONS
from langdims_jax.store import buckets
from langdims_jax.store.identity import digest, file_hash

if TYPE_CHECKING:
    from langdims_jax.runtime.states.encoder_model import AnyModel

Result = dict[str, Any]
_LONGEST_RANGE = 10_000


def model_flags(default: str | None = None) -> Flags:
    return {
        "model": (default or str, "The model: a Hugging Face Hub id or a folder."),
        "revision": (str, "Use this branch, tag or commit of the Hub's model."),
        "dtype": (str, "Compute in float32 or bfloat16. The default suits the device."),
        "mesh": (
            str,
            "4x2 runs four copies of the model, each on two devices, and 8 uses eight "
            "devices. Default: all.",
        ),
        "dry_run": (
            False,
            "Show the mesh, batch size and memory that the command needs, and stop.",
        ),
        "device_gb": (float, "Plan a dry run for accelerators with this much memory."),
        "distributed": (False, "Join the hosts of a TPU pod or a Slurm job."),
        "coordinator": (str, "Join hosts by hand, at this HOST:PORT of process 0."),
        "processes": (int, "With --coordinator, how many processes there are."),
        "process": (int, "With --coordinator, this one's number, from 0."),
        "profile": (str, "Write a JAX profiler trace into this folder."),
    }


def model_options(values: flags.FlagValues) -> dict[str, Any]:
    return {name: values[name].value for name in ("dtype", "revision", "mesh")}


def given_flags(values: flags.FlagValues) -> dict[str, Any]:
    """For an output's record."""
    return with_given_places(values.flag_values_dict())


def with_given_places(value: Any) -> Any:
    """Names gs:// paths and shared outputs as the user did, and not by their local copies."""
    if isinstance(value, dict):
        return {key: with_given_places(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(with_given_places, value))
    return buckets.original(value) if isinstance(value, str) else value


VECTORS: Flags = {
    "corpus": (str, "The sentences: a folder, a table, sample, flores101 or flores200."),
    "split": (str, "Which files to read, where there are several. Default: devtest."),
    "langs": (list, "Use these languages, such as en,fr. Default: all that the model can read."),
    "sentences": (int, "Use only the first so many sentences."),
    "final_norm": (False, "Pass the last layer through the final norm."),
    "skip_first_token": (
        bool,
        "Leave the first token out of the mean. Default: on for decoders without a BOS token.",
    ),
}


def pooling_from(values: flags.FlagValues) -> Pooling:
    return Pooling(**fields_of(Pooling, values))


def decoding_flags(usual: Decoding) -> Flags:
    stops = [text.replace("\n", "\\n") for text in usual.stop]
    return {
        "max_new_tokens": (usual.max_new_tokens, "Cut an output at this many tokens."),
        "stop": (
            Repeated(stops or None),
            "End an output at this text, in which \\n is a newline. It can be repeated.",
        ),
        "repetition_penalty": (
            usual.repetition_penalty,
            "Above 1, tokens that are already in the text become less likely.",
        ),
        "batch_size": (int, "Decode this many rows together. The default fits the memory."),
    }


CONTROL: Flags = {
    "chat": (bool, "Use the chat template. Default: as the control did."),
    "control": (str, "The control, as `langdims find` saved it."),
    "lang": (str, "The language to steer into, or auto for the user's. A row's own `lang` wins."),
    "vector": (str, "Add this vector: a GGUF file from repeng or llama.cpp, or a .npy array."),
    "vector_layers": (
        str,
        "Add the vector at these layers, such as 12 or 10:20. Default: --layer, or all "
        "that it has.",
    ),
    "vector_alpha": (
        float,
        "Multiply the vector by this. Default: --alpha if there is no control, or 1.",
    ),
    "layer": (int, "Edit at this layer rather than the control's."),
    "alpha": (float, "Steer with this strength rather than the control's."),
    "positions": (Choice(POSITIONS), "Edit these tokens rather than those that the control names."),
    "allow_other_weights": (False, "Accept a control found on another model of the same shape."),
}


def control_overrides(values: flags.FlagValues) -> dict[str, Any]:
    overrides = {name: values[name].value for name in ("layer", "alpha", "positions")}
    if not values.vector and (values.vector_layers or values.vector_alpha is not None):
        raise InputError("--vector_layers and --vector_alpha need --vector.")
    if not (values.control or values.vector) and any(x is not None for x in overrides.values()):
        raise InputError(
            "--layer, --alpha and --positions change a control; give --control, or --vector."
        )
    return overrides


def vector_edits(values: flags.FlagValues) -> tuple[list[ld.Add], str | None]:
    """The edits of --vector, and their digest. A control takes --layer and --alpha first."""
    if not values.vector:
        return [], None
    layers, alpha = (None, None) if values.control else (values.layer, values.alpha)
    if values.vector_layers:
        layers = numbers("vector_layers", values.vector_layers, int)
    alpha = next(x for x in (values.vector_alpha, alpha, 1.0) if x is not None)
    path, positions = as_path(values.vector), values.positions or POSITIONS[0]
    edits = ld.load_vector(path, layers, alpha, positions=positions)
    return edits, digest([file_hash(path), [each.layer for each in edits], alpha, positions])


def numbers(name: str, text: str, kind: type) -> list[Any]:
    """Reads "1,2,5", in which an item may be a range that includes its end: first:last[:step]."""
    found = []
    try:
        for item in filter(str.strip, text.split(",")):
            first, last, step = map(
                decimal.Decimal, (item.split(":") + ["1"])[:3] if ":" in item else [item, item, "1"]
            )
            if item.count(":") > 2 or step <= 0 or not 0 <= last - first < step * _LONGEST_RANGE:
                raise ValueError(item)
            found += [kind(str(first + n * step)) for n in range(int((last - first) / step) + 1)]
    except (ValueError, ArithmeticError) as error:
        example = "8,12 or 8:16:2" if kind is int else "0.2,0.4 or 0.1:1:0.1"
        raise InputError(
            f"--{name}={text} is not a list or a rising range of at most "
            f"{_LONGEST_RANGE:,} values, like {example}."
        ) from error
    return found


def require(values: flags.FlagValues, *names: str) -> None:
    if missing := [f"--{name}" for name in names if not values[name].value]:
        raise InputError(f"Give {' and '.join(missing)}.")


def fields_of(
    kind: type, values: flags.FlagValues, without: tuple[str, ...] = ()
) -> dict[str, Any]:
    """The flags that bear the names of a dataclass's fields."""
    names = (field.name for field in dataclasses.fields(kind))
    return {name: values[name].value for name in names if name in values and name not in without}


def open_model(values: flags.FlagValues) -> ld.LanguageModel:

    return ld.LanguageModel(values.model, **model_options(values))


def open_any_model(values: flags.FlagValues) -> AnyModel:
    from langdims_jax.runtime.states import encoder_model

    return encoder_model.open_any_model(values.model, **model_options(values))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths, strict=True)) for row in rows]


def as_path(text: str) -> Path:
    """A shell leaves the ~ in --flag=~/file as it is."""
    return Path(text).expanduser()


def with_newlines(text: str) -> str:
    return text.replace("\\n", "\n")
