"""Trains or fine-tunes the `network` method. It needs the `train` extra."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from brainsieve.errors import BrainsieveError
from brainsieve.methods.network import get_type_logits
from brainsieve.methods.network.calibration import Calibration
from brainsieve.methods.network.closeups import CLASSIFIER_FILE, ENCODER_GRAPH
from brainsieve.methods.network.manifest import STUDENT_GRAPH, load_unet, read_manifest
from brainsieve.methods.network.naming import read_rules
from brainsieve.methods.network.outputs import FINE_SIZE
from brainsieve.models import Model
from brainsieve.models.inference import Graph
from brainsieve.pipeline.fusion_network import GRAPH as FUSION_GRAPH
from brainsieve.schema.findings import NO_TUMOR, UNSURE_TYPE
from brainsieve.training.cases import Case, is_mostly_brain
from brainsieve.training.dataset import read_cases
from brainsieve.training.inserted_lesions import collect_donors
from brainsieve.training.network import (
    bank,
    calibrating,
    closeups,
    fusion,
    model_file,
    student,
    unet_training,
    validation,
)
from brainsieve.training.network.architectures import ENCODER_OPTIONS, UNet
from brainsieve.training.network.samples import Sample, draw_samples, stack_images

log = logging.getLogger(__name__)

_MAX_SYNTHETIC_HEADS = 80
_MAX_NOVELTY_SLICE_COUNT = 800


def train(
    data: Path,
    *,
    base: Model | None = None,
    steps: int | None = None,
    checkpoint: Path | None = None,
    rules: Path | None = None,
    donors: Path | None = None,
    seed: int = 0,
) -> Model:
    """Train on `data` for `steps` steps, from pretrained encoders or from `base`.

    `checkpoint` is a directory; the same call resumes from it. The types in the JSON file `rules` replace
    their rules in the base. `donors` is a directory for `bank.read_donors`.
    """
    type_rules = dict(read_manifest(base).rules if base else read_rules()) | (
        read_rules(rules) if rules else {}
    )
    cases = [case for case in read_cases(data) if case.split != "test"]
    is_brain = bool(base and base.brain_only) or is_mostly_brain(cases)
    samples = _build_samples(cases, is_brain, donors)
    training_samples = [sample for sample in samples if not sample.is_validation]
    if not training_samples:
        raise BrainsieveError(f"{data} has too few patients to hold some out for validation")
    if base is None and not any(one.has_tumor and one.mask is not None for one in training_samples):
        raise BrainsieveError(
            f"{data} has no tumour with a mask, and the network learns to segment from masks; "
            "add some, or fine-tune with --from shipped"
        )
    labels = {*(base.manifest["types"] if base else ()), *(sample.label for sample in samples)}
    types = [*sorted(labels - {NO_TUMOR, UNSURE_TYPE}), UNSURE_TYPE]
    schedule = unet_training.FINE_TUNING if base else unet_training.FROM_PRETRAINED
    schedule = replace(schedule, step_count=steps or schedule.step_count)
    provenance = {
        "screen": is_brain,
        "steps": schedule.step_count,
        "seed": seed,
        "base": base and base.checksum,
    }
    if checkpoint is not None:
        checkpoint.mkdir(parents=True, exist_ok=True)
        run = repr((provenance, [(case.patient, case.label) for case in cases]))
        checkpoint /= f"{hashlib.sha256(run.encode()).hexdigest()[:12]}.pt"
    unets = _train_unets(training_samples, types, base, schedule, checkpoint, seed)
    files, encoder_names = model_file.export_unets(unets), [unet.encoder_name for unet in unets]

    calibration = read_manifest(base).calibration if base else Calibration()
    validation_samples = [sample for sample in samples if sample.is_validation and sample.mask is not None]
    if calibrating.has_enough_slices(validation_samples):
        torch.manual_seed(seed)
        # The base's student is never kept: it would hide the tumours that the U-Nets have just learnt.
        student_graph = None
        if len(training_samples) >= student.MIN_SAMPLE_COUNT:
            log.info("distilling the student")
            files[STUDENT_GRAPH] = student.distil_student(unets[0], training_samples, types)
            student_graph = Graph(files[STUDENT_GRAPH])
        refiner = load_unet(files[model_file.get_unet_file_name(0)])
        calibration = calibrating.calibrate_slices(
            student_graph, refiner, validation_samples, types, calibration
        )
    log.info("describing close-ups of the lesions")
    encoder = closeups.load_encoder_graph(base)
    lesions = closeups.collect_examples(samples, encoder, base, seed)
    del samples, training_samples, validation_samples  # they take gigabytes

    def add_classifier(examples: closeups.Examples) -> dict[str, bytes]:
        classifier = closeups.fit_classifier(examples, types)
        return files | ({ENCODER_GRAPH: encoder, CLASSIFIER_FILE: classifier} if classifier else {})

    log.info("fitting the calibration")
    build_model = partial(model_file.build_model, types=types, rules=type_rules, provenance=provenance)
    validation_cases = [case for case in cases if case.split == "validation"]
    held_out_files = add_classifier(lesions.select(~lesions.is_validation))
    # The teachers of a base may have seen the validation patients; its refiner has not.
    held_out_model = build_model(held_out_files, encoder_names[:1], calibration=calibration)
    inserted = collect_donors(validation_cases)
    series = validation.score_cases(held_out_model, validation_cases, inserted)
    calibration = calibrating.calibrate_types(
        series, types, calibrating.calibrate_curves(series, calibration)
    )
    _log_labels(series, types, calibration)
    whole_model = build_model(held_out_files, encoder_names, calibration=calibration)
    studies = [case for case in validation_cases if case.kind == "study"]
    calibration = calibrating.merge_volume_curve(
        validation.score_cases(whole_model, studies, inserted), calibration
    )

    torch.manual_seed(seed)
    base_fusion = base.read(FUSION_GRAPH) if base and base.has_member(FUSION_GRAPH) else None
    if fusion_graph := fusion.train_on_cases(held_out_model, cases, base_fusion):
        files[FUSION_GRAPH] = fusion_graph
    return build_model(add_classifier(lesions), encoder_names, calibration=calibration)


def _build_samples(cases: Sequence[Case], is_brain: bool, donors: Path | None) -> list[Sample]:
    if count := sum(case.kind == "study" and not any(s.outlined for s in case.scans) for case in cases):
        log.info("%d volumes with a tumour have no mask, so they only help to choose thresholds", count)
    donor_samples = bank.read_donors(donors) if donors else []
    log.info("preparing %d cases", len(cases))
    # Synthetic heads make the demo work. They are a small part of a large set, and would swamp a small one.
    synthetic_head_count = min(_MAX_SYNTHETIC_HEADS, len(cases) // 100) if is_brain else 0
    return bank.build_bank(cases, synthetic_head_count) + donor_samples


def _train_unets(
    samples: Sequence[Sample],
    types: list[str],
    base: Model | None,
    schedule: unet_training.Schedule,
    checkpoint: Path | None,
    seed: int,
) -> list[UNet]:
    torch.manual_seed(seed)
    if base is None:
        unets = [UNet(name, len(types), pretrained=True) for name in ENCODER_OPTIONS]
    else:
        unets = model_file.restore_unets(base, types)
    unet_training.train_unets(unets, samples, types, schedule, checkpoint)
    rng = np.random.default_rng(seed)
    named = draw_samples([one for one in samples if one.label in types[:-1]], _MAX_NOVELTY_SLICE_COUNT, rng)
    if named:
        images = torch.from_numpy(stack_images(named, FINE_SIZE)[:, None])
        type_indices = torch.tensor([types.index(sample.label) for sample in named])
        with torch.no_grad():
            for unet in unets:
                unet.novelty.fit(
                    torch.cat([unet(part.float()).embedding for part in images.split(4)]), type_indices
                )
    return unets


def _log_labels(
    series: Sequence[validation.ScoredSeries], types: Sequence[str], calibration: Calibration
) -> None:
    """The labels of each source's validation series, before the rules for types."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for one in series:
        shares = calibration.compute_type_shares(*get_type_logits(one.evidence, types))
        score = calibrating.compute_score(one, calibration.isolation_penalty)
        prediction = calibration.decide_label(
            score, one.is_volume, dict(zip(types, shares, strict=True)), one.evidence["novelty"]
        )
        counts[f"{one.source} {one.label} {'series' if one.is_volume else 'slices'}".strip()][
            prediction.label
        ] += 1
    for name, labels in sorted(counts.items()):
        log.info(
            "validation, %s: %s", name, ", ".join(f"{count} {label}" for label, count in labels.most_common())
        )
