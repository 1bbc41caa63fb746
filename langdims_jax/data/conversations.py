"""A prompt is a text, or a conversation that ends with a user's message."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from langdims_jax.errors import InputError

SYSTEM, USER, ASSISTANT = _ROLES = "system", "user", "assistant"


class Message(NamedTuple):
    role: str
    content: str


type Conversation = tuple[Message, ...]
type AnyPrompt = str | Conversation
type GivenPrompt = str | Sequence[Mapping[str, Any]] | Conversation


def each_prompt(given: GivenPrompt | Sequence[GivenPrompt]) -> Sequence[Any]:
    """One prompt may stand for a list of it."""
    is_one = isinstance(given, str) or isinstance(next(iter(given), None), Mapping)
    return [given] if is_one else given


def as_prompt(given: Any, system: str | None = None) -> AnyPrompt:
    """`system` opens a conversation that has no such message of its own."""
    if isinstance(given, str) and not system:
        return given
    if isinstance(given, str):
        given = [Message(USER, given)]
    if not isinstance(given, Sequence) or not given:
        raise InputError(f"A prompt is a text or a list of messages, not {given!r:.40}.")
    messages = tuple(map(_message, given))
    if messages[-1].role != USER or not messages[-1].content.strip():
        raise InputError("A conversation must end with a user's message that is not empty.")
    return (
        (Message(SYSTEM, system), *messages) if system and messages[0].role != SYSTEM else messages
    )


def from_cell(messages: Any) -> Any:
    """A sheet holds a list of messages as JSON text."""
    try:
        return list(json.loads(messages) if isinstance(messages, str) else messages)
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"`messages` must be a list, or one in JSON ({error}).") from error


def _message(given: Any) -> Message:
    fields = given._asdict() if isinstance(given, Message) else given
    role, content = (
        fields.get(x) if isinstance(fields, Mapping) else None for x in Message._fields
    )
    if isinstance(content, list) and all(isinstance(x, dict) and "text" in x for x in content):
        content = "".join(str(part["text"]) for part in content)
    if str(role).strip().casefold() not in _ROLES or not isinstance(content, str):
        raise InputError(
            f"A message needs a `role` ({', '.join(_ROLES)}) and a `content` that is text, but is "
            f"{given!r:.60}."
        )
    return Message(str(role).strip().casefold(), content)


def as_messages(prompt: AnyPrompt) -> Conversation:
    return (Message(USER, prompt),) if isinstance(prompt, str) else prompt


def last_message(prompt: AnyPrompt) -> str:
    return as_messages(prompt)[-1].content


def rewritten(prompt: AnyPrompt, rewrite: Callable[[str], str]) -> AnyPrompt:
    """With its last message changed."""
    text = rewrite(last_message(prompt))
    return text if isinstance(prompt, str) else (*prompt[:-1], Message(USER, text))
