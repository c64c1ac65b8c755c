"""Command-line options generated from the fields of `Selection`."""

import os
from collections.abc import Callable, Collection
from datetime import date
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from sqlalchemy import Connection

from brainsieve.cli.options import DateParamType
from brainsieve.cli.summary import escape_control_characters
from brainsieve.db.queries.filters import find_unmatched
from brainsieve.ingest.csv_tables import ACCESSION_HEADINGS, PATIENT_HEADINGS, read_column
from brainsieve.schema.field_types import get_enum_type, get_field_types, remove_none_type
from brainsieve.schema.selection import About, Selection

_COLUMN_NAMES = {
    "patients": ("patient_id", PATIENT_HEADINGS),
    "accessions": ("accession", ACCESSION_HEADINGS),
}
_FLAG_NAMES = {"flagged": "--flagged/--cleared", "model_flagged": "--model-flagged/--model-cleared"}


class ListParamType(click.ParamType):
    """A comma-separated list. If `choices` is empty, the value may also be the path of a list file."""

    def __init__(self, choices: tuple[str, ...]) -> None:
        self.choices, self.name = choices, ",".join(choices) or "ID,...|FILE"

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return self.name

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> list[str]:
        entries = [entry.strip() for entry in value.split(",") if entry.strip()]
        if self.choices:
            return [
                click.Choice(self.choices, case_sensitive=False).convert(entry, param, ctx)
                for entry in entries
            ]
        if os.path.isfile(value):  # noqa: PTH113 (returns False if `value` is too long for a path)
            return read_column(Path(value), *_COLUMN_NAMES[str(param and param.name)])
        if value.lower().endswith((".csv", ".tsv", ".txt")):
            self.fail(f"there is no file {value}", param, ctx)
        return entries


def filter_options[Command: Callable[..., Any]](command: Command, without: Collection[str] = ()) -> Command:
    """Add one option to `command` for each field of `Selection` that is not in `without`."""
    for name, hint in reversed(get_field_types(Selection).items()):
        if name in without:
            continue
        value_type, metadata = remove_none_type(get_args(hint)[0]), get_args(hint)[1]
        option_settings: dict[str, Any] = (
            {"is_flag": True} if value_type is bool else {"type": _build_param_type(value_type, metadata)}
        )
        if name == "measurement":  # a measurement's name may contain commas, so the option is repeated
            option_settings = {"multiple": True, "metavar": "TOOL.NAME>=X", "callback": _convert_to_list}
        command = click.option(
            _FLAG_NAMES.get(name, f"--{name.replace('_', '-')}"),
            default=None,
            help=metadata.text,
            **option_settings,
        )(command)
    return command


def warn_unmatched(connection: Connection, selection: Selection) -> None:
    """Print to stderr the entries of `--patients` and `--accessions` that no study has."""
    for name, identifiers in vars(find_unmatched(connection, selection)).items():
        if identifiers:
            message = f"No study has {len(identifiers):,} of the --{name}: {', '.join(identifiers)}"
            click.secho(escape_control_characters(message), fg="yellow", err=True)


def _convert_to_list(
    _: click.Context, __: click.Parameter, values: tuple[str, ...] | None
) -> list[str] | None:
    return list(values) if values else None


def _build_param_type(value_type: Any, metadata: About) -> Any:
    if get_origin(value_type) is Literal:
        return click.Choice(get_args(value_type))
    if enum_type := get_enum_type(value_type):
        return click.Choice([member.value for member in enum_type])
    if get_origin(value_type) is list:
        return ListParamType(get_args(get_args(value_type)[0]))
    ranges: dict[type, Any] = {int: click.IntRange, float: click.FloatRange}
    return (
        ranges[value_type](metadata.least, metadata.most)
        if value_type in ranges
        else DateParamType()
        if value_type is date
        else value_type
    )
