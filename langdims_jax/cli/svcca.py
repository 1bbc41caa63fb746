"""`langdims svcca A.npy B.npy`."""

import dataclasses

from absl import flags

import langdims_jax as ld
from langdims_jax.cli import options
from langdims_jax.cli.flag_table import Flags
from langdims_jax.errors import InputError, require_range
from langdims_jax.typology.analysis import VARIANCE

FLAGS: Flags = {
    "variance": (VARIANCE, "The share of variance to keep."),
    "rows_are_samples": (False, "Accept matrices that seem transposed."),
    "layer": (str, "For files from `embed`, compare this layer, or these two such as 4,8."),
}


def run(values: flags.FlagValues, *files: str) -> options.Result:
    layers = options.numbers("layer", values.layer or "", int)
    if len(layers) > 2:
        raise InputError("--layer takes one layer, or one for each file.")

    from langdims_jax.hardware.compilation import enable_compilation_cache
    from langdims_jax.store.files import open_array
    from langdims_jax.typology.vectors.folder import aligned_rows

    paths = list(map(options.as_path, files))
    arrays = list(map(open_array, paths))
    if layers and all(array.ndim != 3 for array in arrays):
        raise InputError("--layer is for files of shape (layers + 1, sentences, width).")
    for side, file in enumerate(files):
        if arrays[side].ndim == 3:
            if not layers:
                raise InputError(f"{file} has the shape {arrays[side].shape}; choose a --layer.")
            layer = layers[side % len(layers)]
            require_range(f"The layer of {file}", layer, 0, len(arrays[side]) - 1)
            arrays[side] = arrays[side][layer]
    enable_compilation_cache()
    if layers:
        rows = aligned_rows(paths, list(map(len, arrays)))
        arrays = [array[each] for array, each in zip(arrays, rows, strict=True)]
    is_sure = values.rows_are_samples or bool(layers)
    found = ld.svcca(arrays[0], arrays[1], values.variance, names=files, rows_are_samples=is_sure)
    return dataclasses.asdict(found) | {"correlations": found.correlations.tolist()}


def render(result: options.Result) -> str:
    first, second = result["ranks"]
    return (
        f"SVCCA {result['mean']:.4f} at ranks {first} and {second}, "
        f"where noise scores {result['chance']:.4f}\n"
        f"PWCCA {result['pwcca']:.4f}\n"
        f"CKA   {result['cka']:.4f}"
    )
