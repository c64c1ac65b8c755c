"""`brainsieve.scan`: the whole analysis in the calling process, with no database or queue."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from scipy.cluster.hierarchy import DisjointSet

from brainsieve import ingest
from brainsieve.errors import ReasonCode
from brainsieve.follow_up.timeline import ReferenceVisits, compute_change, match_visits
from brainsieve.follow_up.visits import Visit, has_unambiguous_order, pair_with_earlier_visits
from brainsieve.ingest import identity
from brainsieve.ingest.directories import describe_error
from brainsieve.ingest.matching import StudyClaims, find_doubts, group_persons
from brainsieve.ingest.records import group_by
from brainsieve.models import Model, load_model
from brainsieve.pipeline.snapshots import Snapshot
from brainsieve.pipeline.stages import StudyMasks, omit_open_errors, run_stages
from brainsieve.result import Result
from brainsieve.schema.change_reasons import ChangeReason, find_missing_change_reason
from brainsieve.schema.doubts import IdentityDoubt
from brainsieve.schema.findings import NO_TUMOR, Change
from brainsieve.schema.records import StudyFacts


@dataclass(eq=False)
class _Study:
    """A study before its analysis. `session_number` is that of its BIDS session."""

    id: int
    parts: list[ingest.Part]
    facts: StudyFacts
    session_number: int | None
    doubts: Sequence[IdentityDoubt] = ()
    has_patient: bool = False


def scan(
    paths: str | Path | Iterable[str | Path],
    *,
    method: str | None = None,
    model: str | Path | None = None,
    threshold: float | None = None,
    on_ignored: Callable[[ingest.Ignored], object] | None = None,
) -> Iterator[Result]:
    """Find the studies under `paths`, and analyse one each time a result is asked for.

    `paths` are files, folders, zips or fsspec URLs. `method` defaults to that of the `model` file, or else to
    `network`. A study is flagged from a tumour probability of `threshold`, by default 0.5. `on_ignored` is
    called for each file that belongs to no study. A missing path or an unusable model raises
    `BrainsieveError` at once; a bad study is a result, and the scan goes on.

    A patient's results are consecutive, oldest first, and each has its `change` from the earlier ones.
    """
    loaded = load_model(method, model).with_threshold(threshold)
    study_parts, ignored = ingest.find_studies([paths] if isinstance(paths, str | os.PathLike) else paths)
    if on_ignored is not None:
        for file in ignored:
            on_ignored(file)
    studies = [
        _Study(study_id, parts, identity.collect_study_facts(parts), identity.get_visit(parts))
        for study_id, parts in enumerate(study_parts, 1)
    ]
    return (result for group in _identify_patients(studies) for result in _scan_patient(group, loaded))


def _identify_patients(studies: list[_Study]) -> Iterable[list[_Study]]:
    """Set `doubts` and `has_patient`, and group `studies` by patient. One without a patient is alone."""
    dicom_studies = [study for study in studies if study.facts.study_uid]
    claims = [
        StudyClaims.from_facts(
            study.facts, study.parts[0].source, identity.get_patient_namespace(study.parts)
        )
        for study in dicom_studies
    ]
    for study, doubts in zip(dicom_studies, find_doubts(claims), strict=True):
        study.doubts = doubts
    persons = [[dicom_studies[index] for index in person] for person in group_persons(claims)]
    # Other formats name a patient within a data set. A study that two data sets share joins their patients.
    names = [
        ((identity.get_patient_namespace([part]), part.patient_id), study)
        for study in studies
        for part in study.parts
        if part.patient_id and part.patient_id == study.facts.patient_id and not study.facts.study_uid
    ]
    persons += [[study for _, study in pairs] for pairs in group_by(names, lambda pair: pair[0]).values()]
    patients = DisjointSet(studies)
    for person in persons:
        for study in person:
            study.has_patient = True
            patients.merge(person[0], study)
    return group_by(studies, patients.__getitem__).values()


def _scan_patient(studies: list[_Study], model: Model) -> Iterator[Result]:
    """Yield the results of one patient's `studies`. Their snapshots stay in memory until the last."""
    studies = sorted(studies, key=lambda study: (study.facts.study_date or "", study.session_number or 0))
    visits: dict[int, Visit] = {}
    snapshots: dict[int, bytes] = {}

    def analyse_study(study: _Study) -> Result:
        result, masks = _analyse_parts(study, model)
        if len(studies) > 1 and result.finding is not None and masks is not None:
            has_tumor = result.label != NO_TUMOR
            visits[study.id] = Visit.from_sizes(
                study.id, study.facts.study_date, study.session_number, None, has_tumor, masks.placement.sizes
            )
            if has_tumor and masks.segmentations[0].outline.flagged:
                # Encoding quantises the logits, so this gives the same change as a stored snapshot.
                snapshots[study.id] = masks.build_snapshot().to_bytes()
        return result

    def load_snapshot(visit: Visit) -> Snapshot | None:
        return Snapshot.from_bytes(snapshots[visit.id]) if visit.id in snapshots else None

    results: Iterable[Result] = map(analyse_study, studies)
    if not has_unambiguous_order([(study.facts.study_date, study.session_number) for study in studies]):
        results = list(results)  # the order depends on which of the studies get a finding
    for study, result in zip(studies, results, strict=True):
        change = next(
            (
                compute_change(
                    visit, ReferenceVisits.of(visit, earlier), partial(match_visits, load_snapshot)
                )
                for visit, earlier in pair_with_earlier_visits(list(visits.values()))
                if visit.id == study.id
            ),
            None,
        )
        yield from _build_results(study, result, change)


def _build_results(study: _Study, result: Result, change: Change | None) -> Iterator[Result]:
    """Yield `result` with its doubts and change. Each identical picture or volume file gets a copy."""
    copies = [(result, study.doubts)]
    if result.study_uid is None:
        copies = [
            (
                replace(result, source=part.source, **vars(identity.collect_study_facts([part]))),
                identity.list_metadata_doubts(part),
            )
            for part in study.parts
        ]
    for copy, doubts in copies:
        finding = copy.finding and replace(
            copy.finding, notes=[*copy.finding.notes, *(doubt.text for doubt in doubts)]
        )
        copy = replace(copy, finding=finding, doubts=list(doubts))
        if finding and copy.patient_id not in (None, study.facts.patient_id):  # not the compared patient
            yield replace(copy, change_reason=ChangeReason.DOUBTFUL_IDENTITY)
        elif change is not None:
            yield replace(copy, change=change, change_reason=change.reason)
        else:
            reason = find_missing_change_reason(
                is_analysed=finding is not None,
                is_current=True,
                has_patient=study.has_patient,
                has_order=study.facts.study_date is not None or study.session_number is not None,
                is_pending=False,
                doubts=doubts,
            )
            yield replace(copy, change_reason=reason)


def _analyse_parts(study: _Study, model: Model) -> tuple[Result, StudyMasks | None]:
    parts = study.parts
    source = ingest.find_common_source(part.source for part in parts)
    result = Result(parts[0].key, source, "done", parts=parts, id=study.id, **vars(study.facts))
    try:
        with omit_open_errors(ingest.open_study(parts)) as opened_study:
            outcome, masks = run_stages(opened_study, model)
    except OSError as error:
        reason = f"cannot read the study: {describe_error(error)}"
        return replace(result, status="failed", reason=reason, reason_code=ReasonCode.INACCESSIBLE), None
    result = replace(
        result,
        status=outcome.status.value,  # type: ignore[arg-type]  # a plain string
        quality=outcome.quality,
        finding=outcome.finding,
        reason=outcome.reason,
        reason_code=outcome.reason_code,
    )
    if masks is None or not outcome.is_flagged:
        return result, masks
    files = masks.encode_files()
    suffix, mask = files["mask"]
    parts_mask = files["parts_mask"][1] if "parts_mask" in files else None
    return replace(result, mask=mask, mask_suffix=suffix, parts_mask=parts_mask), masks
