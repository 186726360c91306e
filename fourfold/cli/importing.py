"""Importing a user's file by its path, with its package and its siblings in reach."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from ..dsl.errors import CompileError
from .terminal import Failure

_INIT = "__init__.py"


def import_root(file: Path) -> Path:
    """The nearest folder above a file that is no package."""
    return next((folder for folder in file.parents if not (folder / _INIT).is_file()), file.parent)


@contextlib.contextmanager
def importing_from(root: Path, others: Sequence[Path]) -> Iterator[None]:
    """Let imports find `root` first and `others` last.

    What they find there is forgotten afterwards, as another folder may have modules of the same names.
    """
    saved = sys.path, sys.dont_write_bytecode
    loaded = set(sys.modules)
    sys.path, sys.dont_write_bytecode = [str(root), *sys.path, *map(str, others)], True
    importlib.invalidate_caches()
    try:
        # What a file prints must not mix with a command's result, nor may its `chdir` outlast it.
        with contextlib.redirect_stdout(sys.stderr), contextlib.chdir(os.curdir):
            yield
    finally:
        new = sys.modules.keys() - loaded
        found = {name for name in new if "." not in name and _lies_in(sys.modules[name], (root, *others))}
        sys.path, sys.dont_write_bytecode = saved
        for name in new:
            if name.partition(".")[0] in found:
                del sys.modules[name]


def _lies_in(module: object, folders: Sequence[Path]) -> bool:
    spec = getattr(module, "__spec__", None)
    if spec is None:
        return False
    places = spec.submodule_search_locations or ([spec.origin] if spec.has_location else [])
    return any(Path(place).parent in folders for place in places)


def import_file(file: Path) -> ModuleType:
    """Run the file at an absolute path, unless it has been imported already."""
    try:
        return _import(file)
    except CompileError:
        raise
    except (Exception, SystemExit) as error:
        raise Failure(f"running {shown(file)} failed\n{_users_traceback(error)}") from None


def _import(file: Path) -> ModuleType:
    place = file.parent if file.name == _INIT else file.with_suffix("")
    package = None
    if (place.parent / _INIT).is_file():
        package = _import(place.parent / _INIT)
    elif place.name == "kernels_src" and (place.parent / "fourfold" / _INIT).is_file():
        # In fourfold's checkout, the op library lies beside the package that it belongs to.
        package = sys.modules["fourfold"]
    name = (f"{package.__name__}." if package else "") + place.name.replace(".", "_")
    # A file may be called random.py, and must not take that module's place.
    while name in sys.modules or name in sys.stdlib_module_names:
        known = getattr(sys.modules.get(name), "__file__", None)
        if known and Path(known).resolve() == file.resolve():
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, file, loader=SourceFileLoader(name, str(file)))
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    finally:
        sys.modules.pop(name, None)
    # Like Python's own import, this leaves `sys.modules` in the order in which modules finished.
    sys.modules[name] = module
    if package is not None:
        setattr(package, name.rpartition(".")[2], module)
    return module


def _users_traceback(error: BaseException) -> str:
    """The traceback, without the frames of the import."""
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [
        frame
        for frame in summary.stack
        if frame.filename != __file__ and not frame.filename.startswith("<frozen importlib")
    ]
    return "".join(summary.format()).rstrip()


def shown(path: Path) -> str:
    """A path as short as the working folder makes it."""
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)
