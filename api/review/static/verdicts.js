// Gives, replaces and removes the verdict on the study that is on screen.

import { send, site } from "./api.js";
import { notify } from "./dom.js";
import * as format from "./format.js";
import { registerUnsavedWork } from "./session.js";
import { computed, signal } from "./signals.js";
import * as store from "./store.js";
import { isUnsaved } from "./viewer.js";
import { hasColleagueVerdict, openNextStudy } from "./worklist.js";

const { openStudy, undoStack } = store;

export const WRITE_TIMEOUT_MS = 10_000;
const CHECK_TIMEOUT_MS = 5000;
/** These have the keys 1 to 5 on every study. A site label's key follows from its stored position. */
const FIXED_LABELS = ["glioma", "meningioma", "pituitary", format.UNSURE_TYPE, format.NO_TUMOR];
const MAX_KEY = 9;

const requestedReplacement = signal(null);
store.openStudyId.subscribe(() => (requestedReplacement.value = null));

/** `{verdict}` while the reviewer is asked whether to override a colleague or a reference diagnosis. */
export const pendingReplacement = computed(() => {
  const [request, study] = [requestedReplacement.value, openStudy.value];
  return request && request.id === study?.id && request.version === study.version ? request : null;
});

/** Return the labels that `study` may be given, as `{label, key}`. `key` is null if there is no number key. */
export function listLabelChoices(study) {
  const { labels, label_positions: positions } = site.value;
  const valid = new Set([
    ...Object.keys(study.probabilities),
    format.UNSURE_TYPE,
    format.NO_TUMOR,
    ...labels,
  ]);
  const getNumber = (label) => {
    if (FIXED_LABELS.includes(label)) return FIXED_LABELS.indexOf(label) + 1;
    return labels.includes(label)
      ? FIXED_LABELS.length + 1 + (positions?.[label] ?? labels.indexOf(label))
      : Infinity;
  };
  return [...valid]
    .toSorted((a, b) => getNumber(a) - getNumber(b))
    .map((label) => ({ label, key: getNumber(label) <= MAX_KEY ? `${getNumber(label)}` : null }));
}

/** Return why the open study cannot take a verdict now, or null if it can. */
function findVerdictBlocker() {
  const study = openStudy.value;
  if (!study) return "No study is open";
  const name = format.name(study);
  if (study.status !== "done") return `${name} was not analysed`;
  if (!store.isStageCurrent.value) return `The pictures of ${name} are still loading`;
  if (!store.stageContent.value.hasImages) return `The pictures of ${name} did not load`;
  if (store.getSaveStatus(study) === "saving") return `The last change to ${name} is still being saved`;
  return isUnsaved(study) ? "Save or discard the outline first" : null;
}

export const confirmFinding = () => submitVerdict(() => ({ decision: "confirmed" }));

export const rejectFinding = () => submitVerdict(() => ({ decision: "rejected" }));

export const removeVerdict = () => submitVerdict(() => null);

const buildRelabelling = (study, label) =>
  label === study.label ? { decision: "confirmed" } : { decision: "relabelled", label };

export const relabelFinding = (label) => submitVerdict((study) => buildRelabelling(study, label));

export const relabelByKey = (key) =>
  submitVerdict((study) => {
    const choice = listLabelChoices(study).find((candidate) => candidate.key === key);
    if (!choice) throw new Error(`No label has the key ${key}`);
    return buildRelabelling(study, choice.label);
  });

export function acceptReplacement() {
  const request = pendingReplacement.value;
  return request && submitVerdict(() => request.verdict, { replace: true });
}

export const cancelReplacement = () => (requestedReplacement.value = null);

const requestReplacement = ({ id, version }, verdict) =>
  (requestedReplacement.value = { id, version, verdict });

/** Return the label that `verdict`, as `{decision, label}`, gives `study`. */
export function getVerdictLabel(study, { decision, label }) {
  const opposite = format.isFlagged(study) ? format.NO_TUMOR : format.UNSURE_TYPE;
  return { confirmed: study.label, rejected: opposite, relabelled: label }[decision];
}

/** The heading of such a study names a tumour, although confirming the model's result would clear it. */
const clearsDiagnosedTumor = (study, verdict) =>
  Boolean(verdict) &&
  study.final_label_source === "reference" &&
  format.hasFinalTumor(study) &&
  getVerdictLabel(study, verdict) === format.NO_TUMOR;

/** `buildVerdict(study)` returns `{decision, label}`, or null to remove the verdict. */
async function submitVerdict(buildVerdict, { replace = false } = {}) {
  const blocker = findVerdictBlocker();
  if (blocker) return notify(`${blocker}. No verdict was given.`, { error: true });
  const study = openStudy.value;
  const verdict = buildVerdict(study);
  if (!replace && (hasColleagueVerdict(study) || clearsDiagnosedTumor(study, verdict)))
    return requestReplacement(study, verdict);
  cancelReplacement();

  const entry = { before: study, status: "saving" };
  // A new attempt supersedes one on the same version that was not confirmed as saved.
  const isSuperseded = ({ before, after }) =>
    !after && before.id === study.id && before.version === study.version;
  undoStack.value = [...undoStack.value.filter((earlier) => !isSuperseded(earlier)), entry];
  store.setSaveStatus(study, "saving");
  const saving = saveAndAdvance(entry, verdict, replace);
  entry.completion = saving.catch(() => {});
  await saving;
}

async function saveAndAdvance(entry, verdict, replace) {
  const { before } = entry;
  try {
    store.updateUndoEntry(entry, { after: await writeVerdict(before, verdict, replace), status: "saved" });
  } catch (error) {
    const status = error.isOutcomeUnknown ? "unknown" : "failed";
    store.updateUndoEntry(entry, { status });
    store.setSaveStatus(before, "failed");
    const study = openStudy.value;
    if (error.status === 409 && study?.id === before.id && hasColleagueVerdict(study))
      requestReplacement(study, verdict);
    const outcome = status === "unknown" ? "may not have been saved" : "was not saved";
    throw new Error(`The verdict on ${format.name(before)} ${outcome}. ${error.message}`, { cause: error });
  }
  const outcome = verdict ? format.verdict(entry.after.verdict).toLowerCase() : "verdict removed";
  const shouldAdvance = verdict && !entry.isUndoing && store.openStudyId.value === before.id;
  const endNote = shouldAdvance && (await openNextStudy(() => entry.isUndoing));
  store.setSaveStatus(before, null);
  notify(`${format.name(before)}: ${outcome}${endNote ? `. ${endNote}` : ""}`);
}

/** Write the verdict to `study` as it was seen, and return the study as it became. */
async function writeVerdict(study, verdict, replace) {
  const { id, version, analysis_id: analysisId } = study;
  const [path, options] = [store.getStudiesPath(`${id}/verdict`), { timeoutMs: WRITE_TIMEOUT_MS }];
  const fetchStudy = () => store.refreshStudy(id, { timeoutMs: CHECK_TIMEOUT_MS });
  const wasOnline = navigator.onLine;
  try {
    const response = verdict
      ? await send(
          "PUT",
          path,
          { ...verdict, analysis_id: analysisId, version, replace },
          { wait: 0 },
          options,
        )
      : await send("DELETE", path, null, { version, replace, wait: 0 }, options);
    if (!response?.study) return await fetchStudy();
    store.putStudy(response.study);
    return response.study;
  } catch (error) {
    const isUnanswered = error.status === 0 || error.status >= 500;
    if (!wasOnline || !(isUnanswered || error.status === 409)) throw error;
    const latest = await fetchStudy().catch(() => null);
    if (isUnanswered && latest?.version === version + 1 && isResultOf(latest, verdict)) return latest;
    // A request without a response may still reach the server.
    throw Object.assign(error, { isOutcomeUnknown: isUnanswered });
  }
}

function isResultOf(study, verdict) {
  if (!verdict || !study.verdict) return !verdict && !study.verdict;
  const { decision, label } = study.verdict;
  return !hasColleagueVerdict(study) && decision === verdict.decision && label === (verdict.label ?? label);
}

// Writes in flight, which keep a sign-out waiting.
const listPendingSaves = () => undoStack.peek().filter(({ status }) => status === "saving");
registerUnsavedWork({
  describe: () => (listPendingSaves().length ? "a verdict" : null),
  flush: () => Promise.all(listPendingSaves().map(({ completion }) => completion)),
});
