// Renders the store's open study, and polls it for colleagues' changes while it is open.

import { poll, sleep } from "./api.js";
import { $, button, el, fill, message } from "./dom.js";
import * as facts from "./facts.js";
import * as format from "./format.js";
import { element as historyElement, watchHistory } from "./history.js";
import { holdStudy, usesHolds } from "./holding.js";
import * as previews from "./previews.js";
import { showSimilarLesions } from "./similar.js";
import * as store from "./store.js";
import * as timeline from "./timeline.js";
import { watchToolResults } from "./tool-results.js";
import * as viewer from "./viewer.js";
import { prefetchImages } from "./worklist.js";

const { getStudy, stageContent, subscribeUntil } = store;

const KEY_REPEAT_MS = 80; // studies that open closer together than this come from a held key
const IMAGE_PRIORITY_MS = 200;
const POLL_SECONDS = 5;
const HOLD_RENEWAL_SECONDS = 10;
const PENDING_WAIT_SECONDS = 2;
const COMPARISON_WAIT_SECONDS = 20;

let lastOpenedAt = -Infinity;

/** Call `listener(study)` now, and whenever one of the study's `fields` changes. */
function watchFields(id, signal, fields, listener) {
  const serializeFields = () => JSON.stringify(fields.map((field) => getStudy(id)?.[field]));
  subscribeUntil(signal, serializeFields, () => getStudy(id) && listener(getStudy(id)));
}

async function showStudy(id, signal) {
  renderFacts(id, signal);
  const isKeyRepeat = performance.now() - lastOpenedAt < KEY_REPEAT_MS;
  lastOpenedAt = performance.now();
  await (isKeyRepeat && sleep(KEY_REPEAT_MS)); // always yields, so that the store's other effects run first
  if (signal.aborted) return;

  store.writeStudyToAddress(id);
  let firstRender;
  watchFields(id, signal, ["analysis_id", "version", "status", "stage", "queue_place", "waiting_for"], () => {
    const render = renderStage(id, signal);
    firstRender ??= render;
  });
  // The other requests would compete with the images, so they wait for those, briefly.
  await Promise.race([firstRender, sleep(IMAGE_PRIORITY_MS)]);
  if (signal.aborted) return;
  prefetchImages(getStudy(store.listing.peek().ids[store.openIndex.peek() + 1]));
  if (usesHolds.peek()) poll(() => renewHold(id, signal), HOLD_RENEWAL_SECONDS, signal);
  poll(() => refreshUntilSettled(id, signal), POLL_SECONDS, signal);
  if (!store.readingId.peek()) {
    watchHistory(id, signal);
    historyElement.hidden = false;
    watchToolResults($("tool-results"), id, signal);
    let similarController;
    watchFields(id, signal, ["analysis_id", "status"], (study) => {
      similarController?.abort();
      similarController = new AbortController();
      showSimilarLesions($("similar"), study, AbortSignal.any([signal, similarController.signal]));
    });
    watchFields(id, signal, ["analysis_id", "version", "status", "change", "change_reason_text"], (study) => {
      if (!format.isPending(study)) timeline.show(study, signal).catch(() => {}); // the header says if offline
    });
  }
}

/** The timeline and the history stay attached when the study changes, so a comment keeps the focus. */
function renderFacts(id, signal) {
  const buildPart = (buildSections) => {
    const part = el("div.sections");
    subscribeUntil(
      signal,
      () => getStudy(id),
      (study) => study && fill(part, buildSections(study)),
    );
    return part;
  };
  timeline.element.hidden = historyElement.hidden = true;
  fill(
    $("facts"),
    buildPart(facts.buildFindingSections),
    timeline.element,
    buildPart(facts.buildMeasurementSections),
    el("section", { id: "tool-results" }),
    el("section", { id: "similar" }),
    historyElement,
    buildPart(facts.buildDetailSections),
  );
  $("facts").scrollTop = 0;
}

async function renderStage(id, signal) {
  const requested = getStudy(id);
  let preview;
  let notice = requested.status === "done" ? null : buildOutcomeMessage(requested);
  try {
    preview = notice ? null : await previews.slices(requested);
  } catch (error) {
    const retryButton = button("Try again", () => renderStage(id, signal));
    notice = message("The pictures did not load", el("p", {}, error.message), retryButton);
  }
  const study = getStudy(id);
  if (signal.aborted || study.analysis_id !== requested.analysis_id || study.status !== requested.status)
    return;
  if (preview) viewer.show(study, preview, signal);
  else viewer.hide();
  fill($("stage-message"), notice);
  stageContent.value = { studyId: study.id, analysisId: study.analysis_id, hasImages: Boolean(preview) };
}

function buildOutcomeMessage(study) {
  const title = format.capital(study.status);
  if (format.isPending(study)) return message(title, el("p", {}, format.progress(study)));
  return message(
    title,
    study.reason && el("p", {}, format.toSentence(study.reason)),
    el("p", {}, "This study was not analysed, so it is not cleared."),
  );
}

async function renewHold(id, signal) {
  const colleague = await holdStudy(id, signal);
  if (!signal.aborted) fill($("held"), colleague && `${colleague} has this study open too.`);
}

/** Fetch the whole record, which the audit trail counts as a view. Long-poll while a job for it is pending. */
async function refreshUntilSettled(id, signal) {
  try {
    let wait = 0;
    do {
      const study = await store.refreshStudy(id, { wait, signal });
      if (study.id !== id) return store.reloadWorklist(study.id); // an upload that was a duplicate
      const isComparing = study.comparing && study.current;
      wait = format.isPending(study) ? PENDING_WAIT_SECONDS : isComparing && COMPARISON_WAIT_SECONDS;
    } while (wait);
  } catch (error) {
    if (signal.aborted || error.status !== 404) return; // the next poll tries again
    viewer.hide();
    stageContent.value = null;
    fill($("stage-message"), message("This study is no longer available", el("p", {}, error.message)));
  }
}

store.switchOnChange(store.openStudyId, (id, signal) => {
  // Leave nothing of one study in view beside another's name.
  stageContent.value = null;
  viewer.hide();
  for (const name of ["stage-message", "held", "facts"]) fill($(name));
  if (id) showStudy(id, signal);
});
