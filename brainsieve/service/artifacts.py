"""The artifact store: masks, previews, uploads, models and intermediate results, in a directory or on S3."""

import secrets
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Literal

from brainsieve.ingest.directories import get_filesystem, is_remote
from brainsieve.settings import Settings

_MAX_CONCURRENT_REQUESTS = 16  # to hide the latency of an object store
_MAX_DOWNLOAD_BYTES_IN_MEMORY = 64 << 20


class ArtifactStore:
    """A file store keyed by relative name, such as `studies/3f/3fa9.../mask.png`.

    Methods raise `OSError` if the store fails, or `BotoCoreError` if S3 is unreachable or has no credentials.
    A write is not atomic. Refer to a file in SQL only after writing it, or use `publish`.
    """

    def __init__(self, url: str) -> None:
        url = url.removeprefix("file://").rstrip("/")
        self.root = url if is_remote(url) else str(Path(url).expanduser().absolute())

    def url(self, name: str) -> str:
        """Return the absolute path or URL of the artifact `name`."""
        return f"{self.root}/{name}"

    def exists(self, name: str) -> bool:
        return bool(self._filesystem.exists(self.url(name)))

    def map_requests[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Apply a `function` that uses the store to each item, concurrently if the store is remote."""
        if not is_remote(self.root):
            return list(map(function, items))
        with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as threads:
            return list(threads.map(function, items))

    def read(self, name: str) -> bytes:
        return bytes(self._filesystem.cat_file(self.url(name)))

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        """Yield a seekable file that outlives the removal of `name`. An S3 object is downloaded first."""
        if not is_remote(self.root):
            with Path(self.url(name)).open("rb") as file:
                yield file
            return
        with tempfile.SpooledTemporaryFile(_MAX_DOWNLOAD_BYTES_IN_MEMORY) as copy:
            with self._filesystem.open(self.url(name), "rb") as remote_file:
                try:
                    shutil.copyfileobj(remote_file, copy)
                except OSError as error:  # s3fs reports a removal during the download as EBUSY
                    if self.exists(name):
                        raise
                    raise FileNotFoundError(name) from error
            copy.seek(0)
            yield copy

    def list_file_sizes(self, directory: str) -> dict[str, int]:
        """Return the size in bytes of each file in `directory`, by artifact name; empty if it is absent."""
        try:
            files = self._filesystem.ls(self.url(directory), detail=True)
        except FileNotFoundError, NotADirectoryError:
            return {}
        return {
            f"{directory}/{file['name'].rpartition('/')[2]}": file["size"]
            for file in files
            if file["type"] == "file"
        }

    def write(self, name: str, content: bytes) -> None:
        if not is_remote(self.root) and name.startswith("studies/"):
            with suppress(FileNotFoundError):  # only the first file of a directory needs `_prepare_write`
                Path(self.url(name)).write_bytes(content)
                return
        self._filesystem.pipe_file(self._prepare_write(name), content)

    def write_stream(self, name: str, stream: IO[bytes]) -> None:
        with self._filesystem.open(self._prepare_write(name), "wb") as file:
            shutil.copyfileobj(stream, file)

    def publish(self, name: str, content: bytes) -> None:
        """Write to a temporary name, then rename it: safe with concurrent readers and writers."""
        temporary_name = f"{name}.{secrets.token_hex(4)}"
        try:
            self.write(temporary_name, content)
            self._filesystem.mv(self.url(temporary_name), self.url(name))
        finally:
            self.remove_file(temporary_name)

    def remove_file(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._filesystem.rm_file(self.url(name))

    def remove(self, directory: str) -> None:
        """Remove `directory` recursively, if it exists."""
        with suppress(FileNotFoundError):
            self._filesystem.rm(self.url(directory), recursive=True)

    @property
    def _filesystem(self) -> Any:
        """Not stored: fsspec caches one filesystem per process, because S3 clients are not fork-safe."""
        return get_filesystem(self.root if is_remote(self.root) else "file://")

    def _prepare_write(self, name: str) -> str:
        """Create the parent directories of `name` in a local store, and return its path or URL."""
        if not is_remote(self.root):
            _create_private_directory(Path(self.root), name.rpartition("/")[0].partition("/")[0])
            Path(self.url(name)).parent.mkdir(parents=True, exist_ok=True)
        return self.url(name)


def _create_private_directory(root: Path, kind: str) -> None:
    """Create `root / kind` for its owner only, or also for the group if `root` is group-writable."""
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    if kind:
        mode = 0o2770 if root.stat().st_mode & stat.S_IWGRP else 0o700
        (directory := root / kind).mkdir(mode, exist_ok=True)
        if directory.stat().st_mode & 0o077 & ~mode:
            with suppress(PermissionError):  # owned by another user
                directory.chmod(mode)


def open_store(settings: Settings) -> ArtifactStore:
    if Path(settings.artifact_url).is_relative_to(settings.home):
        settings.create_home()
    return ArtifactStore(settings.artifact_url)


def generate_directory_name(kind: Literal["studies", "uploads", "exports"]) -> str:
    """Return a random directory name, unique across attempts, databases and restores that share a store."""
    name = secrets.token_hex(16)
    return f"{kind}/{name[:2]}/{name}" if kind == "studies" else f"{kind}/{name}"
