"""What one stage hands to the next, besides the records of `brainsieve.schema.scores`."""

import io
import json
from dataclasses import dataclass, replace

import numpy as np

from brainsieve.errors import ReasonCode
from brainsieve.imaging.volume import Array, Mask
from brainsieve.methods import Evidence
from brainsieve.schema.findings import NO_TUMOR, Finding
from brainsieve.schema.quality import StudyQuality
from brainsieve.schema.records import Status
from brainsieve.schema.scores import Embedding, Measurements, Placement, SeriesScores


@dataclass(frozen=True)
class StudyOutcome:
    """A flagged or cleared study has a `finding`. Any other has a `reason` and its `reason_code`.

    `is_candidate`: the study is flagged for `StudyScores.candidate`, and not for the fused segmentation.
    """

    status: Status
    quality: StudyQuality
    finding: Finding | None = None
    reason: str | None = None
    reason_code: ReasonCode | None = None
    is_candidate: bool = False

    @property
    def is_flagged(self) -> bool:
        return self.finding is not None and self.finding.label != NO_TUMOR


@dataclass(frozen=True, eq=False)
class MeasuredSegmentation:
    """`key_image` (uint8) and `key_mask` (bool) are the upright key slice, with shape (rows, columns).

    `evidence` is the method's, for each series that supports the main lesion. The other fields are those of
    `ExtractedFeatures`.
    """

    key_image: Array
    key_mask: Mask
    evidence: list[Evidence]
    measurements: Measurements
    placement: Placement
    embeddings: dict[str, Embedding]
    lesion_embeddings: list[Embedding | None]


@dataclass(frozen=True, eq=False)
class SegmentedStudy:
    """The fields of `StudyScores`, before their features are extracted. It passes between Celery tasks."""

    series: list[SeriesScores]
    fused: MeasuredSegmentation
    candidate: MeasuredSegmentation | None

    def to_bytes(self) -> bytes:
        plain: dict[str, object] = {"series": self.series}
        arrays = {}
        for name, segmentation in (("fused", self.fused), ("candidate", self.candidate)):
            if segmentation is not None:
                plain[name] = vars(segmentation) | {"key_image": None, "key_mask": None}
                arrays[f"{name}_image"] = segmentation.key_image
                arrays[f"{name}_bits"] = np.packbits(segmentation.key_mask, axis=1)
        np.savez(buffer := io.BytesIO(), allow_pickle=False, plain=json.dumps(plain, default=vars), **arrays)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> SegmentedStudy:
        arrays = np.load(io.BytesIO(content))
        plain = json.loads(arrays["plain"].item())

        def parse_segmentation(name: str) -> MeasuredSegmentation:
            image = arrays[f"{name}_image"]
            return replace(
                MeasuredSegmentation(**plain[name]),
                key_image=image,
                key_mask=np.unpackbits(arrays[f"{name}_bits"], axis=1, count=image.shape[1]).view(bool),
                measurements=Measurements.from_json(plain[name]["measurements"]),
                placement=Placement.from_json(plain[name]["placement"]),
            )

        return cls(
            [SeriesScores(**series) for series in plain["series"]],
            parse_segmentation("fused"),
            parse_segmentation("candidate") if "candidate" in plain else None,
        )
