"""Turning a shader, with its launchers appended, into a loaded library."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import uuid
from multiprocessing.util import Finalize
from pathlib import Path

import fourfold as ff
from fourfold.runtime import files

HERE = Path(__file__).parent
_CHECKS = "alignment,array-bounds,signed-integer-overflow,integer-divide-by-zero,shift-exponent"
_CHECKS += ",float-cast-overflow"
_FLAGS = (
    *("-O0", "-fPIC", "-nostdinc", f"-I{HERE / 'include'}", "-fno-builtin", "-fsigned-char"),
    *("-fno-exceptions", "-fno-asynchronous-unwind-tables", "-fno-caret-diagnostics"),
    # GPU compilers fuse a * b + c, and leave garbage in a variable that is not initialised.
    *("-ffp-contract=on", "-ftrivial-auto-var-init=pattern"),
    *(("-mfma", "-mf16c") if platform.machine() == "x86_64" else ()),
    *("-Xclang", f"-fsanitize={_CHECKS}", "-Werror=return-type", "-Werror=unused-value"),
)
_SCALARS = ("char", "uchar", "short", "ushort", "int", "uint", "long", "ulong", "half", "float")
# For each language: what comes before the shader, and clang's flags.
_LANGUAGES = {
    "cuda": ('#include "cuda_builtins.h"\n', ("-x", "c++", "-std=c++17")),
    "metal": (
        "#include <metal_stdlib>\n"
        + "".join(f"#define {t}{n}(...) ff_{t}{n}(__VA_ARGS__)\n" for t in _SCALARS for n in "234"),
        (
            *("-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "-Wno-unknown-attributes"),
            # With no generic address space, a pointer that names none can reach only a thread's own memory.
            *("-Xclang", "-cl-ext=-all,+cl_khr_fp16,+__opencl_c_int64"),
        ),
    ),
}
_LINK = ("ld", "-shared", "-Bsymbolic", "-z", "noseparate-code", "-z", "norelro", "-z", "noexecstack")
# A shader's only zeroed statics are its shared arrays.
_SHARED = ("--defsym=ff_shared=ADDR(.bss)", "--defsym=ff_shared_end=ADDR(.bss)+SIZEOF(.bss)")


class BuildError(Exception):
    """Holds the compiler's log."""


def _run(*command, text=""):
    done = subprocess.run(list(map(str, command)), input=text.encode(), capture_output=True)
    log = (done.stdout + done.stderr).decode(errors="replace")
    if done.returncode:
        raise BuildError(log)
    return log


@functools.cache
def _folder(process):
    """Unlike `atexit`, this cleans up after the workers of a process pool too."""
    path = Path(tempfile.mkdtemp(prefix="fourfold-harness-"))
    Finalize(None, shutil.rmtree, (path, True), exitpriority=0)
    return path


def _scratch():
    return _folder(os.getpid()) / uuid.uuid4().hex


@functools.cache
def version():
    """A digest of all that a built library depends on, but for its shader."""
    if not (shutil.which("clang") and shutil.which("ld")):
        raise ff.DeviceError("the CUDA and Metal harnesses need clang and ld (Debian, Ubuntu: clang)")
    parts = (Path(__file__), HERE / "scheduler.cpp", *sorted((HERE / "include").rglob("*")))
    content = b"".join(path.read_bytes() for path in parts if path.is_file())
    return hashlib.sha256(_run("clang", "--version").encode() + content).hexdigest()


@functools.cache
def _compiler(language):
    """The command that compiles standard input. It skips clang's driver, and reads headers precompiled."""
    prelude, flags = _LANGUAGES[language]
    plan = _run("clang", "-###", *_FLAGS, *flags, "-c", "-", "-o", "-")
    command, header = shlex.split(plan.splitlines()[-1]), _scratch()
    header.with_suffix(".h").write_text(prelude)
    _run(*command[:-1], "-emit-pch", "-o", header, header.with_suffix(".h"))
    return *command, "-include-pch", header, "-fno-validate-pch"


def _load(key, build, mode=ctypes.RTLD_LOCAL):
    path = _scratch()

    def make():
        build(path)
        return path.read_bytes()

    try:
        path.write_bytes(files.cached(("harness", version(), *key), make))
        return ctypes.CDLL(str(path), mode)
    except OSError as error:
        raise BuildError(str(error)) from None
    finally:
        path.unlink(missing_ok=True)


def load_shader(language, text):
    def build(path):
        compiled = path.with_suffix(".o")
        _run(*_compiler(language), "-o", compiled, text=text)
        _run(*_LINK, *_SHARED, compiled, "-o", path)
        compiled.unlink()

    scheduler()
    return _load((language, text), build)


@functools.cache
def scheduler():
    def build(path):
        flags = "-O2", "-U_FORTIFY_SOURCE", "-fcf-protection=none", "-fno-exceptions", "-fPIC", "-shared"
        _run("clang", "-std=c++17", *flags, HERE / "scheduler.cpp", "-lm", "-o", path)

    launch = _load(("scheduler",), build, ctypes.RTLD_GLOBAL).ff_host_launch
    launch.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_uint] * 4 + [ctypes.c_void_p] * 2
    launch.restype = ctypes.c_char_p
    return launch
