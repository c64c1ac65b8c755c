"""The text of each `NoteCode`."""

from collections.abc import Mapping

from brainsieve.schema.validation import Note, NoteCode

_TEMPLATES = {
    NoteCode.NO_LABELS: (
        "No study that can be scored has a verdict or a reference diagnosis. Run `brainsieve"
        " import-diagnoses`, or review the flagged studies and a random sample of the cleared."
    ),
    NoteCode.UNSAMPLED_CLEARED: (
        "Some cleared studies have no label and are represented by no random sample, so the archive's"
        " misses cannot be estimated. Draw a random sample of cleared studies in the worklist, and review"
        " it."
    ),
    NoteCode.UNREVIEWED_SAMPLE: (
        "Too little of the random sample is reviewed to estimate the archive's misses. Review the rest."
    ),
    NoteCode.UNREVIEWED_FLAGGED: (
        "The verdicts on flagged studies do not cover all probabilities, so the archive's false positives"
        " cannot be estimated. Review the remaining flagged studies, or some at every probability."
    ),
    NoteCode.STALE_VERDICTS: "Verdicts that do not count since the result has changed: {count:,}.",
    NoteCode.WEIGHTED: (
        "Each reviewed study is weighted by the number of unreviewed studies that it represents."
    ),
    NoteCode.SAMPLING_FRAME_ONLY: (
        "Sensitivity and specificity describe the {count:,} studies that had been scanned in the batches"
        " from which a random sample was drawn, at the time of the draw."
    ),
    NoteCode.REFERENCE_ONLY: (
        "Sensitivity and specificity describe only the studies with a reference diagnosis, which number"
        " {count:,}. Verdicts on other studies are a biased sample, and do not enter them."
    ),
    NoteCode.NO_TUMORS: (
        "Sensitivity cannot be estimated: there is no unbiased sample of studies with a tumour."
    ),
    NoteCode.NO_HEALTHY: (
        "Specificity cannot be estimated: there is no unbiased sample of studies without a tumour, as with"
        " a registry that lists only tumours."
    ),
    NoteCode.UNREPRESENTATIVE: (
        "The diagnosed studies have another share of tumours than the archive, so their precision and"
        " calibration do not carry over to it."
    ),
    NoteCode.FILTERED_ON_ANSWER: (
        "Sensitivity and specificity cannot be estimated: a filter depends on the model's answer."
    ),
    NoteCode.FILTERED_ON_TRUTH: "Precision cannot be estimated: a filter depends on the final label.",
    NoteCode.NOT_ANALYSED: (
        "Studies that were skipped, failed or have not finished: {count:,}. They are not cleared, and are"
        " in neither sensitivity nor specificity."
    ),
    NoteCode.NOT_ANALYSED_TUMORS: (
        "Diagnosed tumours among the studies that were not analysed, which the model did not find: {count:,}."
    ),
    NoteCode.FITTED_PATIENTS: "Studies left out since their model was fitted to their patients: {count:,}.",
    NoteCode.MISSING_MODEL: (
        "Studies left out since their model file is no longer stored, so its patients are unknown: {count:,}."
    ),
    NoteCode.UNKNOWN_TRAINING_PATIENTS: (
        "A model from `brainsieve train` does not record its patients. If it was trained on this archive,"
        " choose other patients with a filter."
    ),
    NoteCode.SEVERAL_MODELS: (
        "The results come from {count:,} models or thresholds. The subgroups show each; `brainsieve"
        " recompute` brings them to one."
    ),
    NoteCode.OUTDATED: (
        "Outdated results: {count:,}. Recomputing changes their probabilities, so run `brainsieve recompute"
        " --outdated` and validate again before you apply a threshold."
    ),
    NoteCode.UNREACHABLE_SENSITIVITY: (
        "No threshold reaches the target sensitivity: too many tumours have a probability of 0."
    ),
}


def build_notes(counts: Mapping[NoteCode, int]) -> list[Note]:
    """Return a note for each code whose count is not 0 or False, in the order of `NoteCode`."""
    return [Note(code, _TEMPLATES[code].format(count=counts[code])) for code in NoteCode if counts.get(code)]
