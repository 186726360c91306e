"""Errors of the runtime."""


class DeviceError(RuntimeError):
    """A device is missing, can't run a kernel, or has failed."""

    __module__ = "fourfold"


class RaceError(RuntimeError):
    """The checker saw two threads touch one element with nothing to order them."""

    __module__ = "fourfold"
