"""The processes of pod.py."""

import collections
import dataclasses
import functools
import itertools
import logging
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import workload
from jax._src.lib import _jax

import langdims_jax as ld
from langdims_jax.hardware import hosts
from langdims_jax.hardware.board import Board
from langdims_jax.hardware.step_sizes import step_sizes_for
from langdims_jax.runtime.generate.requests import Request
from langdims_jax.runtime.kv_cache import CachingRunner
from langdims_jax.runtime.steps import Step
from langdims_jax.steering.measure.measurements import Measurements
from langdims_jax.steering.search import tournament
from langdims_jax.steering.sweeps import run

_TOKENIZER, _LANGS = "HuggingFaceTB/SmolLM2-135M-Instruct", ["fr", "de", "zh", "ja", "es"]
_GRID = ld.Grid(
    ["none", "named", "kojima", "lape", "paper"],
    ["parallel", "monolingual"],
    layers=[19],
    alphas=[0.4],
    seeds=[0, 1, 2],
)
_RECIPE = ld.Recipe(template="paper", neuron_sentences=10)
_PARAMETERS, _SLOT_BYTES = 6.74e9, 1 << 19
# A copy's bytes and operations a second, at 80% and 60% of the peaks, and its slots of cache.
_DEVICES = {"v5e": (0.8 * 2 * 819e9, 0.6 * 2 * 197e12, 20_000), "h100": (2.68e12, 593e12, 70_000)}
_scripts: dict[int, list[int]] = {}  # each request's prompt and output
_counts = collections.Counter()
logging.getLogger("langdims_jax").setLevel(logging.ERROR)  # random models draw many warnings


class _Later:
    """Tokens that are there once the device has come so far."""

    def __init__(self, tokens: list[int], ready: float) -> None:
        self._tokens, self._ready = np.array([tokens]), ready

    def copy_to_host_async(self) -> None:
        """They are on the host."""

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        time.sleep(max(0, self._ready - time.time()))
        return self._tokens


class WaitingRunner(CachingRunner):
    span, is_tiled, outruns_host = 8, False, False

    def __init__(self, model: ld.LanguageModel, device: str, slowdown: float) -> None:
        dtype = jnp.dtype("bfloat16")
        super().__init__([None], [(1, 1)], model.mesh, dtype, step_sizes_for(dtype, "tpu"))
        self.config, self._device, self._slowdown = model.config, _DEVICES[device], slowdown
        self.busy = self.ready = 0.0

    def _room(self) -> float:
        return self._device[2] * self.slot_bytes[0]

    def _allocate(self, *shape: int) -> None:
        """There are no keys."""

    def compile_ahead(self, *_: Any) -> None:
        """There are no programs."""

    def put(self, tree: Any) -> Any:
        return tree

    def forward(self, cache: Any, step: Step, edit: Any, latest: Any, graft: Any = None) -> list:
        (bandwidth, speed, _), stages = self._device, self.config.layers // self.span
        seconds = 2 * _PARAMETERS * max(1 / bandwidth, step.shape.tokens / speed)
        seconds += int(step.parts.lengths.sum()) * _SLOT_BYTES / bandwidth
        seconds *= self._slowdown * (1 - (graft.stage / stages if graft else 0))
        self.busy, self.ready = self.busy + seconds, max(self.ready, time.time()) + seconds
        return [None] * (stages + 1)

    def run(self, cache: Any, steps: list[Step], edit: Any, choosing: Any, rows: int) -> Any:
        self.forward(cache, steps[0], edit, None)
        parts = steps[0].parts
        places = zip(parts.seeds[:rows, 1].tolist(), parts.lengths[:rows].tolist(), strict=True)
        tokens = [_scripts[n][min(at, len(_scripts[n]) - 1)] for n, at in places]
        return _Later(tokens, self.ready) if rows else None


class _Counted:
    """The coordinator's store, with its traffic counted."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def __getattr__(self, name: str) -> Any:
        def call(*arguments: Any, **options: Any) -> Any:
            _counts.update(calls=1, bytes=sum(len(str(each)) for each in arguments))
            answer = getattr(self._store, name)(*arguments, **options)
            _counts.update(bytes=len(str(answer)))
            return answer

        return call


def prepare(folder: Path, corpus: str) -> dict:
    """Tiny random models, and for the one of Llama's depth, what its methods measure."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(_TOKENIZER)
    for name, layers in (("deep", 32), ("shallow", 2)):
        sizes = workload.config_of("tiny") | {"num_hidden_layers": layers, "hidden_size": 32}
        sizes |= {"vocab_size": len(tokenizer), "intermediate_size": 64}
        config = transformers.AutoConfig.for_model(**sizes, eos_token_id=tokenizer.eos_token_id)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    model, task = (
        ld.LanguageModel(folder / "deep", "float32"),
        ld.Task(corpus, test_sentences=1, cost_sentences=0),
    )
    grid = dataclasses.replace(_GRID, select=False)
    ld.sweep(model, corpus, task, _LANGS, folder / "first", grid, _RECIPE, ld.Decoding(1))
    return {}


def _join(host: list, devices: int) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    if host[1] > 1:
        ld.connect_hosts(*host)


def simulate(
    folder: Path,
    host: list,
    corpus: str,
    out: str,
    copies: int,
    slowdown: float,
    device: str,
    sentences: int,
    select: bool,
) -> dict:
    _join(host, copies)
    runners, found, numbers = list[WaitingRunner](), {}, itertools.count()

    class Simulated(ld.LanguageModel):
        @functools.cached_property
        def runner(self) -> WaitingRunner:
            is_last = self.mesh is self.meshes[-1]
            runners.append(runner := WaitingRunner(self, device, slowdown if is_last else 1))
            return runner

    model = Simulated(folder / "deep", "float32", mesh=f"{copies * host[1]}x1")
    request, rows, kept, open_board = (
        tournament._Player._request,
        tournament.Tournament.rows,
        Measurements._kept,
        Board.__init__,
    )
    lines = (
        ld.read_corpus(corpus, _LANGS, split="dev"),
        ld.read_corpus(corpus, _LANGS, split="devtest"),
    )
    texts = [text.strip() for each in lines for code in _LANGS for text in each[code]]
    said = model.tokenizer.encode(texts)
    outputs, (end,) = dict(zip(texts, said, strict=True)), model.tokenizer.end_tokens

    def scripted(player: Any, asked: Any) -> Request:
        example, tokens, _ = asked.prompt
        _scripts[number := next(numbers)] = [*tokens, *outputs[example.reference.strip()], end]
        return request(player, asked)._replace(seed=number << 32)

    def timed(job: Any, judge: Any) -> Any:
        hosts.gather("all are ready")
        _counts.clear()
        found.update(start=time.time(), cpu=-time.process_time(), outputs=0)
        for row in rows(job, judge):
            found["outputs"] += 1
            yield row
        found.update(_counts, end=time.time(), cpu=found["cpu"] + time.process_time())

    def premeasured(measurements: Measurements, *arguments: Any) -> Any:
        measurements.folder = folder / "first" / "measurements"
        return kept(measurements, *arguments)

    def counted(board: Board) -> None:
        open_board(board)
        board._store = _Counted(board._store)

    tournament._Player._request, tournament.Tournament.rows = scripted, timed
    Measurements._kept, Board.__init__ = premeasured, counted
    run._Sweep._look_through_lens = lambda *_: None
    grid = dataclasses.replace(
        _GRID, select=select, **{"layers": None, "alphas": None} if select else {}
    )
    with ld.shared_output(f"{out}/sweep") as path:
        ld.sweep(
            model,
            corpus,
            ld.Task(corpus, test_sentences=sentences, cost_sentences=0),
            _LANGS,
            path,
            grid,
            _RECIPE,
        )
        found["finishing"] = time.time() - found["end"]
    board, start = Board(), time.time()
    for _ in range(500 * (host[2] == host[1] - 1)):
        board.count("trial")
    found["call_seconds"] = (time.time() - start) / 500
    return found | {"busy": sum(runner.busy for runner in runners)}


def really_sweep(folder: Path, host: list, corpus: str, out: str) -> dict:
    """The CPU times of a smaller and a larger sweep by turns, and the latter's further outputs."""
    _join(host, 1)
    model, spent = ld.load_model(folder / "shallow", dtype="float32"), []
    grid = ld.Grid(["paper"], layers=[1], alphas=[0.5, 1, 1.5, 2], sentences=[5])
    for number, sentences in enumerate([100, 600] * 4):
        start, task = (
            time.process_time(),
            ld.Task(corpus, test_sentences=sentences, cost_sentences=0),
        )
        with ld.shared_output(f"{out}/{number}") as path:
            ld.sweep(model, corpus, task, _LANGS, path, grid, _RECIPE, ld.Decoding(8))
        spent.append(time.process_time() - start)
    return {"seconds_by_run": spent, "outputs": (600 - 100) * len(_LANGS) * 4}
