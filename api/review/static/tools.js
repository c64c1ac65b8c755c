// The page of the site's tools: their runs and comparisons, and the dialog that starts a run.

import { get, send, session } from "./api.js";
import { buildControls, watchCards } from "./cards.js";
import { $, button, el, fill, guarded, message, segment } from "./dom.js";
import { describeFilters, link } from "./filters.js";
import * as format from "./format.js";
import * as store from "./store.js";
import { buildTable } from "./tables.js";
import { MASK_USE_TEXTS, buildTaskOutcome } from "./tool-results.js";

const POLL_SECONDS = 1.5;
const REQUEST_TIMEOUT_MS = 120_000;
const TASK_PAGE_SIZE = 20;
const STATUSES = ["done", "skipped", "failed", "cancelled", "running", "queued"];
const ACTIONS = { queued: ["pause", "cancel"], running: ["pause", "cancel"], paused: ["resume", "cancel"] };

/** A link to a study, which opens with the mask of `tool` in view. */
const buildStudyLink = (studyId, tool) =>
  el(
    "a",
    { href: link({ show: "newest", study: studyId }), onclick: () => (store.shownToolName.value = tool) },
    `Study ${studyId}`,
  );

async function showTasks(runId, status, cursor) {
  const page = await get(`tool-runs/${runId}/studies`, { status, cursor, limit: TASK_PAGE_SIZE });
  if (store.route.peek().page !== "runs") return;
  const rows = page.items.map((task) => [buildStudyLink(task.study_id, task.tool), buildTaskOutcome(task)]);
  fill(
    $("tool-tasks-list"),
    buildTable(`Run ${runId}`, ["Study", "Outcome"], rows, Infinity),
    page.next_cursor && button("More", () => showTasks(runId, status, page.next_cursor)),
  );
  $("tool-tasks").showModal();
}

function buildRunCard(run, refresh) {
  const { id, status, total, counts } = run;
  const statuses = STATUSES.filter((name) => counts[name]);
  const buildCount = (name) => {
    const onclick = guarded(() => showTasks(id, name));
    return el(`button.link.is-${name}`, { onclick }, `${format.count(counts[name])} ${name}`);
  };
  const buildAction = (action) =>
    button(format.capital(action), async () => {
      if (action === "cancel" && !confirm(`Cancel run ${id}? Results so far are kept.`)) return;
      await send("POST", `tool-runs/${id}/${action}`, null, {}, { timeoutMs: REQUEST_TIMEOUT_MS }).finally(
        refresh,
      );
    });
  const endedCount = total - (counts.queued ?? 0) - (counts.running ?? 0);
  const details = [
    run.reused > 0 && `${format.count(run.reused)} up to date already`,
    ...Object.entries(run.reasons).map(([code, count]) => `${format.label(code)}: ${format.count(count)}`),
    ...Object.entries(run.mask_uses).map(([use, count]) =>
      use === "used"
        ? `${format.plural(count, "mask", "masks")} made current`
        : `${format.count(count)} kept, as ${MASK_USE_TEXTS[use]}`,
    ),
  ];
  const actions = ACTIONS[status] ?? (counts.failed || counts.cancelled ? ["retry"] : []);
  return [
    el("div.between", {}, el("b", {}, run.tool), el("p.state", {}, format.capital(status))),
    el(
      "p.quiet",
      {},
      format.joined(
        `Run ${id}, by ${run.requested_by}, ${format.moment(run.created_at)}`,
        format.plural(total, "study", "studies"),
        run.use_mask && "its masks become current",
      ),
    ),
    el(
      "div.bar",
      {
        role: "progressbar",
        ariaLabel: "Studies finished",
        ariaValueNow: Math.floor((100 * endedCount) / (total || 1)),
      },
      statuses.map((name) => segment(`is-${name}`, counts[name] / total)),
    ),
    buildControls(statuses.map(buildCount)),
    run.waiting_for && el("p.error", {}, `Waiting: ${run.waiting_for}`),
    details.some(Boolean) && el("p.quiet", {}, format.joined(...details)),
    buildControls(session.canWrite && actions.map(buildAction)),
  ];
}

const formatDice = (dice) => dice?.toFixed(2);

function buildAgreement(tool, sourceName, agreement) {
  const { study_count: studyCount, both_empty_count: bothEmptyCount } = agreement;
  const [toolVolume, otherVolume] = [agreement.mean_tool_volume_ml, agreement.mean_other_volume_ml];
  const summary = format.joined(
    format.plural(studyCount, "study", "studies"),
    studyCount > 0 &&
      `Dice ${formatDice(agreement.mean_dice)} mean, ${formatDice(agreement.median_dice)} median`,
    toolVolume != null &&
      `mean volume ${format.measure(toolVolume, "mL")} against ${format.measure(otherVolume, "mL")}`,
    bothEmptyCount > 0 && `${format.count(bothEmptyCount)} more with both masks empty`,
  );
  const rows = agreement.differences.map((difference) => [
    buildStudyLink(difference.study_id, tool),
    formatDice(difference.dice),
    format.measure(difference.tool_volume_ml, "mL"),
    format.measure(difference.other_volume_ml, "mL"),
  ]);
  return [
    el("h3", {}, `Against the ${sourceName.toLowerCase()}`),
    el("p", {}, summary),
    rows.length > 0 && buildTable("Largest differences", ["Study", "Dice", "Tool", sourceName], rows),
  ];
}

/** Render the comparison of `tool`. Each request measures more of the masks, until none is pending. */
async function showComparison(tool, signal) {
  const render = (...content) =>
    signal.aborted || fill($("tool-comparison"), el("article.card", {}, el("b", {}, tool), content));
  render(el("p.quiet", { role: "status" }, "Comparing…"));
  try {
    let comparison;
    do {
      comparison = await get(`tools/${encodeURIComponent(tool)}/comparison`, {}, signal, {
        timeoutMs: REQUEST_TIMEOUT_MS,
      });
      const { pending_count: pendingCount, incomparable_count: incomparableCount } = comparison;
      render(
        pendingCount > 0 &&
          el("p.error", { role: "status" }, `Incomplete: ${format.count(pendingCount)} more to compare…`),
        buildAgreement(tool, "Model", comparison.model),
        buildAgreement(tool, "Reviewers", comparison.reviewers),
        incomparableCount > 0 &&
          el(
            "p.quiet",
            {},
            `Left out, as on other images or lost: ${format.plural(incomparableCount, "mask", "masks")}`,
          ),
      );
    } while (comparison.pending_count > 0);
  } catch (error) {
    render(el("p.error", { role: "alert" }, error.message));
  }
}

const describeWorkers = ({ worker_count: count }) =>
  count ? format.plural(count, "worker", "workers") : "no worker";

const buildToolRow = (tool) => [
  tool.name,
  describeWorkers(tool),
  el("a", { href: `#/runs?${new URLSearchParams({ compare: tool.name })}` }, "Compare masks"),
];

async function showTools(signal) {
  const { items } = await get("tools", {}, signal);
  fill(
    $("tool-list"),
    items.length
      ? buildTable("", ["Tool", "Served by", ""], items.map(buildToolRow), 2)
      : el(
          "p.quiet",
          {},
          "No tool is declared. An administrator adds them to ",
          el("code", {}, "tools.toml"),
          ".",
        ),
  );
}

export function enter(signal) {
  const emptyMessage = message("No run yet", el("p", {}, "Filter the worklist, and choose Run tool."));
  const options = { path: "tool-runs", pollSeconds: POLL_SECONDS, buildCard: buildRunCard, emptyMessage };
  watchCards($("run-list"), options, signal);
  showTools(signal);
  const { compare: comparedTool } = store.route.peek().parameters;
  if (comparedTool) showComparison(comparedTool, signal);
  signal.addEventListener("abort", () => {
    $("tool-tasks").close();
    for (const id of ["tool-comparison", "tool-tasks-list"]) fill($(id));
  });
}

async function openRunDialog() {
  const { items } = await get("tools");
  if (!store.isSignedIn.peek()) return;
  const form = $("tool-form");
  form.reset();
  fill(
    form.elements.tool,
    items.map((tool) => el("option", { value: tool.name }, `${tool.name} (${describeWorkers(tool)})`)),
  );
  fill($("tool-filters"), describeFilters(store.getWorklistFilters()));
  fill($("tool-error"), !items.length && "No tool is declared. An administrator adds them to tools.toml.");
  $("tool-dialog").showModal();
}

async function startRun({ target: form }) {
  const body = { ...store.getWorklistFilters(), use_mask: form.elements.use_mask.checked };
  try {
    await send("POST", `tools/${form.elements.tool.value}/runs`, body, {}, { timeoutMs: REQUEST_TIMEOUT_MS });
  } catch (error) {
    fill($("tool-error"), error.message);
    return;
  }
  $("tool-dialog").close();
  store.navigate("#/runs");
}

$("tool-run").addEventListener("click", guarded(openRunDialog));
$("tool-form").addEventListener("submit", guarded(startRun));
$("tool-dialog").addEventListener("close", () => fill($("tool-filters")));
store.isSignedIn.subscribe(() => ($("tool-run").hidden = !session.canWrite));
