"""These reducers send an archive that is open for reading as its path, for the receiver to open.

An archive is read by key, so a second handle gives the same answers as the first. That is not true
of a stream, which has a position, nor of a file that is open for writing, so those are refused.
Beside the formats named here, this serves any library's class that is opened as
``Class(path, mode="r")``, cannot be pickled, and shows its path and mode as attributes.
"""

import contextlib
import functools
import importlib
import inspect
import io
import operator
import os
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil

from nbpar.errors import TransferError
from nbpar.transfer.code.code_names import is_users_module
from nbpar.transfer.objects.type_checks import loaded_classes
from .base import BasePickler, Reducer, Unsendable

_REMEDY = "Open it in each worker: archive = nbpar.per_worker(lambda: ...)"


class Opening(NamedTuple):
    """This says how to open an archive again: ``opener(source, **options)``."""

    opener: Callable[..., Any]
    #: This is the file's path, or the stream that the archive reads.
    source: Any
    options: dict[str, Any]
    #: These are set on the archive once it is open.
    attributes: dict[str, Any]


def _require_read_only(archive: Any, mode: Any, *, is_open: bool) -> None:
    name = type(archive).__name__
    if not is_open:
        raise Unsendable(
            f"is a closed {name}", "Open it again, outside a `with` block that has ended."
        )
    if mode not in ("r", "rb"):
        raise Unsendable(
            f"is a {name} that is open for writing, which belongs to one process",
            'Open it with mode "r", or return the data and write it in the notebook.',
        )


def _zip(archive: Any) -> Opening:
    _require_read_only(archive, archive.mode, is_open=archive.fp is not None)
    encoding = getattr(archive, "metadata_encoding", None)
    options = {"metadata_encoding": encoding} if encoding else {}
    return Opening(type(archive), archive.fp, options, {"pwd": archive.pwd})


def _npz(archive: Any) -> Opening:
    _require_read_only(archive, "r", is_open=archive.zip is not None)
    names = "allow_pickle", "max_header_size"
    options = {name: getattr(archive, name) for name in names if hasattr(archive, name)}
    load = importlib.import_module("numpy").load
    return Opening(load, archive.zip.fp, options | archive.pickle_kwargs, {})


def _tar(archive: Any) -> Opening:
    _require_read_only(archive, archive.mode, is_open=not archive.closed)
    if not isinstance(stream := archive.fileobj, io.IOBase):
        raise Unsendable("is a TarFile that is read as a stream", 'Open it with mode "r".')
    options = {name: getattr(archive, name) for name in ("encoding", "errors", "ignore_zeros")}
    source = stream if archive.name is None else _path_of(archive.name, stream)
    opener = functools.partial(_open_tar, type(archive))
    return Opening(opener, source, options, {})


def _open_tar(kind: Any, source: Any, **options: Any) -> Any:
    return kind.open(**{"name" if isinstance(source, str) else "fileobj": source}, **options)


def _hdf5(file: Any) -> Opening:
    _require_read_only(file, file.mode if file else None, is_open=bool(file))
    if file.driver not in ("sec2", "stdio", "windows", "core"):
        raise Unsendable(f"is an HDF5 file with the driver {file.driver!r}", _REMEDY)
    descriptor = file.id.get_vfd_handle() if file.driver == "sec2" else None
    options = {"mode": "r", "swmr": True} if file.swmr_mode else {"mode": "r"}
    return Opening(type(file), _path_of(file.filename, descriptor), options, {})


def _any_library(archive: Any) -> Opening | None:
    def shown(*names: str) -> Any:
        for name in names:
            with contextlib.suppress(Exception):
                if isinstance(value := getattr(archive, name), str | os.PathLike):
                    return os.fspath(value)
        return None

    path = shown("filename", "path", "name")
    if path is None or shown("mode") not in ("r", "rb"):
        return None
    held = {os.path.realpath(file.path) for file in psutil.Process().open_files()}
    if os.path.realpath(path) not in held:
        return None
    return Opening(type(archive), os.path.abspath(path), {"mode": "r"}, {})


_FORMATS = (
    ("zipfile", "ZipFile", _zip),
    ("tarfile", "TarFile", _tar),
    ("numpy.lib.npyio", "NpzFile", _npz),
    ("h5py", "File", _hdf5),
)


def _describer(kind: type) -> Callable[[Any], Opening | None] | None:
    if not (hasattr(kind, "close") and hasattr(kind, "__exit__")) or hasattr(kind, "__next__"):
        return None
    for module, name, describe in _FORMATS:
        if kind in loaded_classes(module, name):
            return describe
    if issubclass(kind, io.IOBase) or is_users_module(kind.__module__):
        return None
    with contextlib.suppress(TypeError, ValueError):
        signature = inspect.signature(kind)
        signature.bind("path", mode="r")
        return _any_library if "mode" in signature.parameters else None
    return None


def _is_hdf5_member(kind: type) -> bool:
    return kind in loaded_classes("h5py", "Group", "Dataset")


def may_be_archive(kind: type) -> bool:
    return _is_hdf5_member(kind) or _describer(kind) is not None


def reopened_or(usual: Reducer, kind: type) -> Reducer:
    """Return a reducer that reopens a type's archives, and sends other objects as ``usual``."""
    if _is_hdf5_member(kind):
        return _reduce_hdf5_member
    if (describe := _describer(kind)) is None:
        return usual

    def reduce(pickler: BasePickler, archive: Any) -> Any:
        if describe is _any_library and pickler.can_copy(archive):
            return usual(pickler, archive)
        if (opening := describe(archive)) is None:
            return usual(pickler, archive)
        return _reopen, _located(opening)

    return reduce


def _reduce_hdf5_member(pickler: BasePickler, member: Any) -> Any:
    _require_read_only(member, member.file.mode if member else None, is_open=bool(member))
    # Each read of `.file` makes a new object, and the members of one file should share a handle.
    file = pickler.notes.setdefault(("hdf5", member.id.fileno), member.file)
    return operator.getitem, (file, member.name)


def contents(obj: Any) -> Any:
    """Return what identifies the data of an archive that can be reopened, or else None."""
    with contextlib.suppress(Unsendable):
        if _is_hdf5_member(type(obj)) and obj:
            return contents(obj.file), obj.name
        if (describe := _describer(type(obj))) and (opening := describe(obj)):
            if describe is _any_library and _pickles(obj):
                return None
            source = _located(opening)[0].source
            if isinstance(source, str):
                return source, os.path.getsize(source), os.stat(source).st_mtime_ns
            return source.getvalue()
    return None


def _pickles(obj: Any) -> bool:
    with contextlib.suppress(Exception):
        return bool(pickle.dumps(obj))
    return False


def _path_of(name: Any, opened: Any) -> str:
    """Return the whole path of an open file, which is given as a stream or a descriptor."""
    try:
        status = os.fstat(opened if isinstance(opened, int) else opened.fileno())
    except (AttributeError, OSError):
        status = None

    def is_it(path: str) -> bool:
        with contextlib.suppress(OSError):
            return os.path.samestat(os.stat(path), status or os.stat(path))
        return False

    if isinstance(name, str | os.PathLike) and is_it(path := os.path.abspath(name)):
        return path
    # The working folder may have changed since a relative path was opened.
    for file in psutil.Process().open_files() if status else ():
        if is_it(file.path):
            return str(file.path)
    raise Unsendable(
        "is an archive whose file has been deleted or replaced, or never had a name",
        "Open it again from its path.",
    )


def _located(opening: Opening) -> tuple[Opening, int]:
    """Return an opening whose source can travel, and the size of its file."""
    source = opening.source
    if type(source) is io.BytesIO:
        return opening._replace(source=io.BytesIO(source.getvalue())), 0
    if not isinstance(source, str):
        if not isinstance(source, io.BufferedReader | io.FileIO):
            raise Unsendable(f"is an archive that reads from a {type(source).__name__}", _REMEDY)
        source = _path_of(source.name, source)
    return opening._replace(source=source), os.path.getsize(source)


def _reopen(opening: Opening, size: int) -> Any:
    path = opening.source
    may_grow = "swmr" in opening.options
    if isinstance(path, str) and not (
        os.path.exists(path) and (may_grow or os.path.getsize(path) == size)
    ):
        raise TransferError(
            f"The open archive {path!r} cannot be opened again here: the file is missing or has "
            "another size.\n  Keep it unchanged, in a folder that every worker can read."
        )
    archive = opening.opener(path, **opening.options)
    for name, value in opening.attributes.items():
        setattr(archive, name, value)
    return archive
