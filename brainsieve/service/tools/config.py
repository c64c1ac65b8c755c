"""The operator's `tools.toml`: the only source of commands. An edit needs no restart."""

import os
import re
import shutil
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from brainsieve.errors import BrainsieveError, NotFound
from brainsieve.schema.findings import EDEMA, ENHANCING, NONENHANCING_CORE
from brainsieve.schema.tools import TOOL_NAME_PATTERN
from brainsieve.settings import Settings

MAX_LABEL = 65535
WHOLE_TUMOR = 4  # the class of a label that is tumour, but no particular part of one

_MAX_TIME_LIMIT_SECONDS = 7 * 86400
_TUMOR_CLASSES = {
    **dict.fromkeys(("tumor", "tumour"), WHOLE_TUMOR),
    **dict.fromkeys(("core", "nonenhancing_core", "necrosis"), NONENHANCING_CORE),
    **dict.fromkeys(("edema", "oedema"), EDEMA),
    "enhancing": ENHANCING,
}
# The worker's variables that a tool inherits. None of them holds a credential.
_INHERITED_VARIABLES = (
    *("PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "LD_LIBRARY_PATH"),
    *("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"),
    *("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results", "FREESURFER_HOME"),
)

_Argument = Annotated[str, StringConstraints(pattern=r"^[^\x00]*$")]
_VariableName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
_LabelName = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[^\x00-\x1f]{1,64}$")]


class Declaration(BaseModel):
    """A table of `tools.toml`. docs/tools.md describes its keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    command: list[_Argument] = Field(min_length=1)
    sequences: list[Literal["t1", "t1c", "t2", "flair"]] = []
    labels: dict[Annotated[int, Field(ge=0, le=MAX_LABEL)], _LabelName] = {}
    env: dict[_VariableName, _Argument] = Field({}, repr=False)
    deface: bool = False
    version: str = ""
    time_limit_seconds: float | None = Field(None, gt=0, le=_MAX_TIME_LIMIT_SECONDS)
    memory_limit_mb: int | None = Field(None, ge=0)
    disk_limit_mb: int = Field(10240, gt=0)

    @property
    def label_names(self) -> dict[str, str]:
        """`labels` as they are stored in JSON, without the background."""
        return {str(label): name for label, name in sorted(self.labels.items()) if label}

    @property
    def reads_masks(self) -> bool:
        return any("{masks}" in argument for argument in self.command)

    def get_memory_limit_bytes(self, settings: Settings) -> int:
        """0 means no limit."""
        return (settings.memory_limit_mb if self.memory_limit_mb is None else self.memory_limit_mb) << 20

    def build_environment(self) -> dict[str, str]:
        inherited = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
        return inherited | {name: os.path.expanduser(value) for name, value in self.env.items()}  # noqa: PTH111

    def resolve_command(self, settings: Settings) -> list[str]:
        """Return `command` with the program's absolute path. Raises `BrainsieveError` if it is not installed.

        A tool runs in a temporary directory, so the names of files beside `tools.toml` become absolute too.
        """
        directory = get_config_path(settings).parent
        program, *arguments = (_resolve_argument(argument, directory) for argument in self.command)
        if (program_path := shutil.which(program, path=self.build_environment().get("PATH"))) is None:
            raise BrainsieveError(f"the program {program!r} is not on PATH, or is not executable")
        return [str(Path(program_path).absolute()), *arguments]


def classify_labels(label_names: Mapping[str, str]) -> dict[int, int]:
    """Return the labels that are tumour, each with its part of `PART_NAMES` or with `WHOLE_TUMOR`."""
    classes = {int(label): _TUMOR_CLASSES.get(name.lower()) for label, name in label_names.items()}
    return {label: tumor_class for label, tumor_class in classes.items() if tumor_class}


def get_config_path(settings: Settings) -> Path:
    return settings.tools_file or settings.home / "tools.toml"


def list_declared_tools(settings: Settings) -> list[str]:
    """Raises `BrainsieveError` if the file cannot be parsed."""
    return list(_read_tables(settings))


def load_declaration(settings: Settings, name: str) -> Declaration:
    """Raises `NotFound`, or `BrainsieveError` if it is invalid. Another tool's errors do not matter."""
    tables, file_name = _read_tables(settings), get_config_path(settings).name
    if name not in tables:
        raise NotFound(f"{file_name} declares no tool {name!r}; declared: {', '.join(tables) or 'none'}")
    if not re.fullmatch(TOOL_NAME_PATTERN, name):
        raise BrainsieveError(f"{file_name}: the name {name!r} must be up to 64 letters, digits, - and _")
    try:
        return Declaration.model_validate(tables[name])
    except ValidationError as error:  # str(error) would quote the values, and `env` may hold a licence key
        messages = (
            f"{'.'.join(map(str, (name, *detail['loc'])))}: {detail['msg']}" for detail in error.errors()
        )
        raise BrainsieveError(f"{file_name}: {'; '.join(messages)}") from None


def list_installed_tools(settings: Settings) -> list[str]:
    """Return the tools that this machine can run. It never raises; `brainsieve doctor` reports the others."""
    installed_names = []
    with suppress(BrainsieveError):
        for name in list_declared_tools(settings):
            with suppress(BrainsieveError):
                load_declaration(settings, name).resolve_command(settings)
                installed_names.append(name)
    return installed_names


def get_job_time_limit(settings: Settings, tool: str | None) -> float:
    """Return the seconds that a job may take: the limit of a stage, plus that of its `tool` if it has one."""
    if tool is None:
        return settings.time_limit_seconds
    try:
        tool_seconds = load_declaration(settings, tool).time_limit_seconds
    except BrainsieveError:
        tool_seconds = None
    return settings.time_limit_seconds + (tool_seconds or settings.time_limit_seconds)


def get_default_concurrency(settings: Settings, tool: str) -> int:
    """Return one process for each core, but no more than fit in this machine's memory at the tool's limit."""
    import psutil

    from brainsieve.imaging.threads import count_usable_cores

    limit_bytes = load_declaration(settings, tool).get_memory_limit_bytes(settings)
    return max(1, min(count_usable_cores(), psutil.virtual_memory().total // max(1, limit_bytes)))


def _read_tables(settings: Settings) -> dict[str, object]:
    path = get_config_path(settings)
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        if settings.tools_file:
            raise BrainsieveError("BRAINSIEVE_TOOLS_FILE names a file that does not exist") from None
        return {}
    except (OSError, ValueError) as error:
        raise BrainsieveError(f"cannot read {path.name}: {error}") from error


def _resolve_argument(argument: str, directory: Path) -> str:
    # `os.path` accepts any text, such as a script that is too long for a path.
    expanded = os.path.expanduser(argument) if argument.startswith("~/") else argument  # noqa: PTH111
    path = directory.absolute() / expanded
    return str(path) if re.search("[./]", argument) and os.path.isfile(path) else expanded  # noqa: PTH113
