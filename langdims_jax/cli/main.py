"""`langdims COMMAND --flag=value`. A command imports JAX only once its flags are parsed."""

import importlib.util
import json
import logging
import os
import re
import signal
import sys
from collections.abc import Sequence

from absl import flags

import langdims_jax
from langdims_jax.cli import dry_run, options, surroundings
from langdims_jax.cli.flag_table import as_flag_values
from langdims_jax.cli.help import COMMANDS, command_help, overview, suggestion
from langdims_jax.errors import InputError
from langdims_jax.hardware.allocator import reuse_freed_memory

_ACCELERATORS = ("jax_plugins", "libtpu")  # their hosts have many threads, and need many arenas
_BOM = "\ufeff"


class _Terminated(KeyboardInterrupt):
    """SIGTERM, as before a pre-emption. Like Ctrl-C, it leaves time to upload finished work."""


def _terminate(*_: object) -> None:
    raise _Terminated


def command_flags(name: str) -> flags.FlagValues:
    table = importlib.import_module(f"langdims_jax.cli.{name}").FLAGS
    return as_flag_values(table | {"json": (False, "Print the result as one JSON object.")})


def run(arguments: Sequence[str]) -> int:
    """Runs a command line, and returns its exit status."""
    name, *rest = arguments or ["--help"]
    if name in ("-h", "--help", "help", "--version"):
        print(langdims_jax.__version__ if name == "--version" else overview())
        return 0
    try:
        if name not in COMMANDS:
            raise InputError(
                f"There is no such command.{suggestion(name, COMMANDS)} See langdims --help."
            )
        values = command_flags(name)
        if {"-h", "--help"}.intersection(rest):
            print(command_help(name, values))
            return 0
        extra, operands = _parse(name, values, rest), COMMANDS[name].operands
        if unexpected := extra[len(operands) :]:
            raise InputError(f"Unexpected argument {unexpected[0]!r}. Write flags as --flag=value.")
        if len(extra) < len(operands):
            raise InputError(f"Give {' and '.join(operands)}.")
        with surroundings.entered(values) as speaks:
            if "dry_run" in values and values.dry_run:
                result, render = dry_run.run(values, name), dry_run.render
            else:
                command = importlib.import_module(f"langdims_jax.cli.{name}")
                result = command.run(values, *map(surroundings.local_input, extra))
                render = command.render
    except KeyboardInterrupt as interrupt:
        print(f"langdims {name}: interrupted; the same command resumes.", file=sys.stderr)
        return 128 + (signal.SIGTERM if isinstance(interrupt, _Terminated) else signal.SIGINT)
    except Exception as error:
        if not (message := _explain(error)):
            raise
        print(f"langdims {name}: {options.with_given_places(message)}", file=sys.stderr)
        return 2
    if speaks:
        result = options.with_given_places(result)
        print(json.dumps(result, ensure_ascii=False) if values.json else render(result))
    return int(bool(result.get("failed")))


def _parse(name: str, values: flags.FlagValues, arguments: Sequence[str]) -> list[str]:
    """Sets the flags, and returns the other arguments."""
    try:
        return values([name, *_with_flagfiles(values, arguments)])[1:]
    except flags.UnrecognizedFlagError as error:
        switches = (f"no{key}" for key in values if values[key].boolean)
        guess = suggestion(error.flagname, [*values, *switches, "flagfile", "help"], "--")
        raise InputError(
            f"There is no flag --{error.flagname}.{guess} See langdims {name} --help."
        ) from error


def _with_flagfiles(values: flags.FlagValues, arguments: Sequence[str]) -> list[str]:
    try:
        "".join(arguments).encode()
        lines = values.read_flags_from_files(arguments, force_gnu=True)
    except UnicodeError as error:
        raise InputError("The command line or a flagfile is not UTF-8 text.") from error
    if not any(line.startswith(_BOM) for line in lines):
        return lines
    # absl takes a file's byte-order mark for part of its first line, even if that is a comment.
    kept = (line for line in lines if not re.match(rf"{_BOM}\s*($|#|//)", line))
    return _with_flagfiles(values, [line.removeprefix(_BOM) for line in kept])


def _explain(error: Exception) -> str | None:
    """A message for what the user can mend; anything else is a fault, and keeps its trace."""
    if isinstance(error, InputError | flags.Error):
        return str(error)
    # safetensors and Orbax report this in errors of their own.
    if re.search("No space left on device|Disk quota exceeded|File too large", str(error)):
        return "The disk is full. Finished work is kept: make room, and run the same command again."
    if isinstance(error, MemoryError) or re.search("RESOURCE_EXHAUSTED|Out of memory", str(error)):
        return (
            "Out of memory. Lower --batch_size or the lengths, use --dtype=bfloat16, or split the "
            "model over more devices with --mesh; in training, raise --accumulate. --dry_run "
            "shows what is needed. Finished work is kept."
        )
    return None


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # such as PyTorch's absence
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    logger = logging.getLogger("langdims_jax")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    signal.signal(signal.SIGTERM, _terminate)
    if sys.argv[1:2] == ["finetune"] and not any(map(importlib.util.find_spec, _ACCELERATORS)):
        reuse_freed_memory()
    try:
        status = run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os._exit(141)
    sys.exit(status)
