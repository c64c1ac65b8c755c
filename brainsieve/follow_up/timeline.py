"""Compares a study with its prior, and each part with its nadir and baseline, by RANO 2.0's thresholds."""

import math
from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum
from functools import cache
from itertools import pairwise, takewhile
from typing import TYPE_CHECKING, NamedTuple

from brainsieve.follow_up.visits import ComparisonBasis, Visit, count_days_between, select_basis
from brainsieve.schema.change_reasons import ChangeReason
from brainsieve.schema.findings import SEQUENCE_DISPLAY_NAMES, Change, Trend
from brainsieve.schema.sizes import Size

if TYPE_CHECKING:
    from brainsieve.pipeline.snapshots import Snapshot

PROGRESSION_PERCENT = 40
PARTIAL_RESPONSE_PERCENT = -65  # for enhancing tumour
MINOR_RESPONSE_PERCENT = -40  # for non-enhancing tumour
_MIN_MEASURABLE_VOLUME_ML = 0.52  # a sphere of diameter `MEASURABLE_MM`


class Part(StrEnum):
    """What is followed separately. The values are used in notes."""

    WHOLE = "whole tumour"
    ENHANCING = "enhancing part"

    def get_volume_ml(self, size: Size) -> float | None:
        return size.volume_ml if self is Part.WHOLE else size.enhancing_ml

    def is_measurable(self, size: Size) -> bool:
        """Whether there is a lesion of 10 by 10 mm or, where diameters are unknown, of that volume."""
        if size.diameters_mm2 == 0:
            return False
        has_diameters = self is Part.WHOLE and size.diameters_mm2 is not None
        return has_diameters or (self.get_volume_ml(size) or 0) >= _MIN_MEASURABLE_VOLUME_ML


class LesionMatch(NamedTuple):
    """The result of comparing the registered snapshots of two studies.

    `measurable_count` counts the new lesions of at least `MEASURABLE_MM`. `unchanged_parts` are those whose
    two masks differ only where the two images agree.
    """

    new_count: int
    measurable_count: int
    vanished_count: int
    unchanged_parts: frozenset[Part] = frozenset()


Matcher = Callable[[Visit, Visit, str], LesionMatch | None]  # earlier, later, and the name of their basis


class ReferenceVisits(NamedTuple):
    """The earlier visits on which a `Change` depends.

    `nearest` is the latest, and `prior` the latest comparable one. A nadir is the comparable visit with a
    tumour at which that part was smallest, and a baseline the first since the last visit without a tumour.
    A response after a progression, as with a second resection, resets both for the visits that follow it.
    """

    nearest: Visit
    prior: Visit | None
    nadir: Visit | None
    enhancing_nadir: Visit | None
    baseline: Visit | None
    enhancing_baseline: Visit | None

    @classmethod
    def of(cls, visit: Visit, earlier: Sequence[Visit]) -> ReferenceVisits:
        bases = _select_bases(earlier[::-1], visit)
        episode = list(takewhile(lambda other: other.has_tumor, bases))
        nadirs, baselines = [], []
        for part in Part:
            # Pairs may be measured on different sequences, so compare relative growth, not absolute size.
            growth = {
                other: percent
                for other, basis in bases.items()
                if other.has_tumor and (percent := _compute_growth_percent(basis, part)) is not None
            }
            if (restart := _find_restart(list(bases), growth, part)) is not None:
                growth = {other: growth[other] for other in list(bases)[: restart + 1] if other in growth}
            nadirs.append(max(growth, key=growth.__getitem__, default=None) if visit.has_tumor else None)
            baselines.append(next((other for other in episode[::-1] if other in growth), None))
        return cls(earlier[-1], next(iter(bases), None), *nadirs, *baselines)


class _Crossing(NamedTuple):
    """A `part` whose change since `reference` reaches the threshold of `trend`."""

    trend: Trend
    part: Part
    reference: Visit


def compute_change(visit: Visit, references: ReferenceVisits, match: Matcher) -> Change:
    """Return the change of `visit` from its `references`. `match` returns None if matching fails."""
    nearest, prior = references.nearest, references.prior
    nearest_basis = select_basis(nearest, visit)
    if prior is None:
        assert isinstance(nearest_basis, ChangeReason)
        return Change(
            prior_id=nearest.id,
            days=count_days_between(nearest, visit),
            trend="not_comparable",
            reason=nearest_basis,
            notes=[nearest_basis.text],
        )
    bases = _select_bases([other for other in references if other], visit)

    @cache
    def match_with(other: Visit) -> LesionMatch | None:
        if not (other.has_tumor or visit.has_tumor):
            return LesionMatch(0, 0, 0)
        return match(other, visit, bases[other].name)

    def compute_percent(other: Visit | None, field: str) -> float | None:
        if other is None:
            return None
        return _compute_percent(getattr(bases[other].before, field), getattr(bases[other].after, field))

    basis, lesions = bases[prior], match_with(prior)
    trend, notes = _classify_trend(visit, prior, _find_crossings(references, bases), bases, match_with)
    if isinstance(nearest_basis, ChangeReason):
        notes.append(f"study {nearest.id} is nearer, but cannot be compared: {nearest_basis.text}")
    if lesions is None:
        notes.append("the lesions could not be matched")
    return Change(
        prior_id=prior.id,
        days=count_days_between(prior, visit),
        trend=trend,
        volume_ml=basis.after.volume_ml,
        prior_volume_ml=basis.before.volume_ml,
        volume_percent=compute_percent(prior, "volume_ml"),
        enhancing_ml=basis.after.enhancing_ml,
        prior_enhancing_ml=basis.before.enhancing_ml,
        enhancing_percent=compute_percent(prior, "enhancing_ml"),
        diameters_percent=compute_percent(prior, "diameters_mm2"),
        new_lesions=lesions and lesions.new_count,
        vanished_lesions=lesions and lesions.vanished_count,
        nadir_id=_get_id(references.nadir),
        nadir_volume_percent=compute_percent(references.nadir, "volume_ml"),
        nadir_diameters_percent=compute_percent(references.nadir, "diameters_mm2"),
        enhancing_nadir_id=_get_id(references.enhancing_nadir),
        nadir_enhancing_percent=compute_percent(references.enhancing_nadir, "enhancing_ml"),
        baseline_id=_get_id(references.baseline),
        baseline_volume_percent=compute_percent(references.baseline, "volume_ml"),
        enhancing_baseline_id=_get_id(references.enhancing_baseline),
        baseline_enhancing_percent=compute_percent(references.enhancing_baseline, "enhancing_ml"),
        sequences=basis.sequences,
        notes=[*notes, *_describe_basis(prior, visit, basis)],
    )


def match_visits(
    load_snapshot: Callable[[Visit], Snapshot | None], before: Visit, after: Visit, basis: str
) -> LesionMatch | None:
    """A `Matcher`, once `load_snapshot` is bound. Returns None if a visit with a tumour has no snapshot."""
    from brainsieve.follow_up.matching import match

    snapshots = {visit: load_snapshot(visit) for visit in (before, after) if visit.has_tumor}
    return None if None in snapshots.values() else match(snapshots.get(before), snapshots.get(after), basis)


def _select_bases(earlier: Sequence[Visit], visit: Visit) -> dict[Visit, ComparisonBasis]:
    """Return the basis of each of the `earlier` visits that is comparable with `visit`, in their order."""
    return {
        other: basis for other in earlier if isinstance(basis := select_basis(other, visit), ComparisonBasis)
    }


def _find_restart(visits: Sequence[Visit], growth: dict[Visit, float], part: Part) -> int | None:
    """Return the index of the latest response in `visits` if the nadir of `part` precedes it, else None.

    `visits` are newest first. `growth` has the percentage by which `part` has grown since each.
    """
    nadir = max(growth, key=growth.__getitem__, default=None)
    for index, (later, earlier) in enumerate(pairwise(visits)):
        if later is nadir:
            break
        if isinstance(basis := select_basis(earlier, later), ComparisonBasis) and _is_response(basis, part):
            return None if nadir is None else index
    return None


def _find_crossings(references: ReferenceVisits, bases: dict[Visit, ComparisonBasis]) -> Iterator[_Crossing]:
    """Yield the thresholds that are reached: growth before shrinkage, and each since the prior first."""
    since_prior = [(part, references.prior) for part in Part]
    since_nadir = [(Part.WHOLE, references.nadir), (Part.ENHANCING, references.enhancing_nadir)]
    since_baseline = [(Part.WHOLE, references.baseline), (Part.ENHANCING, references.enhancing_baseline)]
    for part, other in dict.fromkeys(since_prior + since_nadir):
        if other and _is_progression(bases[other], part):
            yield _Crossing("growing", part, other)
    for part, other in dict.fromkeys(since_prior + since_baseline):
        if other and _is_response(bases[other], part):
            yield _Crossing("shrinking", part, other)


def _is_progression(basis: ComparisonBasis, part: Part) -> bool:
    percent = _compute_growth_percent(basis, part)
    return percent is not None and percent >= PROGRESSION_PERCENT and part.is_measurable(basis.after)


def _is_response(basis: ComparisonBasis, part: Part) -> bool:
    """The whole tumour counts as enhancing if most of it enhances, or if only T1 after contrast shows it."""
    percent, before = _compute_growth_percent(basis, part), basis.before
    if percent is None or not part.is_measurable(before):
        return False
    is_enhancing = Part.ENHANCING.is_measurable(before) and (
        part is Part.ENHANCING
        or basis.sequences == ["t1c"]
        or 2 * (before.enhancing_ml or 0) > (before.volume_ml or 0)
    )
    return percent <= (PARTIAL_RESPONSE_PERCENT if is_enhancing else MINOR_RESPONSE_PERCENT)


def _classify_trend(
    visit: Visit,
    prior: Visit,
    crossings: Iterator[_Crossing],
    bases: dict[Visit, ComparisonBasis],
    match_with: Callable[[Visit], LesionMatch | None],
) -> tuple[Trend, list[str]]:
    """Return the trend, and notes on it if `volume_percent` does not explain it."""
    if (lesions := match_with(prior)) and lesions.measurable_count:
        return "growing", ["a lesion is new"]
    notes = []
    for trend, part, reference in crossings:
        before_ml, after_ml = map(part.get_volume_ml, (bases[reference].before, bases[reference].after))
        origin = "the prior" if reference is prior else "its nadir" if trend == "growing" else "its baseline"
        summary = f"from {before_ml:.1f} mL at {origin}, study {reference.id}, to {after_ml:.1f} mL"
        is_corrected = any(compared.sizes and compared.sizes.is_corrected for compared in (reference, visit))
        if not is_corrected and (match := match_with(reference)) and part in match.unchanged_parts:
            notes.append(f"the mask of the {part} went {summary}, but the images show no such change")
            continue
        if (part, reference) != (Part.WHOLE, prior):
            notes.append(f"the {part} has {'grown' if trend == 'growing' else 'shrunk'} {summary}")
        return trend, notes
    return "stable", notes


def _describe_basis(prior: Visit, visit: Visit, basis: ComparisonBasis) -> Iterator[str]:
    """Yield a note for each way in which the compared sizes are not simply the model's two results."""
    sizes_by_id = {compared.id: compared.sizes for compared in (prior, visit) if compared.sizes}
    if not (prior.has_tumor or visit.has_tumor):
        yield "no tumour was found in either"
    if len(basis.sequences) == 1 and any(len(sizes.alone) > 1 for sizes in sizes_by_id.values()):
        yield f"compared on {SEQUENCE_DISPLAY_NAMES[basis.sequences[0]]} alone"
    if basis.after.volume_ml is None:
        yield f"only the enhancing part is compared: {ChangeReason.OTHER_MASK_EXTENT.text}"
    for study_id, sizes in sizes_by_id.items():
        if sizes.is_corrected:
            original, corrected = sizes.uncorrected and sizes.uncorrected.together, sizes.together
            amount = ""
            if original and original.volume_ml and corrected and corrected.volume_ml:
                amount = f", from {original.volume_ml:.1f} to {corrected.volume_ml:.1f} mL"
            yield f"a reviewer corrected the mask of study {study_id}{amount}"


def _compute_growth_percent(basis: ComparisonBasis, part: Part) -> float | None:
    """Return the change of `part`, which is infinite if it grew from 0, or None if a volume is unknown."""
    before_ml, after_ml = part.get_volume_ml(basis.before), part.get_volume_ml(basis.after)
    if before_ml is None or after_ml is None:
        return None
    return _compute_percent(before_ml, after_ml) if before_ml else math.inf if after_ml else 0


def _compute_percent(before: float | None, after: float | None) -> float | None:
    return round(100 * (after / before - 1), 1) if before and after is not None else None


def _get_id(visit: Visit | None) -> int | None:
    return None if visit is None else visit.id
