"""Errors of the runtime."""


class DeviceError(RuntimeError):
    """A device is missing, can't run a kernel, or has failed."""

    __module__ = "fourfold"


class RaceError(RuntimeError):
    """The checker saw two threads touch one element with nothing to order them, or a read with no write."""

    __module__ = "fourfold"
