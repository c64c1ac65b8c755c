// The pages' state, as signals. Views render from it in effects, and keep no copy of it.

import { buildQuery, buildWorklistAddress, parseAddress, parseFilters } from "./address.js";
import { get } from "./api.js";
import { batch, computed, signal } from "./signals.js";

export { site } from "./api.js";

// The address

export const isSignedIn = signal(false);
const address = signal(parseAddress(location.hash));
let knownHash = location.hash; // differs from `location.hash` while a `hashchange` event is pending

/** `{page, parameters}`, a new object at each navigation. `page` is null while signed out. */
export const route = computed(() => (isSignedIn.value ? address.value : { page: null, parameters: {} }));

/** The id of the double reading that the worklist shows, or null. */
export const readingId = computed(() => Number(route.value.parameters.reading) || null);

const parsedFilters = computed(() => parseFilters(readingId.value ? {} : route.value.parameters));
export const filters = computed(() => parsedFilters.value.filters);
export const arePrivateFiltersMissing = computed(() => parsedFilters.value.isIncomplete);
export const worklistQuery = computed(() => (readingId.value ? {} : buildQuery(filters.value)));

/** Return the worklist's filters for a request that takes no order, such as an export. */
export function getWorklistFilters() {
  const { order: _, ...query } = worklistQuery.peek();
  return query;
}

/** Go to `hash`. The page loads again even if the address is the same. */
export function navigate(hash = location.hash) {
  if (hash !== location.hash) history.pushState(null, "", hash);
  knownHash = location.hash;
  address.value = parseAddress(hash);
}

/** Merge `changes` into the filters. An empty value removes a filter. */
export const changeFilters = (changes) => navigate(buildWorklistAddress({ ...filters.value, ...changes }));

/** Return the current worklist's address, with `studyId` as the open study. */
export const buildStudyAddress = (studyId) =>
  buildWorklistAddress({ ...route.peek().parameters, study: studyId });

/** Write the open study to the address, without a history entry and without loading the list again. */
export function writeStudyToAddress(studyId) {
  if (location.hash !== knownHash) return;
  history.replaceState(null, "", buildStudyAddress(studyId));
  knownHash = location.hash;
}

/** Load the list again and open `studyId`, or by default the first available study. */
export function reloadWorklist(studyId = null) {
  writeStudyToAddress(studyId);
  navigate();
}

// Studies

const studiesById = new Map(); // mutable, because a copy for each write would be O(rows)
const studiesRevision = signal(0);

/** Incremented whenever a study's verdict or result changes, which outdates the totals. */
export const reviewRevision = signal(0);

export const recordLabelChanges = () => void (reviewRevision.value = reviewRevision.peek() + 1);

/** GET /v1/summary, or null until it is loaded. */
export const summary = signal(null);

/**
 * The rows of the worklist. `status` is "loading", "ready" or "failed" (with `error`). `cursor` is null
 * after the last page. `total` is null if unknown. `unmatched` is the API's field of that name.
 */
export const listing = signal({ status: "loading", ids: [] });

export const openStudyId = signal(null);
export const openStudy = computed(() => getStudy(openStudyId.value) ?? null);

/** The open study's row, or -1 if it has none because the filters exclude it. */
export const openIndex = computed(() => listing.value.ids.indexOf(openStudyId.value));

export function getStudy(id) {
  void studiesRevision.value;
  return studiesById.get(id);
}

/** Store a study from a response, unless a later version is stored or the response is for another mode. */
export function putStudy(study) {
  const stored = studiesById.get(study.id);
  if (!isSignedIn.peek() || Boolean(study.reading) !== Boolean(readingId.peek())) return;
  if (stored && (study.version < stored.version || JSON.stringify(study) === JSON.stringify(stored))) return;
  studiesById.set(study.id, study);
  batch(() => {
    studiesRevision.value = studiesRevision.peek() + 1;
    if (stored && study.version > stored.version) recordLabelChanges();
  });
}

export function clearWorklist() {
  studiesById.clear();
  batch(() => {
    studiesRevision.value = studiesRevision.peek() + 1;
    listing.value = { status: "loading", ids: [] };
    openStudyId.value = null;
  });
}

/** Return the API path `studies/${suffix}`. A double reading mirrors those routes under its own prefix. */
export const getStudiesPath = (suffix) =>
  `${readingId.peek() ? `readings/${readingId.peek()}/` : ""}studies/${suffix}`;

/** Fetch, store and return a study. `wait` is the API's long-poll time, in seconds. */
export async function refreshStudy(id, { wait = 0, signal: abortSignal, timeoutMs } = {}) {
  const stored = studiesById.get(id);
  // A batch's list may show an earlier analysis.
  const analysis = stored && !stored.current && !readingId.peek() ? stored.analysis_id : null;
  const study = await get(getStudiesPath(id), { wait, analysis }, abortSignal, { timeoutMs });
  putStudy(study);
  return study;
}

/** GET /v1/studies/{id}/tools for the open study, or null until it is loaded. */
export const studyTools = signal(null);

/** The tool whose mask the viewer draws, or null. It carries over to the next study. */
export const shownToolName = signal(null);

// Reviewing

/** `{studyId, analysisId, hasImages}` once the stage shows a study, or says why it cannot. Else null. */
export const stageContent = signal(null);

/** Whether the stage shows the open study's analysis, rather than nothing or its previous one. */
export const isStageCurrent = computed(() => {
  const [content, study] = [stageContent.value, openStudy.value];
  return Boolean(study) && content?.studyId === study.id && content.analysisId === study.analysis_id;
});

/** By study id: `{status, version}` of a write to its verdict. `status` is "saving" or "failed". */
const saveStates = signal(new Map());

/** Return "saving", "failed" or null. A failure is obsolete once the study has a later version. */
export function getSaveStatus(study) {
  const { status = null, version } = saveStates.value.get(study.id) ?? {};
  return status === "failed" && version !== study.version ? null : status;
}

export function setSaveStatus({ id, version }, status) {
  const states = new Map(saveStates.peek());
  if (status) states.set(id, { status, version });
  else states.delete(id);
  saveStates.value = states;
}

/**
 * Changes to verdicts, oldest first. `before` is the study as it was. `status` is "saving", "saved", "failed"
 * or "unknown" (no response); once saved, `after` is the study as it became. `completion` resolves when the
 * save has ended. `isUndoing` is set while an undo is queued.
 */
export const undoStack = signal([]);

/** Apply `changes` to an entry of `undoStack`, and notify its subscribers. */
export function updateUndoEntry(entry, changes) {
  Object.assign(entry, changes);
  undoStack.value = [...undoStack.peek()];
}

/** Make undoable a verdict that another write gave as a side effect. Call it before `putStudy(after)`. */
export function recordVerdict(after) {
  const before = studiesById.get(after.id);
  if (before) undoStack.value = [...undoStack.peek(), { before, after, status: "saved" }];
}

/** Call `listener` now and whenever the result of `select()` changes, until `abortSignal` aborts. */
export function subscribeUntil(abortSignal, select, listener) {
  if (abortSignal.aborted) return;
  const unsubscribe = computed(select).subscribe((value) => void (abortSignal.aborted || listener(value)));
  abortSignal.addEventListener("abort", unsubscribe);
}

/** Call `start(value, abortSignal)` for each value of `source`. The next value aborts the signal. */
export function switchOnChange(source, start) {
  let controller;
  source.subscribe((value) => {
    controller?.abort();
    controller = new AbortController();
    start(value, controller.signal);
  });
}
