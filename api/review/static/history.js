// What has been done to the open study and said of it, newest first, with a box for a comment.

import { get, poll, session } from "./api.js";
import { bindCommentForm, commentForm } from "./comments.js";
import { restore } from "./corrections.js";
import { button, el, refill } from "./dom.js";
import * as format from "./format.js";
import { getStudy, subscribeUntil } from "./store.js";

const POLL_SECONDS = 5;

const list = el("ol");

export const element = el("section", { id: "history" }, el("h3", {}, "History"), commentForm, list);

/** Show the open study's history, with colleagues' additions, until `signal` aborts. */
export function watchHistory(studyId, signal) {
  let latestRequest;
  async function loadHistory() {
    const request = (latestRequest = get(`studies/${studyId}/history`, {}, signal));
    const history = await request.catch((error) => ({ error: error.message }));
    if (signal.aborted || request !== latestRequest || (history.error && list.querySelector("li"))) return;
    const study = getStudy(studyId);
    refill(list, [history, study.version], () =>
      history.error ? el("p.quiet", {}, history.error) : buildEntries(history, study),
    );
  }
  signal.addEventListener("abort", () => refill(list, null, () => null));
  bindCommentForm(studyId, signal, loadHistory);
  subscribeUntil(
    signal,
    () => `${getStudy(studyId)?.version} ${getStudy(studyId)?.status}`,
    () => latestRequest && loadHistory(),
  );
  poll(loadHistory, POLL_SECONDS, signal);
}

const buildEntry = ([at, who, what]) =>
  el("li", {}, el("p", {}, what), el("p.quiet", {}, format.joined(who, format.moment(at))));

function buildEntries({ analyses, reviews, comments, diagnoses }, study) {
  const events = [
    ...analyses.map((one) => [
      one.finished_at ?? one.created_at,
      format.getToolName(one.outlined_by) ?? one.outlined_by ?? `${one.method} ${one.pipeline_version}`,
      analysis(one, study),
    ]),
    ...reviews.map((one) => [one.at, one.actor, review(one)]),
    ...diagnoses.map((one) => [one.imported_at, `Import ${one.import_id}`, describeDiagnosis(one)]),
    ...comments.map((one) => [one.at, one.by, el("q", {}, one.text)]),
  ];
  return events
    .toSorted(([a], [b]) => Date.parse(a) - Date.parse(b))
    .toReversed()
    .map(buildEntry);
}

function analysis(one, study) {
  if (one.status !== "done") return format.joined(format.capital(one.status), one.reason);
  const size = format.isFlagged(one) && format.measure(one.tumor_volume_ml, "mL");
  const hasOutline = one.mask || one.analysis_id === study.model_analysis_id;
  const mayRestore =
    session.canWrite && hasOutline && !one.current && study.current && study.status === "done";
  const outlineText = format.getToolName(one.outlined_by) ? "A tool's outline" : "Corrected the outline";
  return [
    format.joined(one.outlined_by ? outlineText : format.label(one.label), size),
    mayRestore && button("Use this outline", () => restore(study, one)),
  ];
}

const describeDiagnosis = ({ label, date, withdrawn_at: withdrawnAt, is_in_effect: isInEffect }) =>
  format.joined(
    `Diagnosis: ${format.label(label).toLowerCase()}`,
    date,
    withdrawnAt ? "withdrawn" : !isInEffect && "does not label this study",
  );

function review({ action, verdict }) {
  const said = verdict && format.choice(verdict.label).toLowerCase();
  if (action === "gave") return `Verdict: ${said}`;
  if (action === "disputed") return `Earlier verdicts contradict each other, so "${said}" needs review`;
  return `${action === "undid" ? "Undid" : "Withdrew"} a verdict${said ? `, which leaves ${said}` : ""}`;
}
