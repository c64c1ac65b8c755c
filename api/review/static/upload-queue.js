// Sends uploads one at a time, which leaves connections free for the viewer, and polls their batches.

import { get, poll, sleep, upload as postFiles } from "./api.js";
import { registerUnsavedWork } from "./session.js";
import { effect, signal } from "./signals.js";
import { isSignedIn, openStudy } from "./store.js";

const STORAGE_KEY = "brainsieve.uploads";
const POLL_SECONDS = 1;
const FINISHED_POLL_MS = 4000; // a finished batch can be retried
const MAX_POLLS_PER_ROUND = 6;
const RETRY_MS = 2000;
const MAX_FAILED_ATTEMPTS = 4; // attempts while the service is unreachable do not count

export const UploadState = Object.freeze({
  WAITING: "waiting",
  SENDING: "sending",
  SENT: "sent",
  FAILED: "failed",
  INTERRUPTED: "interrupted",
});

/**
 * The tray's uploads, newest first: `{id, selectionId, title, state, files, sentFraction, error, batchId,
 * studyId, batch, study}`. Uploads that were chosen together share a `selectionId`.
 */
export const uploads = signal(readStoredUploads());

let nextId = Math.max(0, ...uploads.peek().map(({ id }) => id)) + 1;
let activeRequest = null; // {id, controller}
let sendLoop = null;
const polledAt = new Map(); // by upload id

export const isUnsent = ({ state }) => state === UploadState.WAITING || state === UploadState.SENDING;

const isRetryable = ({ state, canRetry }) => state === UploadState.FAILED && canRetry;

export const isBatchFinished = ({ batch }) => batch?.status === "done" || batch?.status === "cancelled";

/** Queue `entries` of `{title, files}`. */
export function addUploads(entries) {
  const selectionId = nextId;
  const added = entries.map((entry) => ({ ...entry, id: nextId++, selectionId, state: UploadState.WAITING }));
  uploads.value = [...added, ...uploads.peek()];
  startSending();
}

/** Remove an upload from the tray. That cancels it, unless it has been sent. */
export function removeUpload(id) {
  uploads.value = uploads.peek().filter((upload) => upload.id !== id);
  if (activeRequest?.id === id) activeRequest.controller.abort();
}

export function retryUpload(id) {
  updateUpload(id, { state: UploadState.WAITING, error: null, failedCount: 0 });
  startSending();
}

function updateUpload(id, changes) {
  uploads.value = uploads.peek().map((upload) => (upload.id === id ? { ...upload, ...changes } : upload));
}

function startSending() {
  sendLoop ??= sendWaitingUploads().finally(() => (sendLoop = null));
  return sendLoop;
}

const findOldestUnsent = () =>
  uploads
    .peek()
    .filter(isUnsent)
    .toSorted((a, b) => a.id - b.id)[0];

async function sendWaitingUploads() {
  // oxlint-disable-next-line no-await-in-loop -- one at a time
  for (let upload = findOldestUnsent(); upload; upload = findOldestUnsent()) await sendUpload(upload);
}

/** Make one attempt. After a transient failure the upload is `WAITING` again. */
async function sendUpload({ id, files, failedCount = 0 }) {
  const { controller } = (activeRequest = { id, controller: new AbortController() });
  updateUpload(id, { state: UploadState.SENDING, sentFraction: 0 });
  try {
    const study = await postFiles(
      files,
      (sentFraction) => updateUpload(id, { sentFraction }),
      controller.signal,
    );
    updateUpload(id, {
      state: UploadState.SENT,
      files: null,
      error: null,
      batchId: study.batch_id,
      studyId: study.id,
    });
  } catch (error) {
    if (controller.signal.aborted) return;
    // A browser also reports status 0 for a file that it cannot read, or that the service refused unread.
    const isOffline =
      !error.status &&
      (await get("me").then(
        () => false,
        ({ status }) => !status,
      ));
    const isTransient = !error.status || error.status === 408 || error.status >= 500;
    const attemptCount = failedCount + Number(!isOffline);
    const willRetry = isTransient && attemptCount < MAX_FAILED_ATTEMPTS;
    updateUpload(id, {
      state: willRetry ? UploadState.WAITING : UploadState.FAILED,
      error: error.status || isOffline ? error.message : "The transfer broke off",
      failedCount: attemptCount,
      canRetry: isTransient || !isSignedIn.peek(), // a sign-out must not end while a failure is unseen
    });
    if (willRetry) await sleep(RETRY_MS * 2 ** failedCount);
  }
}

const getPollAgeMs = ({ id }) => performance.now() - (polledAt.get(id) ?? -FINISHED_POLL_MS);

async function pollBatches() {
  if (!isSignedIn.peek()) return;
  const due = uploads
    .peek()
    .filter((upload) => upload.state === UploadState.SENT)
    .filter((upload) => !isBatchFinished(upload) || getPollAgeMs(upload) >= FINISHED_POLL_MS)
    .toSorted((a, b) => getPollAgeMs(b) - getPollAgeMs(a));
  await Promise.all(due.slice(0, MAX_POLLS_PER_ROUND).map(pollBatch));
}

/** An upload is a batch, since it may hold many studies. Fetching a study is audited, so it is not polled. */
async function pollBatch({ id, batchId, studyId, batch: previous, study: previousStudy }) {
  polledAt.set(id, performance.now());
  try {
    const batch = await get(`batches/${batchId}`);
    const hasOneOutcome = isBatchFinished({ batch }) && batch.total <= 1;
    const isChanged = !previousStudy || batch.finished_at !== previous?.finished_at;
    if (hasOneOutcome && isChanged) setStudy(await get(`studies/${studyId}`), id);
    updateUpload(id, { batch, error: null, ...(!hasOneOutcome && { study: null }) });
  } catch (error) {
    updateUpload(id, {
      error: error.message,
      ...(error.status === 404 && { state: UploadState.FAILED, canRetry: false }),
    });
  }
}

/** Give `study` to the upload `id`, and to the others that hold parts of it. */
function setStudy(study, id) {
  for (const upload of uploads.peek())
    if (upload.id === id || upload.study?.id === study.id) updateUpload(upload.id, { study });
}

/** A page cannot read a chosen file again after a reload, so an unsent upload returns as `INTERRUPTED`. */
function readStoredUploads() {
  return JSON.parse(sessionStorage.getItem(STORAGE_KEY) ?? "[]");
}

function storeUploads() {
  const stored = uploads.value.map(({ id, selectionId, title, state, batchId, studyId }) =>
    state === UploadState.SENT
      ? { id, selectionId, title, state, batchId, studyId }
      : { id, selectionId, title, state: UploadState.INTERRUPTED },
  );
  if (isSignedIn.value) sessionStorage.setItem(STORAGE_KEY, JSON.stringify(stored));
}

effect(storeUploads);
effect(() => openStudy.value?.current && !openStudy.value.reading && setStudy(openStudy.value));
poll(pollBatches, POLL_SECONDS, new AbortController().signal);

registerUnsavedWork({
  describe() {
    const count = uploads.peek().filter((upload) => isUnsent(upload) || isRetryable(upload)).length;
    return count ? `${count} ${count === 1 ? "upload" : "uploads"}` : null;
  },
  flush() {
    for (const { id } of uploads.peek().filter(isRetryable)) retryUpload(id);
    return startSending();
  },
});
