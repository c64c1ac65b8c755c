"""A self-contained HTML report of a batch: no scripts, no external assets, and a bounded size."""

import base64
import heapq
import io
import json
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from PIL import Image

from brainsieve.db.record.analyses import derive_cause
from brainsieve.pipeline import preview
from brainsieve.private_files import open_private_file
from brainsieve.schema.doubts import IdentityDoubt
from brainsieve.schema.findings import NO_TUMOR, UNSURE_TYPE
from brainsieve.schema.records import Batch, Status
from brainsieve.service.presenters.studies import Json

ReadPreview = Callable[[Json, str], bytes | None]

MAX_FLAGGED = 2000
MAX_FLAGGED_THUMBNAILS = 200
MAX_CLEARED = 48
MAX_REASONS = 200
MAX_EXAMPLES = 5  # studies listed per reason
_MAX_NOTES = 20  # per study
_THUMBNAIL_SIZE_PX = 256

_LABEL_NAMES = {NO_TUMOR: "No tumour", UNSURE_TYPE: "Tumour, type unsure"}


def write_report(path: Path, batch: Batch, studies: Iterable[Json], read_preview: ReadPreview) -> None:
    """Write the report on `batch` to `path`, with mode 0600. `studies` are the lines of `scan --json`.

    Consecutive lines of one study, one per location, count once. Every study is counted, but only those with
    the highest tumour probability are shown, so memory use and file size are bounded. `read_preview(study,
    name)` returns the content of one of `preview.FILES`, or None if it is missing.
    """
    totals = _Totals()
    for _, lines in groupby(studies, key=lambda study: study["id"]):
        study, *other_lines = lines
        copies = [copy["source"] for copy in other_lines]
        totals.add(study | {"copies": copies[:MAX_EXAMPLES], "copy_count": len(copies)})
    environment = create_environment()
    environment.filters.update(quality=_format_quality, notes=_list_notes)
    flagged = totals.flagged.list_by_probability()
    page = environment.get_template("report.html").generate(
        batch=batch,
        totals=totals,
        with_thumbnail=flagged[:MAX_FLAGGED_THUMBNAILS],
        listed=flagged[MAX_FLAGGED_THUMBNAILS:],
        for_review=totals.for_review.list_by_probability(),
        cleared=totals.cleared.list_by_probability(),
        reasons=sorted(
            totals.reasons.items(), key=lambda item: (item[0][0] != Status.FAILED, -item[1].count)
        ),
        load_thumbnail=lambda study: _load_thumbnail(study, read_preview),
        created_at=datetime.now(UTC),
    )
    # A file name that is invalid UTF-8 contains surrogates, which strict encoding rejects.
    with open_private_file(path) as file:
        file.writelines(chunk.encode(errors="replace") for chunk in page)


def create_environment() -> Environment:
    """Return an environment for the report templates, with the filters `count`, `percent` and `label`."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(count="{:,}".format, percent=_format_percent, label=_format_label)
    return environment


@dataclass
class _Ranking:
    """Counts studies, and retains the `limit` with the highest tumour probability. Earlier ones win ties."""

    limit: int
    count: int = 0
    _heap: list[tuple[float, int, Json]] = field(default_factory=list)

    def add(self, study: Json) -> None:
        self.count += 1
        heapq.heappush(self._heap, (study["tumor_probability"], -self.count, study))
        if len(self._heap) > self.limit:
            heapq.heappop(self._heap)

    def list_by_probability(self) -> list[Json]:
        return [study for _, _, study in sorted(self._heap, reverse=True)]


@dataclass
class _ReasonGroup:
    count: int = 0
    examples: list[Json] = field(default_factory=list)


class _Totals:
    def __init__(self) -> None:
        self.statuses: Counter[str] = Counter()
        self.incomplete_count = 0
        self.cautions: Counter[str] = Counter()
        self.models: set[tuple[str, str]] = set()
        self.flagged = _Ranking(MAX_FLAGGED)
        self.for_review = _Ranking(MAX_FLAGGED_THUMBNAILS)
        self.cleared = _Ranking(MAX_CLEARED)
        self.reasons: dict[tuple[str, str], _ReasonGroup] = {}

    def add(self, study: Json) -> None:
        status = study["status"]
        self.statuses[status] += 1
        self.incomplete_count += bool(study["unreadable_series_count"])
        self.models.add((study["method"], study["model_checksum"]))
        if study["review_reason"]:
            self.for_review.add(study)
            return
        if status == Status.DONE:
            is_cleared = study["final_label"] == NO_TUMOR
            self.cautions.update(filter(None, [study["caution"] if is_cleared else None]))
            (self.cleared if is_cleared else self.flagged).add(study)
            return
        key = (status, derive_cause(study["reason"]) or "not finished when this report was written")
        if key not in self.reasons and len(self.reasons) >= MAX_REASONS:
            key = (status, "other reasons")
        reason = self.reasons.setdefault(key, _ReasonGroup())
        reason.count += 1
        if len(reason.examples) < MAX_EXAMPLES:
            reason.examples.append(study)


@dataclass(frozen=True)
class _Thumbnail:
    layout: preview.SheetLayout
    jpeg_base64: str
    outline: str


def _load_thumbnail(study: Json, read_preview: ReadPreview) -> _Thumbnail | None:
    """Crop the study's key slice from its sprite sheet. Return None if the preview is missing."""
    layout_json, sheet = read_preview(study, preview.LAYOUT), read_preview(study, preview.SHEET)
    if layout_json is None or sheet is None:
        return None
    layout = preview.SheetLayout(**json.loads(layout_json))
    top = layout.key * layout.height
    tile = Image.open(io.BytesIO(sheet)).crop((0, top, layout.width, top + layout.height))
    tile.thumbnail((_THUMBNAIL_SIZE_PX, _THUMBNAIL_SIZE_PX))
    jpeg = io.BytesIO()
    tile.save(jpeg, "JPEG")
    outline = "" if study["final_label"] == NO_TUMOR else layout.outlines[layout.key]
    return _Thumbnail(layout, base64.b64encode(jpeg.getvalue()).decode(), outline)


def _list_notes(study: Json) -> list[str]:
    """Return the notes of `study`, such as a damaged series, except those that are shown in another form."""
    shown_texts = {IdentityDoubt(doubt).text for doubt in study["doubts"] or ()}
    notes = [
        note
        for note in study["notes"] or ()
        if note not in shown_texts and note not in (study["caution"] or "")
    ]
    return (
        notes
        if len(notes) <= _MAX_NOTES
        else [*notes[:_MAX_NOTES], f"and {len(notes) - _MAX_NOTES} more notes"]
    )


def _format_quality(study: Json) -> str:
    """Return the quality figures of `study` as one line, which is empty if it has none."""
    formats = {"usable_fraction": "{:.1%} usable", "min_snr": "SNR {:.0f}", "max_motion": "motion {:.2f}"}
    return " · ".join(text.format(study[name]) for name, text in formats.items() if study[name] is not None)


def _format_label(label: str) -> str:
    return _LABEL_NAMES.get(label, label[:1].upper() + label[1:].replace("_", " "))


def _format_percent(probability: float) -> str:
    """Format `probability` as a percentage, without ever rounding to 0% or 100%."""
    return ">99%" if probability > 0.99 else "<1%" if probability < 0.01 else f"{probability:.0%}"
