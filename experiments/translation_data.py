"""Writes the tables on which fine-tuning's quality is measured.

    python experiments/translation_data.py --examples=examples.tsv --out=okinawan
    python experiments/translation_data.py --flores=flores200 --langs=en,id --out=indonesian

Each folder gets pairs.csv, with 211 pairs, and test.csv. One from FLORES also gets words.csv, which
is induced from other sentences.
"""

import collections
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from absl import app, flags

from langdims_jax.finetune.data.pairs import Pair, read_pairs, sample, split_pairs
from langdims_jax.store.files import write_csv

FLAGS = flags.FLAGS
flags.DEFINE_string("examples", None, "A corpus whose test split is kept whole.")
flags.DEFINE_string("flores", None, "FLORES-200: dev gives the words, and devtest the pairs.")
flags.DEFINE_list("langs", ["ja", "ryu"], "The source and the target.")
flags.DEFINE_string("out", None, "The folder to write.", required=True)
PAIRS, FLORES_TESTS = 211, 300


def induced_words(pairs: Sequence[Pair]) -> list[Pair]:
    """Words that meet at least twice, and are each other's best match by Dice's coefficient."""
    sides = [[set(re.findall(r"\w+", text.lower())) for text in pair] for pair in pairs]
    alone = [collections.Counter(x for each in sides for x in each[n]) for n in (0, 1)]
    together = collections.Counter(x for each in sides for x in itertools.product(*each))
    dice = {(a, b): n / (alone[0][a] + alone[1][b]) for (a, b), n in together.items() if n > 1}
    rising = sorted(dice, key=lambda words: (dice[words], words))
    best = [{words[n]: words for words in rising} for n in (0, 1)]
    return sorted(Pair(*words) for words in best[0].values() if best[1][words[1]] == words)


def write(name: str, pairs: Iterable[Pair]) -> None:
    write_csv(Path(FLAGS.out, name), (dict(zip(FLAGS.langs, x, strict=True)) for x in pairs))


def main(_: list[str]) -> None:
    if FLAGS.flores:
        pairs, _ = read_pairs(FLAGS.flores, FLAGS.langs, "devtest")
        known, test = pairs[:-FLORES_TESTS], pairs[-FLORES_TESTS:]
        write("words.csv", induced_words(read_pairs(FLAGS.flores, FLAGS.langs, "dev")[0]))
    else:
        train, validation, test = split_pairs(read_pairs(FLAGS.examples, FLAGS.langs)[0], seed=0)
        known = [*train, *validation]
    write("pairs.csv", sample(known, PAIRS, seed=0))
    write("test.csv", test)


if __name__ == "__main__":
    app.run(main)
