"""A command's flags as a table, from each name to what it takes and its help."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from absl import flags

Flags = dict[str, tuple[Any, str]]
"""What a flag takes is its default, a type if it has none, or one of the classes below."""

_DEFINE: dict[type, Any] = {
    str: flags.DEFINE_string,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    bool: flags.DEFINE_bool,
    list: flags.DEFINE_list,
}


class Choice(NamedTuple):
    among: Sequence[str]
    default: str | None = None


class Repeated(NamedTuple):
    default: list[str] | None = None


class Alias(NamedTuple):
    of: str


def as_flag_values(table: Flags) -> flags.FlagValues:
    values = flags.FlagValues()
    values.set_gnu_getopt(True)
    where: Any = {"flag_values": values, "module_name": __name__}
    for name, (takes, text) in table.items():
        match takes:
            case Choice(among, default):
                flags.DEFINE_enum(name, default, among, text, **where)
            case Repeated(default):
                flags.DEFINE_multi_string(name, default, text, **where)
            case Alias(other):
                flags.DEFINE_alias(name, other, **where)
            case type():
                _DEFINE[takes](name, None, text, **where)
            case _:
                _DEFINE[type(takes)](name, takes, text, **where)
    return values
