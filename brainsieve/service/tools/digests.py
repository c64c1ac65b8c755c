"""The digest of all that determines a tool's result. A result is reused while its digest matches."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path

from brainsieve.db.queries.views import StudyRow
from brainsieve.service.tools.config import Declaration

_INPUT_REVISION = 1  # raise it when the files that a tool gets change
# Other files are ignored, because a tool may write its own logs and caches next to these.
_CODE_AND_WEIGHT_SUFFIXES = frozenset(
    ".py .sh .bash .r .jl .m .js .pl .jar .sif .pt .pth .ckpt .onnx .h5 .keras .safetensors .model".split()  # noqa: SIM905
)
_CONFIGURATION_SUFFIXES = frozenset((".json", ".yaml", ".yml", ".toml", ".cfg", ".ini"))
_SEARCH_PATH_VARIABLES = (
    "PATH",
    "HOME",
    "LD_LIBRARY_PATH",
    "FREESURFER_HOME",
    "nnUNet_raw",
    "nnUNet_preprocessed",
)
_LIMIT_KEYS = {"time_limit_seconds", "memory_limit_mb", "disk_limit_mb"}
_MAX_DIRECTORY_ENTRIES = 5000
_SAMPLE_BYTES = 4 << 20


def compute_digest(
    declaration: Declaration,
    command: Sequence[str],
    study: StudyRow,
    fingerprint: str | None,
    mask_content: bytes | None,
) -> str:
    """`command` is the resolved one. `mask_content` is the stored mask, if the tool reads one."""
    fields = (
        _INPUT_REVISION,
        declaration.model_dump(mode="json", exclude=_LIMIT_KEYS),
        sorted(map(_hash_file, set(_iterate_tool_files(declaration, command)))),
        fingerprint,
        [(series["sequence"], series.get("checksum")) for series in study.series],
        mask_content and hashlib.sha256(mask_content).hexdigest(),
    )
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _iterate_tool_files(declaration: Declaration, command: Sequence[str]) -> Iterator[Path]:
    """Yield the program, its script, and the code, weights and configuration that the tool is pointed to."""
    environment = declaration.build_environment()
    values = [value for name, value in environment.items() if name not in _SEARCH_PATH_VARIABLES]
    arguments = [argument.partition("=")[2] if argument.startswith("-") else argument for argument in command]
    for index, path in enumerate(map(Path, [*arguments, *values])):
        with suppress(OSError):  # most arguments are not paths
            if path.is_absolute() and path.is_dir():
                files = islice(_walk_directory(path), _MAX_DIRECTORY_ENTRIES)
                yield from (file for file in files if file.suffix.lower() in _CODE_AND_WEIGHT_SUFFIXES)
            elif path.is_absolute() and path.is_file():
                has_known_suffix = path.suffix.lower() in _CODE_AND_WEIGHT_SUFFIXES | _CONFIGURATION_SUFFIXES
                if index <= 1 or has_known_suffix or os.access(path, os.X_OK):
                    yield path


def _walk_directory(root: Path) -> Iterator[Path]:
    for directory, directory_names, file_names in root.walk():
        directory_names.sort()
        yield directory
        yield from (directory / name for name in sorted(file_names))


def _hash_file(path: Path) -> str:
    """Hash the content, so that workers with their own copies of a tool agree. Empty if it is unreadable."""
    with suppress(OSError):
        if path.is_file():
            status = path.stat()
            return _hash_content(path, status.st_size, status.st_ctime_ns)
    return ""


@lru_cache(maxsize=_MAX_DIRECTORY_ENTRIES)
def _hash_content(path: Path, size_bytes: int, _change_time_ns: int) -> str:
    """Of a large file, such as weights, only the size and `_SAMPLE_BYTES` at three offsets count."""
    digest = hashlib.sha256(str(size_bytes).encode())
    with path.open("rb") as file:
        for offset in (0, size_bytes // 2 - _SAMPLE_BYTES // 2, size_bytes - _SAMPLE_BYTES):
            file.seek(max(offset, file.tell()))
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
