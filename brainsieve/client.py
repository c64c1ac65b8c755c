"""A client of the HTTP API. It loads no imaging library.

with Client("http://127.0.0.1:8000", key) as client:
    study = client.wait(client.upload("scan.zip"))
    print(study.label, study.tumor_probability)
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from datetime import date
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import quote

import httpx

from brainsieve.errors import BrainsieveError
from brainsieve.private_files import open_private_file
from brainsieve.schema.adaptation import DEFAULT_SIMILAR_COUNT, Adaptation, SimilarLesions
from brainsieve.schema.diagnoses import DiagnosisImport, DiagnosisReport
from brainsieve.schema.field_types import from_json
from brainsieve.schema.jobs import CohortExport, CohortFormat, CohortStatus, Job, JobState
from brainsieve.schema.readings import (
    MAX_READINGS_PER_PAGE,
    Reading,
    ReadingAction,
    ReadingRole,
    StudyAnswers,
)
from brainsieve.schema.records import (
    OPEN_STATUSES,
    Batch,
    Comparison,
    Decision,
    History,
    Order,
    Status,
    Study,
    Summary,
    Tombstone,
    Verdict,
)
from brainsieve.schema.tools import StudyTools, Tool, ToolComparison, ToolRun, ToolTask
from brainsieve.schema.validation import DEFAULT_TARGET_SENSITIVITY, Validation

__all__ = [
    "Adaptation",
    "ApiError",
    "Batch",
    "Client",
    "CohortExport",
    "Comparison",
    "DiagnosisImport",
    "DiagnosisReport",
    "History",
    "Job",
    "SimilarLesions",
    "Study",
    "StudyTools",
    "Summary",
    "Tombstone",
    "Tool",
    "ToolComparison",
    "ToolRun",
    "ToolTask",
    "Validation",
    "Verdict",
]


_LONG_POLL_SECONDS = 30
_PROGRESS_POLL_SECONDS = 1
_PAGE_SIZE = 500
_IMPORT_TIMEOUT_SECONDS = 600

_Record = Study | Batch | Job | CohortExport | Adaptation | DiagnosisImport | ToolRun


class ApiError(BrainsieveError):
    """An error response. `status` is its HTTP status code, and `detail` its explanation."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(status, detail)
        self.status, self.detail = status, detail

    def __str__(self) -> str:
        return f"{self.detail} (HTTP {self.status})"


class Client:
    """Methods raise `ApiError` on an error response, and `httpx.TransportError` on a network failure.

    A parameter such as `study_id` or `job_id` also accepts the record itself.
    """

    def __init__(self, url: str, key: str, *, timeout: float = 120) -> None:
        """`timeout` is the network inactivity limit in seconds. It must exceed 30 for `wait` to work."""
        headers = {"Authorization": f"Bearer {key.strip()}"}
        hooks = {"response": [_raise_api_error]}
        base_url = f"{url.rstrip('/')}/v1"
        self._http = httpx.Client(base_url=base_url, headers=headers, timeout=timeout, event_hooks=hooks)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def upload(
        self, file: str | Path, *more: str | Path, method: str | None = None, threshold: float | None = None
    ) -> Study:
        """Upload the files as one batch, and return its first study. The batch `batch_id` has the others."""
        with ExitStack() as stack:
            files = [("file", stack.enter_context(Path(path).open("rb"))) for path in (file, *more)]
            form = _build_params(method=method, threshold=threshold)
            return from_json(Study, self._http.post("studies", data=form, files=files).json())

    def submit(self, *paths: str | Path, method: str | None = None, threshold: float | None = None) -> Batch:
        """Submit a batch of server-side `paths`, which must be within the server's archive roots."""
        request = _build_params(paths=[str(path) for path in paths], method=method, threshold=threshold)
        return from_json(Batch, self._http.post("batches", json=request).json())

    def study(self, study_id: Study | int, *, wait: float = 0) -> Study:
        """Fetch a study. If it is unfinished, long-poll for up to `wait` seconds."""
        return from_json(Study, self._http.get(_build_study_path(study_id), params={"wait": wait}).json())

    def batch(self, batch_id: Batch | int, *, wait: float = 0) -> Batch:
        """Fetch a batch. If it is unfinished, long-poll for up to `wait` seconds."""
        return from_json(Batch, self._http.get(f"batches/{_get_id(batch_id)}", params={"wait": wait}).json())

    def history(self, study_id: Study | int) -> History:
        """Fetch a study's analyses, locations, reviews and comments."""
        return from_json(History, self._http.get(f"{_build_study_path(study_id)}/history").json())

    def wait[Work: (Study, Batch, Adaptation, ToolRun)](
        self, work: Work, *, timeout: float | None = None
    ) -> Work:
        """Return `work` once it is neither queued nor running. A paused batch or tool run is returned too.

        Raises `TimeoutError` after `timeout` seconds, which does not cancel the work.
        """
        if isinstance(work, Study):
            return _poll_until_finished(lambda seconds: self.study(work, wait=seconds), timeout)
        if isinstance(work, Adaptation):
            return _poll_until_finished(lambda seconds: self.get_adaptation(work, wait=seconds), timeout)
        if isinstance(work, ToolRun):
            return _poll_until_finished(lambda seconds: self.get_tool_run(work, wait=seconds), timeout)
        return _poll_until_finished(lambda seconds: self.batch(work, wait=seconds), timeout)

    def studies(self, *, order: Order = "oldest", **filters: Any) -> Iterator[Study]:
        """Iterate over the studies that match `filters`, fetching one page at a time.

        `filters` are the fields of `brainsieve.schema.selection.Selection`. `order="probability"` lists only
        studies with the status `done`.
        """
        return (
            from_json(Study, item)
            for item in self._iter_items("POST", "studies/search", order=order, **filters)
        )

    def summary(self, **filters: Any) -> Summary:
        """Count the studies that match `filters`, by status, final label and reason."""
        return from_json(Summary, self._http.post("summary", json=_build_params(**filters)).json())

    def compare(self, before: str | None = None, after: str | None = None) -> Iterator[Comparison]:
        """Iterate over the studies whose results differ between `before` and `after`.

        Each is a method, a release, a model checksum or `batch:ID`.
        """
        return (
            from_json(Comparison, item)
            for item in self._iter_items("GET", "comparison", before=before, after=after)
        )

    def mask(self, study_id: Study | int, *, parts: bool = False) -> bytes:
        """Download the segmentation mask: PNG for a 2D image, else gzipped NIfTI.

        With `parts`, the mask has a label for each tumour subregion.
        """
        query = _build_params(
            parts=parts, analysis=study_id.analysis_id if isinstance(study_id, Study) else None
        )
        return self._http.get(f"{_build_study_path(study_id)}/mask", params=query).content

    def export(
        self,
        out: str | Path,
        *,
        format: Literal["csv", "jsonl", "parquet", "patients"] | CohortFormat = "csv",
        pseudonymise: bool = False,
        on_progress: Callable[[CohortExport], object] | None = None,
        **filters: Any,
    ) -> None:
        """Stream the studies that match `filters` into the file `out`, which is replaced atomically.

        For `bids` and `nnunet`, this starts a cohort export, waits for it with `on_progress`, downloads its
        zip and deletes the server's copy. It raises `BrainsieveError` if the export fails, and also, after
        writing `out`, if some studies could not be read.
        """
        if format not in ("bids", "nnunet"):
            query = _build_params(format=format, pseudonymise=pseudonymise, **filters)
            self._download(out, "POST", "export", json=query)
            return
        cohort = self.start_cohort_export(format, pseudonymise=pseudonymise, **filters)
        cohort = self.wait_for_cohort_export(cohort, on_progress=on_progress)
        if cohort.status != CohortStatus.DONE:
            cause = f": {cohort.reason}" if cohort.reason else ""
            raise BrainsieveError(f"cohort export {cohort.id} ended as {cohort.status}{cause}")
        self.download_cohort_export(cohort, out)
        self.delete_cohort_export(cohort)
        if cohort.failed_count:
            raise BrainsieveError(
                f"{cohort.failed_count} of {cohort.study_count} studies could not be read; "
                f"left-out.csv in {out} lists them"
            )

    def start_cohort_export(
        self, format: CohortFormat, *, pseudonymise: bool = False, **filters: Any
    ) -> CohortExport:
        """Queue an export of the images and masks of the studies that match `filters` now."""
        request = _build_params(format=format, pseudonymise=pseudonymise, **filters)
        return from_json(CohortExport, self._http.post("cohorts", json=request).json())

    def get_cohort_export(self, export_id: CohortExport | int, *, wait: float = 0) -> CohortExport:
        """Fetch a cohort export. If it is unfinished, long-poll for up to `wait` seconds."""
        response = self._http.get(f"cohorts/{_get_id(export_id)}", params={"wait": wait})
        return from_json(CohortExport, response.json())

    def list_cohort_exports(self) -> Iterator[CohortExport]:
        """Iterate over the cohort exports, newest first."""
        return (from_json(CohortExport, item) for item in self._iter_items("GET", "cohorts"))

    def wait_for_cohort_export(
        self,
        export_id: CohortExport | int,
        *,
        timeout: float | None = None,
        on_progress: Callable[[CohortExport], object] | None = None,
    ) -> CohortExport:
        """Return the export once it is neither queued nor running. Calls `on_progress` every second.

        Raises `TimeoutError` after `timeout` seconds, which does not cancel the export.
        """
        return _poll_until_finished(
            lambda seconds: self.get_cohort_export(export_id, wait=seconds), timeout, on_progress
        )

    def download_cohort_export(self, export_id: CohortExport | int, out: str | Path) -> None:
        """Stream the zip of a finished export into the file `out`, which is replaced atomically."""
        self._download(out, "GET", f"cohorts/{_get_id(export_id)}/zip")

    def delete_cohort_export(self, export_id: CohortExport | int) -> None:
        """Stop a cohort export, and remove its files from the server."""
        self._http.delete(f"cohorts/{_get_id(export_id)}")

    def list_jobs(self, state: JobState | str | None = None) -> Iterator[Job]:
        """Iterate over the jobs without a batch that have not succeeded, newest first."""
        return (from_json(Job, item) for item in self._iter_items("GET", "jobs", state=state))

    def cancel_job(self, job_id: Job | CohortExport | Adaptation | int) -> Job:
        return from_json(Job, self._http.post(f"jobs/{_get_id(job_id)}/cancel").json())

    def retry_job(self, job_id: Job | CohortExport | Adaptation | int) -> Job:
        """Requeue a failed or cancelled job. A cohort export continues where it stopped."""
        return from_json(Job, self._http.post(f"jobs/{_get_id(job_id)}/retry").json())

    def steer(self, batch_id: Batch | int, action: Literal["pause", "resume", "cancel", "retry"]) -> Batch:
        """Pause, resume, cancel or retry a batch, and return its new state."""
        return from_json(Batch, self._http.post(f"batches/{_get_id(batch_id)}/{action}").json())

    def recompute(
        self, study_id: Study | int, *, method: str | None = None, threshold: float | None = None
    ) -> Study:
        """Queue a new analysis, by default with the study's model. Call `wait` for the new result."""
        options = _build_params(method=method, threshold=threshold)
        return from_json(
            Study, self._http.post(f"{_build_study_path(study_id)}/recompute", json=options).json()
        )

    def recompute_studies(
        self, *, threshold: float | None = None, adaptation: Adaptation | int | None = None, **filters: Any
    ) -> list[Batch]:
        """Apply `threshold`, the model of `adaptation` or both to the stored scores of the matching studies.

        Returns a batch for each model that those studies have, and none if no study matches `filters`.
        """
        adaptation_id = None if adaptation is None else _get_id(adaptation)
        request = _build_params(threshold=threshold, adaptation=adaptation_id, **filters)
        items = self._http.post("recomputations", json=request).json()["items"]
        return [from_json(Batch, item) for item in items]

    def review(
        self, study_id: Study | int, decision: Decision, *, label: str | None = None, replace: bool = True
    ) -> Verdict:
        """Record a verdict.

        Given a `Study`, the verdict applies to its analysis, and is rejected if the study has since changed.
        With `replace=False`, it is also rejected if a colleague's verdict stands.
        """
        preconditions = (
            {"analysis_id": study_id.analysis_id, "version": study_id.version}
            if isinstance(study_id, Study)
            else {}
        )
        verdict = _build_params(decision=decision, label=label, replace=replace, **preconditions)
        return from_json(
            Verdict, self._http.put(f"{_build_study_path(study_id)}/verdict", json=verdict).json()
        )

    def correct(self, study_id: Study | int, mask: str | Path, *, parts: bool | None = None) -> Study:
        """Replace the segmentation with the file `mask`. Given a `Study`, fail if it has since changed.

        `parts` is whether `mask` labels subregions. By default the server infers it from the file.
        """
        form = _build_params(parts=parts, version=study_id.version if isinstance(study_id, Study) else None)
        with Path(mask).open("rb") as file:
            return from_json(
                Study,
                self._http.put(f"{_build_study_path(study_id)}/mask", data=form, files={"file": file}).json(),
            )

    def restore_mask(self, study_id: Study | int, analysis_id: int) -> Study:
        """Make the mask of an earlier analysis current. Given a `Study`, fail if it has since changed."""
        version = study_id.version if isinstance(study_id, Study) else None
        request = _build_params(analysis_id=analysis_id, version=version)
        return from_json(
            Study, self._http.post(f"{_build_study_path(study_id)}/mask/restore", json=request).json()
        )

    def comment(self, study_id: Study | int, text: str) -> None:
        self._http.post(f"{_build_study_path(study_id)}/comments", json={"text": text})

    def delete(self, study_id: Study | int) -> None:
        """Delete a study with its history, uploads and artifacts, and exclude it from later scans.

        Requires an admin key.
        """
        self._http.delete(_build_study_path(study_id))

    def list_tombstones(self) -> Iterator[Tombstone]:
        """The deleted studies that scans and uploads leave out. Needs an admin key."""
        return (from_json(Tombstone, item) for item in self._iter_items("GET", "tombstones"))

    def lift_tombstone(self, study_id: Study | int) -> None:
        """Readmit a deleted study, by its former id, to later scans and uploads. Needs an admin key."""
        self._http.delete(f"tombstones/{_get_id(study_id)}")

    def create_reading(
        self, name: str, readers: Sequence[str], adjudicator: str, *, count: int | None = None, **filters: Any
    ) -> Reading:
        """Start a blinded double reading of the studies that match `filters`, or of `count` random ones.

        `readers` are the names of two keys, and `adjudicator` that of a third.
        """
        request = _build_params(
            name=name, readers=readers, adjudicator=adjudicator, count=count, filters=_build_params(**filters)
        )
        return from_json(Reading, self._http.post("readings", json=request).json())

    def get_reading(self, reading_id: int) -> Reading:
        """Fetch a reading's progress and, once it is unblinded, the readers' agreement."""
        return from_json(Reading, self._http.get(f"readings/{reading_id}").json())

    def list_readings(self) -> Iterator[Reading]:
        """Iterate over the readings, newest first."""
        items = self._iter_items("GET", "readings", limit=MAX_READINGS_PER_PAGE)
        return (from_json(Reading, item) for item in items)

    def apply_reading_action(self, reading_id: int, action: ReadingAction | str) -> Reading:
        """Finish your part of a reading, or unblind, close, cancel or settle it. Returns its new state."""
        return from_json(Reading, self._http.post(f"readings/{reading_id}/{action}").json())

    def replace_participant(self, reading_id: int, role: ReadingRole | str, name: str) -> Reading:
        """Give the `role` of a revoked key, with its answers, to the key called `name`."""
        response = self._http.put(f"readings/{reading_id}/participants/{role}", json={"name": name})
        return from_json(Reading, response.json())

    def list_reading_studies(self, reading_id: int) -> Iterator[Study]:
        """Iterate over the studies that you have to answer. Each one's `verdict` is your own answer."""
        items = self._iter_items("POST", f"readings/{reading_id}/studies/search")
        return (from_json(Study, item) for item in items)

    def give_answer(
        self, reading_id: int, study_id: Study | int, decision: Decision, *, label: str | None = None
    ) -> Verdict:
        """Give or change your answer in a reading, in the terms of `review`."""
        path = f"readings/{reading_id}/{_build_study_path(study_id)}/verdict"
        return from_json(Verdict, self._http.put(path, json={"decision": decision, "label": label}).json())

    def undo_answer(self, reading_id: int, study_id: Study | int) -> None:
        self._http.post(f"readings/{reading_id}/{_build_study_path(study_id)}/verdict/undo")

    def list_reading_answers(self, reading_id: int) -> list[StudyAnswers]:
        """Fetch each study of a reading, with your own answers and those that are final."""
        items = self._http.get(f"readings/{reading_id}/answers").json()["items"]
        return [from_json(StudyAnswers, item) for item in items]

    def export_reading(self, reading_id: int, out: str | Path, *, pseudonymise: bool = False) -> None:
        """Write the same answers as CSV into the file `out`, which is replaced atomically."""
        self._download(out, "GET", f"readings/{reading_id}/export", params={"pseudonymise": pseudonymise})

    def import_diagnoses(self, file: str | Path, *, map: str | Path | None = None) -> DiagnosisReport:
        """Import reference diagnoses from a CSV or Excel file. Requires an admin key.

        `map` is a table of the site's own terms. The report's `problems` are not stored on the server.
        """
        with ExitStack() as stack:
            paths = _build_params(file=file, map=map)
            files = {field: stack.enter_context(Path(path).open("rb")) for field, path in paths.items()}
            response = self._http.post("diagnoses/imports", files=files, timeout=_IMPORT_TIMEOUT_SECONDS)
        return from_json(DiagnosisReport, response.json())

    def list_diagnosis_imports(self) -> Iterator[DiagnosisImport]:
        """Iterate over the imports, newest first, with the withdrawn ones."""
        return (from_json(DiagnosisImport, item) for item in self._iter_items("GET", "diagnoses/imports"))

    def withdraw_diagnosis_import(self, import_id: DiagnosisImport | int) -> DiagnosisImport:
        """Remove an import's diagnoses from the final labels. Requires an admin key."""
        path = f"diagnoses/imports/{_get_id(import_id)}"
        return from_json(DiagnosisImport, self._http.delete(path, timeout=_IMPORT_TIMEOUT_SECONDS).json())

    def validate(self, *, sensitivity: float = DEFAULT_TARGET_SENSITIVITY, **filters: Any) -> Validation:
        """Score the results that match `filters`, and find the threshold that reaches `sensitivity`."""
        request = _build_params(sensitivity=sensitivity, **filters)
        return from_json(Validation, self._http.post("validation", json=request).json())

    def download_validation_report(
        self, out: str | Path, *, sensitivity: float = DEFAULT_TARGET_SENSITIVITY, **filters: Any
    ) -> None:
        """Write the result of `validate` as one HTML file `out`, which is replaced atomically."""
        self._download(
            out, "POST", "validation/report", json=_build_params(sensitivity=sensitivity, **filters)
        )

    def adapt(self) -> Adaptation:
        """Queue the fitting of a site model. Call `wait`, and check `status`: it may end as `refused`."""
        return from_json(Adaptation, self._http.post("adaptations").json())

    def get_adaptation(self, adaptation_id: Adaptation | int, *, wait: float = 0) -> Adaptation:
        """Fetch an adaptation. If it is unfinished, long-poll for up to `wait` seconds."""
        response = self._http.get(f"adaptations/{_get_id(adaptation_id)}", params={"wait": wait})
        return from_json(Adaptation, response.json())

    def list_adaptations(self) -> Iterator[Adaptation]:
        """Iterate over the adaptations, newest first."""
        return (from_json(Adaptation, item) for item in self._iter_items("GET", "adaptations"))

    def download_adapted_model(self, adaptation_id: Adaptation | int, out: str | Path) -> None:
        """Write the model of an adaptation that is `done` to the file `out`, for use as `--model`."""
        self._download(out, "GET", f"adaptations/{_get_id(adaptation_id)}/model")

    def find_similar(self, study_id: Study | int, *, limit: int = DEFAULT_SIMILAR_COUNT) -> SimilarLesions:
        """Fetch the lesions of other patients that are nearest to the study's main lesion."""
        response = self._http.get(f"{_build_study_path(study_id)}/similar", params={"limit": limit})
        return from_json(SimilarLesions, response.json())

    def list_tools(self) -> list[Tool]:
        return [from_json(Tool, item) for item in self._http.get("tools").json()["items"]]

    def run_tool(self, tool: str, *, use_mask: bool = False, **filters: Any) -> ToolRun:
        """Queue `tool` on the studies that match `filters`. With `use_mask`, its masks become current."""
        request = _build_params(use_mask=use_mask, **filters)
        return from_json(ToolRun, self._http.post(f"{_build_tool_path(tool)}/runs", json=request).json())

    def get_tool_run(self, run_id: ToolRun | int, *, wait: float = 0) -> ToolRun:
        """Fetch a tool run. If it is unfinished, long-poll for up to `wait` seconds."""
        return from_json(
            ToolRun, self._http.get(f"tool-runs/{_get_id(run_id)}", params={"wait": wait}).json()
        )

    def list_tool_runs(self) -> Iterator[ToolRun]:
        """Iterate over the tool runs, newest first."""
        return (from_json(ToolRun, item) for item in self._iter_items("GET", "tool-runs"))

    def apply_tool_run_action(
        self, run_id: ToolRun | int, action: Literal["pause", "resume", "cancel", "retry"]
    ) -> ToolRun:
        """Return the run's new state. `retry` queues its failed and cancelled studies again."""
        return from_json(ToolRun, self._http.post(f"tool-runs/{_get_id(run_id)}/{action}").json())

    def list_tool_tasks(self, run_id: ToolRun | int, *, status: Status | None = None) -> Iterator[ToolTask]:
        """Iterate over a run's studies, with the reason and the end of the log of each failure."""
        items = self._iter_items("GET", f"tool-runs/{_get_id(run_id)}/studies", status=status)
        return (from_json(ToolTask, item) for item in items)

    def get_tool_results(self, study_id: Study | int) -> StudyTools:
        """Fetch each tool's latest result for a study."""
        return from_json(StudyTools, self._http.get(f"{_build_study_path(study_id)}/tools").json())

    def get_tool_mask(self, study_id: Study | int, tool: str) -> bytes:
        """Download the label map that `tool` wrote for a study, as gzipped NIfTI."""
        return self._http.get(f"{_build_study_path(study_id)}/{_build_tool_path(tool)}/mask").content

    def compare_tool(self, tool: str, *, limit: int = 20) -> ToolComparison:
        """Compare all masks of `tool` with the model's and the reviewers', and list `limit` differences."""
        while True:
            response = self._http.get(f"{_build_tool_path(tool)}/comparison", params={"limit": limit})
            if not (comparison := from_json(ToolComparison, response.json())).pending_count:
                return comparison

    def _download(self, out: str | Path, method: str, path: str, **options: Any) -> None:
        with self._http.stream(method, path, **options) as response, open_private_file(Path(out)) as file:
            file.writelines(response.iter_bytes())

    def _iter_items(self, method: str, path: str, **query: Any) -> Iterator[Mapping[str, Any]]:
        cursor = None
        while True:
            params = _build_params(**{"limit": _PAGE_SIZE, "cursor": cursor} | query)
            if method == "POST":
                page = self._http.post(path, json=params).json()
            else:
                page = self._http.get(path, params=params).json()
            yield from page["items"]
            if (cursor := page["next_cursor"]) is None:
                return


def _poll_until_finished[Work: (Study, Batch, CohortExport, Adaptation, ToolRun)](
    fetch: Callable[[float], Work],
    timeout_seconds: float | None,
    on_progress: Callable[[Work], object] | None = None,
) -> Work:
    """`fetch` long-polls for the given number of seconds."""
    deadline = time.monotonic() + (float("inf") if timeout_seconds is None else timeout_seconds)
    poll_seconds = _PROGRESS_POLL_SECONDS if on_progress else _LONG_POLL_SECONDS
    while True:
        work = fetch(min(poll_seconds, max(0, deadline - time.monotonic())))
        if on_progress:
            on_progress(work)
        if work.status not in OPEN_STATUSES and not (
            isinstance(work, Study) and (work.reanalysing or work.comparing)
        ):
            return work
        if time.monotonic() >= deadline:
            raise TimeoutError(
                f"still {work.status} after {timeout_seconds} s: {work.waiting_for or 'under way'}"
            )


def _raise_api_error(response: httpx.Response) -> None:
    if response.is_success:
        return
    response.read()
    # An error page from a proxy has no problem details.
    is_problem = response.headers.get("content-type") == "application/problem+json"
    raise ApiError(response.status_code, response.json()["detail"] if is_problem else response.reason_phrase)


def _build_params(**parameters: Any) -> dict[str, Any]:
    """Drop the parameters that are None, and format dates as ISO 8601."""
    return {
        name: str(value) if isinstance(value, date) else value
        for name, value in parameters.items()
        if value is not None
    }


def _get_id(record: _Record | int) -> int:
    return record.id if isinstance(record, _Record) else record


def _build_tool_path(tool: str) -> str:
    return f"tools/{quote(tool, safe='')}"


def _build_study_path(study: Study | int) -> str:
    return f"studies/{_get_id(study)}"
