"""Runs labelled cases through the same stages as a scan."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from brainsieve.errors import Skipped, Unreadable
from brainsieve.imaging.volume import Array, Mask, Volume
from brainsieve.models import Model, load_model
from brainsieve.pipeline import stages
from brainsieve.schema.findings import ENHANCING, NO_TUMOR, NONENHANCING_CORE
from brainsieve.training.cases import Case, Scan, open_scans
from brainsieve.training.parallel import map_cases

SKIPPED = "(skipped)"


@dataclass(frozen=True)
class Outcome:
    """A model's result for one case, or for one sequence of a study.

    `whole`: the input was all of the case's sequences.
    `label`: `SKIPPED` if there is no prediction, and then `reason` is set.
    `dice`: None unless the case has a ground-truth tumour mask.
    `core_dice`, `enhancing_dice`: None unless it has subregion labels and a post-contrast series.
    """

    source: str
    kind: str
    patient: str
    image: str
    sequences: tuple[str, ...]
    whole: bool
    truth: str
    label: str
    reason: str | None
    tumor_probability: float | None
    tumor_volume_ml: float | None
    dice: float | None
    core_dice: float | None = None
    enhancing_dice: float | None = None
    other_findings: tuple[str, ...] = ()

    @property
    def has_tumor(self) -> bool:
        return self.truth != NO_TUMOR

    @property
    def flagged(self) -> bool:
        return self.label not in (NO_TUMOR, SKIPPED)


def evaluate(cases: Sequence[Case], model: Model) -> list[Outcome]:
    """Return an outcome for each case, and one for each sequence of a study that has several."""
    with share_model(model) as file:
        return [
            outcome
            for outcomes in map_cases(cases, partial(_evaluate_case, file), "Evaluating")
            for outcome in outcomes
        ]


def compute_dice(predicted: Mask, truth: Mask) -> float:
    return 2 * np.count_nonzero(predicted & truth) / (np.count_nonzero(predicted) + np.count_nonzero(truth))


@contextmanager
def share_model(model: Model) -> Iterator[Path]:
    """Yield a temporary file for `load_cached_model`, so that each process reads the model only once."""
    with tempfile.TemporaryDirectory() as directory:
        (file := Path(directory, "model")).write_bytes(model.content)
        yield file


@lru_cache(maxsize=1)
def load_cached_model(file: Path) -> Model:
    return load_model(file=file)


def _evaluate_case(model_file: Path, case: Case) -> list[Outcome]:
    scan_subsets = [case.scans, *([(scan,) for scan in case.scans] if len(case.scans) > 1 else [])]
    return [_evaluate_scans(case, scans, load_cached_model(model_file)) for scans in scan_subsets]


def _evaluate_scans(case: Case, scans: Sequence[Scan], model: Model) -> Outcome:
    scan, finding, reason, outlined = scans[0], None, None, None
    try:
        with open_scans(scans) as (study, scan_by_checksum):
            finding, outlined = stages.analyse_study(study, model)
        scan = scan_by_checksum[finding.series[0].checksum]
    except (Skipped, Unreadable) as error:
        reason = str(error)
    truth = true_parts = mask = parts = None
    if case.has_tumor and scan.outlined:
        volume = scan.volume()
        truth = scan.truth(volume)
        true_parts = scan.parts(volume) if any(other.sequence == "t1c" for other in scans) else None
        mask = np.zeros(volume.voxels.shape, bool)
        if outlined and finding and finding.label != NO_TUMOR:
            mask = _resample_labels(outlined, outlined.mask, volume)
            parts = (
                None if outlined.parts is None else _resample_labels(outlined, outlined.parts, volume) * mask
            )

    def compute_part_dice(*labels: int) -> float | None:
        if true_parts is None or not (true_part := np.isin(true_parts, labels)).any():
            return None
        return 0.0 if parts is None else compute_dice(np.isin(parts, labels), true_part)

    return Outcome(
        source=case.source,
        kind=case.kind,
        patient=case.patient,
        image=str(scans[0].images[0]),
        sequences=tuple(input_scan.sequence for input_scan in scans),
        whole=len(scans) == len(case.scans),
        truth=case.label,
        label=finding.label if finding else SKIPPED,
        reason=reason,
        tumor_probability=finding.tumor_probability if finding else None,
        tumor_volume_ml=finding.tumor_volume_ml if finding else None,
        dice=compute_dice(mask, truth) if mask is not None and truth is not None and truth.any() else None,
        core_dice=compute_part_dice(NONENHANCING_CORE, ENHANCING),
        enhancing_dice=compute_part_dice(ENHANCING),
        other_findings=tuple(other.kind for other in finding.other_findings) if finding else (),
    )


def _resample_labels(masks: stages.StudyMasks, labels: Array, volume: Volume) -> Array:
    """Return `labels`, shaped like `masks.mask`, on the grid of `volume`, which may be another series."""
    from scipy.ndimage import affine_transform

    labels, source_affine = masks.restore_source_grid(labels), masks.reference_series.source.affine
    if source_affine is None or volume.affine is None:
        return labels
    to_source = np.linalg.solve(source_affine, volume.affine)
    if labels.shape == volume.voxels.shape and np.allclose(to_source, np.eye(4), atol=1e-3):
        return labels
    return affine_transform(
        labels, to_source, output_shape=volume.voxels.shape, order=0, mode="grid-constant"
    )
