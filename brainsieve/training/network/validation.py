"""Runs a model through the steps of a scan, to collect what the calibration is fitted on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from brainsieve.imaging.volume import Volume
from brainsieve.ingest import Study
from brainsieve.ingest.records import group_by
from brainsieve.methods import Evidence, load_method
from brainsieve.methods.network import Network
from brainsieve.methods.network.predictions import Presence
from brainsieve.models import Model
from brainsieve.pipeline.preprocessing import preprocess_series
from brainsieve.training import inserted_lesions
from brainsieve.training.cases import Case, exclude_stacked_slices
from brainsieve.training.evaluation import load_cached_model, share_model
from brainsieve.training.network.samples import INSERTED
from brainsieve.training.parallel import map_cases

_MAX_PICTURES_PER_GROUP = 150  # of one source and label
_INSERTED_DIAMETERS_MM = (10, 15)


@dataclass(frozen=True, eq=False)
class ScoredSeries:
    """The networks' logits for one series of a validation case. A study's series share `case_index`."""

    case_index: int
    source: str
    label: str
    presence: Presence
    evidence: Evidence

    @property
    def is_volume(self) -> bool:
        return bool(self.evidence["is_volume"])


def score_cases(model: Model, cases: Sequence[Case], donors: inserted_lesions.Donors) -> list[ScoredSeries]:
    """Score the studies, a sample of the single pictures, and `donors` inserted into the tumour-free heads.

    Slices of stacks are left out as pictures, since many show only a tumour's rim, or no brain.
    """
    selected = [
        case
        for same in group_by(
            exclude_stacked_slices(cases), lambda case: (case.kind, case.source, case.label)
        ).values()
        for case in (same if same[0].kind == "study" else same[:: 1 + len(same) // _MAX_PICTURES_PER_GROUP])
    ]
    with share_model(model) as model_file:
        score = partial(_score_case, model_file, donors)
        results = map_cases(selected, score, "Validating")
    return [ScoredSeries(index, *fields) for index, result in enumerate(results) for fields in result]


def _score_case(
    model_file: Path, donors: inserted_lesions.Donors, case: Case
) -> list[tuple[str, str, Presence, Evidence]]:
    model = load_cached_model(model_file)
    network = load_method(model)
    assert isinstance(network, Network)
    studies: list[tuple[str, str, list[Volume]]] = [(case.source, case.label, case.volumes())]
    if inserted_lesions.is_host(case):
        lesions = inserted_lesions.insert_lesions(case, donors, _INSERTED_DIAMETERS_MM)
        studies += [(INSERTED, lesion.kind, [lesion.volume]) for lesion in lesions]
    results = []
    for source, label, volumes in studies:
        for preprocessed in preprocess_series(Study.of(volumes), brain_only=model.brain_only):
            prediction = network.predict(preprocessed.crop)
            outline = network.build_outline(preprocessed.crop, prediction, has_mask=True)
            results.append((source, label, prediction.presence, outline.evidence))
    return results
