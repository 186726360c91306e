"""Keeping Python's search for reference cycles out of a compile."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """IR is millions of objects with no cycles. Searching them again and again makes time outgrow the kernel.

    Only the caller that paused the collector resumes it, so nested calls and threads leave it as it was.
    """
    was_enabled = gc.isenabled()
    if was_enabled:
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
