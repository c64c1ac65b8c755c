"""Options and types that several commands share."""

from collections.abc import Callable
from datetime import date
from typing import Any

import click

from brainsieve.errors import BrainsieveError
from brainsieve.schema.findings import METHODS
from brainsieve.schema.selection import parse_day

ID_TYPE = click.IntRange(1, 2**63 - 1)


class DateParamType(click.ParamType):
    name = "date"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> date:
        try:
            return parse_day(value)
        except BrainsieveError as error:
            self.fail(str(error), param, ctx)


threshold_option = click.option(
    "--threshold",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    metavar="P",
    help="Flag a study from this probability of a tumour. Default: 0.5.",
)


def model_options[Command: Callable[..., Any]](command: Command) -> Command:
    """Add the options `--method`, `--model` (`model_file`) and `--threshold` to `command`."""
    method = click.option(
        "--method", type=click.Choice(METHODS), help=f"Default: {METHODS[0]}, or that of --model."
    )
    model = click.option("--model", "model_file", metavar="FILE", help="A model made by `train` or `adapt`.")
    return method(model(threshold_option(command)))
