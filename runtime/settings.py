"""Whether to check every access. It may change between any two launches."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Hashable
from typing import Any

_NAME = "FOURFOLD_CHECK"
_environ: Any = os.environ

# The variable's raw value. `os.environ.get` would take as long as the rest of a launch.
check_setting: Callable[[], Hashable] = functools.partial(_environ._data.get, _environ.encodekey(_NAME))


def checking() -> bool:
    return os.environ.get(_NAME, "0") not in ("", "0")
