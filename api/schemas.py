"""Request and response schemas. docs/results.md describes the fields of a study."""

from dataclasses import is_dataclass
from datetime import datetime
from functools import cache
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, StringConstraints, create_model

from brainsieve.db.admin.keys import Role
from brainsieve.schema import records
from brainsieve.schema.field_types import get_field_types, remove_none_type
from brainsieve.schema.records import Order
from brainsieve.schema.selection import MOST_LISTED, Method, Selection
from brainsieve.service.exports.tables import TableFormat

MAX_WAIT_SECONDS = 60
MAX_PATHS = 10_000
_MAX_ENUM_ITEMS = 16  # in a filter such as `sequences`

# PostgreSQL rejects NUL and integers over 63 bits. Pydantic itself rejects lone surrogates.
Text = Annotated[str, StringConstraints(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
Id = Annotated[int, Field(ge=1, lt=2**53)]
Threshold = Annotated[
    float, Field(gt=0, lt=1, description="The probability of a tumour from which a study is flagged.")
]
Version = Annotated[
    int,
    Field(ge=0, lt=2**31, description="The study's `version` as it was seen. If it has changed since: 409."),
]
Wait = Annotated[
    float,
    Field(
        ge=0,
        allow_inf_nan=False,
        description=f"Seconds to hold the answer until the work ends; at most {MAX_WAIT_SECONDS} are used.",
    ),
]
# ISO 8601, as in `scan --json`. `Time` is already a string; `DateTime` is serialised to one.
Time = Annotated[str, Field(json_schema_extra={"format": "date-time"})]
DateTime = Annotated[datetime, PlainSerializer(datetime.isoformat, Time)]


class StrictModel(BaseModel):
    """A misspelt name is refused. As a filter it would otherwise choose every study."""

    model_config = ConfigDict(extra="forbid")


class Paging(StrictModel):
    limit: int = Field(100, ge=1, le=1000)
    cursor: Text | None = Field(None, description="`next_cursor` from the page before.")


def _build_filter_field(hint: Any) -> tuple[Any, Any]:
    """Return the pydantic type and `Field` for the `Selection` field with the type hint `hint`."""
    value_type, metadata = remove_none_type(get_args(hint)[0]), get_args(hint)[1]
    constrained_types: dict[Any, Any] = {
        str: Text,
        list[str]: Annotated[list[Text], Field(max_length=MOST_LISTED)],
    }
    if get_origin(value_type) is list:
        constrained_types.setdefault(value_type, Annotated[value_type, Field(max_length=_MAX_ENUM_ITEMS)])
    field = Field(None, description=metadata.text, ge=metadata.least, le=metadata.most)
    return constrained_types.get(value_type, value_type) | None, field


_FILTERS: dict[str, Any] = {
    name: _build_filter_field(hint) for name, hint in get_field_types(Selection).items()
}


class Filters(create_model("Filters", __base__=StrictModel, **_FILTERS)):  # type: ignore[misc]
    def to_selection(self) -> Selection:
        return Selection(**{name: getattr(self, name) for name in _FILTERS})


class StudyQuery(Filters, Paging):
    order: Order = Field(
        "newest",
        description="`probability` lists analysed studies only: flagged before cleared, highest first."
        " So does `informative`: first the unlabelled ones that the model is least sure of.",
    )


class ExportQuery(Filters):
    format: TableFormat = "csv"
    pseudonymise: bool = False


class IgnoredFileQuery(Paging):
    reason: Text | None = Field(None, description="A key of the batch's `ignored`.")


class AuditQuery(Paging):
    actor: Text | None = None
    action: Text | None = None
    study_id: Id | None = None


class NewBatch(StrictModel):
    paths: list[Text] = Field(min_length=1, max_length=MAX_PATHS)
    method: Method | None = None
    threshold: Threshold | None = None


class Recomputation(StrictModel):
    """By default with the model and the threshold of the study's own analysis."""

    method: Method | None = None
    threshold: Threshold | None = None


class ComparisonQuery(StrictModel):
    before: Text | None = Field(
        None, description="A method, a release, `batch:ID`, or the start of a checksum."
    )
    after: Text | None = Field(None, description="The same. Default: each study's current analysis.")
    limit: int = Field(100, ge=1, le=1000)
    cursor: Id | None = Field(None, description="`next_cursor` from the page before.")


class Retry(StrictModel):
    status: Literal["failed", "cancelled", "skipped"] = "failed"
    reason: Text | None = None
    batch: Id | None = None


class Items[T](BaseModel):
    items: list[T]


class Page[T](Items[T]):
    next_cursor: str | None


@cache
def _create_record_model(
    record: type, name: str = "", excluded_fields: tuple[str, ...] = records.DETAIL_FIELDS
) -> Any:
    """Create the pydantic model of a dataclass in `brainsieve.schema.records`.

    Fields with a default are optional, since old results may lack them. `excluded_fields` applies only to
    `Study`.
    """
    field_definitions: dict[str, Any] = {
        field: (_convert_type_hint(hint), getattr(record, field, ...))
        for field, hint in get_field_types(record).items()
        if record is not records.Study or field not in excluded_fields
    }
    return create_model(name or record.__name__, __doc__=record.__doc__, **field_definitions)


def _convert_type_hint(hint: Any) -> Any:
    """Convert a record's type hint to a pydantic type, recursing into unions, lists and dataclasses."""
    if hint == records.Time:
        return Time
    if get_origin(hint) in (Union, UnionType):
        return Union[tuple(map(_convert_type_hint, get_args(hint)))]  # noqa: UP007
    if get_origin(hint) is list:
        return list[_convert_type_hint(get_args(hint)[0])]  # type: ignore[misc]
    return _create_record_model(hint) if isinstance(hint, type) and is_dataclass(hint) else hint


Verdict = _create_record_model(records.Verdict)
Study = _create_record_model(records.Study)
History = _create_record_model(records.History)
Comment = _create_record_model(records.Comment)
StudyDetail = _create_record_model(records.Study, "StudyDetail", ())
Summary = _create_record_model(records.Summary)
Batch = _create_record_model(records.Batch)
Comparison = _create_record_model(records.Comparison)
UnmatchedIds = _create_record_model(records.UnmatchedIds)
Batches, Comparisons = (Page.__class_getitem__(model) for model in (Batch, Comparison))
Tombstones = Page.__class_getitem__(_create_record_model(records.Tombstone))


class Studies(Page[Study]):  # type: ignore[valid-type]
    """`unmatched` is null except on the first page."""

    unmatched: UnmatchedIds | None  # type: ignore[valid-type]


class IgnoredFile(BaseModel):
    source: str
    reason: str


class Reason(BaseModel):
    status: Literal["skipped", "failed"]
    reason: str
    count: int


class Retried(BaseModel):
    retried: int


class Worker(BaseModel):
    name: str
    host: str
    pid: int
    version: str
    stages: list[str]
    concurrency: int
    busy: int
    local: bool
    started_at: Time


class Caller(BaseModel):
    name: str
    role: Role


class Event(BaseModel):
    id: int
    at: DateTime
    actor: str
    action: str
    study_id: int | None
    batch_id: int | None
    detail: dict[str, Any]


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class Readiness(Health):
    broker: Literal["up", "down", "none"]
