"""What `generate` and `translate` share: prompts in, and rows out."""

import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from langdims_jax.cli import options
from langdims_jax.cli.flag_table import Flags, Repeated
from langdims_jax.errors import InputError, require_range

if TYPE_CHECKING:
    from langdims_jax.data.rows import Row
    from langdims_jax.runtime.model import Model
    from langdims_jax.store.generations import Output

logger = logging.getLogger(__name__)


FLAGS: Flags = {
    "prompts": (str, "A text file with a prompt a line, or a table with `prompt`."),
    "prompt": (Repeated(), "A prompt. It can be repeated."),
    "out": (str, "The JSON Lines file to write. Without it, outputs are printed."),
}


def read_rows(
    values: flags.FlagValues,
    columns: Sequence[str],
    lang: str | None = None,
    is_sheet: bool = False,
) -> list[Row]:
    if bool(values.prompts) == bool(values.prompt):
        raise InputError("Give either --prompts or --prompt.")
    if values.batch_size is not None:
        require_range("batch_size", values.batch_size, 1)

    from langdims_jax.data.prompts import read_prompts
    from langdims_jax.data.rows import Row
    from langdims_jax.store.generations import require_json_lines

    if values.out and not is_sheet:
        require_json_lines(options.as_path(values.out))
    if values.prompts:
        return read_prompts(options.as_path(values.prompts), columns, lang)
    typed = enumerate(values.prompt, 1)
    return [Row(Path("--prompt"), number, {columns[0]: text}) for number, text in typed]


def complete_rows(
    values: flags.FlagValues,
    rows: Sequence[Row],
    model: Model,
    settings: options.Result,
    run: Callable[[list[int], int | None], Iterable[tuple[int, Output]]],
) -> options.Result:
    """`run` takes the indices of the rows that are wanted, and the batch size."""
    from tqdm import tqdm

    from langdims_jax.hardware.hosts import is_leader
    from langdims_jax.hardware.shared_output import pooled
    from langdims_jax.runtime.replicas import all_outputs
    from langdims_jax.store import generations

    inputs, result = [row.fields for row in rows], options.Result(n=len(rows))
    with tqdm(total=len(rows), unit="prompt", disable=len(rows) == 1) as bar:
        if values.out:
            result["out"] = str(out := options.as_path(values.out))
            identity = model.identify(settings, {"flags": options.given_flags(values)})
            result["resumed"] = generations.write_generations(
                out,
                inputs,
                identity,
                lambda missing: run(missing, values.batch_size),
                pooled,
                bar.update,
            )
        else:
            result["rows"] = inputs.copy()
            for index, output in all_outputs(run(list(range(len(rows))), values.batch_size)):
                result["rows"][index] = generations.with_output(inputs[index], output)
                bar.update()
    if not is_leader():
        return result
    made = generations.read_generations(out) if values.out else result["rows"]
    cut = sum(row.get("finish_reason") == generations.LENGTH for row in made)
    return result | {"cut": report_cut(cut, len(rows))}


def report_cut(cut: int, total: int) -> int:
    if cut:
        logger.warning("%d of %d outputs were cut by the token limit or the context.", cut, total)
    return cut


def render(result: options.Result) -> str:
    if "rows" in result:
        return "\n".join(row["output"] for row in result["rows"])
    resumed = f" ({result['resumed']} were there already)" if result["resumed"] else ""
    return f"{result['out']} holds {result['n']} generations{resumed}."
