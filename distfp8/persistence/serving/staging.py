"""A folder that appears whole, in one rename, or not at all."""

import os
import shutil
import uuid
from pathlib import Path


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Staging:
    """`path` is a hidden folder beside `target`, which must be new or empty."""

    def __init__(self, target: str | os.PathLike[str]) -> None:
        if not os.fspath(target) or "://" in os.fspath(target):
            raise ValueError("the path must be that of a folder in a mounted file system")
        self.target = Path(os.path.realpath(target))
        if self.target.exists() and (not self.target.is_dir() or any(self.target.iterdir())):
            raise FileExistsError(f"{self.target} exists, and is not an empty folder")
        if os.path.ismount(self.target) or self.target == Path.cwd():
            raise ValueError(f"{self.target} is a mount point or the working folder: name a folder inside it")
        self.path = self.target.with_name(f".{self.target.name}.partial-{uuid.uuid4().hex[:8]}")
        self.path.mkdir(parents=True)

    def commit(self) -> None:
        readable = self.path.stat().st_mode & 0o666
        for path in (*self.path.rglob("*"), self.path):
            if path.is_file() and not path.is_symlink():
                # safetensors ignores the umask, and a server often runs as another user.
                path.chmod(readable)
            _sync(path)
        self.path.rename(self.target)

    def discard(self) -> None:
        """After `commit` there is nothing left to remove."""
        shutil.rmtree(self.path, ignore_errors=True)
