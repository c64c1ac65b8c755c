"""Reads CSV files exported from spreadsheets: training labels, diagnoses and lists of IDs.

The delimiter may be a comma, semicolon, tab or vertical bar. A byte-order mark, blank rows, title rows above
the header, and the case and spacing of column names are ignored. Imports no imaging library.
"""

import codecs
import csv
import io
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from brainsieve.errors import BrainsieveError

MAX_BYTES = 256 << 20
ACCESSION_HEADINGS = ["accession number", "accession no", "acc", "acc no"]
PATIENT_HEADINGS = ["mrn", "medical record number", "participant_id", "patient"]
_DELIMITERS = ",;\t|"
_MAX_HEADER_SEARCH_ROWS = 20  # rows that are not blank
# Our exports put an apostrophe between these two patterns. The last four characters are full-width.
CELL_START_PATTERN, FORMULA_PATTERN = r"^|[;\t\r\n]", '[ "]*[-=+@\uff0d\uff1d\uff0b\uff20]'
_FORMULA_ESCAPE = re.compile(f"({CELL_START_PATTERN})'(?={FORMULA_PATTERN})")

_NumberedRows = list[tuple[int, list[str]]]


@dataclass(frozen=True)
class Row:
    """A data row at the 1-based `line`. `cells` has every requested column, stripped; "" if it is absent."""

    line: int
    cells: dict[str, str]


class Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]


def normalize_heading(name: str) -> str:
    """Return `name` without case, spaces or punctuation, so that `Patient ID` equals `patient_id`."""
    return re.sub(r"[\W_]+", "", name.casefold())


def read_table(path: Path, columns: Mapping[str, Collection[str]], required: Collection[str]) -> list[Row]:
    """Return the data rows. `columns` maps each column name to its aliases; other columns are ignored."""
    rows = parse_table(path, decode_text(path, read_content(path)), columns, required)
    if rows is None:
        raise BrainsieveError(
            f"{path.name} has no header row that names the columns {' and '.join(required)}, "
            "separated by commas, semicolons or tabs"
        )
    return rows


def read_column(path: Path, name: str, aliases: Collection[str] = ()) -> list[str]:
    """Return the distinct values of the column `name`, or of a single-column file without a header."""
    text = decode_text(path, read_content(path))
    rows = parse_table(path, text, {name: aliases}, [name])
    if rows is not None:
        values = [row.cells[name] for row in rows]
    else:
        delimiter = max(_DELIMITERS, key=text.count)
        values = []
        for line, cells in _parse_rows(path, text, delimiter):
            if len(non_empty := [cell for cell in cells if cell]) > 1:
                raise BrainsieveError(
                    f"{path.name}, line {line}: several values in one row; "
                    f"give one in each row, or put the header {name!r} above the right column"
                )
            _require_single_lines(path, line, non_empty)
            values += non_empty
    if not any(values):
        raise BrainsieveError(f"{path.name} lists no {name}")
    return list(dict.fromkeys(remove_formula_escapes(value) for value in values if value))


def read_content(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BrainsieveError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > MAX_BYTES:
        raise BrainsieveError(f"{path.name} is larger than {MAX_BYTES >> 20} MB, the limit for a list")
    return content


def decode_text(path: Path, content: bytes, *legacy_encodings: str) -> str:
    """Return `content` with universal newlines, as UTF-16, UTF-8 or else one of `legacy_encodings`."""
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # Excel's "Unicode text"
    for encoding in ("utf-16",) if is_utf16 else ("utf-8-sig", *legacy_encodings):
        with suppress(UnicodeError):
            if "\0" not in (text := io.TextIOWrapper(io.BytesIO(content), encoding).read()):
                return text
    raise BrainsieveError(f"{path.name} is not UTF-8 text; in a spreadsheet, save it as CSV UTF-8")


def remove_formula_escapes(value: str) -> str:
    """Remove the apostrophes that our CSV exports insert before formulas."""
    return _FORMULA_ESCAPE.sub(r"\1", value)


def _parse_rows(
    path: Path, text: str, delimiter: str, *, first_line: int = 1, sample_size: int | None = None
) -> _NumberedRows:
    """Return the first line's number and the cells of each non-blank row, from `first_line` on.

    With `sample_size`, only that many rows are read, and stray quotes are accepted: `delimiter` is a guess.
    """
    if is_strict := sample_size is None:  # a strict reader refuses spaces after a closing quote
        text = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', text, flags=re.MULTILINE)
    lines = islice(io.StringIO(text), first_line - 1, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=is_strict)
    rows: _NumberedRows = []
    line = first_line
    try:
        for raw in reader:
            if any(cells := [cell.strip() for cell in raw]):
                rows.append((line, cells))
            if len(rows) == sample_size:
                break
            line = first_line + reader.line_num
    except csv.Error as error:
        raise BrainsieveError(f"{path.name}, line {line}: {error}; is a quote left open?") from error
    return rows


def _require_single_lines(path: Path, line: int, cells: Iterable[str]) -> None:
    if any("\n" in cell for cell in cells):
        raise BrainsieveError(f"{path.name}, line {line}: a value spans several lines; is a quote left open?")


def find_header(
    path: Path, text: str, columns: Mapping[str, Collection[str]], required: Collection[str]
) -> Header | None:
    """Return the row that has all `required` column names, if there is one."""
    headers = [
        Header(line, delimiter, cells)
        for delimiter in _DELIMITERS
        for line, cells in _parse_rows(path, text, delimiter, sample_size=_MAX_HEADER_SEARCH_ROWS)
        if _find_column_indices(cells, columns).keys() >= set(required)
    ]
    # A title may repeat a column's name; the header is the widest such row, or the last on a tie.
    return max(headers, key=lambda header: (len(header.cells), header.line), default=None)


def parse_table(
    path: Path,
    text: str,
    columns: Mapping[str, Collection[str]],
    required: Collection[str],
    *,
    multiline: Collection[str] = (),
) -> list[Row] | None:
    """Return the data rows, or None if no row has all `required` column names.

    Only the values of the columns `multiline` may contain line breaks.
    """
    if (found := find_header(path, text, columns, required)) is None:
        return None
    header_line, delimiter, _ = found
    (_, header), *body = _parse_rows(path, text, delimiter, first_line=header_line)
    column_indices = _find_column_indices(header, columns)
    for name, indices in column_indices.items():
        if len(indices) > 1:
            raise BrainsieveError(f"{path.name}, line {header_line}: two columns are named {name!r}")
    rows = []
    for line, cells in body:
        if any(cells[len(header) :]):
            raise BrainsieveError(
                f"{path.name}, line {line}: {len(cells)} cells under a header of {len(header)}; "
                f"put quotes around a value that holds {delimiter!r}"
            )
        if cells != header:
            padded = cells + [""] * len(header)
            values = {
                name: padded[column_indices[name][0]] if name in column_indices else "" for name in columns
            }
            _require_single_lines(path, line, (values[name] for name in values if name not in multiline))
            rows.append(Row(line, values))
    return rows


def _find_column_indices(header: list[str], columns: Mapping[str, Collection[str]]) -> dict[str, list[int]]:
    """Return each column's indices in `header`. Its name takes precedence, then its aliases in order."""
    names = [normalize_heading(cell) for cell in header]
    column_indices = {}
    for name, aliases in columns.items():
        heading = next(
            (spelling for spelling in map(normalize_heading, (name, *aliases)) if spelling in names), None
        )
        if heading is not None:
            column_indices[name] = [index for index, other in enumerate(names) if other == heading]
    return column_indices
