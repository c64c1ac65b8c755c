"""`brainsieve worker`."""

import logging
import signal
import sys
import threading

import click

from brainsieve.db.queue.stages import QUEUE_STAGES, JobStage
from brainsieve.imaging.threads import count_usable_cores
from brainsieve.service.context import Service
from brainsieve.workers import logs

_STAGES = (*QUEUE_STAGES, JobStage.TOOL)


def _parse_stages(_context: click.Context, _option: click.Parameter, text: str) -> list[str]:
    requested_stages = {name.strip() for name in text.split(",")}
    if not requested_stages <= set(_STAGES):
        raise click.BadParameter(f"choose from {', '.join(_STAGES)}")
    return [stage for stage in _STAGES if stage in requested_stages]


@click.command()
@click.option("--concurrency", type=click.IntRange(min=1), help="Processes. Default: one for each core.")
@click.option(
    "--stages",
    default=",".join(_STAGES),
    show_default=True,
    callback=_parse_stages,
    help="The stages to run, separated by commas. Other workers must run the rest."
    " `tool` is every tool that this machine has.",
)
def worker(concurrency: int | None, stages: list[str]) -> None:
    """Run a worker. On SIGTERM it finishes what it has started, and stops.

    With BRAINSIEVE_BROKER_URL it joins a cluster. Without, it takes its work straight from the database.
    """
    logs.configure_logging()
    service = Service(is_worker=True)
    if service.settings.broker_url is not None:
        from brainsieve.workers.cluster import run_worker

        sys.exit(run_worker(service, concurrency or count_usable_cores(), stages))
    if stages != list(_STAGES):
        raise click.UsageError("--stages needs a broker: set BRAINSIEVE_BROKER_URL")
    from brainsieve.workers.local import LocalWorker
    from brainsieve.workers.pool import Pool

    stop_event = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop_event.set())
    for _ in LocalWorker(service, Pool(service, concurrency, logging.INFO)).iterate_ticks(stop_event.is_set):
        pass
