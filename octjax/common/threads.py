"""Works ahead of a reader. The codecs release the GIL, and threads need no copies of the pixels."""

import os
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import chain, pairwise
from typing import TypeVar

from octjax.common.progress import progress

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_THREADS = 16


def one_ahead(results: Iterable[Result]) -> Iterator[Result]:
    """Yields each result once the next has been started, so that a device works while the host reads."""
    return (result for result, _ in pairwise(chain(results, [None])))  # type: ignore[misc]


def in_order(
    function: Callable[[Item], Result], items: Iterable[Item], most_threads: int | None = None
) -> Generator[Result, None, None]:
    """Like `map`, but in parallel. It runs only a little ahead, so results never pile up in memory."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(cores, most_threads or MAX_THREADS)
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 4 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def with_progress(
    description: str,
    function: Callable[[Item], Result],
    items: Collection[Item],
    quiet: bool = False,
    most_threads: int | None = None,
) -> list[Result]:
    """Returns the results of `in_order`, and shows how far it has come."""
    results, found = [], in_order(function, items, most_threads)
    with closing(found), progress(description, len(items), quiet=quiet) as advance:
        for result in found:
            results.append(result)
            advance()
    return results
