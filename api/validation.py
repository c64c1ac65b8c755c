"""Routes that score the stored results against verdicts and reference diagnoses."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import Field

from brainsieve.api.auth import Reader
from brainsieve.api.dependencies import ServiceDep
from brainsieve.api.problems import describe_content
from brainsieve.api.schemas import Filters
from brainsieve.schema.validation import DEFAULT_TARGET_SENSITIVITY, REPORT_FILE_NAME, Validation

MAX_STUDY_COUNT = 250_000
_REPORT_RESPONSES = describe_content("text/html")

router = APIRouter(prefix="/v1/validation", tags=["results"])


class ValidationQuery(Filters):
    sensitivity: float = Field(
        DEFAULT_TARGET_SENSITIVITY, gt=0, le=1, description="The sensitivity that `threshold` must reach."
    )


@router.get("")
def get_validation(
    service: ServiceDep, key: Reader, query: Annotated[ValidationQuery, Query()]
) -> Validation:
    """Sensitivity, specificity and precision of the model's own answers. `notes` explains each null."""
    from brainsieve.service.validation.validating import validate_results  # it loads NumPy

    return validate_results(
        service, query.to_selection(), query.sensitivity, actor=key.name, max_study_count=MAX_STUDY_COUNT
    )


@router.post("")
def search_validation(service: ServiceDep, key: Reader, query: ValidationQuery) -> Validation:
    """The same, with the filters in the body."""
    return get_validation(service, key, query)


@router.get("/report", response_class=Response, responses=_REPORT_RESPONSES)
def get_validation_report(
    service: ServiceDep, key: Reader, query: Annotated[ValidationQuery, Query()]
) -> Response:
    """The validation as one self-contained HTML file, with plots."""
    from brainsieve.api.review.validation_report import render_validation_report  # it loads Pillow

    return Response(
        render_validation_report(get_validation(service, key, query), query.to_selection()),
        headers={"Content-Disposition": f'attachment; filename="{REPORT_FILE_NAME}"'},
        media_type="text/html",
    )


@router.post("/report", response_class=Response, responses=_REPORT_RESPONSES)
def search_validation_report(service: ServiceDep, key: Reader, query: ValidationQuery) -> Response:
    """The same, with the filters in the body."""
    return get_validation_report(service, key, query)
