"""Converts Excel workbooks to CSV text, so that `csv_tables` parses both alike."""

import csv
import io
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from brainsieve.errors import BrainsieveError, TooLarge
from brainsieve.ingest.csv_tables import MAX_BYTES, decode_text

_ZIP_SIGNATURE, _XLS_SIGNATURE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_MAX_UNPACKED_BYTES = 2 * MAX_BYTES
_MAX_CELL_COUNT = 20_000_000  # in each sheet, empty ones included


def read_sheets(path: Path, content: bytes) -> dict[str | None, str]:
    """Return each visible sheet as CSV, by name; or the text of a CSV file under the key None.

    A sheet's row N is line N. A numeric cell keeps its decimal point, as in `123.0`, and a date is ISO 8601.
    """
    if not content.startswith((_ZIP_SIGNATURE, _XLS_SIGNATURE)):
        return {None: decode_text(path, content, "cp1252")}
    try:
        members = ZipFile(io.BytesIO(content)).infolist() if content.startswith(_ZIP_SIGNATURE) else []
        if sum(member.file_size for member in members) > _MAX_UNPACKED_BYTES:
            raise TooLarge(f"{path.name} unpacks to over {_MAX_UNPACKED_BYTES >> 20} MB; save it as CSV")
        with CalamineWorkbook.from_filelike(io.BytesIO(content)) as workbook:
            return {
                sheet.name: _encode_csv(path, workbook.get_sheet_by_name(sheet.name, load_merged_cells=False))
                for sheet in workbook.sheets_metadata
                if sheet.visible == SheetVisibleEnum.Visible
            }
    except (CalamineError, BadZipFile, NotImplementedError, UnicodeError) as error:
        raise BrainsieveError(
            f"{path.name} is damaged, has a password or is no workbook ({error}); save it as .xlsx or CSV"
        ) from error


def _encode_csv(path: Path, sheet: CalamineSheet) -> str:
    last_row, last_column = sheet.end or (0, 0)
    if (last_row + 1) * (last_column + 1) > _MAX_CELL_COUNT:
        raise TooLarge(f"{path.name} has a sheet of over {_MAX_CELL_COUNT:,} cells; remove unused columns")
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    rows = sheet.to_python(skip_empty_area=False)
    writer.writerows((" ".join(str(cell).splitlines()) for cell in row) for row in rows)
    return text.getvalue()
