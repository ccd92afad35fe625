"""A bound on how many queries run at once."""

import threading

from sql_env.server.blocking import stop_if_abandoned

_POLL_SECONDS = 0.05


class Places:
    """Unlike a semaphore's, a place can be given back wherever an interrupt has fallen."""

    def __init__(self) -> None:
        self._holders: set[object] = set()
        self._lock = threading.Lock()
        self._freed = threading.Condition(self._lock)

    def take(self, holder: object, size: int, *, wait: bool = True) -> bool:
        """Take one of `size` places. False if there is none, and the holder will not wait."""
        with self._lock:
            while len(self._holders) >= size and holder not in self._holders:
                if not wait:
                    return False
                self._freed.wait(_POLL_SECONDS)
                stop_if_abandoned()
            self._holders.add(holder)
        return True

    def leave(self, holder: object) -> None:
        """It does no harm if the holder has no place."""
        if holder in self._holders:
            self._holders.discard(holder)
            with self._lock:
                self._freed.notify()
