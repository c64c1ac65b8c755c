// Starts adaptations, and shows each one's results before and after.

import { download, send, session } from "./api.js";
import { buildControls, watchCards } from "./cards.js";
import { $, button, el, guarded } from "./dom.js";
import * as format from "./format.js";
import { offerRecomputation } from "./recomputations.js";
import { buildTable } from "./tables.js";

const POLL_SECONDS = 2;

function buildLabelRow({
  label,
  study_count: studyCount,
  patient_count: patientCount,
  is_learnt: isLearnt,
  before,
  after,
}) {
  const describeChange = (field) =>
    [before, after]
      .filter(Boolean)
      .map((counts) => format.count(counts[field]))
      .join(" → ");
  const isType = label !== format.NO_TUMOR && label !== format.UNSURE_TYPE;
  return [
    [format.label(label), isType && after && !isLearnt && el("small.quiet", {}, " not learnt")],
    format.count(patientCount),
    format.count(studyCount),
    describeChange("flagged_count"),
    isType ? describeChange("correct_count") : null,
    isType ? describeChange("wrong_count") : null,
  ];
}

function buildReport({ labels, notes, left_out_count: leftOutCount }) {
  const hasAfter = labels.some(({ after }) => after);
  const caption = hasAfter ? "Studies before → after, cross-validated by patient" : "Stored results";
  const headings = ["True label", "Patients", "Studies", "Flagged", "Right type", "Wrong type"];
  const leftOut = format.plural(leftOutCount, "labelled study has", "labelled studies have");
  return [
    labels.length > 0 && buildTable(caption, headings, labels.map(buildLabelRow)),
    [...notes, ...(leftOutCount ? [`${leftOut} no usable result`] : [])].map((note) =>
      el("p.quiet", {}, format.toSentence(note)),
    ),
  ];
}

function buildAdaptationCard(adaptation, refresh) {
  const { id, status, reason, report, model_checksum: checksum } = adaptation;
  const buildJobButton = (text, action) =>
    session.canWrite && button(text, () => send("POST", `jobs/${id}/${action}`).finally(refresh));
  return [
    el("div.between", {}, el("b", {}, `Adaptation ${id}`), el("p.state", {}, format.capital(status))),
    el(
      "p.quiet",
      {},
      format.joined(
        `By ${adaptation.requested_by}, ${format.moment(adaptation.created_at)}`,
        checksum && `model ${checksum.slice(0, 12)}`,
      ),
    ),
    format.isPending(adaptation) && el("progress", { value: adaptation.progress, ariaLabel: "Progress" }),
    adaptation.waiting_for && el("p.error", {}, `Waiting: ${adaptation.waiting_for}`),
    reason && el("p.error", {}, `No model was written. ${format.toSentence(reason)}`),
    report && buildReport(report),
    buildControls(
      format.isPending(adaptation) && buildJobButton("Cancel", "cancel"),
      ["failed", "cancelled"].includes(status) && buildJobButton("Retry", "retry"),
      status === "done" &&
        session.canWrite && [
          button("Recompute with this model…", () => offerRecomputation({}, { adaptationId: id })),
          button("Download the model", () => download(`adaptations/${id}/model`)),
        ],
    ),
  ];
}

export function showAdaptations(signal) {
  const emptyMessage = el("p.quiet", {}, "No adaptation yet.");
  const options = {
    path: "adaptations",
    pollSeconds: POLL_SECONDS,
    buildCard: buildAdaptationCard,
    emptyMessage,
  };
  const refresh = watchCards($("adaptation-list"), options, signal);
  $("adapt").hidden = !session.canWrite;
  $("adapt").addEventListener(
    "click",
    guarded(() => send("POST", "adaptations").then(refresh)),
    { signal },
  );
}
