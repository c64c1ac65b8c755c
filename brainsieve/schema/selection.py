"""The filters that choose studies. The commands, the API, the client and the pages all take these."""

import re
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Annotated, Literal, NamedTuple

from brainsieve.errors import BrainsieveError, ReasonCode
from brainsieve.schema.findings import METHODS, Region, SequenceName, Side, Trend
from brainsieve.schema.records import LabelSource, Status, VerdictFilter

Method = Literal[METHODS]  # type: ignore[valid-type]

MOST_LISTED = 10_000
_PRIVATE = ("search", "patients", "accessions", "since", "until")
_MAX_MEASUREMENT_CONDITIONS = 16
_MEASUREMENT_CONDITION = re.compile(
    r"([^.]+)\.(.+?)(<=|>=|!=|==?|<|>) *([-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,2})?)", re.ASCII
)


class About(NamedTuple):
    """What a filter chooses, and the least and the most that it takes."""

    text: str
    least: float | None = None
    most: float | None = None


class MeasurementCondition(NamedTuple):
    """A comparison of a tool's measurement with `value`. `operator` is in SQL syntax."""

    tool: str
    name: str
    operator: str
    value: float


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The studies that meet every condition that is not None.

    Each comes with its current analysis; or with the one that `batch` answered with; or with its latest by
    `method` or `model_checksum`; or, with `history`, once with each.
    """

    id: Annotated[int | None, About("With this id.", 1, 2**53 - 1)] = None
    status: Annotated[Status | None, About("With this status.")] = None
    label: Annotated[str | None, About("With this final label, such as glioma.")] = None
    flagged: Annotated[bool | None, About("Whose final label is a tumour, or is no_tumor.")] = None
    final_label_source: Annotated[LabelSource | None, About("Whose final label has this source.")] = None
    model_label: Annotated[str | None, About("To which the model gave this label.")] = None
    model_flagged: Annotated[bool | None, About("That the model flagged, or that it cleared.")] = None
    min_probability: Annotated[float | None, About("With at least this probability of a tumour.", 0, 1)] = (
        None
    )
    min_volume: Annotated[float | None, About("With a tumour of at least this many mL.", 0, 10_000)] = None
    max_volume: Annotated[float | None, About("With a tumour of at most this many mL.", 0, 10_000)] = None
    region: Annotated[Region | None, About("Whose largest lesion lies there.")] = None
    side: Annotated[Side | None, About("Whose largest lesion is on this side.")] = None
    sequences: Annotated[list[SequenceName] | None, About("In which all of these were read.")] = None
    trend: Annotated[Trend | None, About("With this change since the patient's prior study.")] = None
    since: Annotated[date | None, About("Examined on this day or later.")] = None
    until: Annotated[date | None, About("Examined on this day or earlier.")] = None
    min_age: Annotated[int | None, About("Of a patient this old or older.", 0, 90)] = None
    max_age: Annotated[
        int | None, About("Of a patient this old or younger. 90 stands for any above.", 0, 150)
    ] = None
    sex: Annotated[Literal["F", "M", "O"] | None, About("Of a patient of this sex.")] = None
    patient: Annotated[int | None, About("Of the patient with this number.", 1, 2**53 - 1)] = None
    patients: Annotated[list[str] | None, About("With one of these patient IDs.")] = None
    accessions: Annotated[list[str] | None, About("With one of these accession numbers.")] = None
    search: Annotated[
        str | None, About("A whole accession number, patient ID, or name of a file or directory.")
    ] = None
    batch: Annotated[int | None, About("That this batch found.", 1, 2**53 - 1)] = None
    verdict: Annotated[VerdictFilter | None, About("With this verdict. pending is none or needs_review.")] = (
        None
    )
    for_review: Annotated[
        bool | None, About("Cleared, but in need of a verdict since the patient has a flagged prior study.")
    ] = None
    incomplete: Annotated[bool | None, About("Done, although a series was damaged or missing.")] = None
    sampled: Annotated[bool | None, About("Drawn at random for review, or not.")] = None
    reason: Annotated[str | None, About("With this reason, as batches group them.")] = None
    reason_code: Annotated[ReasonCode | None, About("Skipped or failed with this code.")] = None
    min_usable_fraction: Annotated[
        float | None, About("With at least this fraction of the brain usable.", 0, 1)
    ] = None
    max_usable_fraction: Annotated[
        float | None, About("With at most this fraction of the brain usable.", 0, 1)
    ] = None
    min_snr: Annotated[float | None, About("Whose noisiest series has at least this SNR.", 0, 10_000)] = None
    max_snr: Annotated[float | None, About("Whose noisiest series has at most this SNR.", 0, 10_000)] = None
    min_motion: Annotated[
        float | None, About("Whose worst series has at least this much motion.", 0, 10_000)
    ] = None
    max_motion: Annotated[
        float | None, About("Whose worst series has at most this much motion.", 0, 10_000)
    ] = None
    measurement: Annotated[
        list[str] | None, About("With each of these numbers from a tool, such as 'my-unet.volume_ml>=3'.")
    ] = None
    method: Annotated[Method | None, About("Analysed by this method.")] = None
    model_checksum: Annotated[str | None, About("Analysed by the model with this SHA-256.")] = None
    outdated: Annotated[bool | None, About("Done by an older segmenter or classifier, or not.")] = None
    history: Annotated[bool | None, About("Once for each analysis, not only the current one.")] = None

    def __post_init__(self) -> None:
        if max(len(self.patients or ()), len(self.accessions or ())) > MOST_LISTED:
            raise BrainsieveError(f"a list of patients or accessions may have {MOST_LISTED:,} entries")
        if len(self.measurement or ()) > _MAX_MEASUREMENT_CONDITIONS:
            raise BrainsieveError(f"`measurement` may have {_MAX_MEASUREMENT_CONDITIONS} conditions")
        for text in self.measurement or ():
            parse_measurement_condition(text)

    @property
    def given(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def for_audit(self) -> dict[str, object]:
        """The conditions in force, without those that may name a patient."""
        return {name: "withheld" if name in _PRIVATE else value for name, value in self.given.items()}


def parse_measurement_condition(text: str) -> MeasurementCondition:
    """Parse `TOOL.NAME>=3`. The name may contain dots and operators."""
    if (match := _MEASUREMENT_CONDITION.fullmatch(text.strip())) is None:
        raise BrainsieveError(
            "a measurement condition is TOOL.NAME, one of < <= = != >= >, and a number,"
            " such as 'my-unet.volume_ml>=3'; quote it in a shell"
        )
    tool, name, operator, value = match.groups()
    return MeasurementCondition(tool, name.strip(), operator.replace("==", "="), float(value))


def parse_day(text: str) -> date:
    """YYYY-MM-DD, `today`, `yesterday`, or such as `3 days ago` and `2 weeks ago`."""
    words = {"today": "0 days ago", "yesterday": "1 day ago"}.get(text.strip().lower(), text.strip().lower())
    if ago := re.fullmatch(r"(\d{1,4}) (day|week)s? ago", words):
        return date.today() - timedelta(int(ago[1]) * (7 if ago[2] == "week" else 1))
    try:
        return date.fromisoformat(words)
    except ValueError:
        raise BrainsieveError("a date is YYYY-MM-DD, today, yesterday, or such as '3 days ago'") from None
