// Takes dropped or chosen files, and renders the tray of uploads.

import { session } from "./api.js";
import { $, button, el, notify, refill, segment } from "./dom.js";
import { link } from "./filters.js";
import * as format from "./format.js";
import { buildUploads, dropped, named } from "./packing.js";
import { effect } from "./signals.js";
import { isSignedIn } from "./store.js";
import {
  UploadState,
  addUploads,
  isBatchFinished,
  isUnsent,
  removeUpload,
  retryUpload,
  uploads,
} from "./upload-queue.js";

const elements = new Map(); // by upload id

export function enable() {
  for (const [opener, chooser] of [
    ["upload", "upload-files"],
    ["upload-folder", "upload-folder-files"],
  ]) {
    $(opener).hidden = !session.canWrite;
    $(opener).onclick = () => $(chooser).click();
    $(chooser).onchange = ({ target }) => {
      const files = [...target.files].map(named);
      target.value = "";
      return submitFiles(files);
    };
  }
  document.ondragover = (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    $("drop").hidden = !session.canWrite || !isSignedIn.value;
  };
  document.ondragleave = (event) => void ($("drop").hidden ||= !event.relatedTarget);
  document.ondrop = async (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    $("drop").hidden = true;
    if (!isSignedIn.value) return;
    if (!session.canWrite) return notify("This key may read, but not submit.", { error: true });
    await submitFiles(await dropped(event.dataTransfer));
  };
}

async function submitFiles(files) {
  if (!files.length) return notify("There is no file in that folder.", { error: true });
  addUploads(await buildUploads(files));
  $("uploads").scrollTop = 0;
}

function renderTray() {
  const shown = isSignedIn.value ? uploads.value : [];
  const ids = new Set(shown.map(({ id }) => id));
  for (const id of elements.keys()) if (!ids.has(id)) elements.delete(id);
  const isPending = (upload) =>
    isUnsent(upload) || (upload.state === UploadState.SENT && !isBatchFinished(upload));
  const pendingSelections = new Set(shown.filter(isPending).map(({ selectionId }) => selectionId));
  for (const upload of shown) {
    if (!elements.has(upload.id)) elements.set(upload.id, buildEntry(upload));
    const { dismiss, status } = elements.get(upload.id);
    const description = describeUpload(upload, pendingSelections.has(upload.selectionId));
    dismiss.ariaLabel = isUnsent(upload) ? "Cancel" : "Dismiss";
    refill(status, description, () => buildStatus(upload.id, description));
  }
  const clearFinished = () => {
    for (const upload of uploads.peek()) if (isBatchFinished(upload)) removeUpload(upload.id);
  };
  refill($("uploads"), [...ids], () => [
    ids.size > 1 &&
      el("header", {}, `${format.count(ids.size)} uploads`, button("Clear finished", clearFinished)),
    shown.map(({ id }) => elements.get(id).article),
  ]);
}

function buildEntry({ id, title }) {
  const [dismiss, status] = [button("✕", () => removeUpload(id)), el("div.quiet")];
  return { article: el("article", {}, el("b", {}, title), dismiss, status), dismiss, status };
}

/** Return any of `text`, `isError`, `sentFraction`, `canRetry`, and a link's `href` and `linkText`. */
function describeUpload({ state, error, sentFraction, canRetry, batch, study }, isSelectionPending) {
  if (state === UploadState.INTERRUPTED)
    return { text: "Not sent before the page was reloaded. Choose it again.", isError: true };
  if (state === UploadState.FAILED) return { text: error, isError: true, canRetry };
  if (state === UploadState.SENDING) return { sentFraction };
  if (error) return { text: `${error}; trying again.`, isError: true };
  if (state === UploadState.WAITING) return { text: "Waiting to be sent" };
  if (!isBatchFinished({ batch })) return { text: describeProgress(batch) };
  if (!study) {
    const counts = ["failed", "skipped", "cancelled"].map(
      (name) => batch.counts[name] && `${format.count(batch.counts[name])} ${name}`,
    );
    const linkText = `Open the ${format.plural(batch.total, "study", "studies")}`;
    return {
      text: format.joined(...counts),
      isError: batch.counts.failed > 0,
      href: link({ batch: batch.id, show: "newest" }),
      linkText,
    };
  }
  // Another archive of the selection may hold more series of this study.
  if (study.final_label === format.NO_TUMOR && isSelectionPending)
    return { text: "Waiting for the uploads chosen with it" };
  const href = link({ show: "newest", study: study.id });
  return { text: describeOutcome(study), isError: study.status === "failed", href, linkText: "Open" };
}

function describeProgress(batch) {
  if (batch?.status === "paused") return "Paused";
  if (batch?.waiting_for) return `Waiting: ${batch.waiting_for}`;
  return batch?.counts.running ? "Analysing…" : "Queued";
}

function describeOutcome(study) {
  if (study.status !== "done") return [format.capital(study.status), study.reason].filter(Boolean).join(": ");
  return format.joined(
    format.label(study.final_label),
    study.final_label_source === "model" && `tumour ${format.probability(study.tumor_probability)}`,
    study.unreadable_series_count > 0 &&
      `${format.count(study.unreadable_series_count)} series damaged or unreadable`,
  );
}

function buildStatus(id, { text, isError, sentFraction, canRetry, href, linkText }) {
  return [
    sentFraction !== undefined && el("div.bar", {}, segment("share", sentFraction)),
    text && [el(isError ? "span.error" : "span", {}, text), " "],
    href && el("a", { href }, linkText),
    canRetry && el("button.link", { onclick: () => retryUpload(id) }, "Try again"),
  ];
}

effect(renderTray);
