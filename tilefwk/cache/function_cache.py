"""The in-memory FunctionCache: blobs by function hash, with the vendor's counters."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tilefwk.base.errors import DamagedEntryError
from tilefwk.cache.blobs import CacheValue, Function, decode_function


@dataclass(frozen=True)
class HashDict:
    """All that a function calls, directly or not."""

    functions: dict[str, Function]
    missing: tuple[str, ...]  # not in the cache, or damaged
    cyclic: tuple[str, ...]  # called again before they had returned


@dataclass
class _Visit:
    """A function whose calls are being walked, and the look-ups made under it so far."""

    key: str
    calls: Iterator[str]
    gets: int = 0
    hits: int = 0


class FunctionCache:
    """Safe to share between threads. `load` backs misses, from the SQL store for example."""

    def __init__(
        self, load: Callable[[str], CacheValue | None] | None = None, *, keeps_loaded: bool = True
    ) -> None:
        """Leave `keeps_loaded` off where `load` holds the entries itself, and sees them change."""
        self._load, self._keeps_loaded = load, keeps_loaded
        self._lock = threading.Lock()
        self._values: dict[str, CacheValue] = {}
        self._gets = self._hits = 0

    def get(self, key: str) -> CacheValue | None:
        """Return the blobs under this key. Those that `load` supplies count as a hit."""
        value = self._find(key)
        self._count(1, int(value is not None))
        return value

    def get_function(self, key: str) -> Function | None:
        value = self.get(key)
        return None if value is None else decode_function(value)

    def insert(self, key: str, value: CacheValue) -> None:
        """Overwrites, in memory only."""
        with self._lock:
            self._values[key] = value

    def size(self) -> int:
        with self._lock:
            return len(self._values)

    def hit_rate(self) -> str:
        """`hits/gets`, unreduced."""
        with self._lock:
            return f"{self._hits}/{self._gets}"

    def reset(self) -> None:
        """Drop every entry from memory. The counters run on, as the vendor's do."""
        with self._lock:
            self._values.clear()

    def build_hash_dict(self, root: Function) -> HashDict:
        """Resolve the callees of `root`, and theirs.

        The vendor walks a callee again for every call. The counters here rise as if we did,
        but each function is walked once, so neither a cycle nor shared callees can hang.
        """
        functions: dict[str, Function] = {}
        missing: list[str] = []
        cyclic: dict[str, None] = {}
        walked: dict[str, tuple[int, int]] = {}  # the gets and hits that one call costs
        stack = [_Visit("", iter(root.callees()))]
        while stack:
            visit = stack[-1]
            key = next(visit.calls, None)
            if key is None:
                stack.pop()
                if not stack:
                    self._count(visit.gets, visit.hits)
                    break
                gets, hits = walked[visit.key] = visit.gets + 1, visit.hits + 1
            elif key in walked:
                gets, hits = walked[key]
            elif key in functions:
                cyclic[key] = None
                gets, hits = 1, 1
            elif callee := self._find_intact(key):
                functions[key] = callee
                stack.append(_Visit(key, iter(callee.callees())))
                continue
            else:
                missing.append(key)
                gets, hits = walked[key] = 1, 0
            stack[-1].gets += gets
            stack[-1].hits += hits
        return HashDict(functions, tuple(missing), tuple(cyclic))

    def _find(self, key: str) -> CacheValue | None:
        with self._lock:
            value = self._values.get(key)
        if value is not None or self._load is None:
            return value
        value = self._load(key)  # outside the lock: a database may be slow
        if value is None or not self._keeps_loaded:
            return value
        with self._lock:
            return self._values.setdefault(key, value)  # an insert made meanwhile is newer

    def _find_intact(self, key: str) -> Function | None:
        try:
            value = self._find(key)
            return None if value is None else decode_function(value)
        except DamagedEntryError:
            return None

    def _count(self, gets: int, hits: int) -> None:
        with self._lock:
            self._gets += gets
            self._hits += hits
