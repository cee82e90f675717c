"""What some built-ins do, written in Python so that the interpreter sees the calls that they make."""

from collections.abc import Iterator
from typing import Any


def mapping_to_dict(mapping: Any) -> dict[Any, Any]:
    return {key: mapping[key] for key in mapping.keys()}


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


def drive(iterator: Any) -> Iterator[Any]:
    for item in iterator:  # noqa: UP028  (Thunder's `yield from` asks for `send`)
        yield item
