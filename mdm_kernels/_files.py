"""Atomic writes: a reader, or a run that was killed, sees the old file or the new one and never a part.

scripts/gpu_check.py loads this file alone, so it imports only the standard library.
"""

import contextlib
import errno
import json
import os
import re
import shutil
import stat
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

_STEM_BYTES = 200  # Leaves room for our additions within the usual limit of 255.
_ABANDONED_SECONDS = 24 * 3600  # Where there are no locks, only age tells a dead run's partial file from a live one's.


@contextlib.contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, with the same suffix, that replaces `path` if the block succeeds.

    A symlink is written through, and the file keeps its mode. What killed runs left while writing `path` is removed.
    """
    suffix = Path(path).suffix
    if _is_stream(path):
        with tempfile.TemporaryDirectory() as folder:
            temporary = Path(folder, f"partial{suffix}")
            yield temporary
            with naming(path), temporary.open("rb") as source, open(path, "wb") as stream:
                shutil.copyfileobj(source, stream)
        return
    target = destination(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_leftovers(target, suffix)
    temporary, lock = _partial_files(target, uuid.uuid4().hex[:8], suffix)
    # The lock has a file of its own: a writer may replace the partial file, and on SMB a lock would bar its writes.
    with naming(path, temporary, lock), _locked(lock, wait=True):
        try:
            create_like(temporary, target)
            yield temporary
            with temporary.open("rb+") as written:
                os.fsync(written.fileno())
            with contextlib.suppress(OSError):  # There is no old file, or the file system has no modes.
                shutil.copymode(target, temporary)
            os.replace(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)
    _sync_folder(target.parent)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with atomic_path(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: str | os.PathLike[str], value: object) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


@contextlib.contextmanager
def exclusive(path: str | os.PathLike[str], flag: str) -> Iterator[None]:
    """Keep other runs from claiming the output `path`, under any name. A kill gives the claim up."""
    if _is_stream(path):
        yield
        return
    target = destination(path)
    with contextlib.ExitStack() as stack:
        for folder in reversed(target.parents):
            if not folder.exists():
                folder.mkdir(exist_ok=True)
                stack.callback(_remove_if_empty, folder)
        lock = target.with_name(f".{_shortened(target.name)}.lock")
        try:
            with naming(path, lock):
                stack.enter_context(_locked(lock, wait=False))
        except BlockingIOError:
            raise FileExistsError(f"another run is writing {path}: wait for it, or choose another {flag}") from None
        except OSError as error:  # A run that may not write in the folder can still read, and harms nobody.
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
        yield


def destination(path: str | os.PathLike[str]) -> Path:
    """The file that a write to `path` lands in."""
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder, expected a file name")
    if target.is_symlink():
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), os.fspath(path))
    return target


def create_like(path: Path, model: Path) -> None:
    """Make an empty file that its owner can write, with the owner and mode of `model` if there is one."""
    if not model.exists():
        path.touch(exist_ok=False)
        return
    old = model.stat()
    path.touch(0o600, exist_ok=False)
    if sys.platform != "win32":
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with contextlib.suppress(OSError):  # Only root may give a file away.
                os.chown(path, owner, group)
    with contextlib.suppress(OSError):
        path.chmod(stat.S_IMODE(old.st_mode) | 0o600)


@contextlib.contextmanager
def naming(path: str | os.PathLike[str], *stand_ins: Path) -> Iterator[None]:
    """Put `path` into a system error that names no file, as on a full disk, or names one that the user never chose."""
    try:
        yield
    except OSError as error:
        if error.errno is None or (error.filename is not None and str(error.filename) not in map(str, stand_ins)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


def _is_stream(path: str | os.PathLike[str]) -> bool:
    """A pipe or a device, such as /dev/null, which a rename would destroy."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def _shortened(name: str) -> str:
    while len(os.fsencode(name)) > _STEM_BYTES:
        name = name[:-1]
    return name


def _partial_files(target: Path, token: str, suffix: str) -> tuple[Path, Path]:
    """One write's partial file, and the lock that shows that its writer is alive."""
    start = f".{_shortened(target.stem)}.{token}"
    return target.with_name(f"{start}.partial{suffix}"), target.with_name(f"{start}.writing{suffix}")


def _remove_leftovers(target: Path, suffix: str) -> None:
    ours = re.compile(rf"\.{re.escape(_shortened(target.stem))}\.([0-9a-f]{{8}})\.(partial|writing){re.escape(suffix)}")
    try:
        tokens = {found[1] for found in map(ours.fullmatch, os.listdir(target.parent)) if found}
    except OSError:  # A folder can be writable and not listable.
        return
    for token in tokens:
        partial, lock = _partial_files(target, token, suffix)
        with contextlib.suppress(OSError), _locked(lock, wait=False) as held:
            if held or time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                partial.unlink()


@contextlib.contextmanager
def _locked(path: Path, *, wait: bool) -> Iterator[bool]:
    """Hold the lock file `path`, and remove it afterwards. Yields False where the system has no locks."""
    descriptor = _acquire(path, wait)
    try:
        yield descriptor is not None
    finally:
        with contextlib.suppress(OSError):
            path.unlink()  # While it is held, or the next holder's file could be the one to go.
        if descriptor is not None:
            os.close(descriptor)


def _acquire(path: Path, wait: bool) -> int | None:
    if sys.platform == "win32":
        return None
    import fcntl

    while True:
        with contextlib.ExitStack() as cleanup:
            # Another user's lock file can still be locked through a descriptor that only reads.
            access = os.O_RDONLY if path.exists() and not os.access(path, os.W_OK) else os.O_RDWR | os.O_CREAT
            descriptor = os.open(path, access | os.O_NOFOLLOW, 0o666)
            cleanup.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise
            except OSError:  # Some network file systems have no locks.
                return None
            with contextlib.suppress(FileNotFoundError):  # Its last holder removed it after we opened it.
                if os.path.samestat(os.fstat(descriptor), path.stat()):
                    cleanup.pop_all()
                    return descriptor


def _sync_folder(folder: Path) -> None:
    """Make a rename outlast a power cut, where the system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
