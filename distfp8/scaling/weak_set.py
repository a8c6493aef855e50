"""A weak set that threads can share. Python's raises if one thread adds while another iterates."""

import threading
import weakref
from typing import Generic, TypeVar

T = TypeVar("T")


class SharedWeakSet(Generic[T]):
    def __init__(self) -> None:
        self._set: weakref.WeakSet[T] = weakref.WeakSet()
        self._lock = threading.RLock()

    def add(self, member: T) -> None:
        with self._lock:
            self._set.add(member)

    def members(self) -> list[T]:
        with self._lock:
            return list(self._set)
