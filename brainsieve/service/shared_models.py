"""Models in the artifact store, where any worker can fetch one by its checksum."""

import logging
from functools import partial
from typing import Protocol

from brainsieve.errors import BrainsieveError
from brainsieve.models import Model, load_model
from brainsieve.service.artifacts import ArtifactStore

log = logging.getLogger(__name__)


class _ModelReference(Protocol):
    @property
    def method(self) -> str: ...
    @property
    def model_checksum(self) -> str: ...
    @property
    def threshold(self) -> float: ...


def publish_model(store: ArtifactStore, model: Model) -> None:
    if not store.exists(format_model_path(model.checksum)):
        store.publish(format_model_path(model.checksum), model.content)


def fetch_model(store: ArtifactStore, method: str, checksum: str) -> Model | None:
    """Return the bundled or stored model that has exactly this `checksum`, or None."""

    def load_stored_model() -> Model:
        return Model.from_bytes(store.read(format_model_path(checksum)))

    for load in (partial(load_model, method), load_stored_model):
        try:
            if (model := load()).checksum == checksum:
                return model
        except Exception as error:
            log.warning("cannot load a model", exc_info=error)
    return None


def load_analysis_model(store: ArtifactStore, analysis: _ModelReference) -> Model:
    """Return the model that produced `analysis`, with that analysis's threshold."""
    if (model := fetch_model(store, analysis.method, analysis.model_checksum)) is None:
        raise BrainsieveError(f"the model {analysis.model_checksum[:12]} is no longer stored; name another")
    return model.with_threshold(analysis.threshold)


def format_model_path(checksum: str) -> str:
    return f"models/{checksum}.model"
