"""Functions that open a path in native code, which `python_calls` does not reach.

Each is given the real path that the patched `os.open` finds for it.
"""

import os
import pkgutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any, NamedTuple

_WRITE, _UPDATE, _READ = os.O_WRONLY | os.O_CREAT | os.O_TRUNC, os.O_RDWR | os.O_CREAT, os.O_RDONLY


class _Native(NamedTuple):
    owner: str
    name: str
    position: int
    keyword: str
    flags: int


NATIVE_CALLS = {
    "torch": (
        _Native("torch.serialization:_open_zipfile_writer_file", "__init__", 1, "name", _WRITE),
        _Native("torch:UntypedStorage", "from_file", 0, "filename", _READ),  # for `mmap=True`
        _Native("torch.jit:RecursiveScriptModule", "save", 1, "f", _WRITE),
        _Native("torch.jit:ScriptModule", "save", 1, "f", _WRITE),
        _Native("torch._C:ScriptFunction", "save", 1, "filename", _WRITE),
        _Native("torch.jit", "load", 0, "f", _READ),
        _Native("torch.autograd.profiler:profile", "export_chrome_trace", 1, "path", _WRITE),
    ),
    "safetensors": (
        _Native("safetensors", "serialize_file", 1, "filename", _WRITE),
        _Native("safetensors", "safe_open", 0, "filename", _READ),
    ),
    "tokenizers": (
        _Native("tokenizers:Tokenizer", "save", 1, "path", _WRITE),
        _Native("tokenizers:Tokenizer", "from_file", 0, "path", _READ),
    ),
    "sqlite3": (
        _Native("sqlite3", "connect", 0, "database", _UPDATE),
        _Native("sqlite3.dbapi2", "connect", 0, "database", _UPDATE),
    ),
}
"""The functions to patch, by the package that defines them."""


def patch_package(package: str) -> None:
    """Patch the package's functions, skipping any that the installed version lacks."""
    for native in NATIVE_CALLS[package]:
        with suppress(AttributeError, ImportError, TypeError):
            owner = pkgutil.resolve_name(native.owner)
            patched = _redirected(getattr(owner, native.name), native)
            is_static = isinstance(owner, type) and native.position == 0
            setattr(owner, native.name, staticmethod(patched) if is_static else patched)


def _redirected(function: Callable[..., Any], native: _Native) -> Callable[..., Any]:
    real_path = partial(_real_path, flags=native.flags)

    @wraps(function, updated=())
    def redirected(*given: Any, **keywords: Any) -> Any:
        arguments = list(given)
        if native.position < len(arguments):
            arguments[native.position] = real_path(arguments[native.position])
        elif native.keyword in keywords:
            keywords[native.keyword] = real_path(keywords[native.keyword])
        return function(*arguments, **keywords)

    return redirected


def _real_path(path: Any, flags: int) -> Any:
    if not isinstance(path, str | os.PathLike):
        return path
    if flags == _UPDATE and (os.fspath(path) in ("", ":memory:") or str(path).startswith("file:")):
        return path  # For SQLite these are not file paths.
    try:
        descriptor = os.open(path, flags | os.O_NONBLOCK, 0o666)
    except OSError:
        if flags == _READ or (flags == _UPDATE and not os.access(path, os.W_OK)):
            return path  # The function reads it, or raises its own error.
        raise
    try:
        real = str(Path(f"/proc/self/fd/{descriptor}").readlink())
    finally:
        os.close(descriptor)
    return real if real.startswith("/") else path
