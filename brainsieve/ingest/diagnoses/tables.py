"""Reads a file of diagnoses, and a site's map of terms to labels."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from brainsieve.errors import BrainsieveError, TooLarge
from brainsieve.ingest import csv_tables
from brainsieve.ingest.csv_tables import Row, normalize_heading
from brainsieve.ingest.diagnoses.cells import clean_cell, parse_dates, parse_identifier, restore_code
from brainsieve.ingest.diagnoses.mapping import map_diagnosis, normalize_term
from brainsieve.ingest.workbooks import read_sheets
from brainsieve.schema.diagnoses import MAX_ROW_COUNT, Diagnosis, RowCause, RowProblem
from brainsieve.schema.findings import HEALTHY_WORDS, NO_TUMOR, UNSURE_TYPE, parse_label_name
from brainsieve.schema.search_terms import TermKind


def _combine_headings(first_words: str, second_words: str) -> list[str]:
    """Return each pair of the comma-separated words."""
    return [f"{first} {second}" for first in first_words.split(",") for second in second_words.split(",")]


# The columns whose cells together are the diagnosis.
_DIAGNOSIS_COLUMNS = {
    "morphology": _combine_headings(
        "morphology,icd-o-3 morphology,icd-o morphology,icd-o-3,icd-o,histology,histologic type",
        ",code,icd-o-3",
    ),
    "icd-10": _combine_headings("icd-10,icd-10-cm,icd,icd-10 diagnosis", ",code"),
    "topography": _combine_headings(
        "topography,icd-o-3 topography,primary site,tumor site,tumour site", ",code"
    ),
}
_DIAGNOSIS_HEADINGS = [
    *_combine_headings(
        "diagnosis,final diagnosis,primary diagnosis,pathology diagnosis,histological diagnosis,"
        "who diagnosis,diagnoses,diagnose,dx,pathology,histopathology,tumor type,tumour type",
        ",text,name,description,code,icd-10,icd-o-3",
    ),
    *(heading for headings in _DIAGNOSIS_COLUMNS.values() for heading in headings),
    "label",
]
_DATE_HEADINGS = [
    *_combine_headings(
        "diagnosis,dx,diag,incidence,pathology,biopsy,surgery,report,study,scan,exam,mri", "date"
    ),
    *_combine_headings(
        "date,date of", "diagnosis,dx,initial diagnosis,biopsy,surgery,report,study,scan,exam"
    ),
    *("diagnosed", "diagnosed on", "datum", "diagnosedatum"),
]
_OTHER_DATE_HEADING = re.compile(
    "birth|geburt|death|died|follow|contact|updat|valid|candidat|export|creat|modif|ent(ry|er)"
)
# From the most specific, which is used if a row has several.
_IDENTIFIER_KINDS = {
    "accession": TermKind.ACCESSION,
    "source": TermKind.NAME,
    "patient_id": TermKind.PATIENT_ID,
}
_COLUMNS = {
    "diagnosis": _DIAGNOSIS_HEADINGS,
    **_DIAGNOSIS_COLUMNS,
    "accession": [*csv_tables.ACCESSION_HEADINGS, *_combine_headings("accession,acc", "num,nr,id")],
    "source": [*_combine_headings("source,file,image", ",name,path"), "path", "directory", "folder"],
    "patient_id": [
        *csv_tables.PATIENT_HEADINGS[:-1],
        *_combine_headings("patient,pat,subject,hospital,medical record", "id,number,no,nr,mrn"),
        *("pid", "patient", "subject"),
    ],
}
_MAP_COLUMNS = {"term": ["diagnosis", "code", "text", "name", "from"], "label": ["to", "type", "class"]}


class TableFile(NamedTuple):
    """The `content` of a CSV or Excel file. `path` is used only to name it."""

    path: Path
    content: bytes


@dataclass(frozen=True, slots=True)
class DiagnosisRow:
    """A data row, with the `Diagnosis` that it gives or the cause for which it gives none.

    `value` is the cell that the cause refers to; with a `Diagnosis`, the identifier.
    """

    sheet: str | None
    line: int
    value: str
    outcome: Diagnosis | RowCause

    def build_problem(self, cause: RowCause) -> RowProblem:
        return RowProblem(self.sheet, self.line, cause, cause.text, self.value)


def read_diagnoses(
    file: TableFile, site_terms: Mapping[str, str], site_labels: Collection[str]
) -> list[DiagnosisRow]:
    """Return the rows of each sheet that has the required columns. See `map_diagnosis` for the parameters."""
    get_label = cache(lambda cells: map_diagnosis(cells, site_terms, site_labels))
    sheets, rows = read_sheets(*file), list[DiagnosisRow]()
    if sum(text.count("\n") - text.count("\n\n") for text in sheets.values()) > 4 * MAX_ROW_COUNT:
        raise _build_size_error(file)  # before the lines are parsed
    for sheet, text in sheets.items():
        rows += _read_sheet(
            file.path if sheet is None else Path(f"{file.path.name}, sheet {sheet}"), sheet, text, get_label
        )
    if len(rows) > MAX_ROW_COUNT:
        raise _build_size_error(file)
    if not rows:
        raise BrainsieveError(
            f"{file.path.name} has no rows under a header that names the column diagnosis, and one of"
            " accession, patient_id and source"
        )
    return rows


def read_site_terms(file: TableFile) -> dict[str, str]:
    """Return the labels of a map file by `normalize_term`. Without a header, it must have two columns."""
    terms: dict[str, str] = {}
    for text in read_sheets(*file).values():
        rows = csv_tables.parse_table(file.path, text, _MAP_COLUMNS, _MAP_COLUMNS)
        if rows is None:
            delimiter = max(
                "\t;|,", key=lambda candidate: sum(candidate in line for line in text.split("\n"))
            )
            rows = csv_tables.parse_table(
                file.path, f"term{delimiter}label\n{text}", _MAP_COLUMNS, _MAP_COLUMNS
            )
            rows = [Row(row.line - 1, row.cells) for row in rows or ()]
        for row in rows:
            term = normalize_term(restore_code(clean_cell(row.cells["term"])))
            try:
                label = _parse_label(row.cells["label"])
            except BrainsieveError as error:
                raise BrainsieveError(f"{file.path.name}, row {row.line}: {error}") from None
            if terms.setdefault(term, label) != label:
                raise BrainsieveError(
                    f"{file.path.name}, row {row.line}: an earlier row gives this term another label"
                )
    if not terms:
        raise BrainsieveError(f"{file.path.name} has no rows under the columns term and label")
    return terms


def _parse_label(text: str) -> str:
    word = normalize_heading(text)
    if word in HEALTHY_WORDS and word != "none":  # which may mean "no label"
        return NO_TUMOR
    return UNSURE_TYPE if word in ("tumor", "tumour") else parse_label_name(text)


def _build_size_error(file: TableFile) -> TooLarge:
    return TooLarge(f"{file.path.name} has over {MAX_ROW_COUNT:,} rows; split it")


def _read_sheet(
    path: Path, sheet: str | None, text: str, get_label: Callable[[tuple[str, ...]], str | RowCause]
) -> Iterator[DiagnosisRow]:
    """Yield nothing for a sheet without the required columns, such as a legend."""
    for required in (("diagnosis", name) for name in _IDENTIFIER_KINDS):
        if header := csv_tables.find_header(path, text, _COLUMNS, required):
            break
    else:
        return
    date_heading = _find_date_heading(header.cells)
    columns = _COLUMNS | {"date": [date_heading] if date_heading else []}
    rows = csv_tables.parse_table(path, text, columns, required, multiline=["diagnosis"]) or []
    rows = [
        Row(row.line, {name: cell and clean_cell(cell) for name, cell in row.cells.items()}) for row in rows
    ]
    # A date is irrelevant in a row that names the study itself.
    patient_rows = [row for row in rows if not (row.cells["accession"] or row.cells["source"])]
    if patient_rows and not date_heading:
        _refuse_unknown_date_column(path, header.cells)
    date_lines = {row.cells["date"]: row.line for row in reversed(patient_rows) if row.cells["date"]}
    dates = parse_dates(dict(sorted(date_lines.items(), key=lambda item: item[1])), date_heading, path.name)
    zero_padded_columns = {
        name for name in _IDENTIFIER_KINDS if any(re.fullmatch(r"0\d+", row.cells[name]) for row in rows)
    }
    for row in rows:
        cells = (
            restore_code(row.cells[name]) for name in ("diagnosis", *_DIAGNOSIS_COLUMNS) if row.cells[name]
        )
        diagnosis_cells = tuple(dict.fromkeys(cells))
        if isinstance(label := get_label(diagnosis_cells), RowCause):
            yield DiagnosisRow(sheet, row.line, "; ".join(diagnosis_cells), label)
        else:
            yield DiagnosisRow(
                sheet, row.line, *_build_diagnosis(row.cells, label, dates, zero_padded_columns)
            )


def _build_diagnosis(
    cells: Mapping[str, str],
    label: str,
    dates: Mapping[str, str | None],
    zero_padded_columns: Collection[str],
) -> tuple[str, Diagnosis | RowCause]:
    """Return the `value` and the `outcome` of a `DiagnosisRow`."""
    if (column := next((name for name in _IDENTIFIER_KINDS if cells[name]), None)) is None:
        return "", RowCause.NO_IDENTIFIER
    identifier, is_number = parse_identifier(cells[column])
    if identifier is None:
        return cells[column], RowCause.ROUNDED_IDENTIFIER
    may_lack_zeros = is_number or column not in zero_padded_columns
    kind, patient_id, day = _IDENTIFIER_KINDS[column], None, None
    if kind is not TermKind.PATIENT_ID:
        patient_id = parse_identifier(cells["patient_id"])[0] or None
    elif cells["date"] and (day := dates[cells["date"]]) is None:
        return cells["date"], RowCause.INVALID_DATE
    return identifier, Diagnosis(kind, identifier, label, may_lack_zeros, patient_id, day)


def _find_date_heading(headings: Sequence[str]) -> str:
    """Return the heading of the date column, or "". It may end in a format, as in `Date (dd/mm/yyyy)`."""
    by_name = {
        re.sub("(dd|mm|yy)+$", "", normalize_heading(heading)): heading for heading in reversed(headings)
    }
    names = map(normalize_heading, ("date", *_DATE_HEADINGS))
    return next((by_name[name] for name in names if name in by_name), "")


def _refuse_unknown_date_column(path: Path, headings: Sequence[str]) -> None:
    """If such a column were ignored, each diagnosis would label its patient's studies of any date."""
    for heading in headings:
        name = normalize_heading(heading)
        if re.search(
            "date|datum|year(of)?d(ia|x)|(diagnosis|dx)year", name
        ) and not _OTHER_DATE_HEADING.search(name):
            raise BrainsieveError(
                f"{path.name}: the column {heading!r} may be the date of the diagnosis; name it 'date' if it"
                " is, and else remove it"
            )
