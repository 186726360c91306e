"""Writing files whole, and the disk cache that is built on it."""

from __future__ import annotations

import contextlib
import hashlib
import os
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path

_DIGEST_SIZE = hashlib.sha256().digest_size


def replace_files(contents: Mapping[Path, bytes]) -> None:
    """Write every file beside its place first, then move them in, so that a failure changes none."""
    drafts = {path: path.with_name(f".{uuid.uuid4().hex}.tmp") for path in contents}
    try:
        for path, draft in drafts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_dir():
                raise IsADirectoryError(f"{path} is a folder")
            draft.write_bytes(contents[path])
        _move_in(drafts)
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()


def _move_in(drafts: Mapping[Path, Path]) -> None:
    """If a move is interrupted, or fails as on Windows for an open file, the earlier ones are undone."""
    earlier: dict[Path, bytes | None] = {}
    try:
        for path, draft in drafts.items():
            content = path.read_bytes() if len(drafts) > 1 and path.exists() else None
            os.replace(draft, path)
            earlier[path] = content
    except BaseException:
        for path, content in earlier.items():
            with contextlib.suppress(OSError):
                if content is None:
                    path.unlink()
                else:
                    replace_files({path: content})
        raise


def cache_directory() -> Path:
    if chosen := os.environ.get("FOURFOLD_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("fourfold")


def cached(key: tuple[str, ...], make: Callable[[], bytes]) -> bytes:
    """What `make` gives, from the disk if it has been made for this key before.

    An entry starts with a digest of its key and content. One that fails it, or can't be read or written,
    only costs time.
    """
    name = hashlib.sha256(repr(key).encode(errors="backslashreplace")).hexdigest()
    try:
        path = cache_directory() / name[:2] / name
    except RuntimeError:
        # There is no home folder, as for a container's nameless user.
        return make()

    def digest(content: bytes) -> bytes:
        return hashlib.sha256(name.encode() + content).digest()

    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_SIZE] == digest(stored[_DIGEST_SIZE:]):
            return stored[_DIGEST_SIZE:]
    content = make()
    with contextlib.suppress(OSError):
        replace_files({path: digest(content) + content})
    return content
