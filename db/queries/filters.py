"""Translating a `Selection` into SQL."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    FromClause,
    Select,
    Text,
    exists,
    func,
    literal_column,
    select,
)

from brainsieve.db.queries import views
from brainsieve.db.queries.versions import build_outdated_condition
from brainsieve.db.tables import (
    FINAL_LABEL,
    HAS_UNREADABLE_SERIES,
    IS_CURRENT,
    MODEL_LABEL,
    SEQUENCE_BITS,
    analyses,
    changes,
    lesions,
    locations,
    patients,
    review_requests,
    reviews,
    samples,
    search_terms,
    studies,
    tool_measurements,
)
from brainsieve.schema.findings import NO_TUMOR
from brainsieve.schema.records import LabelSource, Status, UnmatchedIds, VerdictFilter
from brainsieve.schema.search_terms import TermKind, compute_term_digest, split_path
from brainsieve.schema.selection import Selection, parse_measurement_condition

Condition = ColumnElement[bool]

_MAX_SUBQUERY_ROWS = 20_000  # above this, a correlated EXISTS is used instead of IN
# Always true, but it lets either table drive a sorted join.
_IS_SAME_STUDY = locations.c.study_id == analyses.c.study_id
_MEASURED = analyses.alias("measured")
_OVERRIDDEN = analyses.alias("overridden")
_REVIEWED = analyses.alias("reviewed")
# Literals, because the planner does not use a partial index for a bound parameter.
_NO_TUMOR_LITERAL = literal_column(f"'{NO_TUMOR}'", Text)
_IS_LARGEST = lesions.c.number == literal_column("0")


def select_analyses(connection: Connection, selection: Selection) -> Select[Any]:
    """Return a query for the ids of the analyses that match `selection`."""
    query = select(analyses.c.id).select_from(analyses).where(*_build_analysis_conditions(selection))
    for analysis_column, joined_column, conditions in (
        (analyses.c.study_id, studies.c.id, list(_build_study_conditions(selection))),
        (
            analyses.c.id,
            lesions.c.analysis_id,
            _build_equalities(lesions, region=selection.region, side=selection.side),
        ),
        (analyses.c.id, changes.c.analysis_id, _build_change_conditions(selection)),
    ):
        if conditions:
            largest = [_IS_LARGEST] if joined_column.table is lesions else []
            query = query.where(
                _build_semi_join(connection, analysis_column, joined_column, [*conditions, *largest])
            )
    query = query.where(
        *_build_label_conditions(connection, selection),
        *_build_term_conditions(connection, selection),
        *_build_quality_conditions(connection, selection),
        *_build_measurement_conditions(connection, selection),
    )
    if selection.for_review is not None:
        is_requested = _build_review_condition(selection)
        query = query.where(is_requested if selection.for_review else ~is_requested)
    if selection.batch is not None:
        return query.join(locations).where(locations.c.batch_id == selection.batch, _IS_SAME_STUDY)
    if selection.history:
        return query
    if selection.method is None and selection.model_checksum is None:
        return query.where(IS_CURRENT)
    other = analyses.alias("other")
    is_later = other.c.is_current | ((other.c.status == Status.DONE) & (other.c.id > analyses.c.id))
    has_later = exists().where(
        other.c.study_id == analyses.c.study_id, is_later, *build_model_conditions(other, selection)
    )
    return query.where(analyses.c.is_current | ((analyses.c.status == Status.DONE) & ~has_later))


def find_unmatched(connection: Connection, selection: Selection) -> UnmatchedIds:
    """Return the listed patient IDs and accession numbers that no study has, as they were given."""
    return UnmatchedIds(
        _list_unmatched(connection, TermKind.PATIENT_ID, selection.patients),
        _list_unmatched(connection, TermKind.ACCESSION, selection.accessions),
    )


def get_required_flag(selection: Selection) -> bool | None:
    """Return whether the selected studies must be flagged, or None if they may be flagged or cleared.

    A filter on lesions omits rejected findings, unless another filter asks for them.
    """
    if selection.flagged is not None:
        return selection.flagged
    if selection.label is not None:
        return selection.label != NO_TUMOR
    is_by_model = selection.model_label is not None or selection.model_flagged is not None
    return (
        True
        if _has_lesion_filter(selection) and not is_by_model and selection.verdict != "rejected"
        else None
    )


def _has_lesion_filter(selection: Selection) -> bool:
    return not selection.given.keys().isdisjoint(("min_volume", "max_volume", "region", "side"))


def build_model_conditions(table: FromClause, selection: Selection) -> list[Condition]:
    return _build_equalities(table, method=selection.method, model_checksum=selection.model_checksum)


def _build_semi_join(
    connection: Connection,
    analysis_column: ColumnElement[int],
    joined_column: ColumnElement[int],
    conditions: list[Condition],
) -> Condition:
    """Return a semi-join: IN if few rows match `conditions`, else EXISTS. SQLite's planner cannot choose."""
    matching = select(joined_column).where(*conditions)
    if connection.scalar(matching.offset(_MAX_SUBQUERY_ROWS).limit(1)) is None:
        return analysis_column.in_(matching.correlate(None))
    return matching.where(joined_column == analysis_column).correlate(analyses).exists()


def _build_analysis_conditions(selection: Selection) -> Iterator[Condition]:
    yield from _build_equalities(
        analyses,
        study_id=selection.id,
        status=selection.status,
        cause=selection.reason,
        reason_code=selection.reason_code,
    )
    yield from build_model_conditions(analyses, selection)
    yield from _build_range_conditions(analyses.c.tumor_probability, selection.min_probability, None)
    yield from _build_range_conditions(analyses.c.tumor_volume_ml, selection.min_volume, selection.max_volume)
    if _has_lesion_filter(selection):
        yield analyses.c.label != NO_TUMOR  # without a mask, the stored size of 0 is not that of a tumour
    if selection.sequences:
        required_bits = sum(SEQUENCE_BITS[name] for name in set(selection.sequences))
        all_masks = range(sum(SEQUENCE_BITS.values()) + 1)
        yield analyses.c.sequence_bits.in_(
            [bits for bits in all_masks if bits & required_bits == required_bits]
        )
    if selection.outdated is not None:
        is_outdated = build_outdated_condition() & analyses.c.outlined_by.is_(None)
        yield (analyses.c.status == Status.DONE) & (is_outdated if selection.outdated else ~is_outdated)
    if selection.incomplete is not None:
        is_incomplete = analyses.c.id.in_(select(analyses.c.id).where(HAS_UNREADABLE_SERIES).correlate(None))
        yield is_incomplete if selection.incomplete else ~is_incomplete
    if selection.sampled is not None:
        is_sampled = analyses.c.study_id.in_(select(samples.c.study_id))
        yield is_sampled if selection.sampled else ~is_sampled
    if selection.verdict is not None:
        yield _build_verdict_condition(selection.verdict)


def _build_study_conditions(selection: Selection) -> Iterator[Condition]:
    yield from _build_equalities(studies, patient=selection.patient, patient_sex=selection.sex)
    yield from _build_range_conditions(studies.c.patient_age, selection.min_age, selection.max_age)
    yield from _build_range_conditions(
        studies.c.study_date, *(day and str(day) for day in (selection.since, selection.until))
    )


def _build_label_conditions(connection: Connection, selection: Selection) -> Iterator[Condition]:
    source = selection.final_label_source
    if selection.label is None:
        selection = replace(selection, flagged=get_required_flag(selection))
    if source == LabelSource.MODEL:
        yield (func.coalesce(analyses.c.override_source, source) == source) & (
            analyses.c.status == Status.DONE
        )
    if source in (None, LabelSource.MODEL) and not _requires_override(selection):
        yield from _match_label(FINAL_LABEL, selection.label, selection.flagged)
        yield from _match_label(MODEL_LABEL, selection.model_label, selection.model_flagged)
        return
    # No index has these two label expressions, so the search starts from the few overrides.
    model_label = func.coalesce(*_OVERRIDDEN.c["original_label", "label"], "")
    conditions = [
        _OVERRIDDEN.c.override_source.in_([source] if source else list(LabelSource)),
        *_match_label(_OVERRIDDEN.c.override_label, selection.label, selection.flagged),
        *_match_label(model_label, selection.model_label, selection.model_flagged),
    ]
    yield _build_semi_join(connection, analyses.c.id, _OVERRIDDEN.c.id, conditions)


def _match_label(
    column: ColumnElement[str], label: str | None, is_flagged: bool | None
) -> Iterator[Condition]:
    if label is not None:
        yield column == label
    if is_flagged is not None:
        yield column != _NO_TUMOR_LITERAL if is_flagged else column == NO_TUMOR


def _requires_override(selection: Selection) -> bool:
    """Whether the filters on the final label and on the model's label cannot hold for the same label."""
    labels = {selection.label, selection.model_label} - {None}
    flags = {selection.flagged, selection.model_flagged, *(label != NO_TUMOR for label in labels)} - {None}
    return len(labels) > 1 or len(flags) > 1


def _build_term_conditions(connection: Connection, selection: Selection) -> Iterator[Condition]:
    """A search for a path that is no identifier requires each of its components."""
    digest_lists = [
        [compute_term_digest(kind, identifier) for identifier in identifiers]
        for kind, identifiers in (
            (TermKind.PATIENT_ID, selection.patients),
            (TermKind.ACCESSION, selection.accessions),
        )
        if identifiers is not None
    ]
    if selection.search is not None:
        digests = [compute_term_digest(kind, selection.search) for kind in TermKind]
        if connection.scalar(select(exists().where(search_terms.c.digest.in_(digests)))):
            digest_lists.append(digests)
        else:
            digest_lists += [
                [compute_term_digest(TermKind.NAME, name)] for name in split_path(selection.search)
            ]
    for digests in digest_lists:
        has_digest = search_terms.c.digest.in_(digests)
        yield _build_semi_join(connection, analyses.c.study_id, search_terms.c.study_id, [has_digest])


def _list_unmatched(connection: Connection, kind: TermKind, identifiers: list[str] | None) -> list[str]:
    digests = {identifier: compute_term_digest(kind, identifier) for identifier in identifiers or ()}
    is_listed = exists().where(analyses.c.study_id == search_terms.c.study_id, IS_CURRENT)
    query = select(search_terms.c.digest).where(search_terms.c.digest.in_(digests.values()), is_listed)
    stored_digests = set(connection.scalars(query.distinct())) if digests else set()
    return [identifier for identifier, digest in digests.items() if digest not in stored_digests]


def _build_review_condition(selection: Selection) -> Condition:
    """Return the condition that the analysis is an all-clear with a review request. It is never NULL."""
    is_cleared = func.coalesce(FINAL_LABEL, "") == NO_TUMOR  # `coalesce` keeps the planner off its indexes
    if selection.batch is not None:
        return locations.c.for_review.is_not(None) & is_cleared
    has_request = analyses.c.study_id.in_(select(review_requests.c.study_id))
    return has_request & is_cleared


def _build_quality_conditions(connection: Connection, selection: Selection) -> Iterator[Condition]:
    """Each range is a self-join of `analyses`, so that its index is used only if it is selective."""
    for column, minimum, maximum in (
        (_MEASURED.c.usable_fraction, selection.min_usable_fraction, selection.max_usable_fraction),
        (_MEASURED.c.min_snr, selection.min_snr, selection.max_snr),
        (_MEASURED.c.max_motion, selection.min_motion, selection.max_motion),
    ):
        if conditions := list(_build_range_conditions(column, minimum, maximum)):
            yield _build_semi_join(connection, analyses.c.id, _MEASURED.c.id, conditions)


def _build_measurement_conditions(connection: Connection, selection: Selection) -> Iterator[Condition]:
    for tool, name, operator, value in map(parse_measurement_condition, selection.measurement or ()):
        conditions = _build_equalities(tool_measurements, tool=tool, name=name)
        conditions.append(tool_measurements.c.value.op(operator, is_comparison=True)(value))
        # The semi-join lets a selective condition drive the query, and the second compares fingerprints.
        yield _build_semi_join(connection, analyses.c.study_id, tool_measurements.c.study_id, conditions)
        yield exists().where(views.IS_MEASUREMENT_OF_ANALYSIS, *conditions).correlate(analyses)


def _build_change_conditions(selection: Selection) -> list[Condition]:
    """A stored change does not count while its patient's follow-up is pending."""
    is_up_to_date = exists().where(patients.c.id == changes.c.patient, patients.c.followed).correlate(changes)
    return [] if selection.trend is None else [changes.c.trend == selection.trend, is_up_to_date]


def _build_equalities(table: FromClause, **values: object) -> list[Condition]:
    return [table.c[name] == value for name, value in values.items() if value is not None]


def _build_range_conditions(
    column: ColumnElement[Any], minimum: object, maximum: object
) -> Iterator[Condition]:
    if minimum is not None:
        yield column >= minimum
    if maximum is not None:
        yield column <= maximum


def _build_verdict_condition(verdict_filter: VerdictFilter) -> Condition:
    is_decision = verdict_filter in ("confirmed", "rejected", "relabelled")
    is_given = reviews.c.decision == verdict_filter if is_decision else reviews.c.decision.is_not(None)
    if verdict_filter == "rejected":  # relabelling a finding as no tumour rejects it too
        was_flagged = exists().where(_REVIEWED.c.id == reviews.c.analysis_id, _REVIEWED.c.label != NO_TUMOR)
        is_given |= (
            (reviews.c.decision == "relabelled")
            & (reviews.c.label == NO_TUMOR)
            & was_flagged.correlate(reviews)
        )
    shown = select(reviews.c.id).where(views.IS_SHOWN_REVIEW, is_given).correlate(analyses)
    if verdict_filter in ("none", "pending"):
        return ~(shown if verdict_filter == "none" else shown.where(~views.NEEDS_REVIEW)).exists()
    shown = shown.where(views.NEEDS_REVIEW) if verdict_filter == "needs_review" else shown
    # The first condition lets the search start from `reviews`, the smaller table.
    return (
        analyses.c.study_id.in_(select(reviews.c.study_id).where(is_given).correlate(None)) & shown.exists()
    )
