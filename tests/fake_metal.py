"""Stand-ins for PyObjC's `Metal` and `objc` modules, which fail an assertion wherever Metal forbids a call.

Selectors and type encodings are those of pyobjc-framework-Metal 13.1, and the rules are from Apple's
reference. Work runs as late as Metal may run it, when it is waited for, and shaders run on the host harness.
"""

import contextlib
import functools
import re
import threading
from types import SimpleNamespace
from typing import NamedTuple

import harness
import numpy as np

import fourfold as ff
from fourfold.codegen.manifest import Binding, Dispatch, EntryPoint

CONSTANTS = {
    "MTLCommandBufferErrorOutOfMemory": 8,
    "MTLCommandBufferStatusCompleted": 4,
    "MTLGPUFamilyApple7": 1007,
    "MTLGPUFamilyMac2": 2002,
    "MTLMathFloatingPointFunctionsPrecise": 1,
    "MTLMathModeSafe": 0,
    "MTLResourceStorageModeShared": 0,
}
_NOT_ENQUEUED, _COMMITTED, _COMPLETED, _ERROR = 0, 2, 4, 5
_thread = threading.local()


class Size(NamedTuple):
    width: int
    height: int
    depth: int


class ObjCError(Exception):
    """`objc.error`, which an NSException becomes."""


def _are_unsigned(values, count):
    return len(values) == count and all(type(value) is int and 0 <= value < 2**64 for value in values)


_ACCEPTS = {
    "@": lambda value: isinstance(value, Object | str),
    "^@": lambda value: value is None,  # An output argument. Its value comes back in a tuple.
    "^v": lambda value: isinstance(value, bytes),
    ":": lambda value: isinstance(value, str),
    "Q": lambda value: _are_unsigned([value], 1),
    "q": lambda value: type(value) is int,
    "z": lambda value: type(value) is int and -128 <= value < 256,
    "Z": lambda value: type(value) is bool,
    "{MTLSize=QQQ}": lambda value: _are_unsigned(value, 3),
    "{_NSRange=QQ}": lambda value: _are_unsigned(value, 2),
}


def selector(*encodings):
    """As in PyObjC, each underscore is a colon, and arguments go by position."""

    def decorate(method):
        assert method.__name__.count("_") == len(encodings)

        @functools.wraps(method)
        def send(self, *arguments):
            assert getattr(_thread, "pools", 0), f"{method.__name__} was called with no autorelease pool"
            for encoding, value in zip(encodings, arguments, strict=True):
                assert _ACCEPTS[encoding](value), f"{method.__name__} takes {encoding}, not {value!r}"
            return method(self, *arguments)

        return send

    return decorate


def getter(read):
    read.__name__ = "property"
    return selector()(read)


@contextlib.contextmanager
def autorelease_pool():
    _thread.pools = getattr(_thread, "pools", 0) + 1
    try:
        yield
    finally:
        _thread.pools -= 1


class Object:
    def __init__(self, **state):
        self.state = SimpleNamespace(**state)

    @selector(":")
    def respondsToSelector_(self, name):
        return hasattr(self, name.replace(":", "_"))


class Error(Object):
    code = getter(lambda self: self.state.code)
    localizedDescription = getter(lambda self: self.state.text)


class OldOptions(Object):
    """MTLCompileOptions before macOS 15."""

    @classmethod
    def alloc(cls):
        return SimpleNamespace(init=lambda: cls(safe=False, precise=False))

    @selector("Z")
    def setFastMathEnabled_(self, enabled):
        self.state.safe = self.state.precise = not enabled


class Options(OldOptions):
    @selector("q")
    def setMathMode_(self, mode):
        self.state.safe = mode == 0

    @selector("q")
    def setMathFloatingPointFunctions_(self, functions):
        self.state.precise = functions == 1


class Buffer(Object):
    @selector()
    def contents(self):
        def as_buffer(count):
            assert count <= len(self.state.memory), "past the end of a buffer"
            assert not self.state.users, "the host touched a buffer that the GPU may be using"
            return memoryview(self.state.memory)[:count]

        return SimpleNamespace(as_buffer=as_buffer)


class Library(Object):
    @selector("@")
    def newFunctionWithName_(self, name):
        return self.state.functions.get(name)


class Pipeline(Object):
    maxTotalThreadsPerThreadgroup = getter(lambda self: self.state.max_threads)


class Encoder(Object):
    def _record(self, work, *buffers):
        batch = self.state.batch.state
        assert batch.encoder is self, "the encoder has ended"
        batch.work.append(work)
        batch.buffers += buffers

    @selector()
    def endEncoding(self):
        self._record(lambda: None)
        self.state.batch.state.encoder = None


class BlitEncoder(Encoder):
    @selector("@", "{_NSRange=QQ}", "z")
    def fillBuffer_range_value_(self, buffer, span, value):
        self._record(functools.partial(_words(buffer, *span).fill, value), buffer)

    @selector("@", "Q", "@", "Q", "Q")
    def copyFromBuffer_sourceOffset_toBuffer_destinationOffset_size_(self, source, start, target, to, size):
        copy = functools.partial(np.copyto, _words(target, to, size), _words(source, start, size))
        self._record(copy, source, target)


def _words(buffer, start, size):
    assert size > 0 and start % 4 == size % 4 == 0, "macOS fills and copies whole words"
    assert start + size <= len(buffer.state.memory), "past the end of a buffer"
    return buffer.state.memory[start : start + size]


class ComputeEncoder(Encoder):
    @selector("@")
    def setComputePipelineState_(self, pipeline):
        assert isinstance(pipeline, Pipeline)
        self.state.pipeline = pipeline.state

    @selector("@", "Q", "Q")
    def setBuffer_offset_atIndex_(self, buffer, offset, index):
        assert index < 31 and offset < len(buffer.state.memory)
        self._record(lambda: None, buffer)
        self.state.bound[index] = buffer.state.memory[offset:]

    @selector("^v", "Q", "Q")
    def setBytes_length_atIndex_(self, data, length, index):
        assert index < 31 and 0 < length < 4096 and length <= len(data)
        self.state.bound[index] = np.frombuffer(data, np.uint8, length).copy()

    @selector("{MTLSize=QQQ}", "{MTLSize=QQQ}")
    def dispatchThreadgroups_threadsPerThreadgroup_(self, groups, threads):
        pipeline = self.state.pipeline
        assert min(*groups, *threads) > 0 and groups[2] == threads[1] == threads[2] == 1
        assert threads[0] <= pipeline.max_threads
        bound = [self.state.bound[index] for index in range(pipeline.bindings)]
        launch = pipeline.build(threads[0]).prepare(groups[:2])
        self._record(lambda: launch([memory.ctypes.data for memory in bound], b""))


class CommandBuffer(Object):
    status = getter(lambda self: self.state.status)
    error = getter(lambda self: self.state.error)
    GPUStartTime = getter(lambda self: 100.0 * (self.state.status == _COMPLETED))
    GPUEndTime = getter(lambda self: 100.25 * (self.state.status == _COMPLETED))

    def _open(self, kind):
        assert self.state.status == _NOT_ENQUEUED and self.state.encoder is None, "one encoder at a time"
        self.state.encoder = kind(batch=self, bound={})
        return self.state.encoder

    computeCommandEncoder = getter(lambda self: self._open(ComputeEncoder))
    blitCommandEncoder = getter(lambda self: self._open(BlitEncoder))

    @selector()
    def commit(self):
        assert self.state.status == _NOT_ENQUEUED and self.state.encoder is None, "end encoding first"
        self.state.status, gpu = _COMMITTED, self.state.gpu
        gpu.unfinished.append(self.state)
        gpu.committed += 1
        for buffer in self.state.buffers:
            buffer.state.users += 1

    @selector()
    def waitUntilCompleted(self):
        assert self.state.status != _NOT_ENQUEUED, "this would wait for ever"
        gpu = self.state.gpu
        while self.state.status == _COMMITTED:
            batch = gpu.unfinished.pop(0)
            batch.error, gpu.next_error = gpu.next_error, None
            batch.status = _ERROR if batch.error else _COMPLETED
            for work in () if batch.error else batch.work:
                work()
            for buffer in batch.buffers:
                buffer.state.users -= 1


class Queue(Object):
    @selector()
    def commandBuffer(self):
        assert len(self.state.gpu.unfinished) < 64, "this would block"
        return CommandBuffer(gpu=self.state.gpu, status=0, error=None, encoder=None, work=[], buffers=[])


class GPU(Object):
    def __init__(self, **changes):
        limits = {
            "max_threads": 512,
            "pipeline_threads": 512,
            "shared": 2**14,
            "largest": 2**28,
            "room": 2**28,
        }
        work = {"unfinished": [], "committed": 0, "next_error": None}
        super().__init__(**{"name": "Fake", "families": {1007}, "low_power": False} | limits | work | changes)

    name = getter(lambda self: self.state.name)
    isLowPower = getter(lambda self: self.state.low_power)
    maxThreadsPerThreadgroup = getter(lambda self: Size(self.state.max_threads, 512, 64))
    maxThreadgroupMemoryLength = getter(lambda self: self.state.shared)
    maxBufferLength = getter(lambda self: self.state.largest)
    newCommandQueue = getter(lambda self: Queue(gpu=self.state))

    @selector("q")
    def supportsFamily_(self, family):
        return family in self.state.families

    @selector("Q", "Q")
    def newBufferWithLength_options_(self, length, options):
        assert 0 < length <= self.state.largest and options == 0, "only shared storage has contents"
        return Buffer(memory=np.zeros(length, np.uint8), users=0) if length <= self.state.room else None

    @selector("@", "@", "^@")
    def newLibraryWithSource_options_error_(self, source, options, error):
        assert options.state.safe and options.state.precise, "fast maths is still on"
        functions = {}
        for name, parameters in re.findall(r"kernel void (\w+)\(([^{]*)\{", source):
            count = parameters.count("[[buffer(")
            functions[name] = Object(bindings=count, build=_builder(source, name, count))
            try:
                functions[name].state.build(1)
            except ff.DeviceError as failure:
                return None, Error(code=3, text=str(failure))
        return Library(functions=functions), Error(code=4, text="a warning")

    @selector("@", "^@")
    def newComputePipelineStateWithFunction_error_(self, function, error):
        if not self.state.pipeline_threads:
            return None, Error(code=2, text="too many registers")
        return Pipeline(**vars(function.state), max_threads=self.state.pipeline_threads), None


def _builder(source, name, count):
    bindings = tuple(Binding(index, "array", "read_write") for index in range(count))

    @functools.cache
    def build(threads):
        entry = EntryPoint(name, bindings, (), 0, Dispatch(threads, threads), ())
        return harness.find("metal-host").compile(source, entry)

    return build


def modules(gpus, options=Options):
    """What to put in `sys.modules`."""
    return {
        "Metal": SimpleNamespace(
            **CONSTANTS, MTLSize=Size, MTLCompileOptions=options, MTLCopyAllDevices=lambda: tuple(gpus)
        ),
        "objc": SimpleNamespace(error=ObjCError, autorelease_pool=autorelease_pool),
    }
