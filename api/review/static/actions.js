// Renders the open study's verdict and the buttons that change it.

import { send, session, site } from "./api.js";
import { $, button, el, refill } from "./dom.js";
import * as format from "./format.js";
import { effect } from "./signals.js";
import * as store from "./store.js";
import * as verdicts from "./verdicts.js";
import { hasColleagueVerdict } from "./worklist.js";

const RETRYABLE_STATUSES = ["failed", "cancelled", "skipped"];

async function addLabel() {
  const name = prompt("A type of tumour that all reviewers may name, such as metastasis:");
  if (name) site.value = await send("POST", "labels", { name });
}

const retryStudy = async (id) => store.putStudy(await send("POST", `studies/${id}/retry`));

const buildButton = (text, onclick, key, properties) => Object.assign(button(text, onclick, key), properties);

function buildVerdictState({ verdict }) {
  if (!verdict) return el("span.quiet", {}, "Not reviewed");
  return el(
    `span.${verdict.decision}`,
    { title: format.moment(verdict.at) },
    `${format.verdict(verdict)} by ${verdict.by}`,
    verdict.needs_review && el("span.flagged", {}, ", but the finding has changed since or is disputed"),
  );
}

function describeReplacement(study, verdict) {
  const name = session.caller.name;
  if (!verdict) return `Remove ${study.verdict?.by}'s verdict, as ${name}?`;
  const subject = hasColleagueVerdict(study)
    ? `${study.verdict.by}'s verdict with yours`
    : "the reference diagnosis with your verdict";
  return `Replace ${subject}, as ${name}: ${format.choice(verdicts.getVerdictLabel(study, verdict)).toLowerCase()}?`;
}

function buildReplacementPrompt(study, { verdict }) {
  return [
    el("p", { role: "alert" }, describeReplacement(study, verdict)),
    buildButton(verdict ? "Replace it" : "Remove it", verdicts.acceptReplacement, "Y", {
      className: "rejected",
    }),
    button("Keep it", verdicts.cancelReplacement, "N"),
  ];
}

function buildVerdictButtons(study) {
  const [confirmText, rejectText, rejectClass] = format.isFlagged(study)
    ? ["Confirm", "Reject: no tumour", "rejected"]
    : ["Confirm clear", "Tumour missed", "flagged"];
  // Confirming means the analysis's label, which the heading does not show once it is overruled.
  const isOverruled = format.isFlagged(study) && format.finalLabel(study) !== study.label;
  const subject = isOverruled ? ` ${format.label(study.label).toLowerCase()}` : "";
  return [
    buildButton(confirmText + subject, verdicts.confirmFinding, "C", { className: "confirmed" }),
    buildButton(rejectText, verdicts.rejectFinding, "X", { className: rejectClass }),
    verdicts
      .listLabelChoices(study)
      .map(({ label, key }) =>
        buildButton(format.choice(label), () => verdicts.relabelFinding(label), key, { title: "Relabel" }),
      ),
    session.caller.role === "admin" && !store.readingId.value && button("New label…", addLabel),
  ];
}

function buildActions({ study, saveStatus, hasImages, replacement }) {
  if (study.status !== "done") {
    const canRetry = session.canWrite && !store.readingId.value && RETRYABLE_STATUSES.includes(study.status);
    return canRetry && button("Retry", () => retryStudy(study.id));
  }
  if (saveStatus === "saving") return el("p.quiet", {}, "Saving…");
  const canJudge = session.canWrite && hasImages;
  const removeButton = canJudge && !replacement && study.verdict && button("Remove", verdicts.removeVerdict);
  const state = [
    el("p.study-name", {}, el("b", {}, format.name(study)), format.label(format.finalLabel(study))),
    saveStatus === "failed" && el("p.error", {}, "Your verdict is not saved. Give it again."),
    el("p", {}, buildVerdictState(study), removeButton),
  ];
  if (!session.canWrite) return [state, el("p.quiet", {}, "This key may read, but not give verdicts.")];
  if (!hasImages) return [state, el("p.quiet", {}, "A verdict needs the pictures.")];
  return [state, replacement ? buildReplacementPrompt(study, replacement) : buildVerdictButtons(study)];
}

effect(() => {
  if (!store.isStageCurrent.value) return void refill($("actions"), null, () => null);
  const study = store.openStudy.value;
  const state = {
    saveStatus: store.getSaveStatus(study),
    hasImages: store.stageContent.value.hasImages,
    replacement: verdicts.pendingReplacement.value,
  };
  // Rebuilding a button between pointerdown and pointerup would lose the click.
  const inputs = [
    study.id,
    study.analysis_id,
    study.version,
    study.status,
    study.final_label,
    site.value,
    state,
  ];
  refill($("actions"), inputs, () => buildActions({ study, ...state }));
});
