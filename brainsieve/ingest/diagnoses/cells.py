"""Parsers for the identifiers and dates of a registry's table, as spreadsheets rewrite them."""

import re
from collections.abc import Collection
from datetime import date, timedelta

from brainsieve.errors import BrainsieveError
from brainsieve.ingest import facts
from brainsieve.ingest.csv_tables import remove_formula_escapes

_NULL_WORDS = ("na", "n/a", "#n/a", "nan", "nat", "null", "none", "-", "unknown")
_TEXT_MARK = re.compile(r"""="(.*)"|'(\d+)""")  # which keeps Excel from converting digits to a number
_NUMBER = re.compile(r"(0|[1-9]\d*)[.,]0{1,2}", re.ASCII)
_SCIENTIFIC_NUMBER = re.compile(r"(\d)(?:[.,](\d+))?[eE]\+(\d\d)", re.ASCII)
_MAX_EXACT_DIGITS = 15  # of a number in Excel
_MORPHOLOGY_AS_DATE = re.compile(r"([89]\d{3})-0(\d)-01")  # Excel reads 9440/3 as March of the year 9440
_EXCEL_EPOCH = date(1899, 12, 30)
_SHORT_YEAR = re.compile(r"(\d\d?[-/. ]\w{1,9}[-/. ])(\d\d)(?= |$)")
_DAY_FIRST_HEADING, _MONTH_FIRST_HEADING = re.compile(r"\bdd\W?mm"), re.compile(r"\bmm\W?dd\W?yy")


def clean_cell(text: str) -> str:
    """Return `text` without a spreadsheet's markup, or "" for a null such as `N/A`."""
    if marked := _TEXT_MARK.fullmatch(text):
        return (marked[1] or marked[2] or "").strip()
    return "" if text.lower() in _NULL_WORDS else remove_formula_escapes(text)


def parse_identifier(text: str) -> tuple[str | None, bool]:
    """Return the identifier in a clean cell, and whether it was a number. It is None if digits are lost."""
    if number := _NUMBER.fullmatch(text):
        return number[1] if len(number[1]) <= _MAX_EXACT_DIGITS else None, True
    if number := _SCIENTIFIC_NUMBER.fullmatch(text):
        digits = number[1] + (number[2] or "")
        return digits if len(digits) == int(number[3]) + 1 <= _MAX_EXACT_DIGITS else None, True
    return text, False


def restore_code(text: str) -> str:
    """Undo the conversion of a diagnosis code to a number or a date."""
    if morphology := _MORPHOLOGY_AS_DATE.fullmatch(text):
        return f"{morphology[1]}/{morphology[2]}"
    return number[1] if (number := _NUMBER.fullmatch(text)) else text


def parse_dates(lines_by_text: dict[str, int], heading: str, table_name: str) -> dict[str, str | None]:
    """Return YYYY-MM-DD, or None if it is invalid, for each of a column's distinct cells.

    Day and month are ordered as the column's unambiguous dates or its `heading` show. Raises
    `BrainsieveError` if that leaves a date ambiguous, naming its line in `lines_by_text`.
    """
    interpretations = {text: facts.list_date_interpretations(_expand_date(text)) for text in lines_by_text}
    orders = _find_orders([list(by_format) for by_format in interpretations.values()], heading.lower())
    dates = {}
    for text, by_format in interpretations.items():
        days = set(by_format.values())
        if len(days) > 1 and len(orders) != 1:
            evidence = "the column has both orders" if orders else "no date in the column shows the order"
            raise BrainsieveError(
                f"{table_name}, row {lines_by_text[text]}: the date is ambiguous, as it may be day-first or"
                f" month-first, and {evidence}; write dates as YYYY-MM-DD, or name the column"
                " 'date (dd/mm/yyyy)' or 'date (mm/dd/yyyy)'"
            )
        day = by_format[orders[0]] if len(days) > 1 else next(iter(days), None)
        dates[text] = None if day is None or facts.is_dummy_date(day) else day
    return dates


def _find_orders(format_lists: Collection[list[str]], heading: str) -> list[str]:
    """Return the day-first and month-first formats for which the `heading` or some date is evidence."""
    return [
        date_format
        for date_format, pattern in (("%d %m %Y", _DAY_FIRST_HEADING), ("%m %d %Y", _MONTH_FIRST_HEADING))
        if pattern.search(heading) or [date_format] in format_lists
    ]


def _expand_date(text: str) -> str:
    """Rewrite Excel's day numbers and two-digit years. A year and month stand for that month's middle."""
    text = restore_code(text)
    if re.fullmatch(r"[1-7]\d{4}(\.\d+)?", text, re.ASCII):
        return str(_EXCEL_EPOCH + timedelta(int(float(text))))
    if re.fullmatch(r"\d{4}-\d\d", text):
        return f"{text}-15"
    if short := _SHORT_YEAR.match(text):
        year = 2000 + int(short[2])
        return f"{short[1]}{year - 100 * (year > date.today().year)}"
    return text
