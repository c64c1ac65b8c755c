"""Encodes a cohort as `(relative path, content)` pairs, wherever they are then written."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

from brainsieve.db.queries.views import StudyView
from brainsieve.schema.findings import SequenceName
from brainsieve.schema.jobs import CohortFormat
from brainsieve.schema.records import Status
from brainsieve.service.context import Service
from brainsieve.service.exports.cohorts.bids import BidsLayout
from brainsieve.service.exports.cohorts.members import (
    CohortStudy,
    StudyMetadata,
    add_tool_masks,
    load_series,
    prepare_study,
)
from brainsieve.service.exports.cohorts.nnunet import NnUnetLayout
from brainsieve.service.exports.omissions import EXPORT_ERRORS, Excluded, StudyOutcome, encode_omission_lists
from brainsieve.service.exports.pseudonyms import Pseudonyms
from brainsieve.service.presenters.studies import serialize_study


class Layout(Protocol):
    """A directory layout. Its methods return `(path relative to the output directory, content)` pairs."""

    def encode_study(self, metadata: StudyMetadata, study: CohortStudy) -> Iterable[tuple[str, bytes]]:
        """Encode one study, or raise `Excluded`. Appends a reason to `study.left_out` per omitted series."""

    def encode_tables(self, studies: Sequence[StudyMetadata]) -> Iterable[tuple[str, bytes]]:
        """Encode the index files for the exported `studies`, which are sorted oldest first per patient."""


def create_layout(export_format: CohortFormat, channels: list[SequenceName], pseudonymise: bool) -> Layout:
    return BidsLayout(pseudonymise) if export_format == "bids" else NnUnetLayout(channels)


def build_metadata(service: Service, views: Iterable[StudyView], pseudonymise: bool) -> list[StudyMetadata]:
    pseudonyms, metadata = Pseudonyms.for_site(service.engine), []
    for view in views:
        fields = serialize_study(view, service.store)
        if pseudonymise:
            fields = pseudonyms.apply(fields, view.row.namespace)
        metadata.append(StudyMetadata.from_json(fields, view.row.outlined_by))
    return metadata


def encode_study(
    service: Service,
    view: StudyView,
    metadata: StudyMetadata,
    layout: Layout,
    pseudonymise: bool,
    retried_errors: tuple[type[Exception], ...] = (),
) -> tuple[StudyOutcome, dict[str, bytes]]:
    """Return a study's outcome, and its files by relative path.

    Each of `EXPORT_ERRORS` becomes the outcome, except `retried_errors`, which are raised.
    """
    try:
        if view.row.status != Status.DONE:
            raise Excluded(f"it has no result: it is {view.row.status}")
        study = prepare_study(service, view, *load_series(service, view), anonymise=pseudonymise)
        if isinstance(layout, BidsLayout):
            study = add_tool_masks(service, view, study, anonymise=pseudonymise)
        files = dict(layout.encode_study(metadata, study))
    except retried_errors:
        raise
    except EXPORT_ERRORS as error:
        return StudyOutcome.from_error(error, list_cause=not pseudonymise), {}
    return StudyOutcome(list(files), study.left_out, study.cleaned), files


def encode_index_files(
    layout: Layout, exported_studies: Sequence[StudyMetadata], outcomes: Mapping[int, StudyOutcome]
) -> dict[str, bytes]:
    """Return the files that describe the whole cohort. `outcomes` is keyed by study id."""
    return encode_omission_lists(dict(sorted(outcomes.items()))) | dict(
        layout.encode_tables(exported_studies)
    )
