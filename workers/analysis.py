"""One study's way through the stages, and what it leaves in the artifact store.

Stages that run in one process hand their arrays on in memory. Between Celery tasks, `save_state` stores them.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from gzip import BadGzipFile
from typing import Any

from isal import isal_zlib

from brainsieve.db.queue.payloads import StageState
from brainsieve.db.record.analyses import Outcome, Result
from brainsieve.db.record.file_index import StudyInputs
from brainsieve.ingest import fingerprint
from brainsieve.ingest.identity import collect_study_facts, is_pacs
from brainsieve.models import Model
from brainsieve.pipeline import preview, stages
from brainsieve.pipeline.candidates import CandidateImage
from brainsieve.pipeline.clearance import PriorFinding, has_missing_files
from brainsieve.pipeline.embeddings import encode_slice_embeddings
from brainsieve.pipeline.records import SegmentedStudy
from brainsieve.schema.field_types import from_json
from brainsieve.schema.findings import SNAPSHOT_FILE, ScanFacts, Series
from brainsieve.schema.records import Status, StoredFields
from brainsieve.schema.scores import (
    CANDIDATE_DIRECTORY,
    CANDIDATE_FILE,
    SLICE_EMBEDDINGS_FILE,
    Clearance,
    StoredScores,
    StudyScores,
)
from brainsieve.service.artifacts import ArtifactStore
from brainsieve.service.context import Service
from brainsieve.service.errors import translate_store_errors
from brainsieve.service.inputs import open_study, resolve_parts

_SEGMENTED_FILE = "segmented.npz"
_DECODING_ERRORS: tuple[Any, ...] = (EOFError, BadGzipFile, isal_zlib.IsalError)


class LostCandidateError(OSError):
    """The stored image of a candidate cannot be read, so the study's images must be."""


def classify_scores(
    store: ArtifactStore, stored: StoredScores, model: Model, earlier_seconds: Mapping[str, float]
) -> Outcome:
    """The `classify` stage of a scan and of a recomputation. The outcome refers to no scores yet.

    A flagged candidate gets its artifacts here. `earlier_seconds` are those of the other stages.
    """
    started, scores = time.perf_counter(), stored.scores
    outcome = stages.classify(scores, model)
    if outcome.finding is None:
        return Outcome(
            outcome.status,
            outcome.reason,
            has_missing_files=outcome.status == Status.FAILED and stored.incomplete,
            reason_code=outcome.reason_code,
            quality=outcome.quality,
        )
    extracted = scores.candidate if outcome.is_candidate else scores.fused
    assert extracted is not None
    directory, masks = stored.directory, stored.masks if outcome.is_flagged else {}
    if outcome.is_candidate:
        directory = f"{directory}/{CANDIDATE_DIRECTORY}"
        masks = {"mask": _write_candidate_artifacts(store, stored.directory, directory)}
    seconds = {**earlier_seconds, "classify": round(time.perf_counter() - started, 4)}
    result = Result(
        outcome.finding,
        StoredFields(mask=masks.get("mask"), parts_mask=masks.get("parts_mask"), seconds=seconds),
        stored.fingerprint,
        stored.incomplete,
        asdict(extracted.placement),
        directory=directory,
        lesion_embeddings=extracted.lesion_embeddings,
    )
    return Outcome(Status.DONE, None, result, quality=outcome.quality)


def _write_candidate_artifacts(store: ArtifactStore, scores_directory: str, directory: str) -> str:
    """Render the artifacts unless an earlier result has them, and return the name of the mask.

    The mask is written last and atomically, so it marks a complete set.
    """
    content = b""
    with translate_store_errors(), suppress(FileNotFoundError):
        names = {name.rpartition("/")[2] for name, size in store.list_file_sizes(directory).items() if size}
        if names >= {*preview.FILES, SNAPSHOT_FILE} and (masks := names & {"mask.png", "mask.nii.gz"}):
            return masks.pop()
        content = store.read(f"{scores_directory}/{CANDIDATE_FILE}")
    try:
        mask_name, files = CandidateImage.from_bytes(content).render_files()
    except _DECODING_ERRORS as error:
        raise LostCandidateError(f"{CANDIDATE_FILE} is missing or damaged in the artifact store") from error
    with translate_store_errors():
        for name in files.keys() - {mask_name}:
            store.write(f"{directory}/{name}", files[name])
        store.publish(f"{directory}/{mask_name}", files[mask_name])
    return mask_name


class Analysis:
    """One attempt, which writes to `directory`."""

    def __init__(self, service: Service, model: Model, directory: str, state: StageState) -> None:
        self._service, self._store, self._model, self._directory = service, service.store, model, directory
        self._state = state
        self._segmented: SegmentedStudy | None = None
        self._scores: StudyScores | None = None

    def segment(self, inputs: StudyInputs) -> None:
        flagged = [Series(**series) for series in inputs.flagged_series or ()]
        prior = PriorFinding(flagged, self._state.ignore_missing_files)
        with self._time_stage("segment"):
            opener = open_study(self._service, resolve_parts(self._service, inputs))
            with stages.omit_open_errors(opener) as study:
                self._segmented, masks, clearance = stages.segment(study, self._model, prior)
            self._state.clearance = asdict(clearance)
            self._state.incomplete = has_missing_files(study.omissions)
            self._state.fingerprint = fingerprint(inputs.parts)
            if self._segmented is None or masks is None:
                return
            if is_pacs(inputs.parts[0].source):  # whose listing lacks them
                self._state.facts = vars(collect_study_facts(study.parts))
            if masks.candidate and masks.candidate.image:
                self._write_file(CANDIDATE_FILE, masks.candidate.image.to_bytes())
            if masks.segmentations[0].outline.flagged:
                self._write_masks(masks)
            elif clearance.blocker:  # no threshold gives a result on the fused segmentation
                return
            self._write_previews(masks, self._segmented.fused.measurements.key_slice)

    def extract(self) -> None:
        state = self._state
        assert state.clearance is not None
        with self._time_stage("extract"):
            if self._segmented is None and state.has_stored_segmentation:
                with translate_store_errors():
                    content = self._store.read(f"{self._directory}/{_SEGMENTED_FILE}")
                self._segmented = SegmentedStudy.from_bytes(content)
            self._scores = stages.extract(self._segmented, Clearance.from_json(state.clearance), self._model)

    def classify(self) -> Outcome:
        state = self._state
        scores = self._scores or StudyScores.from_json(state.extracted or {})
        stored = StoredScores(scores, state.fingerprint, state.incomplete, self._directory, state.masks)
        outcome = classify_scores(self._store, stored, self._model, state.seconds)
        if state.has_stored_segmentation:
            with translate_store_errors():
                self._store.remove_file(f"{self._directory}/{_SEGMENTED_FILE}")
        facts = None if state.facts is None else from_json(ScanFacts, state.facts)
        result = outcome.result and replace(outcome.result, facts=facts)
        return replace(outcome, result=result, scores=stored.to_text())

    def save_state(self) -> StageState:
        """Store what the next stage needs if it runs elsewhere."""
        if self._scores is not None:
            self._state.extracted = asdict(self._scores)
        elif self._segmented is not None:
            self._write_file(_SEGMENTED_FILE, self._segmented.to_bytes())
            self._state.has_stored_segmentation = True
        return self._state

    def _write_masks(self, masks: stages.StudyMasks) -> None:
        self._write_file(SNAPSHOT_FILE, masks.build_snapshot().to_bytes())
        for name, (suffix, content) in masks.encode_files().items():
            self._state.masks[name] = f"{name}{suffix}"
            self._write_file(f"{name}{suffix}", content)

    def _write_previews(self, masks: stages.StudyMasks, key_slice: int) -> None:
        """Also writes the embeddings from which a corrected lesion takes its own."""
        files = preview.render_previews(masks.reference_series.crop.volume, masks.mask, key_slice)
        if content := encode_slice_embeddings(masks.segmentations[0].outline.slice_embeddings):
            files[SLICE_EMBEDDINGS_FILE] = content
        for name, content in files.items():
            self._write_file(name, content)

    def _write_file(self, name: str, content: bytes) -> None:
        with translate_store_errors():
            self._store.write(f"{self._directory}/{name}", content)

    @contextmanager
    def _time_stage(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._state.seconds[stage] = round(time.perf_counter() - started, 4)
