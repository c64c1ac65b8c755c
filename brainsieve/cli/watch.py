"""`brainsieve watch`."""

import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from functools import partial

import click
from botocore.exceptions import BotoCoreError
from sqlalchemy.exc import OperationalError

from brainsieve.cli.options import DateParamType, model_options
from brainsieve.cli.progress import wait_for_batch
from brainsieve.cli.summary import describe_totals, escape_control_characters
from brainsieve.errors import BrainsieveError
from brainsieve.models import load_model
from brainsieve.service.context import Service
from brainsieve.service.watching import Watcher
from brainsieve.workers.discovery import BEING_WRITTEN


@click.command()
@click.argument("paths", metavar="[PATH]...", nargs=-1)
@click.option("--pacs", "names", metavar="NAME", multiple=True, help="A PACS in pacs.toml. May be repeated.")
@click.option(
    "--since",
    type=DateParamType(),
    help="The first study date in a PACS that is watched anew. Default: yesterday.",
)
@click.option(
    "--every",
    type=click.FloatRange(0, 1e5, min_open=True),
    default=10,
    show_default=True,
    help="Minutes between rounds.",
)
@click.option(
    "--settle",
    type=click.FloatRange(0, 1e5),
    default=60,
    show_default=True,
    help="Seconds for which new files must stay unchanged before they are read.",
)
@click.option("--once", is_flag=True, help="Make one round and stop, as for cron.")
@click.option(
    "--concurrency", type=click.IntRange(min=1), help="Local processes. Default: one for each core."
)
@model_options
def watch(
    paths: Sequence[str],
    names: Sequence[str],
    since: date | None,
    every: float,
    settle: float,
    once: bool,
    concurrency: int | None,
    method: str | None,
    model_file: str | None,
    threshold: float | None,
) -> None:
    """Keep folders, s3:// URLs and PACS scanned, until stopped.

    Each round reads what is new, however long ago the last one was. A source that is away is tried again.
    """
    if not paths and not names:
        raise click.UsageError("name a path or a PACS to watch")
    service = Service()
    run_batch = partial(wait_for_batch, service, concurrency=concurrency)
    watcher = Watcher(service, load_model(method, model_file).with_threshold(threshold), run_batch, names)
    scans_by_source = {path: partial(watcher.scan_path, path, settle) for path in paths}
    scans_by_source |= {f"PACS {name}": partial(watcher.scan_pacs, name, since) for name in names}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    last_messages: dict[str, str] = {}
    with suppress(KeyboardInterrupt):
        while True:
            start_time, all_succeeded = time.monotonic(), True
            for source, scan in scans_by_source.items():
                try:
                    batch = scan()
                    message = f"batch {batch.id} has {describe_totals(batch)}"
                    if unsettled_count := batch.ignored.get(BEING_WRITTEN):
                        message += f"; locations that are still being written: {unsettled_count:,}"
                    if batch.for_review:
                        message += f"; {batch.for_review:,} to review because of a flagged prior"
                except (BrainsieveError, OSError, BotoCoreError, OperationalError) as error:
                    message, all_succeeded = f"not scanned: {getattr(error, 'orig', error)}", False
                except Exception as error:  # its message may quote a file's content
                    message, all_succeeded = f"not scanned: the round raised {type(error).__name__}", False
                if last_messages.get(source) != message:
                    click.echo(escape_control_characters(f"{source}: {message}"))
                last_messages[source] = message
            watcher.record_round(all_succeeded)
            if once:
                raise SystemExit(not all_succeeded)
            time.sleep(max(0, start_time + 60 * every - time.monotonic()))
