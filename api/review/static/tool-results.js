// The results of the site's tools for the open study: their measurements, failures and masks.

import { download, get, poll } from "./api.js";
import { patchChildren } from "./cards.js";
import { button, definitions, el } from "./dom.js";
import * as format from "./format.js";
import { computed } from "./signals.js";
import { shownToolName, studyTools, subscribeUntil } from "./store.js";

const POLL_SECONDS = 5;

export const MASK_USE_TEXTS = {
  no_mask: "the tool wrote no mask",
  empty_mask: "the tool's mask is empty",
  unusable_mask: "the tool's mask is too complex to measure",
  kept_reviewer_mask: "a reviewer corrected the outline",
  kept_reviewer_verdict: "a reviewer found no tumour",
};

/** The open study's results whose masks fit its images. */
const viewableResults = computed(() =>
  (studyTools.value?.results ?? []).filter(({ mask, outdated }) => mask && !outdated),
);

/** The result whose mask the viewer draws, or null. */
export const shownToolResult = computed(
  () => viewableResults.value.find(({ tool }) => tool === shownToolName.value) ?? null,
);

/** Show the next tool's mask, and none after the last. */
export function showNextToolMask() {
  const results = viewableResults.value;
  shownToolName.value = results[results.indexOf(shownToolResult.value) + 1]?.tool ?? null;
}

function buildResult(result) {
  const { tool, study_id: studyId, measurements, notes, outdated } = result;
  const isShown = result === shownToolResult.value;
  const toggleMask = () => (shownToolName.value = isShown ? null : tool);
  return [
    outdated && el("p.flagged", {}, "The study's files have changed since this result."),
    definitions(Object.entries(measurements).map(([name, value]) => [name, format.measure(value)])),
    notes.map((note) => el("p.quiet", {}, format.toSentence(note))),
    result.mask &&
      el(
        "p.card-controls",
        {},
        !outdated && Object.assign(button("Show mask", toggleMask, "T"), { ariaPressed: isShown }),
        button("Download mask", () => download(`studies/${studyId}/tools/${tool}/mask`)),
      ),
  ];
}

export function buildTaskOutcome({ status, reason, log }) {
  const text = [format.capital(status), reason].filter(Boolean).join(": ");
  return [el(status === "failed" ? "p.error" : "p.quiet", {}, text), log && el("pre", { tabIndex: 0 }, log)];
}

function buildSection() {
  const { results = [], tasks = [] } = studyTools.value ?? {};
  const names = [...new Set([...results, ...tasks].map(({ tool }) => tool))].toSorted();
  return names.map((name) => {
    const [result, task] = [results, tasks].map((items) => items.find(({ tool }) => tool === name));
    const unusedCause = MASK_USE_TEXTS[task?.mask_use];
    return el(
      "div",
      {},
      el("h3", {}, "Tool ", el("span.tool-name", {}, name)),
      task && task.status !== "done" && buildTaskOutcome(task),
      unusedCause && el("p.quiet", {}, `The current mask was kept: ${unusedCause}.`),
      result && buildResult(result),
    );
  });
}

/** Load the tools' results for `studyId` into the store, and render them into `section`, until `signal` aborts. */
export function watchToolResults(section, studyId, signal) {
  async function loadResults() {
    const tools = await get(`studies/${studyId}/tools`, {}, signal).catch(() => null); // the next poll retries
    if (tools && !signal.aborted && JSON.stringify(tools) !== JSON.stringify(studyTools.peek()))
      studyTools.value = tools;
  }
  subscribeUntil(signal, buildSection, (content) => patchChildren(section, content));
  signal.addEventListener("abort", () => (studyTools.value = null));
  poll(loadResults, POLL_SECONDS, signal);
}
