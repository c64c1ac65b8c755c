"""Building and importing files of diagnoses."""

import io
from pathlib import Path

from brainsieve.ingest.diagnoses.tables import TableFile
from brainsieve.service.diagnoses import import_file


def build_table_file(content, name="registry.csv"):
    return TableFile(Path(name), content.encode() if isinstance(content, str) else content)


def import_diagnoses(engine, content, map_content=None):
    """Import the CSV text or the file `content`, and return the `DiagnosisReport`."""
    map_file = map_content and build_table_file(map_content, "map.csv")
    return import_file(engine, build_table_file(content), map_file, "registrar")


def build_workbook(**rows_by_sheet):
    """Return the bytes of an .xlsx file."""
    import openpyxl

    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(buffer := io.BytesIO())
    return buffer.getvalue()
