"""`brainsieve run-tool`."""

from typing import Any

import click

from brainsieve.cli.filters import filter_options, warn_unmatched
from brainsieve.cli.tool_runs import print_run, print_tasks_as_json, should_run_tool_locally, wait_for_run
from brainsieve.db.admin.audit import get_local_actor
from brainsieve.schema.selection import Selection
from brainsieve.schema.tools import ToolRunStatus
from brainsieve.service.context import Service
from brainsieve.service.tools.runs import request_run


@click.command()
@click.argument("tool")
@click.option(
    "--use-mask", is_flag=True, help="Make the tool's mask the current one, unless a reviewer's is."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line for each study.")
@click.option(
    "--concurrency",
    type=click.IntRange(min=1),
    help="Local processes. Default: one a core, if memory allows.",
)
@filter_options
def run_tool(tool: str, use_mask: bool, as_json: bool, concurrency: int | None, **filters: Any) -> None:
    """Run a TOOL of tools.toml on all studies, or on those that pass every filter given, and wait for it.

    Results that are up to date are reused. Skipped and failed studies leave the exit status at 0.
    """
    service, selection = Service(), Selection(**filters)
    with service.engine.connect() as connection:
        warn_unmatched(connection, selection)
    is_local = should_run_tool_locally(service, tool)
    run_id = request_run(
        service, tool, selection, use_mask=use_mask, actor=get_local_actor(), local=is_local, resume=True
    )
    run = wait_for_run(service, run_id, is_local=is_local, concurrency=concurrency)
    if as_json:
        print_tasks_as_json(service, run_id)
    else:
        print_run(service, run)
    if run.status is not ToolRunStatus.DONE:
        raise click.ClickException(f"tool run {run_id} was {run.status} before its end")
