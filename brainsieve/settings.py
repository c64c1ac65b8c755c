"""The settings that every process shares. Each is read from the variable `BRAINSIEVE_<NAME>`."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import quote, unquote

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from brainsieve.errors import BrainsieveError

# Commas, or the system's path separator where it is not the colon of a URL's scheme.
_ROOT_SEPARATOR = re.compile(rf",|{os.pathsep}(?!//)")

MIN_MEMORY_LIMIT_MB = 300  # with less, a worker process may die of its imports before it can claim a job


class Settings(BaseSettings):
    """`database_url` and `artifact_url` default to paths in `home`. Without `broker_url`, jobs run locally.

    `time_limit_seconds` and `memory_limit_mb` bound one stage of one study; a memory limit of 0 disables it.
    A worker that sends no heartbeat for `lease_seconds` loses its jobs. `patience_seconds` is the timeout
    after which a study that waits for the artifact store or for its model fails. An upload is retained for
    `upload_retention_days` after its batch ends, and a cohort export for `export_retention_hours`.
    """

    model_config = SettingsConfigDict(env_prefix="BRAINSIEVE_", env_ignore_empty=True)

    home: Path = Path("~/.brainsieve")
    database_url: str = Field("", repr=False)
    broker_url: str | None = Field(None, repr=False)
    artifact_url: str = ""
    archive_roots: Annotated[list[str], NoDecode] = []
    max_attempts: PositiveInt = 3
    time_limit_seconds: PositiveFloat = 300
    memory_limit_mb: int = Field(8192, ge=0)
    lease_seconds: PositiveFloat = 15
    patience_seconds: PositiveFloat = 600
    max_upload_mb: PositiveFloat = 2000
    upload_retention_days: float = Field(7, ge=0, le=36500)
    export_retention_hours: float = Field(24, gt=0, le=876_000)
    pacs_file: Path | None = None
    tools_file: Path | None = None

    @field_validator("archive_roots", mode="before")
    @classmethod
    def _split_roots(cls, roots: Any) -> list[str]:
        if isinstance(roots, str) and roots.startswith("["):  # a JSON array allows a comma in a path
            roots = json.loads(roots)
        entries = _ROOT_SEPARATOR.split(roots) if isinstance(roots, str) else map(str, roots)
        stripped_entries = filter(None, map(str.strip, entries))
        return [
            root if "://" in root else str(Path(root).expanduser().absolute()) for root in stripped_entries
        ]

    @field_validator("memory_limit_mb")
    @classmethod
    def _require_startable_limit(cls, limit_mb: int) -> int:
        if 0 < limit_mb < MIN_MEMORY_LIMIT_MB:
            raise ValueError(f"it must be 0 or at least {MIN_MEMORY_LIMIT_MB}")
        return limit_mb

    @field_validator("broker_url")
    @classmethod
    def _require_redis(cls, url: str | None) -> str | None:
        if url is not None and not url.startswith(("redis://", "rediss://")):
            raise ValueError("it must start with redis:// or rediss://")
        return url

    @model_validator(mode="after")
    def _default_to_home(self) -> Self:
        self.home = self.home.expanduser().absolute()
        if not self.database_url:
            database_path = quote(str(_find_database_path(self.home)), errors="surrogateescape")
            self.database_url = f"sqlite:///{database_path}"
        self.artifact_url = self.artifact_url or str(self.home / "artifacts")
        return self

    def create_home(self) -> Path:
        """Create `home` with mode 0700 if it is missing, and return it."""
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self.home


def _find_database_path(home: Path) -> Path:
    """Return the SQLite file of `home`.

    Release 0.1.0 percent-decoded the path (%41 became A). That file is used if it is the only one that
    exists.
    """
    path = home / "brainsieve.sqlite"
    legacy_path = Path(unquote(str(path)))
    return legacy_path if not path.exists() and legacy_path.exists() else path


def load_settings() -> Settings:
    return load_from_environment(Settings)


def load_from_environment[AnySettings: BaseSettings](settings_class: type[AnySettings]) -> AnySettings:
    """Load `settings_class` from the environment. An error names the variable, never its secret value."""
    try:
        return settings_class()
    except ValidationError as error:
        messages = (
            "".join(f"BRAINSIEVE_{str(name).upper()}: " for name in detail["loc"][:1]) + detail["msg"]
            for detail in error.errors()
        )
        raise BrainsieveError("; ".join(messages)) from None
