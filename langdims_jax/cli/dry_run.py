"""`--dry_run`: the mesh, the batch size and each device's memory, without reading any weights."""

from absl import flags

import langdims_jax as ld
from langdims_jax.cli import options
from langdims_jax.errors import require_range
from langdims_jax.hardware.mesh_shape import parse_mesh
from langdims_jax.runtime.decoding import Decoding


def run(values: flags.FlagValues, command: str) -> options.Result:
    options.require(values, "model")
    mesh, is_elsewhere = parse_mesh(values.mesh), values.device_gb is not None
    if is_elsewhere:
        require_range("device_gb", values.device_gb, 0.001)

    from langdims_jax.runtime import forecast
    from langdims_jax.runtime.states.encoder_model import open_any_model

    machine, dtype = forecast.Machine.here(), values.dtype
    if is_elsewhere:
        machine = forecast.Machine(machine.devices, int(values.device_gb * 1e9), "accelerator")
        dtype = dtype or "bfloat16"
    named = values.model, dtype, values.revision
    if command in ("embed", "typology"):
        model = open_any_model(*named)
        found = forecast.of_embedding(model, mesh, machine)
    elif command == "finetune":
        length = values.max_length if values["max_length"].present else forecast.PROMPT_TOKENS
        sizes = values.batch_size, values.accumulate, length
        found = forecast.of_training(model := ld.TranslationModel(*named), mesh, machine, *sizes)  # type: ignore[assignment]
    else:
        model = (ld.TranslationModel if command == "translate" else ld.LanguageModel)(*named)  # type: ignore[assignment]
        given = values.flag_values_dict()
        new_tokens = given.get("max_new_tokens") or Decoding.max_new_tokens
        found = forecast.of_decoding(model, mesh, machine, new_tokens, given.get("batch_size"))
    return {
        "parameters": model.parameters,
        "dtype": model.dtype.name,
        "mesh": str(found.mesh),
        "batch_size": found.batch_size,
        "unit": found.unit,
        "bytes": found.parts,
        "device_bytes": machine.device_bytes,
        "fits": sum(found.parts.values()) <= machine.device_bytes,
    }


def render(result: options.Result) -> str:
    parts = result["bytes"] | {"in all": sum(result["bytes"].values())}
    verdict = "fits in" if result["fits"] else "DOES NOT FIT in"
    return "\n".join(
        [
            f"{result['parameters'] / 1e9:.2f} billion parameters in {result['dtype']}, on a "
            f"{result['mesh']} mesh, {result['batch_size']} {result['unit']} a step.",
            *options.aligned([[name, f"{size / 1e9:.2f} GB"] for name, size in parts.items()]),
            f"That {verdict} a device's {result['device_bytes'] / 1e9:.1f} GB.",
        ]
    )
