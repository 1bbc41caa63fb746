"""What the methods measure on a corpus. Each measurement is made once, when it is first needed."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from jaxtyping import Float, Int, Int8

from langdims_jax.data.examples import Example
from langdims_jax.data.languages import ENGLISH, language_code, language_name
from langdims_jax.errors import InputError, require_range
from langdims_jax.metrics.scores import Judge
from langdims_jax.models.sites import Site
from langdims_jax.runtime.decoding import Decoding
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.runtime.replicas import Copy, SharedJob, everywhere
from langdims_jax.runtime.states.capturing import Probe, capture_states
from langdims_jax.runtime.states.reading import require_finite
from langdims_jax.steering.control import LanguageControl
from langdims_jax.steering.measure import drift
from langdims_jax.steering.measure.dimensions import massive_dimensions
from langdims_jax.steering.measure.distilling import Distiller
from langdims_jax.steering.measure.draws import KOJIMA_LANGUAGES, SentenceDraws, Tokens
from langdims_jax.steering.measure.means import Statistics, measure
from langdims_jax.steering.measure.neurons import PerNeuron, measure_neurons
from langdims_jax.steering.measure.teacher_outputs import TeacherOutput, teacher_outputs
from langdims_jax.steering.search.grid import Cell
from langdims_jax.steering.templates import Prompter
from langdims_jax.store.files import write_atomically
from langdims_jax.store.identity import digest

Arrays = dict[str, np.ndarray]
logger = logging.getLogger(__name__)


class _Task(NamedTuple):
    sentences: int
    compute: Callable[[LanguageModel], Arrays]  # on one copy


class _Unmeasured(Exception):
    """Ends a derivation that only finds out what it needs."""


class Means(NamedTuple):
    target: Statistics
    source: Statistics | None  # None if the method needs only the target language
    barred: Int[np.ndarray, " barred"]

    def difference(self, anchor: int | None) -> Float[np.ndarray, " width"]:
        """What the paper's method ranks dimensions by: monolingual if there is an anchor."""
        if anchor is None:
            assert self.source
            return self.target.final - self.source.final
        # Middle layers are English-like, so steering into English takes the source's dimensions.
        foreign = self.source or self.target
        return foreign.final - foreign.means[anchor]


class MeasureOptions(NamedTuple):
    """As in a `Recipe`."""

    final_site: str | None
    barred: Sequence[int] | None
    pool_first_token: bool | None
    contrast_langs: Sequence[str] | None
    decoding: Decoding
    positions: str


class Measurements:
    folder: Path  # where they are kept; set it before the first is made

    def __init__(
        self,
        model: LanguageModel,
        draws: SentenceDraws,
        prompter: Prompter,
        options: MeasureOptions,
        contests: Sequence[Cell],
        lid_model: str | None,
    ) -> None:
        for dimension in options.barred or ():
            require_range("A barred dimension", dimension, 0, model.config.width - 1)
        self.model, self.draws, self.prompter, self._options = model, draws, prompter, options
        self._codes = list(dict.fromkeys(cell.lang for cell in contests))
        self._ranks = any(cell.kind.ranks_neurons for cell in contests)
        self._statistics = functools.cache(self._measure_statistics)
        self._neurons = functools.cache(self._measure_neurons)
        self._teacher_outputs = functools.cache(self._ask_teacher)
        self._distiller = functools.cache(Distiller)
        self._wanted: dict[Path, _Task] | None = None
        self.distilled = functools.cache(self._distil)
        self.judge = functools.cache(lambda x: Judge(x, draws.corpus.lines.get(x, ()), lid_model))

    def derive(self, cell: Cell) -> LanguageControl:
        alpha = 1.0 if cell.alpha is None else cell.alpha
        return cell.kind.derive(self, cell).having(layer=cell.layer, alpha=alpha)

    def make_all(self, cells: Sequence[Cell]) -> None:
        """Makes the measurements that these cells need, a copy of the model each.

        A method says what it needs only by asking for it, so each is run until it lacks nothing.
        """
        while cells:
            self._wanted = wanted = dict[Path, _Task]()
            try:
                cells = [cell for cell in cells if self._lacks(cell)]
            finally:
                self._wanted = None
            self._make(wanted)

    def _lacks(self, cell: Cell) -> bool:
        try:
            self.derive(cell)
        except _Unmeasured:
            return True
        return False

    def prompts(self, code: str, examples: Sequence[Example], named: bool) -> list[list[int]]:
        """It refuses what the model cannot read. Like a draw, it loads no weights."""
        texts = [self.prompter(code, each, named) for each in examples]
        return self.model.encode(texts, self.prompter.chat, [each.place for each in examples])

    def draw(self, cell: Cell) -> dict[str, Tokens]:
        return cell.kind.reads(self, cell) if cell.kind.reads else {}

    def draw_means(self, cell: Cell, with_source: bool = True) -> dict[str, Tokens]:
        if not with_source and not cell.lang == ENGLISH != self.draws.source:
            return self._draw_each(cell, [])
        source = self._require_source(cell)
        if not (with_source and self.draws.aligned):
            return self._draw_each(cell, [source])
        pairs = self.draws.pairs(cell.lang, cell.seed, cell.sentences)
        return dict(zip((cell.lang, source), pairs, strict=True))

    def draw_pairs(self, cell: Cell) -> dict[str, Tokens]:
        """As `draw_means`, but a pair that loses one sentence loses both."""
        drawn = self.draw_means(cell)
        if not self.draws.aligned:
            return drawn
        return dict(
            zip(drawn, self.draws.pairs(cell.lang, cell.seed, cell.sentences, True), strict=True)
        )

    def draw_contrast(self, cell: Cell) -> dict[str, Tokens]:
        if not (others := self._contrast(cell.lang)):
            raise InputError(
                f"The neuron methods tell {language_name(cell.lang)} from other languages. Name "
                "some of the corpus in contrast_langs."
            )
        return self._draw_each(cell, others)

    def draw_prompts(self, cell: Cell) -> dict[str, Tokens]:
        assert cell.seed is not None and cell.sentences
        examples = self.draws.for_teacher(cell.lang, cell.seed, cell.sentences)
        plain, named = (self.prompts(cell.lang, examples, x) for x in (False, True))
        return {cell.lang: tuple(map(tuple, named)), "student": tuple(map(tuple, plain))}

    def _draw_each(self, cell: Cell, others: Sequence[str]) -> dict[str, Tokens]:
        return {x: self.draws.alone(x, cell.seed, cell.sentences) for x in (cell.lang, *others)}

    def means(self, cell: Cell) -> Means:
        pooled = cell.kind.takes_first_token(self._options.pool_first_token)
        measured = [self._statistics(*drawn, pooled) for drawn in self.draw(cell).items()]
        barred = np.array(self._options.barred or (), int)
        if self._options.barred is None:
            barred = massive_dimensions(np.mean([each.first_token for each in measured], axis=0))
        return Means(measured[0], measured[1] if measured[1:] else None, barred)

    def sentence_means(self, cell: Cell) -> list[Float[np.ndarray, "layers+1 sentences width"]]:
        """Of each language that the cell reads."""
        probe = Probe(Site.RESIDUAL, range(self.model.config.layers + 1), "mean")

        def of(tokens: Tokens) -> np.ndarray:
            def compute(model: LanguageModel) -> Arrays:
                return {"means": np.stack(list(capture_states(model, tokens, probe)), axis=1)}

            return self._kept("sentences", tokens, lambda: _Task(len(tokens), compute))["means"]

        return list(map(of, self.draw(cell).values()))

    def evidence(self, cell: Cell) -> Int8[np.ndarray, " vocab"]:
        """From the corpus's sentences or the sample's, or else from the teacher's answers."""

        def predicted(code: str) -> np.ndarray:
            texts = self.draws.unseen(code, (), (), drift.SENTENCES)
            if not texts:
                answers = self._teacher_outputs(cell.sentences, cell.seed)[code]
                texts = [self.model.tokenizer.decode(each.answer) for each in answers]
            task = _Task(len(texts), lambda model: {"mean": drift.mean_prediction(model, texts)})
            return self._kept("predictions", texts, lambda: task)["mean"]

        return drift.drift_evidence(predicted(cell.lang), predicted(self.draws.source))

    def neurons(self, cell: Cell, quantity: str) -> list[PerNeuron]:
        """A quantity of `measure_neurons`, for those of the cell's languages that have it."""
        measured = self._neurons(cell.sentences, cell.seed)
        names = (f"{code}.{quantity}" for code in self.draw(cell))
        return [measured[name] for name in names if name in measured]

    def _require_source(self, cell: Cell) -> str:
        source, name = self.draws.source, language_name(self.draws.source)
        user = f"The {cell.setting} setting" if cell.setting else f"The method {cell.method}"
        if not self.draws.corpus.has(source):
            raise InputError(f"{user} needs {name} in the corpus.")
        if cell.lang == source:
            raise InputError(
                f"{user} compares with {name}; leave it out of langs, or name another source_lang."
            )
        return source

    def _contrast(self, code: str) -> list[str]:
        listed = self._options.contrast_langs
        if listed is None:
            usual = (self.draws.source, *KOJIMA_LANGUAGES)
            listed = [each for each in usual if self.draws.corpus.has(each)]
        return sorted(set(map(language_code, listed)) - {code})

    def _measure_statistics(self, code: str, tokens: Tokens, pool_first_token: bool) -> Statistics:
        def compute(model: LanguageModel) -> Arrays:
            logger.info("Measuring %d %s sentences", len(tokens), language_name(code))
            return measure(model, tokens, pool_first_token)._asdict()

        stats = Statistics(
            **self._kept("means", [tokens, pool_first_token], lambda: _Task(len(tokens), compute))
        )
        at_output = self._options.final_site == "residual"
        return stats._replace(final=stats.means[-1]) if at_output else stats

    def _measure_neurons(self, count: int, seed: int) -> Arrays:
        """One pass serves all targets, and any contrast language that later becomes one."""
        codes = sorted(set(self._codes).union(*map(self._contrast, self._codes)))
        contrasts = {code: others for code in codes if (others := self._contrast(code))}
        samples = {code: self.draws.alone(code, seed, count) for code in codes}
        inputs = (
            samples,
            contrasts if self._ranks else {},
            self._options.pool_first_token is not False,
        )
        task = _Task(count * len(codes), lambda model: measure_neurons(model, *inputs))
        return self._kept("neurons", inputs, lambda: task)

    def _ask_teacher(self, count: int, seed: int) -> dict[str, list[TeacherOutput]]:
        examples = {code: self.draws.for_teacher(code, seed, count) for code in self._codes}
        decoding, chat = self._options.decoding, self.prompter.chat
        return teacher_outputs(self.model, decoding, chat, self.prompts, examples, self.judge)

    def _distil(self, pattern: Cell) -> Arrays:
        on_answer = self._options.positions == "answer"

        def prepare() -> _Task:
            outputs = self._teacher_outputs(pattern.sentences, pattern.seed)[pattern.lang]

            def compute(model: LanguageModel) -> Arrays:
                assert pattern.k and pattern.seed is not None
                name = language_name(pattern.lang)
                logger.info("Distilling %s from %d answers", name, len(outputs))
                return self._distiller(model).fit(outputs, pattern.k, pattern.seed, on_answer)

            return _Task(len(outputs), compute)

        return self._kept(
            "distilled", [pattern, self.draw(pattern), *["answer"] * on_answer], prepare
        )

    def _kept(self, kind: str, inputs: Any, prepare: Callable[[], _Task]) -> Arrays:
        """`prepare` may use all copies."""
        model = self.model.checkpoint
        for fingerprint in (model.former_fingerprint, model.fingerprint):
            key = digest([fingerprint, self.model.dtype.name, inputs])
            path = self.folder / f"{kind}-{key}.safetensors"
            with contextlib.suppress(FileNotFoundError, safetensors.SafetensorError):
                return safetensors.numpy.load_file(path)
        if self._wanted is not None:
            self._wanted[path] = prepare()
            raise _Unmeasured
        self._make({path: prepare()})
        return safetensors.numpy.load_file(path)

    def _make(self, wanted: dict[Path, _Task]) -> None:
        if not wanted:
            return
        paths = sorted(wanted, key=lambda path: -wanted[path].sentences)

        def work(copy: Copy) -> Iterator[tuple[int, Arrays]]:
            while (number := copy.take()) is not None:
                measured = wanted[paths[number]].compute(copy.model)
                yield number, {name: require_finite(x) for name, x in measured.items()}

        job = SharedJob(self.model, len(paths), sum(task.sentences for task in wanted.values()))
        for number, measured in everywhere(job.run(work)):
            write_atomically(paths[number], safetensors.numpy.save(measured))
