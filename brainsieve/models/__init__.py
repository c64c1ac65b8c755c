"""Model files: a zip of `manifest.json` and plain members (NumPy arrays, ONNX graphs), never a pickle.

This module loads no imaging library, so that the API can name a model cheaply.
"""

import hashlib
import io
import json
import math
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

from brainsieve.errors import BrainsieveError
from brainsieve.schema.findings import DEFAULT_METHOD, METHODS

DEFAULT_FORMAT_VERSION = 1
SITE_FORMAT_VERSION = 3  # a model with a site classifier, which 0.2.0 would ignore
NETWORK_FORMAT_VERSION = 4  # a network with a student; 0.1.0 wrote format 1, and 0.2.0 format 2
MAX_FORMAT_VERSION = NETWORK_FORMAT_VERSION
SITE_CLASSIFIER_MEMBER, SITE_PATIENTS_MEMBER = "site-classifier.npz", "site-patients.bin"
SHIPPED_MODEL_DIRECTORY = Path(__file__).parent


@dataclass(frozen=True)
class SiteManifest:
    """The entry `site` of the manifest of a model that `adapt` wrote.

    The site's log odds of a tumour are `slope` times the base model's, plus `intercept`. `types` were learnt
    from the site's cases. `threshold` is the model's default.
    """

    base_format: int
    types: list[str]
    slope: float = 1
    intercept: float = 0
    threshold: float = 0.5

    def get_min_log_odds(self, threshold: float) -> float:
        """Return the base model's log odds at which the site's probability of a tumour is `threshold`."""
        return (math.log(threshold / (1 - threshold)) - self.intercept) / self.slope


@dataclass(frozen=True, eq=False)
class Model:
    """A model file in memory. `checksum` is the SHA-256 of `content`.

    `manifest` is the parsed JSON, from which each method reads its own record. A study is flagged from a
    tumour probability of `threshold`.
    """

    content: bytes
    checksum: str
    manifest: dict[str, Any]
    threshold: float = 0.5

    @classmethod
    def from_bytes(cls, content: bytes) -> Model:
        try:
            manifest = json.loads(zipfile.ZipFile(io.BytesIO(content)).read("manifest.json"))
            version = manifest["format"]
            threshold = manifest["site"]["threshold"] if "site" in manifest else cls.threshold
        except (zipfile.BadZipFile, KeyError, TypeError, ValueError) as error:
            raise BrainsieveError(f"not a brainsieve model file: {error}") from error
        if version not in range(DEFAULT_FORMAT_VERSION, MAX_FORMAT_VERSION + 1):
            raise BrainsieveError(
                f"model format {version!r} needs a newer brainsieve; this reads up to {MAX_FORMAT_VERSION}"
            )
        return cls(content, hashlib.sha256(content).hexdigest(), manifest, threshold)

    @classmethod
    def build(cls, manifest: Mapping[str, Any], members: Mapping[str, bytes]) -> Model:
        """Pack a model. The same manifest and members give the same checksum."""
        text = json.dumps({"format": DEFAULT_FORMAT_VERSION, **manifest}, indent=1, sort_keys=True)
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, data in {"manifest.json": text.encode(), **members}.items():
                archive.writestr(zipfile.ZipInfo(name), data)
        return cls.from_bytes(buffer.getvalue())

    @property
    def method(self) -> str:
        return str(self.manifest["method"])

    @property
    def classes(self) -> list[str]:
        return list(dict.fromkeys([*self.manifest["classes"], *(self.site.types if self.site else ())]))

    @cached_property
    def site(self) -> SiteManifest | None:
        return SiteManifest(**self.manifest["site"]) if self.is_site_model else None

    @property
    def is_site_model(self) -> bool:
        return "site" in self.manifest

    @property
    def brain_only(self) -> bool:
        """Whether input must look like brain MRI to be analysed."""
        return bool(self.manifest.get("screen"))

    @property
    def checksums(self) -> dict[str, str]:
        """The checksum of every model that an analysis with this one uses, by name."""
        return {self.method: self.checksum, "anatomy": load_shipped_model("anatomy").checksum}

    def with_threshold(self, threshold: float | None) -> Model:
        if threshold is None or threshold == self.threshold:
            return self
        if not 0 < threshold < 1:
            raise BrainsieveError(f"the threshold must lie between 0 and 1, and {threshold} does not")
        return _copy_with_threshold(self, threshold)

    @cached_property
    def members(self) -> list[str]:
        return [
            name for name in zipfile.ZipFile(io.BytesIO(self.content)).namelist() if name != "manifest.json"
        ]

    def has_member(self, member: str) -> bool:
        return member in self.members

    def with_manifest(self, **changes: Any) -> Model:
        return Model.build(self.manifest | changes, {name: self.read(name) for name in self.members})

    def with_site_classifier(self, site: SiteManifest, members: Mapping[str, bytes]) -> Model:
        """Return this model, which has no site classifier, with that of `site` and `members`."""
        manifest = self.manifest | {"format": max(SITE_FORMAT_VERSION, site.base_format), "site": vars(site)}
        return Model.build(manifest, {name: self.read(name) for name in self.members} | dict(members))

    def without_site_classifier(self) -> Model:
        """Return the base model, with the default threshold."""
        if self.site is None:
            return self.with_threshold(Model.threshold)
        manifest = {key: value for key, value in self.manifest.items() if key != "site"}
        names = [name for name in self.members if name not in (SITE_CLASSIFIER_MEMBER, SITE_PATIENTS_MEMBER)]
        return Model.build(
            manifest | {"format": self.site.base_format}, {name: self.read(name) for name in names}
        )

    def read(self, member: str) -> bytes:
        return zipfile.ZipFile(io.BytesIO(self.content)).read(member)


@lru_cache(maxsize=4)
def _copy_with_threshold(model: Model, threshold: float) -> Model:
    """Return one object per (`model`, `threshold`), because loaded methods are cached by model identity."""
    return replace(model, threshold=threshold)


@cache
def load_shipped_model(name: str) -> Model:
    """Load a model from the package, and verify it against its `.sha256` file."""
    path = SHIPPED_MODEL_DIRECTORY / f"{name}.model"
    model = Model.from_bytes(path.read_bytes())
    if model.checksum != path.with_suffix(".sha256").read_text().split()[0]:
        raise BrainsieveError(f"the shipped model {path.name} is damaged; install brainsieve again")
    return model


def load_model(method: str | None = None, file: str | Path | None = None) -> Model:
    """Load the model in `file`, or else the one shipped for `method`, which defaults to `network`."""
    if method is not None and method not in METHODS:
        raise BrainsieveError(f"unknown method {method!r}; choose from {', '.join(METHODS)}")
    if file is None:
        return load_shipped_model(method or DEFAULT_METHOD)
    try:
        model = Model.from_bytes(Path(file).read_bytes())
    except OSError as error:
        raise BrainsieveError(f"cannot read the model {file}: {error.strerror}") from error
    if model.manifest.get("method") not in ([method] if method else METHODS):
        raise BrainsieveError(f"{file} is not a model for {method or 'any known method'}")
    return model
