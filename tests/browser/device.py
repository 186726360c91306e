"""A device for tests that runs the exported, default WGSL in Chromium at WebGPU's default limits."""

import base64
import dataclasses
import functools
import itertools
from pathlib import Path

import numpy as np

from fourfold import DeviceError
from fourfold.codegen.targets import WGSL
from fourfold.runtime import discovery
from fourfold.runtime.device import Device, Program
from fourfold.runtime.drivers.common import ShaderDevice, round_up

from .chromium import BrowserError, Page, ScriptError

_BINDING_TYPES = {"none": "read-only-storage", "read": "read-only-storage"}
# One message of the protocol may be only so long.
_PIECE = 2**24


@dataclasses.dataclass(frozen=True)
class _Handle:
    """Not a bare int, which the runtime would take for an address."""

    number: int


def _text(data):
    return base64.b64encode(data).decode()


class _Chromium(ShaderDevice):
    backend = "chromium"
    _has_launched = False

    def __init__(self, subgroups):
        self._page, self._numbers, self._queued = Page(Path(__file__).parent), itertools.count(), []
        largest = self._call("open", ["subgroups"] if subgroups else [])
        super().__init__("Chromium", "cpu", dataclasses.replace(WGSL, subgroups=subgroups), largest)

    def _call(self, name, argument):
        return self._page.call(f"async (x) => (await import('/device.js')).{name}(x)", argument)

    def _queue(self, *command):
        with self.lock:
            self._queued.append(command)

    def _run(self, *command):
        with self.lock:
            batch, self._queued = [*self._queued, command], []
            try:
                return self._call("run", batch)
            except ScriptError as error:
                raise DeviceError(f"{self} failed to {command[0]}: {error}") from None
            except BrowserError:
                # Later tests get a new device, in a new browser.
                _open.cache_clear()
                raise

    def allocate(self, size):
        handle = _Handle(next(self._numbers))
        self._queue("allocate", handle.number, round_up(size, 16))
        return handle

    def free(self, handle):
        self._queue("free", handle.number)

    def upload(self, handle, data):
        for start in range(0, len(data), _PIECE):
            piece = data[start : start + _PIECE].tobytes()
            send = self._run if len(piece) > _PIECE // 16 else self._queue
            send("upload", handle.number, start, _text(piece + bytes(-len(piece) % 4)))

    def download(self, handle, offset, data):
        lead = offset % 4
        for start in range(0, len(data), _PIECE):
            piece = data[start : start + _PIECE]
            text = self._run("download", handle.number, offset - lead + start, round_up(lead + len(piece), 4))
            piece[:] = np.frombuffer(base64.b64decode(text), np.uint8, len(piece), lead)

    def clear(self, handle, size):
        self._queue("clear", handle.number, round_up(size, 4))

    def copy(self, target, source, size):
        self._queue("copy", target.number, source.number, round_up(size, 4))

    def finish(self):
        # An idle device must not fail other tests' `ff.synchronize`, should its browser have been killed.
        if self._has_launched:
            self._has_launched = False
            self._run("finish")

    def compile(self, source, entry):
        self.check_fits(entry, self.limits.max_block)
        number = next(self._numbers)
        types = [
            "uniform" if binding.kind == "parameters" else _BINDING_TYPES.get(binding.access, "storage")
            for binding in entry.bindings
        ]
        self._run("compile", number, source, entry.name, types)
        return _Pipeline(self, number, [binding.kind for binding in entry.bindings].index("parameters"))


@dataclasses.dataclass(frozen=True)
class _Pipeline(Program):
    device: _Chromium
    number: int
    parameters_binding: int

    def prepare(self, groups):
        def launch(handles, parameters):
            resources = [handle.number for handle in handles]
            resources.insert(self.parameters_binding, _text(parameters))
            self.device._has_launched = True
            self.device._queue("launch", self.number, resources, *groups)

        return launch


@functools.cache
def _open(subgroups):
    device = _Chromium(subgroups)
    # `ff.synchronize` waits for the registered devices.
    discovery.register("chromium", [*discovery.devices_of("chromium"), device])
    return device


def find(subgroups=False) -> Device:
    """With `subgroups`, it runs what `fourfold compile --subgroups` writes."""
    try:
        return _open(subgroups)
    except (BrowserError, ScriptError) as error:
        raise DeviceError(f"no chromium device was found: {error}") from None
