// Validates the stored results on request, and renders the figures. The plots are in the report.

import { download, send, session } from "./api.js";
import { buildControls } from "./cards.js";
import { $, button, el, fill, guarded } from "./dom.js";
import { link } from "./filters.js";
import * as format from "./format.js";
import { offerRecomputation } from "./recomputations.js";
import { reviewRevision, subscribeUntil } from "./store.js";
import { buildTable } from "./tables.js";

const TIMEOUT_MS = 180_000;
const MAX_SHOWN_STUDIES = 100;
const METRICS = ["sensitivity", "specificity", "precision"];

/** Rounding never makes a figure 100%. */
const formatShare = (share) => `${Number(Math.min(100 * share, share < 1 ? 99.9 : 100).toFixed(1))}%`;

const formatInterval = (bounds) => bounds.map(formatShare).join(" to ");

function buildMetric(validation, name) {
  const [value, interval] = [validation[name], validation[`${name}_interval`]];
  return el(
    "div",
    {},
    el("h3", {}, name),
    el("b", {}, value == null ? "–" : formatShare(value)),
    el(
      "p.quiet",
      {},
      value == null ? "Cannot be estimated" : interval && `95% CI ${formatInterval(interval)}`,
    ),
  );
}

function describeThreshold({
  target_sensitivity: target,
  threshold,
  review_count: reviewCount,
  flagged_count: flaggedCount,
}) {
  return (
    threshold != null && [
      `For a sensitivity of ${formatShare(target)}, use the threshold `,
      el("b", {}, threshold),
      `. It flags ${format.plural(reviewCount, "study", "studies")} for review, against ${format.count(flaggedCount)} now.`,
    ]
  );
}

function buildConfusionMatrix(cells) {
  const listValues = (field) => [...new Set(cells.map((cell) => cell[field]))];
  const [truths, answers] = [listValues("truth"), listValues("model_label")];
  const columns = [
    ...truths.filter((label) => answers.includes(label)),
    ...answers.filter((label) => !truths.includes(label)),
  ];
  const buildCell = (truth, answer) => {
    const count = cells.find((cell) => cell.truth === truth && cell.model_label === answer)?.count ?? 0;
    return el(truth === answer ? "b" : "span", {}, format.count(count));
  };
  return buildTable(
    "Labelled studies, by the model's answer",
    ["True label", ...columns.map((label) => (label ? format.label(label) : "Not analysed"))],
    truths.map((truth) => [format.label(truth), ...columns.map((answer) => buildCell(truth, answer))]),
  );
}

function buildStudyList(title, studies) {
  const caption = format.joined(
    title,
    studies.length > MAX_SHOWN_STUDIES && `the first ${MAX_SHOWN_STUDIES}`,
  );
  const rows = studies
    .slice(0, MAX_SHOWN_STUDIES)
    .map((study) => [
      el("a", { href: link({ show: "newest", study: study.id }) }, format.name(study)),
      study.study_date,
      format.label(study.truth),
      study.status === "done" ? format.probability(study.tumor_probability) : format.capital(study.status),
    ]);
  return rows.length > 0 && buildTable(caption, ["Study", "Date", "True label", "Model"], rows, 3);
}

const buildEstimate = (group, name) =>
  group[name] == null
    ? null
    : [
        formatShare(group[name]),
        el("small.quiet", {}, group[`${name}_interval`] && ` ${formatInterval(group[`${name}_interval`])}`),
      ];

function buildSubgroups(subgroups) {
  const rows = subgroups.map((group) => [
    `${format.label(group.dimension)}: ${group.name}`,
    format.count(group.labelled_count),
    ...METRICS.map((name) => buildEstimate(group, name)),
  ]);
  const headings = ["Subgroup", "Labelled", ...METRICS.map(format.capital)];
  return el(
    "details",
    {},
    el("summary", {}, "By subgroup"),
    buildTable("With 95% intervals", headings, rows),
  );
}

function buildValidation(validation, body) {
  const { labelled_count: labelledCount, patient_count: patientCount, study_count: studyCount } = validation;
  const counts = `${format.count(labelledCount)} of ${format.plural(studyCount, "study", "studies")}`;
  return el(
    "article.card",
    {},
    el(
      "p",
      { role: "status" },
      `Labelled: ${counts}, of ${format.plural(patientCount, "patient", "patients")}.`,
    ),
    el(
      "div.metrics",
      {},
      METRICS.map((name) => buildMetric(validation, name)),
    ),
    el("p", {}, describeThreshold(validation)),
    validation.notes.map(({ text }) => el("p.quiet", {}, format.toSentence(text))),
    validation.confusion.length > 0 && buildConfusionMatrix(validation.confusion),
    buildStudyList("Missed tumours", validation.missed),
    buildStudyList("Tumours in studies that were not analysed", validation.not_analysed_tumors),
    validation.subgroups.length > 0 && buildSubgroups(validation.subgroups),
    buildControls(
      button("Download the report, with plots", () =>
        download("validation/report", { method: "POST", body }),
      ),
      session.canWrite &&
        validation.threshold != null &&
        button("Recompute with this threshold…", () =>
          offerRecomputation({}, { initialThreshold: validation.threshold }),
        ),
    ),
  );
}

async function validate(form, signal) {
  const { sensitivity, since, until } = Object.fromEntries(new FormData(form));
  const body = {
    sensitivity: Number((sensitivity / 100).toFixed(4)),
    since: since || null,
    until: until || null,
  };
  fill($("validation"), el("p.quiet", { role: "status" }, "Validating…"));
  const content = await send("POST", "validation", body, {}, { signal, timeoutMs: TIMEOUT_MS }).then(
    (validation) => buildValidation(validation, body),
    (error) => el("p.error", { role: "alert" }, error.message),
  );
  if (!signal.aborted) fill($("validation"), content);
}

const clearFigures = () => fill($("validation"));

export function showValidation(signal) {
  $("validation-form").addEventListener(
    "submit",
    guarded(({ target }) => validate(target, signal)),
    { signal },
  );
  subscribeUntil(signal, () => reviewRevision.value, clearFigures); // an import outdates them
  signal.addEventListener("abort", clearFigures);
}
