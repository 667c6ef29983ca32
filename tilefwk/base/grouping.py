"""Work on many items, in the order that keeps each piece of code in the processor's caches.

Over thousands of ops, it saves a fifth of the time to take one kind after another, and a tenth
more to finish one step for all before the next.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeAlias, TypeVar

from tilefwk.base.errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")
Steps: TypeAlias = Generator[None, None, Result]
"""Work that yields between its steps, and returns its result. Only `in_step` runs it."""

_PAGE_ITEMS = 500


def pages(items: Iterable[Item]) -> Iterator[list[Item]]:
    """Cut a stream of any length into lists that memory can hold."""
    remaining = iter(items)
    while page := list(islice(remaining, _PAGE_ITEMS)):
        yield page


def in_groups(
    work: Callable[[int, Item], Result], items: Sequence[Item], group_of: Callable[[Item], object]
) -> list[Result]:
    """Return `work(index, item)` for each item, or raise the InputError of the first with one."""
    groups = [str(group_of(item)) for item in items]
    results: list[Any] = [None] * len(items)
    failed_at, failure = len(items), None
    for index in sorted(range(len(items)), key=groups.__getitem__):
        try:
            if index < failed_at:
                results[index] = work(index, items[index])
        except InputError as error:
            failed_at, failure = index, error
    if failure:
        raise failure
    return results


def in_step(
    work: Callable[[Item], Steps[Result]], items: Sequence[Item], group_of: Callable[[Item], object]
) -> list[Result]:
    """Return the result of each item's work, with each step taken for all before the next."""
    results: list[Any] = [None] * len(items)
    order = sorted(range(len(items)), key=lambda index: str(group_of(items[index])))
    running = {index: work(items[index]) for index in order}
    while running:
        for index, steps in list(running.items()):
            try:
                next(steps)
            except StopIteration as end:
                results[index] = end.value
                del running[index]
    return results
