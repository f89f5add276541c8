"""This module manages a folder of results: its manifest, the names of its files, and its lock."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nbpar.errors import NbparError, warn
from nbpar.system.files import replace
from nbpar.system.locks import ByteLock, try_lock

FORMAT, VERSION = "nbpar results", 1
MANIFEST, LOCK = "nbpar.json", "nbpar.lock"
_DRAFT = f"{MANIFEST}.new"
_OWN = re.compile(r"([0-9a-f]{16})(?:-([0-9]+)\.(data|index|names)|\.items)")
#: Jupyter, file browsers, file systems and sync tools leave these in a folder that looks empty.
_CLUTTER = re.compile(
    r"\.(ipynb_checkpoints|virtual_documents|DS_Store|_.*|localized|AppleDouble|Spotlight-V100"
    r"|fseventsd|TemporaryItems|Trash.*|directory|nfs[0-9a-f]+|fuse_hidden.*|snapshot|dropbox.*"
    r"|git(keep|ignore|attributes)|keep)|__MACOSX|__pycache__|Icon\r|(eh)?thumbs\.db|desktop\.ini"
    r"|\$RECYCLE\.BIN|System Volume Information|lost\+found|@eaDir",
    re.IGNORECASE,
)


@dataclass
class Manifest:
    """This is nbpar.json, which describes the results and the call that made them."""

    #: This names the set of results, and starts each of its file names. A restart changes it.
    id: str = field(default_factory=lambda: os.urandom(8).hex())
    #: This counts the calls that have written here. Of two records of an item, the later one holds.
    run: int = 0
    #: This is the number of items, or None until an iterator of items has ended.
    count: int | None = None
    #: Each pair is a run and an item: what earlier runs stored from that item on is void.
    cuts: list[list[int]] = field(default_factory=list)
    fingerprint: dict[str, str] = field(default_factory=dict)
    #: These are digests of the settings that the user has made in libraries, by name.
    settings: dict[str, str] = field(default_factory=dict)
    #: These say how the fingerprint was made, and the oldest way in which any item's key was.
    scheme: int = 1
    items_scheme: int = 1
    #: This is a number of bytes at the start of the ``.items`` file, and their checksum.
    items_checksum: list[int] = field(default_factory=lambda: [0, 0])


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())


def private(path: str, flags: int) -> int:
    """Open a file that only the user can read. This is an ``opener`` for `open`."""
    return os.open(path, flags, 0o600)


@dataclass(frozen=True)
class Folder:
    """This is a folder of results, with its absolute ``path`` and the user's ``name`` for it."""

    path: str  # A change of working folder does not move it.
    name: str

    @classmethod
    def at(cls, given: Any, usage: str) -> Folder:
        if not isinstance(given, (str, os.PathLike)) or not os.fspath(given):
            raise TypeError(f"Give the path of a folder, as in {usage}; got {given!r}.")
        name = os.fsdecode(given)
        if "://" in name:
            raise ValueError(f"{name!r} is a URL. Give a local or mounted folder, as in {usage}.")
        return cls(os.path.abspath(os.path.expanduser(name)), name)

    def __str__(self) -> str:
        return f"'{self.name}'"

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def part(self, store: str, number: int, kind: str) -> str:
        return f"{self.path}{os.sep}{store}-{number}.{kind}"

    def numbers(self, store: str, kind: str) -> list[int]:
        matches = filter(None, map(_OWN.fullmatch, os.listdir(self.path)))
        return sorted(int(m[2]) for m in matches if m[1] == store and m[3] == kind)

    def read(self) -> Manifest | None:
        """Read the manifest. Return None if nbpar has written nothing here."""
        try:
            with open(self.file(MANIFEST), "rb") as file:
                fields = json.load(file)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError:
            fields = None
        if isinstance(fields, dict) and fields.get("format") == FORMAT:
            if isinstance(version := fields.get("version"), int) and version > VERSION:
                raise NbparError(
                    f"{self} is in version {version} of the format, from a newer nbpar; this one "
                    f"reads version {VERSION}.\n  Nothing was changed. Upgrade nbpar to read it."
                )
            if fields.pop("checksum", None) == _checksum(fields):
                names = fields.keys() & {f.name for f in dataclasses.fields(Manifest)}
                return Manifest(**{name: fields[name] for name in names})
        raise NbparError(
            f"The {MANIFEST} in {self} is damaged, or is not nbpar's.\n"
            "  Nothing was changed. Restore the file, or use another folder."
        )

    def write(self, manifest: Manifest) -> None:
        fields = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(manifest)}
        text = json.dumps({**fields, "checksum": _checksum(fields)}, indent=1)
        with open(self.file(_DRAFT), "wb", opener=private) as file:
            file.write(f"{text}\n".encode())
            file.flush()
            os.fsync(file.fileno())
        replace(self.file(_DRAFT), self.file(MANIFEST))

    def claim(self) -> ByteLock:
        """Lock the folder as its only writer. Refuse one that has files nbpar did not write."""
        if os.path.lexists(self.path) and not os.path.isdir(self.path):
            remedy = "Nothing was changed. Choose another name."
            raise NbparError(f"{self} is not a folder.\n  {remedy}")
        os.makedirs(self.path, 0o700, exist_ok=True)
        others = {n for n in os.listdir(self.path) if not _CLUTTER.fullmatch(n)} - {LOCK, _DRAFT}
        if self.read() is None and others:
            raise NbparError(
                f"{self} has files that nbpar did not write, such as {min(others)!r}.\n"
                "  Nothing was changed. Choose a new or empty folder."
            )
        if (lock := try_lock(self.file(LOCK), 0)) is None:
            raise NbparError(
                f"Another nbpar.map is writing to {self}.\n"
                "  Wait for it or stop it, or choose another folder. nbpar.load works meanwhile."
            )
        if not lock.enforced:
            warn(f"The file system of {self} has no locks, so a second writer cannot be refused.")
        return lock

    def require_shared(self, hosts_lacking: Callable[[str, bytes], list[str]]) -> None:
        """Raise unless every host can read a test file. The caller must have claimed the folder."""
        # The test file has the draft manifest's name, which `claim` tolerates if it is left behind.
        token = os.urandom(16).hex().encode()
        try:
            with open(self.file(_DRAFT), "wb", opener=private) as file:
                file.write(token)
            lacking = hosts_lacking(self.file(_DRAFT), token)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.remove(self.file(_DRAFT))
        if lacking:
            others = f" and {len(lacking) - 1} more" * (len(lacking) > 1)
            raise NbparError(
                f"{self} is not on a file system that the cluster shares: the host {lacking[0]}{others} "
                f"cannot read what the notebook writes to {self.path}.\n"
                "  Nothing was run. Choose a folder that every host mounts at that path, or leave to= out."
            )

    def remove_all_but(self, store: str) -> None:
        """Delete the files of discarded results."""
        for name in os.listdir(self.path):
            if (match := _OWN.fullmatch(name)) and match[1] != store:
                # Windows cannot delete a mapped file, so a later call tries again.
                with contextlib.suppress(OSError):
                    os.remove(self.file(name))

    def flush(self, store: str) -> None:
        """Wait until the results are on disk. A full network folder may fail only here."""
        for name in os.listdir(self.path):
            if (match := _OWN.fullmatch(name)) and match[1] == store:
                with open(self.file(name), "r+b", buffering=0) as file:
                    os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # Windows cannot open a folder.
            fd = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)

    def unwritable(self, error: OSError) -> NbparError:
        failure = NbparError(
            f"The results could not be written to {self}: {error.strerror or error}.\n"
            "  Check that the folder can be written to, and that its disk has room."
        )
        vars(failure)["errno"] = error.errno
        return failure
