"""Configures the Celery app, and publishes a job's chain of tasks by name."""

import logging
from collections.abc import Iterable
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import redis
from celery import Celery, chain
from kombu.exceptions import OperationalError

from brainsieve.db.queue.dispatch import Message
from brainsieve.db.queue.enqueue import PRIORITIES, STARTED_PRIORITY
from brainsieve.db.queue.stages import QUEUE_STAGES, TOOL_QUEUE_PREFIX, JobStage
from brainsieve.settings import Settings

log = logging.getLogger(__name__)

BROKER_ERRORS = (OperationalError, redis.RedisError, OSError)
# Added to `time_limit_seconds`. At the soft limit Celery raises an exception in the stage, whose own deadline
# has then passed. At the hard limit it kills the process.
_SOFT_LIMIT_MARGIN_SECONDS, _HARD_LIMIT_MARGIN_SECONDS = 1, 3
_SOCKET_OPTIONS = {"socket_timeout": 10, "socket_connect_timeout": 2, "socket_keepalive": True}


def format_task_name(stage: str) -> str:
    """Return the name of the Celery task of `stage`, which is also the name of its queue."""
    return f"brainsieve.{stage}"


def create_celery_app(settings: Settings) -> Celery:
    """Create the Celery app. Only a worker imports the task module."""
    app = Celery("brainsieve", set_as_current=False, fixups=[])
    hard_limit_seconds, soft_limit_seconds = get_task_time_limits(settings.time_limit_seconds)
    app.conf.update(
        broker_read_url=_build_broker_url(settings),
        broker_write_url=_build_broker_url(settings),
        broker_transport="brainsieve.workers.transport:Transport",
        broker_transport_options={
            **_SOCKET_OPTIONS,
            "health_check_interval": 10,
            "max_retries": 0,  # for publishing; the scheduler resends unclaimed messages
            "priority_steps": list(PRIORITIES),
            "sep": ":",
            "visibility_timeout": 2 * settings.time_limit_seconds + 60,
        },
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        broker_channel_error_retry=True,
        task_publish_retry=False,
        accept_content=["json"],
        task_ignore_result=True,
        task_acks_late=True,
        task_reject_on_worker_lost=True,
        task_soft_time_limit=soft_limit_seconds,
        task_time_limit=hard_limit_seconds,
        worker_prefetch_multiplier=1,
        # A fork would copy the locks that the main process's threads hold, SQLite's among them.
        worker_pool_start_method="spawn",
        worker_proc_alive_timeout=120,
        worker_lost_wait=1,
        imports=["brainsieve.workers.tasks"],
        worker_cancel_long_running_tasks_on_connection_loss=False,
        worker_enable_remote_control=False,
        worker_redirect_stdouts=False,
    )
    return app


def get_task_time_limits(job_seconds: float) -> tuple[float, float]:
    """Return Celery's hard and soft limits for a job that may take `job_seconds`."""
    return job_seconds + _HARD_LIMIT_MARGIN_SECONDS, job_seconds + _SOFT_LIMIT_MARGIN_SECONDS


def publish_messages(app: Celery, messages: Iterable[Message]) -> bool:
    """Publish each message as a chain of its job's remaining stages. False if Redis could not be reached."""
    try:
        for message in messages:
            _build_chain(app, message).apply_async()
    except BROKER_ERRORS:
        log.warning("cannot reach Redis; the scheduler will send the work later")
        return False
    return True


def create_redis_client(settings: Settings) -> redis.Redis:
    """Create a Redis client with the broker's password and TLS options."""
    return redis.Redis.from_url(_build_broker_url(settings), **_SOCKET_OPTIONS)


def is_broker_ready(settings: Settings) -> bool:
    try:
        with create_redis_client(settings) as client:
            return bool(client.ping())
    except BROKER_ERRORS:
        return False


def get_queue_lengths(client: redis.Redis) -> dict[tuple[str, int], int]:
    """Return the number of queued messages by `(stage, priority)`. Kombu has one Redis list for each pair."""
    queues = [(stage, priority) for stage in QUEUE_STAGES for priority in PRIORITIES]
    pipeline = client.pipeline()
    for stage, priority in queues:
        pipeline.llen(f"{format_task_name(stage)}:{priority}" if priority else format_task_name(stage))
    return dict(zip(queues, pipeline.execute(), strict=True))


def _build_chain(app: Celery, message: Message) -> Any:
    def build_signature(stage: JobStage, priority: int) -> Any:
        queue = stage.queue_stage if message.tool is None else TOOL_QUEUE_PREFIX + message.tool
        route = {"queue": format_task_name(queue), "priority": priority}
        args = (message.job_id,) if message.tool is None else (message.job_id, message.tool)
        return app.signature(format_task_name(stage), args=args, immutable=True, **route)

    later_tasks = (build_signature(stage, STARTED_PRIORITY) for stage in message.stage.later_stages)
    return chain(build_signature(message.stage, message.priority), *later_tasks, app=app)


def _build_broker_url(settings: Settings) -> str:
    """Return the broker's URL. For TLS, require certificate and host name checks, which kombu omits."""
    assert settings.broker_url is not None
    url = urlsplit(settings.broker_url)
    if url.scheme != "rediss":
        return settings.broker_url
    options = {"ssl_cert_reqs": "required"} | dict(parse_qsl(url.query))
    return url._replace(query=urlencode(options)).geturl()
