"""The harnesses as devices. A launch has finished when it returns."""

import ctypes
import functools
import re
import threading

import fourfold as ff
from fourfold.codegen.targets import CUDA, METAL
from fourfold.runtime import discovery
from fourfold.runtime.device import Program
from fourfold.runtime.drivers.common import ShaderDevice, round_up

from . import toolchain
from .launchers import launchers

# Each device's target and subgroup width, and the kind that it claims to be.
_DEVICES = {
    "cuda-host": (CUDA, 32),
    "cuda-host-gpu": (CUDA, 32, "gpu"),
    "metal-host": (METAL, 32),
    "metal-host-8": (METAL, 8),
    "metal-host-64": (METAL, 64),
}
NAMES = tuple(_DEVICES)
_MAX_BUFFER_BYTES = 2**30
_GARBAGE = 0xA5
# The scheduler runs one grid at a time, for all devices.
_running = threading.Lock()
_libc = ctypes.CDLL(None)
_libc.malloc.restype, _libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
_libc.free.argtypes = _libc.dlclose.argtypes = [ctypes.c_void_p]


class _Library:
    """A loaded shader. It is unloaded with its last program, as a process can map only so many."""

    def __init__(self, language, source):
        self._library = None
        self.has_subgroups = bool(re.search(r"\bsimd(group)?_|_simdgroup\]", source))
        self.launchers = launchers(language, source)
        text = "\n".join((source, *(launcher.text for launcher in self.launchers.values())))
        self._library = toolchain.load_shader(language, text)

    def address(self, symbol):
        return ctypes.addressof(ctypes.c_char.in_dll(self._library, symbol))

    def __del__(self, close=_libc.dlclose):
        if self._library:
            close(self._library._handle)


_library = functools.lru_cache(maxsize=8)(_Library)


class _Function(Program):
    def __init__(self, device, library, source, entry):
        self._device, self._library, self._lines, self._entry = device, library, source.split("\n"), entry

    def prepare(self, groups):
        entry, device, address = self._entry, self._device, self._library.address
        function, shared = (
            address(f"ff_launch_{entry.name}"),
            (address("ff_shared"), address("ff_shared_end")),
        )

        written = [k for k, binding in enumerate(entry.bindings) if "write" in binding.access]

        def launch(handles, parameters):
            block, buffers = ctypes.create_string_buffer(parameters, len(parameters) + 16), iter(handles)
            bound = [
                ctypes.addressof(block) if binding.kind == "parameters" else int(next(buffers))
                for binding in entry.bindings
            ]
            if device.target.name == "metal" and any(bound.count(bound[k]) > 1 for k in written):
                raise ff.DeviceError(f"{entry.name} has a buffer bound twice, which Metal does not allow")
            shape = *groups, entry.dispatch.group_size, device.width
            device.width_mattered |= self._library.has_subgroups
            with device.lock, _running:
                fault = toolchain.scheduler()(
                    function, (ctypes.c_void_p * len(bound))(*bound), *shape, *shared
                )
            if fault:
                line = int(fault.split()[1].rstrip(b","))
                text = "".join(self._lines[line - 1 : line]).strip()
                raise ff.DeviceError(f"{entry.name} on {device}, {fault.decode()}\n    {text}")

        return launch


class _Opaque:
    """A buffer that can only be bound whole. The runtime takes a handle that is an int for a pointer."""

    def __init__(self, address):
        self._address = address

    def __int__(self):
        return self._address


class HostDevice(ShaderDevice):
    def __init__(self, backend, target, width, kind="cpu"):
        super().__init__(f"{target.name} text on the host", kind, target, _MAX_BUFFER_BYTES)
        # A Metal device's width may be changed between launches.
        self.backend, self.width = backend, width
        # Set by any launch that uses Metal's SIMD-groups.
        self.width_mattered = False

    def handle_at(self, handle, offset):
        return handle + offset if isinstance(handle, int) else handle

    def allocate(self, size):
        size = round_up(size, 16)
        if not (address := _libc.malloc(size)):
            raise MemoryError(f"{self} has no room for {size} more bytes")
        ctypes.memset(address, _GARBAGE, size)
        return address if self.target.offset_pointers else _Opaque(address)

    def free(self, handle):
        _libc.free(int(handle))

    def upload(self, handle, data):
        ctypes.memmove(int(handle), data.ctypes.data, data.nbytes)

    def download(self, handle, offset, data):
        ctypes.memmove(data.ctypes.data, int(handle) + offset, data.nbytes)

    def clear(self, handle, size):
        ctypes.memset(int(handle), 0, size)

    def copy(self, target, source, size):
        ctypes.memmove(int(target), int(source), size)

    def finish(self):
        """Nothing is ever queued."""

    def load(self, source):
        return _library(self.target.name, source)

    def compile(self, source, entry):
        try:
            library = self.load(source)
            launcher = library.launchers.get(entry.name)
            if launcher is None or launcher.bindings != len(entry.bindings):
                raise toolchain.BuildError(
                    f"no entry point {entry.name} takes {len(entry.bindings)} bindings"
                )
        except toolchain.BuildError as error:
            raise self.compile_error(entry, error) from None
        self.check_fits(entry, launcher.max_threads)
        return _Function(self, library, source, entry)


@functools.cache
def find(name):
    """One of `NAMES`. It is a DeviceError if clang is missing."""
    toolchain.version()
    discovery.register(name, [HostDevice(name, *_DEVICES[name])])
    return ff.device(name)
