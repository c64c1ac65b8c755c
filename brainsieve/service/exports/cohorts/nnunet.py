"""A cohort as a raw data set of nnU-Net 2: each study's channels and its label on one grid."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

import numpy as np

from brainsieve.follow_up.matching import register_snapshots
from brainsieve.imaging.score_maps import ScoreMap
from brainsieve.imaging.volume import Array, scale_to_uint8
from brainsieve.ingest import encode_mask, encode_volume
from brainsieve.ingest.records import group_by
from brainsieve.pipeline.snapshots import Snapshot
from brainsieve.schema.findings import PART_NAMES, SEQUENCE_DISPLAY_NAMES, SequenceName
from brainsieve.service.exports.cohorts.members import CohortImage, CohortStudy, StudyMetadata
from brainsieve.service.exports.flat import encode_rows_csv
from brainsieve.service.exports.omissions import Excluded

_CASE_COLUMNS = ("id", "patient", "patient_id", "study_date", "label", "final_label", "final_label_source")
_FOLD_COUNT = 5  # nnU-Net splits by case, at random, for any of its five folds that the file lacks


@dataclass(frozen=True)
class NnUnetLayout:
    """Labels are tumour sub-regions if `channels` includes `t1c`, and otherwise binary."""

    channels: list[SequenceName]

    @staticmethod
    def select_channels(studies: Iterable[StudyMetadata]) -> list[SequenceName]:
        """Return the most frequent set of sequences among volumetric studies; on a tie, the larger set."""
        sequence_sets = (
            tuple(name for name in metadata.sequences if name != "unknown")
            for metadata in studies
            if metadata.tumor_volume_ml is not None
        )
        counts = Counter(filter(None, sequence_sets))
        return list(max(counts, key=lambda names: (counts[names], len(names)), default=()))

    def encode_study(self, metadata: StudyMetadata, study: CohortStudy) -> Iterator[tuple[str, bytes]]:
        reference = study.images[0]
        images = {image.volume.series.sequence: image for image in reversed(study.images)}
        if missing_sequences := [
            SEQUENCE_DISPLAY_NAMES[name] for name in self.channels if name not in images
        ]:
            raise Excluded("; ".join([f"it has no {' or '.join(missing_sequences)}", *study.left_out]))
        labels = study.parts if "t1c" in self.channels else study.mask
        if labels is None and metadata.has_tumor:
            raise Excluded("its tumour has no outline" + " in parts" * (study.mask is not None))
        for channel_index, name in enumerate(self.channels):
            channel = replace(reference.volume, voxels=resample_image(images[name], reference))
            yield f"imagesTr/{_format_case_name(metadata)}_{channel_index:04}.nii.gz", encode_volume(channel)
        labels = np.zeros(reference.volume.voxels.shape, bool) if labels is None else labels
        yield f"labelsTr/{_format_case_name(metadata)}.nii.gz", encode_mask(reference.volume, labels)[1]

    def encode_tables(self, studies: Sequence[StudyMetadata]) -> Iterator[tuple[str, bytes]]:
        names = PART_NAMES if "t1c" in self.channels else {1: "tumor"}
        dataset_fields = {
            "channel_names": dict(enumerate(self.channels)),
            "labels": {"background": 0} | {name: label for label, name in names.items()},
            "numTraining": len(studies),
            "file_ending": ".nii.gz",
            "description": "Model-labelled by brainsieve, unless a reviewer corrected an outline.",
        }
        yield "dataset.json", json.dumps(dataset_fields, indent=2).encode()
        rows = [
            (_format_case_name(metadata), *(getattr(metadata, name) for name in _CASE_COLUMNS))
            for metadata in studies
        ]
        yield "cases.csv", encode_rows_csv(("case", *_CASE_COLUMNS), rows)
        if splits := split_by_patient(studies):
            yield "splits_final.json", json.dumps(splits, indent=2).encode()


def split_by_patient(studies: Sequence[StudyMetadata]) -> list[dict[str, list[str]]]:
    """Return nnU-Net's cross-validation folds, with all cases of a patient on one side of each.

    The folds have similar sizes, and similar shares of patients with a tumour. With fewer patients than
    folds, they repeat. With fewer than two patients, there are none.
    """
    patients = list(group_by(studies, lambda metadata: metadata.patient or -metadata.id).values())
    if len(patients) < 2:
        return []
    folds: list[list[StudyMetadata]] = [[] for _ in range(min(_FOLD_COUNT, len(patients)))]
    for visits in sorted(patients, key=lambda visits: (any(m.has_tumor for m in visits), len(visits)))[::-1]:
        min(folds, key=len).extend(visits)
    case_names = [set(map(_format_case_name, fold)) for fold in folds]
    all_names = set[str]().union(*case_names)
    return [
        {"train": sorted(all_names - names), "val": sorted(names)}
        for names in islice(cycle(case_names), _FOLD_COUNT)
    ]


def _format_case_name(metadata: StudyMetadata) -> str:
    return f"study_{metadata.id:06}"


def resample_image(image: CohortImage, reference: CohortImage) -> Array:
    """Resample to the grid of `reference`: by `image.to_reference` if known, otherwise by registration."""
    transform = image.to_reference
    if transform is None:
        transform = register_snapshots(_build_snapshot(reference), _build_snapshot(image))
    has_same_shape = image.volume.voxels.shape == reference.volume.voxels.shape
    if has_same_shape and np.allclose(transform @ image.affine, reference.affine, atol=1e-4):
        return image.volume.voxels
    to_source = np.linalg.solve(transform @ image.affine, reference.affine)
    return _interpolate_voxels(image.volume.voxels, to_source, reference.volume.voxels.shape)


def _interpolate_voxels(voxels: Array, to_source: Array, shape: tuple[int, ...]) -> Array:
    """Interpolate linearly on a grid of `shape`, whose indices `to_source` (4, 4) maps to those of `voxels`.

    The result is float32, with the minimum outside `voxels`. SimpleITK is twice as fast at this as SciPy.
    """
    import SimpleITK as sitk

    resampler = sitk.ResampleImageFilter()  # its axes are in reverse order
    resampler.SetTransform(
        sitk.AffineTransform(to_source[2::-1, 2::-1].ravel().tolist(), to_source[2::-1, 3].tolist())
    )
    resampler.SetSize(shape[::-1])
    resampler.SetDefaultPixelValue(float(voxels.min()))
    resampler.SetNumberOfThreads(1)
    return sitk.GetArrayFromImage(resampler.Execute(sitk.GetImageFromArray(voxels.astype(np.float32))))


def _build_snapshot(image: CohortImage) -> Snapshot:
    return Snapshot(
        {"head": ScoreMap(scale_to_uint8(image.volume.voxels), image.affine)}, {}, {}, {}, image.to_atlas
    )
