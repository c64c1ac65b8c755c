// The dialog that applies a threshold or a site model to stored results. The batches page shows the progress.

import { get, send, session } from "./api.js";
import { $, el, fill, guarded } from "./dom.js";
import { describeFilters } from "./filters.js";
import * as format from "./format.js";
import { getWorklistFilters, isSignedIn, navigate } from "./store.js";

const TIMEOUT_MS = 180_000;

const form = $("recompute-form");
const { adaptation, threshold } = form.elements;
let selectedFilters = {};

const updateRequiredFields = () => (threshold.required = !adaptation.value);

const buildOption = ({ id, created_at: createdAt }) =>
  el("option", { value: id }, format.joined(`Adaptation ${id}`, createdAt && format.moment(createdAt)));

/** Open the dialog for the studies that pass `filters`, with a model or a threshold filled in. */
export async function offerRecomputation(filters, { adaptationId = null, initialThreshold = null } = {}) {
  const { items } = await get("adaptations");
  if (!isSignedIn.peek()) return;
  const models = items.filter(({ status }) => status === "done");
  if (adaptationId && !models.some(({ id }) => id === adaptationId)) models.push({ id: adaptationId });
  selectedFilters = filters;
  form.reset();
  fill(adaptation, el("option", { value: "" }, "Each study's own"), models.map(buildOption));
  adaptation.value = adaptationId ?? "";
  threshold.value = initialThreshold;
  updateRequiredFields();
  fill($("recompute-filters"), describeFilters(filters));
  fill($("recompute-error"));
  $("recompute-dialog").showModal();
}

async function startRecomputation() {
  const body = {
    ...selectedFilters,
    adaptation: adaptation.value || null,
    threshold: threshold.value || null,
  };
  try {
    const { items } = await send("POST", "recomputations", body, {}, { timeoutMs: TIMEOUT_MS });
    if (!items.length) throw new Error("No study passes the filters");
  } catch (error) {
    fill($("recompute-error"), error.message);
    return;
  }
  $("recompute-dialog").close();
  navigate("#/batches");
}

$("recompute").addEventListener(
  "click",
  guarded(() => offerRecomputation(getWorklistFilters())),
);
form.addEventListener("change", updateRequiredFields);
form.addEventListener("submit", guarded(startRecomputation));
$("recompute-dialog").addEventListener("close", () => fill($("recompute-filters")));
isSignedIn.subscribe(() => ($("recompute").hidden = !session.canWrite));
