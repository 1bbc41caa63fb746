"""The language that a user writes in."""

import re

from langdims_jax.data.conversations import USER, AnyPrompt, as_messages
from langdims_jax.data.languages import find_language
from langdims_jax.data.text import is_unspaced
from langdims_jax.metrics.identification import THRESHOLD, load_fasttext

_NOT_PROSE = re.compile(r"```.*?(```|$)|`[^`\n]*`|\w+://\S+", re.DOTALL)
_ENOUGH_LETTERS, _SURE = 16, 0.8


def user_language(prompt: AnyPrompt) -> str | None:
    """That of the last message. If it is too short to tell, that of the user's earlier messages,
    then that of the others; and failing those, the short one's if fastText is sure of it."""
    messages = as_messages(prompt)[::-1]
    texts = [x.content for x in sorted(messages, key=lambda message: message.role != USER)]
    guesses = (_guess(part, False) for text in texts for part in _parts(text))
    return next(filter(None, guesses), None) or _guess(_parts(texts[0])[-1], True)


def _parts(message: str) -> list[str]:
    """A question counts before the whole, which may be mostly a pasted text in another language."""
    prose = _NOT_PROSE.sub(" ", message).strip()
    first, last = (re.split(r"\n\s*\n", prose)[n] for n in (0, -1))
    questions = [x for x in (last, first) if re.search(r"[?¿？؟]|:$", x)]
    return [*questions, prose]


def _guess(text: str, is_short: bool) -> str | None:
    letters = sum(map(str.isalpha, text)) * (3 if is_unspaced(text) else 1)
    if letters < (1 if is_short else _ENOUGH_LETTERS):
        return None
    label, probability = load_fasttext(None).predict(text.lower() if text.isupper() else text)
    return find_language(label) if probability > (_SURE if is_short else THRESHOLD) else None
