"""A study joined with one analysis, its lesions, its verdict and its job. Presenters convert it to JSON."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Row,
    Select,
    Text,
    bindparam,
    case,
    cast,
    exists,
    func,
    literal,
    null,
    select,
    union_all,
)

from brainsieve.db.queries.comparison import build_difference
from brainsieve.db.rows import JsonObject, Location
from brainsieve.db.tables import (
    FINAL_LABEL,
    FINAL_LABEL_SOURCE,
    IS_CURRENT,
    MODEL_LABEL,
    ReviewAction,
    analyses,
    batches,
    changes,
    former_ids,
    jobs,
    lesions,
    locations,
    patients,
    reference_labels,
    review_requests,
    reviews,
    studies,
    tool_measurements,
    uploads,
)
from brainsieve.errors import NotFound
from brainsieve.schema.field_types import get_field_types
from brainsieve.schema.findings import NO_TUMOR, Change, Lesion
from brainsieve.schema.jobs import JobState
from brainsieve.schema.records import Status, StudyFacts
from brainsieve.version import __version__

# The columns `_VIEW_COLUMNS`, and on request `features` as JSON text. It is no record, since copying that
# many columns into one would slow lists and exports.
type StudyRow = Row[*tuple[Any, ...]]

FEATURES_TEXT = cast(analyses.c.features, Text)

_other_reviews, _reviewed_analyses = reviews.alias("others"), analyses.alias("seen")
_model_analyses = analyses.alias("uncorrected")
# The study's verdict. An earlier analysis shows the last that was given on it, if there is one.
_is_on_this = (_other_reviews.c.analysis_id == analyses.c.id) & ~analyses.c.is_current
IS_SHOWN_REVIEW = reviews.c.id == (
    select(func.coalesce(func.max(case((_is_on_this, _other_reviews.c.id))), func.max(_other_reviews.c.id)))
    .where(_other_reviews.c.study_id == analyses.c.study_id)
    .correlate(analyses)
    .scalar_subquery()
)
# Another classifier or threshold on the same scores renamed the lesion that the reviewer saw, or now agrees
# with the verdict on whether there is a tumour.
_IS_RECLASSIFIED = (
    func.coalesce(_reviewed_analyses.c.scores_id == _model_analyses.c.scores_id, False)
    & (
        ((reviews.c.label == NO_TUMOR) == (_model_analyses.c.label == NO_TUMOR))
        | (
            (_reviewed_analyses.c.key_slice == _model_analyses.c.key_slice)
            & (_reviewed_analyses.c.tumor_area_px == _model_analyses.c.tumor_area_px)
        )
    )
    & _model_analyses.c.label.is_not(None)
)
# A correction is compared by the model's result that it corrects, so editing a mask overturns no verdict.
_HAS_RESULT_CHANGED = (
    exists()
    .where(
        _reviewed_analyses.c.id == reviews.c.analysis_id,
        _model_analyses.c.id == func.coalesce(analyses.c.model_analysis_id, analyses.c.id),
        (
            (func.coalesce(*_reviewed_analyses.c["model_analysis_id", "id"]) != _model_analyses.c.id)
            & build_difference(_reviewed_analyses, _model_analyses).is_not(None)
            & ~_IS_RECLASSIFIED
        )
        # A tumour was painted or restored after the reviewer had confirmed an empty mask.
        | (
            (reviews.c.label == NO_TUMOR)
            & (_reviewed_analyses.c.label == NO_TUMOR)
            & (analyses.c.label != NO_TUMOR)
        ),
    )
    .correlate(reviews, analyses)
)
# Migration 0009 marks the contradictory verdicts of 0.1.0. Every verdict given since has a `replaces_id`.
_IS_DISPUTED = (
    exists()
    .where(_other_reviews.c.study_id == reviews.c.study_id, _other_reviews.c.action == ReviewAction.DISPUTED)
    .where(reviews.c.replaces_id.is_(None), reviews.c.decision.is_not(None), analyses.c.is_current)
    .correlate(reviews, analyses)
)
NEEDS_REVIEW = _HAS_RESULT_CHANGED | _IS_DISPUTED

_EXCLUDED_COLUMNS = (
    "id",
    "study_id",
    "is_current",
    "is_copy",
    "cause",
    "fingerprint",
    "sources",
    "incomplete",
    "repeats_id",
    "features",
    "placement",
    "sequence_bits",
    "is_shipped_model",
    "override_label",
    "override_source",
    "original_label",
    "uncertainty",
    "scores_id",
)
_VIEW_COLUMNS: list[ColumnElement[Any]] = [
    *studies.c["id", "key", "source", "patient", "visit", "version", "doubts", *get_field_types(StudyFacts)],
    func.coalesce(patients.c.pseudonym_namespace, patients.c.namespace).label("namespace"),
    analyses.c.id.label("analysis_id"),
    analyses.c.is_current.label("current"),
    *(column for column in analyses.c if column.name not in _EXCLUDED_COLUMNS),
    FINAL_LABEL.label("final_label"),
    FINAL_LABEL_SOURCE.label("final_label_source"),
    MODEL_LABEL.label("model_label"),
    reference_labels.c.label.label("reference_label"),
    *jobs.c["stage", "failures", "fencing_token"],
    *(
        reviews.c[name].label(f"verdict_{name}")
        for name in ("decision", "label", "reviewer", "reviewed_at", "analysis_id")
    ),
    NEEDS_REVIEW.label("verdict_needs_review"),
    *(changes.c[name].label(f"change_{name}") for name in get_field_types(Change)),
    patients.c.followed,
    *(review_requests.c[name].label(f"review_{name}") for name in ("reason", "prior_id")),
]
_SELECT_VIEWS = (
    select(*_VIEW_COLUMNS)
    .select_from(
        analyses.join(studies)
        .outerjoin(patients)
        .outerjoin(jobs)
        .outerjoin(reference_labels)
        .outerjoin(changes, (changes.c.analysis_id == analyses.c.id) & patients.c.followed)
        .outerjoin(reviews, IS_SHOWN_REVIEW)
        .outerjoin(
            review_requests, (review_requests.c.study_id == studies.c.id) & (analyses.c.label == NO_TUMOR)
        )
    )
    .where(analyses.c.id.in_(bindparam("ids", expanding=True)))
)
_SELECT_VIEWS_WITH_FEATURES = _SELECT_VIEWS.add_columns(FEATURES_TEXT.label("features"))
_SELECT_LESIONS = (
    select(lesions.c.analysis_id, *lesions.c[tuple(get_field_types(Lesion))])
    .where(lesions.c.analysis_id.in_(bindparam("ids", expanding=True)))
    .order_by(lesions.c.analysis_id, lesions.c.number)
)
# A tool's numbers describe the files that it was given, so they do not apply to an analysis of other files.
IS_MEASUREMENT_OF_ANALYSIS = (tool_measurements.c.study_id == analyses.c.study_id) & (
    tool_measurements.c.fingerprint.is_not_distinct_from(analyses.c.fingerprint)
)
_SELECT_MEASUREMENTS = (
    select(analyses.c.id, *tool_measurements.c["tool", "name", "value"])
    .where(IS_MEASUREMENT_OF_ANALYSIS, analyses.c.id.in_(bindparam("ids", expanding=True)))
    .order_by(*tool_measurements.c["tool", "name"])
)
_SELECT_CURRENT_ID = select(analyses.c.id).where(analyses.c.study_id == bindparam("id"), IS_CURRENT)
_SELECT_ID_ALIAS = union_all(
    *(
        select(table.c.study_id, table.c.batch_id).where(table.c.id == bindparam("id"))
        for table in (uploads, former_ids)
    )
)

# An unopened upload is listed as a queued study.
UPLOAD_STATUS = case((jobs.c.state == JobState.RUNNING, Status.RUNNING), else_=Status.QUEUED)
_UPLOAD_COLUMNS: dict[str, ColumnElement[Any]] = {
    **{column.name: column for column in (*batches.c["method", "model_checksum", "threshold"], *uploads.c)},
    **{column.name: column for column in jobs.c["stage", "failures", "fencing_token"]},
    **{
        "source": uploads.c.name,
        "status": UPLOAD_STATUS,
        "folder": null(),
        "models": literal({}, analyses.c.models.type),
    },
    **{
        "pipeline_version": literal(__version__),
        "current": literal(True),
        "version": literal(0),
        "attempts": literal(0),
    },
}
UNOPENED_UPLOADS = (
    select(
        *(
            _UPLOAD_COLUMNS.get(name, null()).label(name)
            for name in _SELECT_VIEWS_WITH_FEATURES.selected_columns.keys()  # noqa: SIM118
        )
    )
    .select_from(uploads.join(batches).outerjoin(jobs))
    .where(uploads.c.study_id.is_(None))
)


@dataclass(frozen=True)
class StudyView:
    """A study with one of its analyses.

    `id` is the study's, unless the view was requested by an id that resolves to a non-current analysis.
    `location` is the study's row of `locations` if it is shown for one batch.
    """

    id: int
    row: StudyRow
    lesions: list[JsonObject]
    location: Location | None = None
    measurements: dict[str, dict[str, float]] = field(default_factory=dict)


def load_analysis_views(
    connection: Connection,
    analysis_ids: Sequence[int],
    *,
    features: bool = False,
    batch_id: int | None = None,
) -> list[StudyView]:
    """Return the views of `analysis_ids` in that order, omitting those deleted concurrently."""
    if not analysis_ids:
        return []
    query = _SELECT_VIEWS_WITH_FEATURES if features else _SELECT_VIEWS
    rows = {row.analysis_id: row for row in connection.execute(query, {"ids": analysis_ids})}
    lesions_by_analysis = _load_lesions(
        connection, [analysis_id for analysis_id, row in rows.items() if row.label not in (None, NO_TUMOR)]
    )
    measurements: dict[int, dict[str, dict[str, float]]] = defaultdict(dict)
    for analysis_id, tool, name, value in connection.execute(_SELECT_MEASUREMENTS, {"ids": analysis_ids}):
        measurements[analysis_id].setdefault(tool, {})[name] = value
    location_by_study = {}
    if batch_id is not None:
        located = select(*Location.get_columns(locations)).where(
            locations.c.batch_id == batch_id, locations.c.study_id.in_([row.id for row in rows.values()])
        )
        location_by_study = {row.study_id: Location.from_row(row) for row in connection.execute(located)}
    return [
        StudyView(
            row.id,
            row,
            lesions_by_analysis[analysis_id],
            location_by_study.get(row.id),
            measurements[analysis_id],
        )
        for analysis_id in analysis_ids
        if (row := rows.get(analysis_id))
    ]


def load_upload_views(connection: Connection, query: Select[Any]) -> list[StudyView]:
    """Return the views of unopened uploads. `query` is `UNOPENED_UPLOADS` with further conditions."""
    return [StudyView(row.id, row, []) for row in connection.execute(query)]


def get_study_view(
    connection: Connection, study_id: int, analysis_id: int | None = None, *, features: bool = False
) -> StudyView:
    """Return a study with its current analysis, or with `analysis_id` if given. Raises `NotFound`.

    The id of an upload of an existing study resolves to that study's analysis in the upload's batch.
    """
    for _ in range(2):  # an upload may be opened between two of these queries
        if view := _find_study_view(connection, study_id, analysis_id, features):
            return view
    raise NotFound(
        f"there is no study {study_id}" + (f" with an analysis {analysis_id}" if analysis_id else "")
    )


def list_analysis_ids(connection: Connection, study_id: int) -> Sequence[int]:
    """Return the ids of the study's analyses, oldest first."""
    return connection.scalars(
        select(analyses.c.id).filter_by(study_id=study_id).order_by(analyses.c.id)
    ).all()


def _find_study_view(
    connection: Connection, requested_id: int, analysis_id: int | None, features: bool
) -> StudyView | None:
    study_id, batch_id = requested_id, None
    if (default_analysis_id := connection.scalar(_SELECT_CURRENT_ID, {"id": requested_id})) is None:
        study_id, batch_id = connection.execute(_SELECT_ID_ALIAS, {"id": requested_id}).first() or (
            requested_id,
            None,
        )
        if study_id is None:
            return next(
                iter(load_upload_views(connection, UNOPENED_UPLOADS.where(uploads.c.id == requested_id))),
                None,
            )
        default_analysis_id = (
            connection.scalar(select(locations.c.analysis_id).filter_by(batch_id=batch_id, study_id=study_id))
            or connection.scalar(_SELECT_CURRENT_ID, {"id": study_id})
            or max(list_analysis_ids(connection, study_id), default=0)
        )
    matches = load_analysis_views(
        connection, [analysis_id or default_analysis_id], features=features, batch_id=batch_id
    )
    if not matches or matches[0].id != study_id:
        return None
    return matches[0] if matches[0].row.current else replace(matches[0], id=requested_id)


def _load_lesions(connection: Connection, analysis_ids: Collection[int]) -> dict[int, list[JsonObject]]:
    lesions_by_analysis, names = defaultdict(list), tuple(get_field_types(Lesion))
    for analysis_id, *values in (
        connection.execute(_SELECT_LESIONS, {"ids": analysis_ids}) if analysis_ids else ()
    ):
        lesions_by_analysis[analysis_id].append(dict(zip(names, values, strict=True)))
    return lesions_by_analysis
