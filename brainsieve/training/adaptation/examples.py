"""The labelled studies that a site model is fitted to, and their folds and weights by patient."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from brainsieve.imaging.volume import Array
from brainsieve.methods.site_classifier import Observation
from brainsieve.schema.findings import NO_TUMOR

FOLD_COUNT = 5


@dataclass(frozen=True, eq=False)
class Example:
    """A study with the true label `label`. `patient` is equal for all studies of one patient.

    `is_flagged`: by the model's stored result. `is_mislocated`: a reviewer outlined the tumour elsewhere.
    """

    patient: Hashable
    label: str
    observation: Observation
    is_flagged: bool
    is_mislocated: bool = False

    @property
    def has_tumor(self) -> bool:
        return self.label != NO_TUMOR

    @property
    def shows_tumor(self) -> bool:
        """Whether the embeddings describe the labelled tumour. An unlikely candidate may be any tissue."""
        is_found = self.is_flagged and self.observation.log_odds >= 0 and not self.is_mislocated
        return self.has_tumor and is_found and bool(self.observation.embeddings)


def count_patients(examples: Sequence[Example]) -> Counter[str]:
    """Return the number of patients with each label."""
    return Counter(label for label, _ in {(example.label, example.patient) for example in examples})


def compute_patient_weights(examples: Sequence[Example]) -> Array:
    """Return a weight for each example, such that those of one patient sum to 1."""
    study_counts = Counter(example.patient for example in examples)
    return np.array([1 / study_counts[example.patient] for example in examples])


def assign_folds(examples: Sequence[Example]) -> Array:
    """Return each example's fold, from 0. A patient is in one fold, and the folds are stratified by label."""
    strata: dict[Hashable, tuple[bool, str]] = {}
    for index in np.random.default_rng(0).permutation(len(examples)).tolist():
        example = examples[index]
        stratum = example.shows_tumor, example.label
        strata[example.patient] = max(stratum, strata.get(example.patient, stratum))
    ranks = {patient: rank for rank, patient in enumerate(sorted(strata, key=strata.__getitem__))}
    return np.array([ranks[example.patient] % FOLD_COUNT for example in examples])
