"""The versions of a model's two halves: the segmenter and the classifier.

A version is `REVISION-DIGEST`. The revision is that of the half's code in `brainsieve.version`; the
segmenter's also names the anatomy model. The digest covers the half's members and manifest entries.
"""

import hashlib
import io
import json
import zipfile
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import NamedTuple

from brainsieve import version
from brainsieve.models import SITE_CLASSIFIER_MEMBER, SITE_PATIENTS_MEMBER
from brainsieve.schema.findings import METHODS

_SHIPPED_MODEL_DIRECTORY = Path(__file__).parent
_MANIFEST = "manifest.json"
_DIGEST_LENGTH, _ANATOMY_DIGEST_LENGTH = 12, 6  # hex digits

# Patterns of member names and of `/`-separated manifest paths. Any other entry belongs to both halves.
_METADATA_ENTRIES = (
    *("/format", "/base", "/seed", "/steps", "/trained_on/*", "/cross_validation/*"),
    SITE_PATIENTS_MEMBER,
)
_SEGMENTER_ENTRIES = ("member-*.onnx", "fusion.onnx", "student.onnx", "triage.onnx", "/members")
_CLASSIFIER_ENTRIES = (
    *("/rules/*_in", "/rules/*/most_masses", "/calibration/novelty_limit"),
    *("/calibration/min_type_probability", "/calibration/least_share"),  # the latter is its name in format 2
    *(SITE_CLASSIFIER_MEMBER, "/site/*"),
)

# The checksums of the models of 0.1.0 and 0.2.0, whose results do not state whether their model was shipped.
RELEASED_MODEL_CHECKSUMS = (
    "5c17792280e88d0a0a95d6c628b832dfc18286985ff15236fbb2b40bca5a8630",
    "03cf563feadaf7160d9df26219c08df14ac1f31bc6ab413c8cbc4eb7ff1290ee",
    "facafdc7f3f2c85e1ac1983128a03b1ebc68c226324f5c86f781659dc0732926",
    "ba11a6fb82bda19f057e9a90174823905cc9a855154b0c142d683228fec8b69e",
)


class Versions(NamedTuple):
    """The versions of both halves, or their revisions or digests alone."""

    segmenter: str
    classifier: str


def compute_versions(model_content: bytes) -> Versions:
    """Return the versions of this release's results with the model file `model_content`."""
    return prepend_revisions(compute_digests(model_content))


def compute_digests(model: bytes | Path) -> Versions:
    """Return the digest of each half of a model file. It reads the zip's CRCs, and no weights."""
    with zipfile.ZipFile(io.BytesIO(model) if isinstance(model, bytes) else model) as archive:
        members = (member for member in archive.infolist() if member.filename != _MANIFEST)
        entries: dict[str, object] = {member.filename: (member.CRC, member.file_size) for member in members}
        entries.update(_flatten_manifest(json.loads(archive.read(_MANIFEST))))
    return Versions(
        _digest_entries(entries, _CLASSIFIER_ENTRIES), _digest_entries(entries, _SEGMENTER_ENTRIES)
    )


def prepend_revisions(digests: Versions) -> Versions:
    prefixes = get_revision_prefixes()
    return Versions(prefixes.segmenter + digests.segmenter, prefixes.classifier + digests.classifier)


def extract_digests(segmenter_version: str | None, classifier_version: str | None) -> Versions:
    """Return the digests of two versions. That of None is empty."""
    return Versions(*((half or "").rpartition("-")[2] for half in (segmenter_version, classifier_version)))


def get_revision_prefixes() -> Versions:
    """Return the prefixes with which the versions of this release's results start."""
    return Versions(
        f"{version.SEGMENTER_REVISION}.{_read_anatomy_digest()}-", f"{version.CLASSIFIER_REVISION}-"
    )


def has_current_revisions(segmenter_version: str | None, classifier_version: str | None) -> bool:
    """False for the results of 0.2.0 and earlier, whose versions are None."""
    versions = (segmenter_version or "", classifier_version or "")
    return all(map(str.startswith, versions, get_revision_prefixes(), strict=True))


def list_shipped_versions() -> list[Versions]:
    """Return the versions of this release's results with each of its own models."""
    return [prepend_revisions(_compute_shipped_digests(method)) for method in METHODS]


def is_outdated(
    segmenter_version: str | None, classifier_version: str | None, is_shipped_model: bool | None
) -> bool:
    """Whether either half's code, or the shipped model that made a result, has changed since."""
    if is_shipped_model:
        return (segmenter_version, classifier_version) not in list_shipped_versions()
    return not has_current_revisions(segmenter_version, classifier_version)


@cache
def _compute_shipped_digests(method: str) -> Versions:
    return compute_digests(_SHIPPED_MODEL_DIRECTORY / f"{method}.model")


@cache
def _read_anatomy_digest() -> str:
    return (_SHIPPED_MODEL_DIRECTORY / "anatomy.sha256").read_text()[:_ANATOMY_DIGEST_LENGTH]


def _flatten_manifest(node: object, path: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(node, Mapping):
        for key, child in node.items():
            yield from _flatten_manifest(child, f"{path}/{key}")
    else:
        yield path, node


def _digest_entries(entries: Mapping[str, object], excluded_patterns: tuple[str, ...]) -> str:
    included = {
        name: value
        for name, value in entries.items()
        if not any(fnmatchcase(name, pattern) for pattern in (*_METADATA_ENTRIES, *excluded_patterns))
    }
    return hashlib.sha256(json.dumps(included, sort_keys=True).encode()).hexdigest()[:_DIGEST_LENGTH]
