"""What some built-ins do, written in Python so that the interpreter sees the calls that they make."""

from collections.abc import Iterator
from typing import Any

_MATCHES_ITSELF = 1 << 22  # the flag of a type such as int, as in `case int(n)`


def mapping_to_dict(mapping: Any) -> dict[Any, Any]:
    return {key: mapping[key] for key in mapping.keys()}


def count_elements(counts: Any, items: Any) -> None:
    for item in items:
        counts[item] = counts.get(item, 0) + 1


def iterate_by_index(sequence: Any) -> Iterator[Any]:
    index = 0
    while True:
        try:
            item = sequence[index]
        except IndexError:
            return
        yield item
        index += 1


def iterate_backwards(sequence: Any) -> Iterator[Any]:
    for index in reversed(range(len(sequence))):
        yield sequence[index]


def search(iterable: Any, wanted: Any) -> bool:
    """`in` without a `__contains__`. It takes no more items than it needs."""
    for item in iterable:
        if item is wanted or item == wanted:
            return True
    return False


def drive(iterator: Any) -> Iterator[Any]:
    for item in iterator:  # noqa: UP028  (Thunder's `yield from` asks for `send`)
        yield item


def match_class(subject: Any, kind: Any, names: tuple[str, ...], positional: int) -> tuple[Any, ...] | None:
    """What the class pattern's sub-patterns are matched against; None if it does not match."""
    if not isinstance(subject, kind):
        return None
    by_position = getattr(kind, "__match_args__", None)
    matches_itself = by_position is None and kind.__flags__ & _MATCHES_ITSELF
    if positional > (1 if matches_itself else len(by_position or ())):
        raise TypeError(f"{kind.__name__}() does not accept {positional} positional sub-patterns")
    itself = (subject,) if matches_itself and positional else ()
    try:
        return (*itself, *[getattr(subject, name) for name in (*(by_position or ())[:positional], *names)])
    except AttributeError:
        return None
