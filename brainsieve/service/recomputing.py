"""Selects the studies of a recomputation, and queues them in one batch for each model."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from brainsieve.db.queries import progress, recomputing
from brainsieve.db.queries.recomputing import RecomputedAnalysis
from brainsieve.models import Model, load_model
from brainsieve.schema.selection import Selection
from brainsieve.service.context import Service
from brainsieve.service.shared_models import load_analysis_model
from brainsieve.service.submit import submit_recomputation


@dataclass(frozen=True)
class Recomputation:
    """Each study keeps the model and the threshold of its analysis, unless `model` or `threshold` is given.

    With `renews_models`, a result of a shipped model gets this release's.
    """

    model: Model | None = None
    threshold: float | None = None
    renews_models: bool = False

    @property
    def reuses_scores(self) -> bool:
        """False for a plain recomputation, which reads the images again."""
        return self.model is not None or self.threshold is not None or self.renews_models

    def group_by_model(
        self, service: Service, rows: Iterable[RecomputedAnalysis]
    ) -> list[tuple[Model, list[RecomputedAnalysis]]]:
        """Raises `BrainsieveError`, before anything is queued, if a model is no longer stored."""
        groups = defaultdict(list)
        for row in rows:
            is_renewed = self.renews_models and row.is_shipped_model
            key = row.method, None if is_renewed else row.model_checksum, self.threshold or row.threshold
            groups[None if self.model else key].append(row)
        return [(self._load_model(service, members[0]), members) for members in groups.values()]

    def _load_model(self, service: Service, row: RecomputedAnalysis) -> Model:
        if self.model is not None:
            model = self.model
        elif self.renews_models and row.is_shipped_model:
            model = load_model(row.method).with_threshold(row.threshold)
        else:
            model = load_analysis_model(service.store, row)
        return model.with_threshold(self.threshold)


def submit_selection(
    service: Service, selection: Selection, recomputation: Recomputation, *, actor: str, local: bool = False
) -> dict[int, int]:
    """Queue the selected studies, and return their number by batch id.

    Outdated studies that are being analysed already are left out, unless `local`: without workers, an open
    analysis may be that of a killed command.
    """
    with service.engine.connect() as connection:
        if selection.batch is not None:
            progress.find_batch(connection, selection.batch)
        rows = recomputing.list_selected_analyses(
            connection, selection, excludes_open=bool(selection.outdated) and not local
        )
    counts = {}
    for model, members in recomputation.group_by_model(service, rows):
        ids, reuses_scores = [row.analysis_id for row in members], recomputation.reuses_scores
        batch_id = submit_recomputation(
            service, ids, model, actor=actor, local=local, reuses_scores=reuses_scores
        )
        counts[batch_id] = len(ids)
    return counts
