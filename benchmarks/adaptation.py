"""The learning curve of `adapt`, with one source of the public data as the site.

    python -m benchmarks.adaptation DATA [--source figshare] [--split test] [--model FILE] [--cache FILE]

Each draw labels one slice from each of some `train` patients of every type, fits a site model, and applies it
to all slices of the patients of `--split` that were not drawn. The slices have no stated sequence.

A model that was trained on the source is optimistic there. The variant `encoder only` removes what it learnt
about types: its type probabilities and its own embedding. Every type is then new to it, and is told by the
frozen encoder and the lesion's region. The segmentation is the model's in both variants.
"""

import argparse
import pickle
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.common import print_table
from brainsieve.ingest import Study, read_volume
from brainsieve.methods import ENCODER_EMBEDDING
from brainsieve.methods.site_classifier import Observation, observe_study, predict_at_site
from brainsieve.models import Model, load_model
from brainsieve.models.metrics import estimate_proportion
from brainsieve.pipeline import stages
from brainsieve.pipeline.embeddings import decode_embeddings
from brainsieve.schema.findings import NO_TUMOR, UNSURE_TYPE, Prediction
from brainsieve.training.adaptation import fit_site
from brainsieve.training.adaptation.examples import Example
from brainsieve.training.cases import Case
from brainsieve.training.dataset import read_cases

PATIENT_COUNTS = (0, 10, 15, 20, 30)  # of each type
MAX_TRAINING_SLICES = 3  # of a patient, among which a draw selects one


def analyse_case(case: Case, model: Model) -> Example:
    """A skipped slice gets the prediction of a certain all-clear, so it counts as a miss."""
    segmented, _, clearance = stages.segment(Study.of([read_volume(case.scans[0].images[0])]), model)
    if (main := stages.extract(segmented, clearance, model).main) is None:
        probabilities = dict.fromkeys(model.classes, 1e-12) | {NO_TUMOR: 1.0}
        observation = Observation(Prediction(UNSURE_TYPE, 0, probabilities), {}, [])
    else:
        embeddings = decode_embeddings(main.embeddings)
        observation = observe_study(model, main.features, embeddings, main.measurements.lesions)
    return Example(case.patient, case.label, observation, observation.log_odds >= model.min_log_odds)


def hide_types(example: Example) -> Example:
    observation, probability = example.observation, example.observation.base.tumor_probability
    base = Prediction(UNSURE_TYPE, probability, {NO_TUMOR: 1 - probability, UNSURE_TYPE: probability + 1e-12})
    embeddings = {name: value for name, value in observation.embeddings.items() if name == ENCODER_EMBEDDING}
    return replace(example, observation=Observation(base, embeddings, observation.lesions))


def draw_examples(pool: Sequence[Example], patient_count: int, seed: int) -> list[Example]:
    shuffled = random.Random(seed).sample(pool, len(pool))
    by_patient = {example.patient: example for example in shuffled}.values()
    labels = sorted({example.label for example in pool})
    return [e for label in labels for e in [e for e in by_patient if e.label == label][:patient_count]]


def measure_draws(
    pool: Sequence[Example], unseen: Sequence[Example], model: Model, patient_count: int, draw_count: int
) -> list[str]:
    """Return a table row. After a refusal, the base model's labels count."""
    outcomes, refusal_count = [], 0
    for seed in range(draw_count):
        drawn = draw_examples(pool, patient_count, seed)
        fit, drawn_patients = fit_site(drawn, model), {example.patient for example in drawn}
        refusal_count += bool(drawn and fit.report.refusal)
        classifier = None if fit.report.refusal else fit.classifier
        outcomes += [
            (e.patient, e.label, predict_at_site(e.observation, fit.site, classifier, model.threshold).label)
            for e in unseen
            if e.patient not in drawn_patients
        ]
    patients, truths, labels = map(np.array, zip(*outcomes, strict=True))
    named = estimate_proportion(labels == truths, patients)
    assert named is not None
    return [
        f"{np.mean(labels != NO_TUMOR):.1%}",
        f"{named.value:.0%} ({named.low:.0%} to {named.high:.0%})",
        f"{np.mean((labels != truths) & ~np.isin(labels, [NO_TUMOR, UNSURE_TYPE])):.0%}",
        *(f"{np.mean(labels[truths == name] == name):.0%}" for name in sorted(set(truths))),
        str(refusal_count),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--source", default="figshare")
    parser.add_argument("--split", choices=["train", "test"], default="test")
    parser.add_argument("--model", type=Path)
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--cache", type=Path, help="a file that keeps the analysed slices between runs")
    options = parser.parse_args()
    model = load_model(file=options.model)
    cases = [
        c for c in read_cases(options.data) if (c.source, c.kind) == (options.source, "slice") and c.has_tumor
    ]
    by_patient: dict[str, list[Case]] = {}
    for case in random.Random(0).sample(cases, len(cases)):
        by_patient.setdefault(case.patient, []).append(case)
    cache = pickle.loads(options.cache.read_bytes()) if options.cache and options.cache.exists() else {}

    def get_example(case: Case) -> Example:
        if (key := (model.checksum, case.scans[0].images[0].resolve())) not in cache:
            cache[key] = analyse_case(case, model)
        return cache[key]

    training_cases = [
        c for some in by_patient.values() for c in some[:MAX_TRAINING_SLICES] if c.split != "test"
    ]
    pool = list(map(get_example, training_cases))
    unseen = pool if options.split == "train" else [get_example(c) for c in cases if c.split == "test"]
    if options.cache:
        options.cache.write_bytes(pickle.dumps(cache))

    variants = {"whole model": (pool, unseen)}
    variants["encoder only"] = list(map(hide_types, pool)), list(map(hide_types, unseen))
    types = sorted({example.label for example in unseen})
    patient_count = len({example.patient for example in unseen})
    print_table(
        f"{options.source}, {options.split}: {len(unseen)} slices of {patient_count} patients",
        [
            "variant",
            "patients of each type",
            "found",
            "named (95% interval)",
            "wrong type",
            *types,
            "refusals",
        ],
        [
            [name, count, *measure_draws(*examples, model, count, options.draws)]
            for name, examples in variants.items()
            for count in PATIENT_COUNTS
        ],
    )


if __name__ == "__main__":
    main()
