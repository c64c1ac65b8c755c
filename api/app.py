"""The FastAPI application."""

from fastapi import FastAPI
from starlette.formparsers import MultiPartParser

from brainsieve import __version__
from brainsieve.api import (
    adaptations,
    batches,
    cohorts,
    diagnoses,
    images,
    jobs,
    metrics,
    operations,
    pacs,
    problems,
    readings,
    results,
    studies,
    team,
    tools,
    validation,
)
from brainsieve.api.admission import RequestLimits
from brainsieve.api.middleware import SecurityMiddleware
from brainsieve.api.openapi import install_document
from brainsieve.api.review import routes as review
from brainsieve.db.timeouts import set_statement_timeout
from brainsieve.models import Model
from brainsieve.service.context import Service

STATEMENT_TIMEOUT_SECONDS = 120

# Each of an upload's 1,000 files stays in memory up to this size. Starlette has no setting per application.
MultiPartParser.spool_max_size = 16 * 1024


def create_app(service: Service, model: Model | None = None, threshold: float | None = None) -> FastAPI:
    """Create the application, and open the database.

    `model` and `threshold` replace the defaults for requests that specify neither.
    """
    app = FastAPI(
        title="brainsieve",
        version=__version__,
        summary="Finds, outlines and classifies brain tumours in MRI. For research only.",
        docs_url=None,  # these two pages load their scripts from another host
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        responses=problems.describe_errors("4XX"),
        generate_unique_id_function=lambda route: route.name,
        form_limits={"max_files": 1000, "max_fields": 16, "max_part_size": 1024},
    )
    app.state.service, app.state.model, app.state.threshold = service, model, threshold
    app.state.is_stopping = lambda: False  # `brainsieve serve` replaces this
    app.state.limits = RequestLimits()
    set_statement_timeout(service.engine, STATEMENT_TIMEOUT_SECONDS)
    max_upload_bytes = round(service.settings.max_upload_mb * 1e6)
    app.add_middleware(
        SecurityMiddleware, engine=service.engine, limits=app.state.limits, max_upload_bytes=max_upload_bytes
    )
    problems.install_handlers(app)
    for module in (
        studies,
        images,
        batches,
        jobs,
        cohorts,
        diagnoses,
        results,
        team,
        readings,
        validation,
        tools,
        adaptations,
        pacs,
        operations,
        metrics,
        review,
    ):
        app.include_router(module.router)
    install_document(app)
    return app
