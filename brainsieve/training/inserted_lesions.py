"""Evaluation volumes: real lesions of one split, inserted into its tumour-free T1 heads."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from brainsieve.imaging.cropping import HeadCrop
from brainsieve.imaging.volume import Array, Volume
from brainsieve.training.cases import Case, exclude_stacked_slices
from brainsieve.training.insertion import DONOR_TYPES, Donor, Host, Kind

Donors = Mapping[Kind, Sequence[Donor]]

_DONOR_SIZE = 256


@dataclass(frozen=True, eq=False)
class InsertedLesion:
    """`shares` is the part of each voxel of `volume` that the lesion fills."""

    kind: Kind
    diameter_mm: int
    volume: Volume
    shares: Array


def collect_donors(cases: Sequence[Case]) -> Donors:
    """The enhancing lesions in every third single picture. A kind without any is left out."""
    pictures = [case for case in exclude_stacked_slices(cases) if case.kind == "slice"]
    lesions = [
        (case.label, _read_donor(case))
        for case in pictures[::3]
        if case.has_tumor and case.scans[0].sequence == "t1c" and case.scans[0].outlined
    ]
    return {
        kind: donors
        for kind, types in DONOR_TYPES.items()
        if (donors := [donor for label, donor in lesions if label in types and donor.enhances])
    }


def is_host(case: Case) -> bool:
    return (
        case.kind == "study" and not case.has_tumor and any(s.sequence in ("t1", "t1c") for s in case.scans)
    )


def insert_lesions(case: Case, donors: Donors, diameters_mm: Sequence[int]) -> Iterator[InsertedLesion]:
    """One volume for each kind and diameter whose site the scan covers. `is_host(case)` must hold."""
    scan = max((scan for scan in case.scans if scan.sequence in ("t1", "t1c")), key=lambda s: s.sequence)
    if (host := Host.from_volume(scan.volume())) is None:
        return
    rng = np.random.default_rng(list(case.patient.encode()))
    for kind, diameter_mm in product([kind for kind in host.kinds if kind in donors], diameters_mm):
        volume, shares = host.insert(donors[kind][rng.choice(len(donors[kind]))], kind, diameter_mm, rng)
        if shares.any():
            volume = replace(volume, series=replace(volume.series, sequence="t1c"))
            yield InsertedLesion(kind, diameter_mm, volume, shares)


def _read_donor(case: Case) -> Donor:
    volume = case.scans[0].volume()
    crop, truth = HeadCrop.from_volume(volume), np.asarray(case.scans[0].truth(volume))
    return Donor(
        crop.images([0], _DONOR_SIZE)[0], crop.resample_slice(truth[0].astype(np.float32), _DONOR_SIZE) > 0.5
    )
