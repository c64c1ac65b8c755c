"""Turns labelled cases into cropped training slices, and adds synthetic heads and inserted lesions."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, product
from pathlib import Path
from typing import get_args

import cv2
import numpy as np
from joblib import Parallel, delayed

from brainsieve.anatomy.locating import locate_brain
from brainsieve.anatomy.network import SEQUENCES
from brainsieve.demo import heads
from brainsieve.errors import BrainsieveError
from brainsieve.imaging.cropping import TISSUE_GREY_LEVEL, HeadCrop
from brainsieve.imaging.volume import Array, Volume
from brainsieve.schema.findings import ENHANCING, NO_TUMOR, NONENHANCING_CORE, UNSURE_TYPE
from brainsieve.training.cases import Case, Scan, collect_stacked_images
from brainsieve.training.insertion import DONOR_TYPES, Donor, Host, Kind
from brainsieve.training.network import slice_anatomy
from brainsieve.training.network.samples import BLANK, DONOR_ONLY, INSERTED, SIZE, SYNTHETIC, Sample, Tissue

FIRST_SYNTHETIC_SEED = 100_000  # far from the seeds of the demo and the tests
_SYNTHETIC_KINDS = list(product(heads.SEQUENCES, (None, *get_args(heads.Tumor))))
_INSERTIONS_PER_KIND = 4  # for each T1 series
_INSERTED_DIAMETERS_MM = (6, 26)
_MIN_ADENOMA_DIAMETER_MM = 10  # a healthy gland enhances too
_SKULL_BASE_Z_MM = -55  # below it, `estimate_brain_depth` mistakes muscle for brain
_MAX_REFORMAT_SPACING_MM = 3.6  # stacks with thinner slices are also cut in the other two planes
_DONOR_PIXEL_MM = 0.8  # that of a cropped adult head


def build_bank(cases: Sequence[Case], synthetic_head_count: int = 0) -> list[Sample]:
    """The slices of all cases outside the `test` split, of synthetic heads and of inserted lesions."""
    cases = [case for case in cases if case.split != "test"]
    stacked = collect_stacked_images(cases)
    # A slice that is cropped alone gets another zoom and grey level than in its stack, so a few are kept.
    selected = [
        case
        for index, case in enumerate(cases)
        if case.kind == "study" or case.scans[0].images[0] not in stacked or index % 7 == 0
    ]
    jobs = chain(
        (delayed(_sample_case)(case, case.scans[0].images[0] in stacked) for case in selected),
        (delayed(_sample_synthetic_head)(index) for index in range(synthetic_head_count)),
    )
    samples = list(chain.from_iterable(Parallel(n_jobs=-1)(jobs)))
    insertion_jobs = (delayed(_sample_insertions)(*plan) for plan in _plan_insertions(cases, samples))
    return samples + list(chain.from_iterable(Parallel(n_jobs=-1)(insertion_jobs)))


def read_donors(directory: Path) -> list[Sample]:
    """Lesions of rare types, from subdirectories that each hold `mask.nii.gz` and `SEQUENCE.nii.gz`."""
    samples: list[Sample] = []
    for sequence in SEQUENCES:
        for path in sorted(directory.glob(f"*/{sequence}.nii.gz")):
            scan = Scan(sequence, (path,), (path.with_name("mask.nii.gz"),), outlined=True)
            volume = scan.volume()
            truth = replace(volume, voxels=np.asarray(scan.truth(volume))).upright().voxels
            crop = HeadCrop.from_volume(volume.upright())
            crop = replace(crop, side=SIZE * _DONOR_PIXEL_MM / np.asarray(crop.volume.spacing)[1:])
            areas = truth.sum(axis=(1, 2))
            template = Sample(UNSURE_TYPE, DONOR_ONLY, path.parent.name, sequence, is_donor=True)
            indices = np.flatnonzero(areas > areas.max() / 2)
            samples += _crop_slices(crop, truth.astype(np.uint8), indices, template)
    if not samples:
        raise BrainsieveError(
            f"{directory} has no subdirectory with a lesion in mask.nii.gz and, say, t2.nii.gz"
        )
    return samples


def _sample_case(case: Case, is_stacked: bool) -> list[Sample]:
    samples: list[Sample] = []
    for scan in case.scans:
        volume = scan.volume()
        truth, labelled_tissues = _read_labels(case, scan, volume)
        template = Sample(
            case.label,
            case.source,
            case.patient,
            scan.sequence,
            is_validation=case.split == "validation",
            labelled_tissues=labelled_tissues,
        )
        if len(volume.voxels) > 1 or volume.affine is not None:
            samples += _sample_volume(volume, truth, template)
        elif not is_stacked:
            samples += _sample_picture(volume, truth, template)
        elif scan.sequence == "flair" or not case.has_tumor:
            samples += _crop_slices(HeadCrop.from_volume(volume), truth, [0], template)
    return samples


def _read_labels(case: Case, scan: Scan, volume: Volume) -> tuple[Array | None, int]:
    """The `Tissue` bits of each voxel, or None for a tumour without a mask; and which bits are valid."""
    if (tumor := scan.truth(volume)) is None:
        return None, 0
    labels, labelled_tissues = tumor.astype(np.uint8), Tissue.INFARCT if case.has_tumor else Tissue(0)
    if (parts := scan.parts(volume)) is not None:
        labels[np.isin(parts, (NONENHANCING_CORE, ENHANCING))] |= Tissue.CORE.value
        labels[parts == ENHANCING] |= Tissue.ENHANCING.value
        labelled_tissues |= Tissue.CORE | (Tissue.ENHANCING if scan.sequence == "t1c" else 0)
    if (infarct := scan.infarct(volume)) is not None:
        labels[infarct] |= Tissue.INFARCT.value
        labelled_tissues |= Tissue.INFARCT
    return labels, labelled_tissues


def _sample_synthetic_head(index: int) -> list[Sample]:
    sequence, tumor = _SYNTHETIC_KINDS[index % len(_SYNTHETIC_KINDS)]
    size = (96, 128, 160, 224, 256)[index % 5]
    volume, truth = heads.make_head(
        FIRST_SYNTHETIC_SEED + index, sequence=sequence, tumor=tumor, shape=(24, size, size)
    )
    template = Sample(tumor or NO_TUMOR, SYNTHETIC, str(index), sequence)
    samples = _sample_volume(volume, truth.astype(np.uint8), template)
    return [replace(sample, is_donor=False) for sample in samples if sample.label == template.label]


def _plan_insertions(
    cases: Sequence[Case], samples: Sequence[Sample]
) -> Iterator[tuple[Scan, dict[Kind, list[Donor]], Sample, np.random.Generator]]:
    """Arguments of `_sample_insertions` for each T1 series. Host and donors are from the same split."""
    pools: dict[tuple[bool, str], list[Donor]] = defaultdict(list)
    for sample in samples:
        if sample.is_donor and sample.sequence == "t1c":
            donor = Donor(sample.image, sample.donor_mask)
            pools[sample.is_validation, sample.label] += [donor] if donor.enhances else []
    for index, case in enumerate(cases):
        is_validation = case.split == "validation"
        for scan_index, scan in enumerate(case.scans):
            if case.kind == "study" and scan.outlined and scan.sequence in ("t1", "t1c"):
                rng = np.random.default_rng([index, scan_index])
                count = _INSERTIONS_PER_KIND * (1 if case.has_tumor else 2)
                donors = {
                    kind: [pool[choice] for choice in rng.integers(len(pool), size=count)]
                    for kind, types in DONOR_TYPES.items()
                    if (pool := [donor for name in types for donor in pools[is_validation, name]])
                }
                yield (
                    scan,
                    donors,
                    Sample(case.label, INSERTED, case.patient, scan.sequence, is_validation),
                    rng,
                )


def _sample_insertions(
    scan: Scan, donors: Mapping[Kind, list[Donor]], template: Sample, rng: np.random.Generator
) -> list[Sample]:
    """One slice in each plane through each inserted lesion, avoiding the host's own tumour.

    A tumour-free head without contrast also gets enhancing venous sinuses, with and without a lesion.
    """
    volume = scan.volume()
    host_tumor = replace(volume, voxels=np.asarray(scan.truth(volume))).upright().voxels
    host = Host.from_volume(volume) if donors else None
    if host is None or host.crop.volume.voxels.shape != host_tumor.shape:
        return []
    samples: list[Sample] = []
    hosts = [host]
    if scan.sequence == "t1" and not template.has_tumor and host.has_scalp:
        hosts.append(enhanced := host.enhance_venous_sinuses(rng))
        samples += list(_sample_volume(enhanced.crop.volume, host_tumor.astype(np.uint8), template))[::2]
    for kind in (kind for kind in host.kinds if kind in donors):
        min_diameter_mm = _MIN_ADENOMA_DIAMETER_MM if kind == "pituitary" else _INSERTED_DIAMETERS_MM[0]
        labelled = replace(template, label=kind if DONOR_TYPES[kind] == (kind,) else UNSURE_TYPE)
        for index, donor in enumerate(donors[kind]):
            diameter_mm = np.exp(rng.uniform(*np.log([min_diameter_mm, _INSERTED_DIAMETERS_MM[1]])))
            changed, shares = hosts[index % len(hosts)].insert(donor, kind, diameter_mm, rng)
            for view, labels, _ in _reformat(changed, np.where(host_tumor, 2, shares > 0.4).astype(np.uint8)):
                areas = (labels == 1).sum(axis=(1, 2))
                usable = np.flatnonzero((areas >= max(8, areas.max() / 2)) & ~(labels == 2).any(axis=(1, 2)))
                if usable.size:
                    samples += _crop_slices(
                        HeadCrop.from_volume(view), labels, rng.choice(usable, 1), labelled
                    )
    return samples


def _sample_picture(volume: Volume, truth: Array | None, template: Sample) -> Iterator[Sample]:
    crop = HeadCrop.from_volume(volume)
    if template.sequence == "unknown":  # a pasted lesion must match its host's sequence
        template = replace(template, sequence=SEQUENCES[locate_brain(crop)[0].sequences.argmax()])
    (sample,) = _crop_slices(crop, truth, [0], template)
    if sample.mask is None or not sample.has_tumor:
        yield sample
        return
    yield replace(sample, is_donor=_is_conspicuous(sample))
    # A set of tumour pictures has no healthy slice, so its scanner would predict the label.
    image = slice_anatomy.mirror_healthy_half(sample.image, sample.mask)
    if image is None and sample.label != "glioma":  # a glioma extends beyond its mask
        image = slice_anatomy.shrink_tumor(sample.image, sample.mask)
    if image is not None:
        yield _add_anatomy(replace(sample, image=image, mask=BLANK, label=NO_TUMOR, tissues=BLANK))


def _sample_volume(volume: Volume, truth: Array | None, template: Sample) -> Iterator[Sample]:
    if truth is None:
        return  # it is unknown which slices show the tumour
    for view, labels, step in _reformat(volume, truth):
        crop = HeadCrop.from_volume(view)
        areas = np.count_nonzero(labels & Tissue.TUMOR.value, axis=(1, 2))
        near_tumor = cv2.dilate((areas > 0).astype(np.uint8), np.ones((3, 1), np.uint8)).ravel() > 0
        indices = crop.find_tissue_slices()[::step]
        if template.sequence not in ("flair", "t2"):
            # Masks are drawn on FLAIR. On T1 the tumour's first and last slices often look normal.
            indices = indices[~near_tumor[indices] | (areas[indices] >= 0.35 * areas.max())]
        may_donate = view.plane == "axial" and (
            template.sequence != "t1c" or bool(template.labelled_tissues & Tissue.ENHANCING)
        )
        for sample in _crop_slices(crop, labels, indices, template):
            yield replace(sample, is_donor=may_donate and _is_conspicuous(sample))


def _is_conspicuous(sample: Sample) -> bool:
    """Whether the tumour has the size and contrast to be visible in another head."""
    intensities = sample.image[sample.donor_mask]
    return intensities.size > 150 and np.abs(intensities / TISSUE_GREY_LEVEL - 1).mean() > 0.22


def _reformat(volume: Volume, labels: Array) -> Iterator[tuple[Volume, Array, int]]:
    """The volume and its labels, upright in each plane that its spacing allows, and a slice step."""
    native, native_labels = volume.upright(), replace(volume, voxels=labels).upright().voxels
    if native.spacing is None or native.affine is None:
        yield native, native_labels, 1
        return
    yield native, native_labels, max(1, int(3.1 / native.spacing[0]))
    if native.spacing[0] > _MAX_REFORMAT_SPACING_MM or len(native.voxels) == 1:
        return
    for axis in (1, 2):
        stretch = np.ones(4)
        stretch[axis] = 100  # `upright` takes the axis with the largest spacing as the slice axis
        view, view_labels = (
            Volume(voxels, native.affine * stretch, native.series).upright()
            for voxels in (native.voxels, native_labels)
        )
        yield view, view_labels.voxels, max(1, round(7 / native.spacing[axis]))


def _crop_slices(
    crop: HeadCrop, labels: Array | None, indices: Sequence[int] | Array, template: Sample
) -> Iterator[Sample]:
    for index in indices:
        image = crop.images([index], SIZE)[0]
        if labels is None:
            yield replace(template, image=image)
            continue
        shares = {
            tissue: crop.resample_slice((plane > 0).astype(np.float32), SIZE)
            for tissue in Tissue
            if (plane := labels[index] & tissue.value).any()
        }
        label = template.label if Tissue.TUMOR in shares else NO_TUMOR
        mask = np.rint(255 * shares.pop(Tissue.TUMOR, BLANK)).astype(np.uint8)
        tissues = sum(((share > 0.5) * np.uint8(tissue) for tissue, share in shares.items()), BLANK)
        yield _add_anatomy(replace(template, image=image, mask=mask, label=label, tissues=tissues))


def _add_anatomy(sample: Sample) -> Sample:
    """Fill in the depth and the atlas position, and on FLAIR the infarct and plaque labels."""
    assert sample.mask is not None
    rng = np.random.default_rng(zlib.crc32(sample.image.tobytes()))
    atlas_z_mm, rare_site = slice_anatomy.locate_slice(sample.image, rng)
    has_brain = atlas_z_mm > _SKULL_BASE_Z_MM  # false for NaN
    depth = slice_anatomy.estimate_brain_depth(sample.image, sample.mask) if has_brain else BLANK
    sample = replace(sample, depth=depth, atlas_z_mm=atlas_z_mm, rare_site=rare_site)
    if sample.sequence != "flair":
        return sample
    infarct, plaques = slice_anatomy.label_flair_diseases(
        sample.image, np.asarray(sample.mask), depth, sample.tissues & Tissue.INFARCT.value > 0
    )
    tissues = sample.tissues & (Tissue.CORE | Tissue.ENHANCING).value
    tissues |= infarct * np.uint8(Tissue.INFARCT) | plaques * np.uint8(Tissue.PLAQUE)
    return replace(
        sample, tissues=tissues, labelled_tissues=sample.labelled_tissues | Tissue.INFARCT | Tissue.PLAQUE
    )
