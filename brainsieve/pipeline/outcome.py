"""Step 7, `decide_outcome`: flagged, cleared, skipped or failed."""

from dataclasses import replace

from brainsieve.pipeline.records import StudyOutcome
from brainsieve.schema.findings import NO_TUMOR, Finding
from brainsieve.schema.records import Status
from brainsieve.schema.scores import Clearance

_SIZE_FIELDS = (
    "tumor_area_mm2",
    "tumor_volume_ml",
    "core_volume_ml",
    "enhancing_volume_ml",
    "edema_volume_ml",
)


def decide_outcome(finding: Finding | None, clearance: Clearance) -> StudyOutcome:
    """A predicted tumour flags the study. Otherwise it is cleared, unless it has a clearance blocker.

    `finding` is the classifier's, or None if no series could be analysed. A cleared finding has no
    lesions, and its known sizes are 0: its mask is to be discarded.
    """
    blocker, quality = clearance.blocker, clearance.quality
    if finding is not None and finding.label != NO_TUMOR:
        notes = finding.notes
        if blocker is not None and not any(blocker.reason.partition("; ")[0] in note for note in notes):
            notes = [*notes, blocker.reason]
        return StudyOutcome(Status.DONE, quality, replace(finding, caution=None, notes=notes))
    if blocker is not None:
        return StudyOutcome(blocker.status, quality, reason=blocker.reason, reason_code=blocker.code)
    assert finding is not None, "a study without an analysed series has a blocker"
    sizes = {name: 0.0 for name in _SIZE_FIELDS if getattr(finding, name) is not None}
    notes = [*finding.notes, *filter(None, [finding.caution])]
    cleared = replace(finding, lesions=[], tumor_area_px=0, notes=notes, **sizes)  # type: ignore[arg-type]
    return StudyOutcome(Status.DONE, quality, cleared)
