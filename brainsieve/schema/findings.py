"""The plain records that analysis returns. Importing them loads no imaging library."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Never, get_args

from brainsieve.errors import BrainsieveError
from brainsieve.schema.change_reasons import ChangeReason
from brainsieve.version import __version__

METHODS = ("network", "dwt-pnn", "entropy-hu")
DEFAULT_METHOD = METHODS[0]
NO_TUMOR = "no_tumor"
UNSURE_TYPE = "tumor"
# What people write for `NO_TUMOR`, without case, spaces or punctuation.
HEALTHY_WORDS = (
    "notumor",
    "notumour",
    "nontumor",
    "nontumour",
    "normal",
    "healthy",
    "negative",
    "none",
    "no",
)

NONENHANCING_CORE, EDEMA, ENHANCING = 1, 2, 3  # the labels of a mask in parts
PART_NAMES = {NONENHANCING_CORE: "nonenhancing_core", EDEMA: "edema", ENHANCING: "enhancing"}
SNAPSHOT_FILE = "follow-up.npz.gz"  # of a flagged study
PREVIEW_FILES = ("preview.json", "slices.jpg", "thumbnail.jpg")  # that are stored with each result

SequenceName = Literal["t1", "t1c", "t2", "flair", "unknown"]
SEQUENCE_DISPLAY_NAMES = {
    "flair": "FLAIR",
    "t1c": "T1 after contrast",
    "t2": "T2",
    "t1": "T1",
    "unknown": "a sequence",
}
Side = Literal["left", "right", "midline"]
Region = Literal[
    "frontal",
    "parietal",
    "temporal",
    "occipital",
    "insula",
    "deep",
    "ventricle",
    "sella",
    "cerebellopontine_angle",
    "cerebellum",
    "brainstem",
]
Trend = Literal["growing", "shrinking", "stable", "not_comparable"]
REGIONS: tuple[Region, ...] = get_args(Region)


def parse_label_name(text: str) -> str:
    """Return a tumour type in snake case: `Vestibular schwannoma` becomes `vestibular_schwannoma`."""
    name = re.sub(r"[\s-]+", "_", text.strip().lower())
    if not re.fullmatch(r"[a-z][a-z0-9_]{1,39}", name):
        raise BrainsieveError("a label starts with a letter, and has 2 to 40 plain letters, digits or spaces")
    if name.replace("_", "") in (*HEALTHY_WORDS, "tumor", "tumour"):
        raise BrainsieveError("a label names a type of tumour; no_tumor and tumor exist already")
    return name


def compute_uncertainty(probabilities: Mapping[str, float]) -> float:
    """Return 1 minus the highest probability of a definite class. A verdict teaches most where it is high."""
    return 1 - max((value for label, value in probabilities.items() if label != UNSURE_TYPE), default=0)


@dataclass(frozen=True)
class Series:
    """Where a volume came from, and `why` it is taken for its sequence. `uid` is None outside DICOM.

    `checksum` is of the pixels, and tells apart the volumes that share a UID or have none.
    """

    sequence: SequenceName = "unknown"
    uid: str | None = None
    description: str = ""
    why: str = ""
    checksum: str | None = None
    slices: int | None = None


@dataclass(frozen=True)
class Lesion:
    """One connected lesion. What the images do not show is None, such as millimetres in a picture.

    `series` indexes the series that it was measured on. `centre_voxel` is (slice, row, column) in the upright
    volume, which is not the order of the mask file's axes.
    """

    voxels: int
    volume_ml: float | None
    longest_diameter_px: float
    longest_diameter_mm: float | None
    side: Side | None
    centre_ras_mm: list[float] | None
    centre_voxel: list[float]
    region: Region | None = None
    perpendicular_diameter_mm: float | None = None
    series: int = 0


@dataclass(frozen=True)
class OtherFinding:
    """Lesions of one `kind` that were judged no tumour. `side` and `region` are the largest one's."""

    kind: str
    count: int
    volume_ml: float | None
    side: Side | None
    region: Region | None


@dataclass(frozen=True, kw_only=True)
class Change:
    """A study against the patient's prior one, and each part against its own baseline and nadir.

    `volume_percent` is the change from `prior_volume_ml` to `volume_ml`, and `enhancing_percent` likewise.
    Percentages are of the earlier size, and None where that is 0 or unknown. `diameters_percent` is of the
    sum of the lesions' products of perpendicular diameters. `sequences` are those that were compared.
    `reason` is set only if `trend` is `not_comparable`.
    """

    prior_id: int
    days: int | None
    trend: Trend
    reason: ChangeReason | None = None
    prior_volume_ml: float | None = None
    volume_ml: float | None = None
    volume_percent: float | None = None
    prior_enhancing_ml: float | None = None
    enhancing_ml: float | None = None
    enhancing_percent: float | None = None
    diameters_percent: float | None = None
    new_lesions: int | None = None
    vanished_lesions: int | None = None
    nadir_id: int | None = None
    nadir_volume_percent: float | None = None
    enhancing_nadir_id: int | None = None
    nadir_enhancing_percent: float | None = None
    nadir_diameters_percent: float | None = None
    baseline_id: int | None = None
    baseline_volume_percent: float | None = None
    enhancing_baseline_id: int | None = None
    baseline_enhancing_percent: float | None = None
    sequences: list[SequenceName] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class ScanFacts:
    """Of the patient at the time, and of the scanner. The age is in whole years; 90 stands for any above."""

    patient_age: int | None = None
    patient_sex: Literal["F", "M", "O"] | None = None
    manufacturer: str | None = None
    scanner_model: str | None = None
    field_strength_t: float | None = None


@dataclass(frozen=True)
class Prediction:
    """A classifier's answer. `probabilities` has one entry for each class and sums to 1."""

    label: str
    tumor_probability: float
    probabilities: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """What made a result. `models` has the SHA-256 of every model that was used, by name.

    `pipeline_version` is the release. The other two versions are those of `brainsieve.models.versions`, and
    are None in the results of 0.2.0 and earlier.
    """

    method: str
    model_checksum: str
    threshold: float = 0.5
    pipeline_version: str = __version__
    segmenter_version: str | None = None
    classifier_version: str | None = None
    models: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ResultFields[Absent]:
    """The fields of a result. The table, the API's schema, the exports and the client follow from these.

    `Absent` is None for a study, which may have no result, and `Never` for a finding. Areas are those of the
    key slice: the slice of the upright volume with the most tumour. The first of `series` is the one whose
    grid the mask is on. `notes` says what was dropped or repaired, and `caution` why an all-clear rules out
    little. `unreadable_series_count` counts the series that were left out as damaged or missing.
    """

    label: str | Absent
    tumor_probability: float | Absent
    probabilities: dict[str, float] | Absent
    tumor_area_px: int | Absent
    image_area_px: int | Absent
    tumor_area_mm2: float | None
    tumor_volume_ml: float | None
    psnr: float | None
    mse: float | Absent
    key_slice: int | Absent
    lesions: list[Lesion] | Absent
    series: list[Series] | Absent
    sequences: list[SequenceName] | Absent = field(default_factory=list)
    notes: list[str] | Absent = field(default_factory=list)
    caution: str | None = None
    unreadable_series_count: int | None = None
    core_volume_ml: float | None = None
    enhancing_volume_ml: float | None = None
    edema_volume_ml: float | None = None
    other_findings: list[OtherFinding] | Absent = field(default_factory=list)
    features: dict[str, float] | Absent


@dataclass(frozen=True, kw_only=True)
class Finding(Provenance, ResultFields[Never]):
    """All that is known of one analysed study. `dataclasses.asdict` makes it JSON."""
