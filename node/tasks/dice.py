"""Python's shared dice, made repeatable for code that rolls them."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_LOCK = threading.RLock()


@contextmanager
def seeded(seed: int | bytes) -> Iterator[None]:
    with _LOCK:
        state = random.getstate()
        random.seed(seed)
        try:
            yield
        finally:
            random.setstate(state)
