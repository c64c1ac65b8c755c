// Renders one double reading: its progress, its actions and the readers' agreement.

import { download, send } from "./api.js";
import { button, el, segment } from "./dom.js";
import { describeFilters } from "./filters.js";
import * as format from "./format.js";
import * as actions from "./reading-actions.js";

const STATE_NAMES = {
  blinded: "Blinded",
  adjudicating: "Adjudicating",
  closed: "Closed",
  cancelled: "Cancelled",
};
const EXCLUSION_TEXTS = {
  not_analysed: "left out as not analysed",
  in_open_reading: "left out as part of another open reading",
  reviewed_by_reader: "left out as already reviewed by a reader",
};

const describeCounts = (pairs) =>
  format.joined(...pairs.map(([count, text]) => count > 0 && `${format.count(count)} ${text}`));

function buildReplacementButton(reading, { role, name: formerName }, onChange) {
  return button("Replace key…", async () => {
    const name = prompt(`The name of the key that takes over the role and the answers of ${formerName}:`);
    if (name) await send("PUT", `readings/${reading.id}/participants/${role}`, { name }).then(onChange);
  });
}

function buildParticipantRow(reading, participant, onChange) {
  const { role, name, answered_count: answeredCount, is_revoked: isRevoked } = participant;
  const assignedCount = actions.getAssignedCount(reading, participant);
  const progress = assignedCount > 0 && `${format.count(answeredCount)} of ${format.count(assignedCount)}`;
  const canReplace = isRevoked && !reading.ended_at && actions.isManager(reading);
  return el(
    "tr",
    {},
    el("th", { scope: "row" }, actions.ROLE_NAMES[role]),
    el(
      "td",
      {},
      name,
      isRevoked && el("span.error", {}, " (key revoked) "),
      canReplace && buildReplacementButton(reading, participant, onChange),
    ),
    el("td", {}, progress && el("div.bar", {}, segment("share", answeredCount / assignedCount))),
    el("td.number", {}, format.joined(progress, participant.finished_at && "finished")),
  );
}

const formatKappa = (value) => value.toFixed(2).replace("-0.00", "0.00");

function describeKappa({ kappa, interval }) {
  if (kappa === null) return "κ is undefined, as both readers gave one and the same answer throughout";
  const bounds = interval?.map(formatKappa).join(" to ");
  return `κ = ${formatKappa(kappa)} (${bounds ? `95% CI ${bounds}` : "no interval can be estimated"})`;
}

function buildAgreement(title, agreement, [first, second], formatCategory) {
  if (!agreement) return null;
  const { categories, table, observed_agreement: observedAgreement, study_count: studyCount } = agreement;
  const buildHeading = (category, scope) => el("th", { scope }, formatCategory(category));
  const buildRow = (counts, rowIndex) =>
    el(
      "tr",
      {},
      buildHeading(categories[rowIndex], "row"),
      counts.map((count, index) => el("td.number", {}, el(index === rowIndex ? "b" : "span", {}, count))),
    );
  const studies = format.plural(studyCount, "study", "studies");
  return el(
    "section.agreement",
    { ariaLabel: title },
    el("h3", {}, title),
    el("p", {}, el("b", {}, describeKappa(agreement))),
    el("p.quiet", {}, `${(100 * observedAgreement).toFixed(1)}% agreement on ${studies}`),
    el(
      "table",
      {},
      el("caption.quiet", {}, `Rows: ${first.name}. Columns: ${second.name}.`),
      el(
        "tr",
        {},
        el("th"),
        categories.map((category) => buildHeading(category, "col")),
      ),
      table.map(buildRow),
    ),
  );
}

const formatTumorCategory = (category) => (category === format.NO_TUMOR ? "No tumour" : "Tumour");

function buildResults({ results, participants }) {
  const counts = describeCounts([
    [results.agreed_count, "agreed"],
    [results.disagreed_count, "disagreed"],
    [results.incomplete_count, "not answered by both"],
    [results.verdict_count, "given a verdict"],
    [results.other_verdict_count, "kept a colleague's later verdict"],
    [results.pending_verdict_count, "with a verdict pending"],
  ]);
  return [
    el("p", {}, counts),
    buildAgreement("Label", results.label_agreement, participants, format.choice),
    buildAgreement("Tumour or not", results.tumor_agreement, participants, formatTumorCategory),
  ];
}

function buildStudiesLink(reading, participant) {
  if (!participant || !actions.getAssignedCount(reading, participant)) return null;
  const verb = participant.role === "adjudicator" ? "Adjudicate" : "Read";
  const text = actions.canAnswer(reading, participant) ? verb : "View studies";
  return el("a", { href: `#/worklist?reading=${reading.id}` }, text);
}

/** `onChange()` is called after an action has changed the reading. */
export function buildReadingCard(reading, onChange) {
  const participant = actions.findOwnParticipant(reading);
  const canExport = reading.results || (participant && participant.role !== "adjudicator");
  const studyCounts = describeCounts([
    ...Object.entries(reading.exclusions).map(([reason, count]) => [count, EXCLUSION_TEXTS[reason]]),
    [reading.deleted_count, "deleted since"],
    [reading.reanalysed_count, "re-analysed since"],
  ]);
  const exportAnswers = () => download(`readings/${reading.id}/export`);
  return [
    el("div.between", {}, el("h2", {}, reading.name), el("p.state", {}, STATE_NAMES[reading.state])),
    el(
      "p.quiet",
      {},
      format.joined(
        `Reading ${reading.id}, by ${reading.created_by}, ${format.moment(reading.created_at)}`,
        describeFilters(reading.filters),
      ),
    ),
    el("p", {}, format.joined(format.plural(reading.study_count, "study", "studies"), studyCounts)),
    el(
      "table.participants",
      {},
      reading.participants.map((entry) => buildParticipantRow(reading, entry, onChange)),
    ),
    reading.results && buildResults(reading),
    el(
      "p.card-controls",
      {},
      buildStudiesLink(reading, participant),
      actions
        .listAllActions(reading)
        .map((action) => actions.buildActionButton(reading.id, action, onChange)),
      canExport && button(reading.results ? "Export answers" : "Export my answers", exportAnswers),
    ),
  ];
}
