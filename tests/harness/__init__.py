"""Test devices that run emitted CUDA and Metal text on the host. See docs/testing.md.

`with harness.find("metal-host"):` chooses one, and from then on `ff.device` knows its name too.
"""

from .devices import NAMES, find

__all__ = ["NAMES", "find"]
