"""Find and steer the dimensions that decide a language model's output language.

Names load on first use, so that `langdims --help` and `langdims score` never import JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.5.0"

if TYPE_CHECKING:
    from langdims_jax.data.corpus import read_corpus as read_corpus
    from langdims_jax.errors import InputError as InputError
    from langdims_jax.finetune.run import finetune_model as finetune_model
    from langdims_jax.finetune.training import Materials as Materials
    from langdims_jax.finetune.training import Training as Training
    from langdims_jax.finetune.translation import translate as translate
    from langdims_jax.metrics.answers import score_answers as score_answers
    from langdims_jax.metrics.scores import Scores as Scores
    from langdims_jax.metrics.scores import score as score
    from langdims_jax.report.finetune import write_finetune_report as write_finetune_report
    from langdims_jax.report.lens import save_lens as save_lens
    from langdims_jax.report.steering import write_report as write_report
    from langdims_jax.report.typology import write_typology_report as write_typology_report
    from langdims_jax.runtime.decoding import PAPER_DECODING as PAPER_DECODING
    from langdims_jax.runtime.decoding import Decoding as Decoding
    from langdims_jax.runtime.embedding import embed as embed
    from langdims_jax.runtime.encoder_model import EncoderModel as EncoderModel
    from langdims_jax.runtime.encoder_model import load_encoder as load_encoder
    from langdims_jax.runtime.hosts import connect_hosts as connect_hosts
    from langdims_jax.runtime.hosts import shared_output as shared_output
    from langdims_jax.runtime.model import LanguageModel as LanguageModel
    from langdims_jax.runtime.model import load_model as load_model
    from langdims_jax.runtime.pooling import Pooling as Pooling
    from langdims_jax.runtime.reading import hidden_states as hidden_states
    from langdims_jax.runtime.reading import logits as logits
    from langdims_jax.runtime.t5_model import TranslationModel as TranslationModel
    from langdims_jax.runtime.t5_model import load_translator as load_translator
    from langdims_jax.steering.control import Control as Control
    from langdims_jax.steering.control import load_control as load_control
    from langdims_jax.steering.edits import Steering as Steering
    from langdims_jax.steering.edits import overwrite as overwrite
    from langdims_jax.steering.export import export_control as export_control
    from langdims_jax.steering.find import find_control as find_control
    from langdims_jax.steering.generation import generate as generate
    from langdims_jax.steering.generation import stream as stream
    from langdims_jax.steering.grid import Grid as Grid
    from langdims_jax.steering.lens import Lens as Lens
    from langdims_jax.steering.lens import logit_lens as logit_lens
    from langdims_jax.steering.recipe import Recipe as Recipe
    from langdims_jax.steering.sweeps.folder import SweepFolder as SweepFolder
    from langdims_jax.steering.sweeps.run import sweep as sweep
    from langdims_jax.steering.sweeps.task import Task as Task
    from langdims_jax.steering.templates import fill_template as fill_template
    from langdims_jax.typology.analysis import Analysis as Analysis
    from langdims_jax.typology.batched import svcca_matrix as svcca_matrix
    from langdims_jax.typology.study import Study as Study
    from langdims_jax.typology.study import study_typology as study_typology
    from langdims_jax.typology.svcca import Similarity as Similarity
    from langdims_jax.typology.svcca import linear_cka as linear_cka
    from langdims_jax.typology.svcca import svcca as svcca
    from langdims_jax.typology.vectors import embed_corpus as embed_corpus
    from langdims_jax.typology.wals import read_wals as read_wals

_MODULES = {
    "Analysis": "typology.analysis",
    "Control": "steering.control",
    "Decoding": "runtime.decoding",
    "EncoderModel": "runtime.encoder_model",
    "Grid": "steering.grid",
    "InputError": "errors",
    "LanguageModel": "runtime.model",
    "Lens": "steering.lens",
    "Materials": "finetune.training",
    "PAPER_DECODING": "runtime.decoding",
    "Pooling": "runtime.pooling",
    "Recipe": "steering.recipe",
    "Scores": "metrics.scores",
    "Similarity": "typology.svcca",
    "Steering": "steering.edits",
    "Study": "typology.study",
    "SweepFolder": "steering.sweeps.folder",
    "Task": "steering.sweeps.task",
    "Training": "finetune.training",
    "TranslationModel": "runtime.t5_model",
    "connect_hosts": "runtime.hosts",
    "embed": "runtime.embedding",
    "embed_corpus": "typology.vectors",
    "export_control": "steering.export",
    "fill_template": "steering.templates",
    "find_control": "steering.find",
    "finetune_model": "finetune.run",
    "generate": "steering.generation",
    "hidden_states": "runtime.reading",
    "linear_cka": "typology.svcca",
    "load_control": "steering.control",
    "load_encoder": "runtime.encoder_model",
    "load_model": "runtime.model",
    "load_translator": "runtime.t5_model",
    "logit_lens": "steering.lens",
    "logits": "runtime.reading",
    "overwrite": "steering.edits",
    "read_corpus": "data.corpus",
    "read_wals": "typology.wals",
    "save_lens": "report.lens",
    "score": "metrics.scores",
    "score_answers": "metrics.answers",
    "shared_output": "runtime.hosts",
    "stream": "steering.generation",
    "study_typology": "typology.study",
    "svcca": "typology.svcca",
    "svcca_matrix": "typology.batched",
    "sweep": "steering.sweeps.run",
    "translate": "finetune.translation",
    "write_finetune_report": "report.finetune",
    "write_report": "report.steering",
    "write_typology_report": "report.typology",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
