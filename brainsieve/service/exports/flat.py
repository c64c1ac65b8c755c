"""Flattens studies to rows of scalar cells, and encodes them as CSV, TSV or Parquet with Arrow."""

import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
from pyarrow import compute, csv, parquet
from pyarrow.json import ParseOptions, read_json

from brainsieve.db.queue.stages import ANALYSIS_STAGES
from brainsieve.errors import BrainsieveError
from brainsieve.ingest.csv_tables import CELL_START_PATTERN, FORMULA_PATTERN
from brainsieve.schema.field_types import get_field_types, get_scalar_type
from brainsieve.schema.findings import Change, Lesion
from brainsieve.schema.records import DETAIL_FIELDS, Study, Verdict
from brainsieve.service.presenters.studies import Json

StudyPage = Sequence[Json]  # each study's `features` is unparsed JSON text

_NUMBER, _TEXT = pa.float64(), pa.string()
_ARROW_TYPES = {bool: pa.bool_(), int: pa.int64(), float: _NUMBER, str: _TEXT}
_LESION_SCALAR_FIELDS = {name for name, hint in get_field_types(Lesion).items() if get_scalar_type(hint)}
_EXCLUDED_FIELDS = ("stage", *DETAIL_FIELDS)
_ROW_GROUP_SIZE = 20_000  # the Parquet writer holds every row group's statistics until it closes


class TableEncoder:
    """Encodes one export, with a column per class, feature, measurement, stage, verdict and change field."""

    def __init__(
        self, classes: Iterable[str], features: Iterable[str], measurements: Iterable[str] = ()
    ) -> None:
        self._feature_schema = pa.schema(dict.fromkeys(features, _NUMBER))
        # Study field -> (column prefix, {key: Arrow type}).
        self._nested_columns = {
            "verdict": ("verdict", _get_scalar_types(Verdict)),
            "change": ("change", _get_scalar_types(Change) | {"sequences": _TEXT, "notes": _TEXT}),
            "lesion": ("lesion", _get_scalar_types(Lesion)),
            "seconds": ("seconds", dict.fromkeys(ANALYSIS_STAGES, _NUMBER)),
            "probabilities": ("probability", dict.fromkeys(classes, _NUMBER)),
            "measurements": ("measurement", dict.fromkeys(measurements, _NUMBER)),
        }
        self._scalar_columns = {
            name: arrow_type
            for name, arrow_type in _get_scalar_types(Study).items()
            if name not in _EXCLUDED_FIELDS
        }
        self._json_columns = [
            name
            for name in get_field_types(Study)
            if name not in (*self._scalar_columns, *self._nested_columns, *_EXCLUDED_FIELDS)
        ]

    def encode_csv(self, pages: Iterable[StudyPage]) -> Iterator[bytes]:
        """Yield a chunk of UTF-8 CSV per page, with spreadsheet formulas escaped."""
        return (
            _encode_table_csv(self._build_table(page), header=page_index == 0)
            for page_index, page in enumerate(pages)
        )

    def encode_parquet(self, pages: Iterable[StudyPage]) -> Iterator[bytes]:
        """Yield a Parquet file in chunks of one row group each."""
        sink, empty_table = io.BytesIO(), self._build_table([])
        row_group = empty_table
        with parquet.ParquetWriter(sink, empty_table.schema, compression="zstd") as writer:
            for page in pages:
                if row_group.num_rows >= _ROW_GROUP_SIZE:
                    writer.write_table(row_group)
                    row_group = empty_table
                    yield sink.getvalue()
                    sink.seek(0)  # the writer tracks the file offset itself
                    sink.truncate()
                row_group = pa.concat_tables([row_group, self._build_table(page)])
            writer.write_table(row_group)
        yield sink.getvalue()

    def _build_table(self, page: StudyPage) -> pa.Table:
        columns = {
            name: pa.array([study[name] for study in page], arrow_type)
            for name, arrow_type in self._scalar_columns.items()
        }
        for name in self._json_columns:
            columns[name] = pa.array([_encode_json(study[name]) for study in page], _TEXT)
        for name, (prefix, key_types) in self._nested_columns.items():
            values = [_flatten_field(study, name) for study in page]
            _require_known_columns({key for value in values for key in value}, key_types)
            for key, arrow_type in key_types.items():
                # The study's own `change_reason` includes that of its `change`.
                if (column_name := f"{prefix}_{key}") not in columns:
                    columns[column_name] = pa.array([value.get(key) for value in values], arrow_type)
        lines = "\n".join(study["features"] or "{}" for study in page) + "\n"
        features = read_json(io.BytesIO(lines.encode()), parse_options=ParseOptions(self._feature_schema))
        _require_known_columns(features.column_names, self._feature_schema.names)
        return pa.table(columns | {f"feature_{name}": features[name] for name in features.column_names})


def encode_rows_csv(
    column_names: Sequence[str], rows: Iterable[Sequence[Any]], *, header: bool = True
) -> bytes:
    return _encode_table_csv(_build_table_from_rows(column_names, rows), header=header)


def encode_tsv(column_names: Sequence[str], rows: Iterable[Sequence[Any]]) -> bytes:
    """Encode `rows` as BIDS TSV: unquoted, with `n/a` for None."""
    cells = (["n/a" if cell is None else re.sub(r'[\s"]+', " ", str(cell)) for cell in row] for row in rows)
    columns = [
        escape_formulas(column).to_pylist()
        for column in _build_table_from_rows(column_names, cells)
        .cast(pa.schema(dict.fromkeys(column_names, _TEXT)))
        .columns
    ]
    return "".join("\t".join(row) + "\n" for row in (column_names, *zip(*columns, strict=True))).encode()


def _build_table_from_rows(column_names: Sequence[str], rows: Iterable[Sequence[Any]]) -> pa.Table:
    columns = list(zip(*rows, strict=True)) or [()] * len(column_names)
    return pa.table([pa.array(column) for column in columns], names=list(column_names))


def _encode_table_csv(table: pa.Table, *, header: bool) -> bytes:
    columns = [escape_formulas(column) if column.type == _TEXT else column for column in table.columns]
    escaped_table = pa.table(columns, names=escape_formulas(pa.array(table.column_names)).to_pylist())
    sink = io.BytesIO()
    csv.write_csv(escaped_table, sink, csv.WriteOptions(include_header=header))
    return sink.getvalue()


def escape_formulas(texts: pa.Array) -> pa.Array:
    """Insert an apostrophe before any text that a spreadsheet would evaluate as a formula.

    Depending on its locale, a spreadsheet also starts a cell after a quoted semicolon, tab or line break.
    """
    formula = f"({CELL_START_PATTERN})({FORMULA_PATTERN})"
    texts = compute.replace_substring_regex(texts, formula, r"\1'\2")
    return compute.replace_substring_regex(texts, r"^[\t\r]", r"'\0")


def _get_scalar_types(record: type) -> dict[str, pa.DataType]:
    """Return the Arrow type of each boolean, numeric or string field of the dataclass `record`."""
    scalars = {name: get_scalar_type(hint) for name, hint in get_field_types(record).items()}
    return {name: _ARROW_TYPES[scalar] for name, scalar in scalars.items() if scalar}


def _flatten_field(study: Json, name: str) -> Json:
    """Return the cells of the nested field `name` of `study`. `lesion` selects the largest lesion."""
    if name == "measurements":
        return {
            f"{tool}.{key}": value for tool, values in study[name].items() for key, value in values.items()
        }
    if name == "lesion":
        return {
            key: value
            for key, value in next(iter(study["lesions"] or ()), {}).items()
            if key in _LESION_SCALAR_FIELDS
        }
    return {
        key: "; ".join(value) if isinstance(value, list) else value
        for key, value in (study[name] or {}).items()
    }


def _encode_json(value: Any) -> str | None:
    return None if value is None else json.dumps(value, ensure_ascii=False)


def _require_known_columns(actual_names: Iterable[str], expected_names: Iterable[str]) -> None:
    if not set(actual_names) <= set(expected_names):
        raise BrainsieveError("results with new columns arrived during the export; export again")
