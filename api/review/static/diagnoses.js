// Imports, lists and withdraws the site's reference diagnoses.

import { saveBlob, send, session } from "./api.js";
import { buildControls, watchCards } from "./cards.js";
import { $, button, el, fill, guarded } from "./dom.js";
import * as format from "./format.js";
import { recordLabelChanges } from "./store.js";
import { buildTable } from "./tables.js";

const POLL_SECONDS = 10;
const IMPORT_TIMEOUT_MS = 600_000;
const MAX_SHOWN_PROBLEMS = 200;

const form = $("diagnoses-form");

const isAdmin = () => session.caller.role === "admin";

/** A spreadsheet would run a cell that starts like a formula. */
const formatCsvCell = (value) =>
  `"${`${value ?? ""}`.replace(/^(?=\s*[=+\-@]|[\t\r])/, "'").replaceAll('"', '""')}"`;

function saveProblems({ id, problems }) {
  const columns = ["sheet", "row", "cause", "text", "value"];
  const rows = [columns, ...problems.map((problem) => columns.map((name) => problem[name]))];
  const lines = rows.map((cells) => `${cells.map(formatCsvCell).join(",")}\r\n`);
  saveBlob(new Blob(["\ufeff", ...lines], { type: "text/csv" }), `import-${id}-unmatched.csv`);
}

const describeImport = ({ row_count: rowCount, study_count: studyCount }) =>
  `${format.plural(rowCount, "row", "rows")} labelled ${format.plural(studyCount, "study", "studies")}`;

function buildReport(report) {
  const { problems } = report;
  const shown = problems.slice(0, MAX_SHOWN_PROBLEMS);
  const caption = format.joined(
    `${format.plural(problems.length, "row", "rows")} to check`,
    shown.length < problems.length && `the first ${shown.length} are shown`,
  );
  const rows = shown.map(({ sheet, row, text, value }) => [
    format.joined(sheet, row),
    value,
    format.capital(text),
  ]);
  return [
    el("p", { role: "status" }, el("b", {}, `${report.name}: ${describeImport(report)}.`)),
    problems.length > 0 && [
      buildTable(caption, ["Row", "Value", "Cause"], rows, Infinity),
      buildControls(
        button("Download these rows", () => saveProblems(report)),
        el("span.quiet", {}, "This list is not stored."),
      ),
    ],
  ];
}

const describeCounts = (counts, formatName) =>
  format.joined(...Object.entries(counts).map(([name, n]) => `${formatName(name)} ${format.count(n)}`));

function buildImportCard(item, refresh) {
  const withdraw = async () => {
    if (!confirm(`Withdraw the diagnoses of ${item.name}? Its studies return to their earlier labels.`))
      return;
    await send("DELETE", `diagnoses/imports/${item.id}`, null, {}, { timeoutMs: IMPORT_TIMEOUT_MS });
    recordLabelChanges();
    await refresh();
  };
  const causes = describeCounts(item.causes, format.label);
  return [
    el(
      "div.between",
      {},
      el("b", {}, item.name),
      buildControls(
        item.state !== "active" && el("span.state", {}, format.capital(item.state)),
        item.state !== "withdrawn" && isAdmin() && button("Withdraw", withdraw),
      ),
    ),
    el(
      "p.quiet",
      {},
      format.joined(
        `Import ${item.id}, by ${item.imported_by}, ${format.moment(item.imported_at)}`,
        item.withdrawn_at && `withdrawn by ${item.withdrawn_by}, ${format.moment(item.withdrawn_at)}`,
      ),
    ),
    el("p", {}, format.joined(describeImport(item), describeCounts(item.labels, format.label))),
    causes && el("p.quiet", {}, `Rows to check: ${causes}`),
  ];
}

async function importDiagnoses(signal) {
  const body = new FormData(form);
  if (!body.get("map").name) body.delete("map");
  fill($("diagnoses-report"), el("p.quiet", { role: "status" }, "Importing…"));
  let content;
  try {
    content = buildReport(
      await send("POST", "diagnoses/imports", body, {}, { timeoutMs: IMPORT_TIMEOUT_MS }),
    );
    form.reset();
  } catch (error) {
    const outcome = error.status ? "Nothing was imported" : "The file may have been imported";
    content = el("p.error", { role: "alert" }, `${outcome}. ${error.message}`);
  }
  if (session.caller && !signal.aborted) fill($("diagnoses-report"), content);
  recordLabelChanges();
}

export function showDiagnoses(signal) {
  const emptyMessage = el(
    "p.quiet",
    {},
    `No import yet.${isAdmin() ? "" : " Importing needs an admin key."}`,
  );
  const options = {
    path: "diagnoses/imports",
    pollSeconds: POLL_SECONDS,
    buildCard: buildImportCard,
    emptyMessage,
  };
  const refresh = watchCards($("diagnoses-list"), options, signal);
  form.hidden = !isAdmin();
  form.addEventListener(
    "submit",
    guarded(() => importDiagnoses(signal).then(refresh)),
    { signal },
  );
  signal.addEventListener("abort", () => fill($("diagnoses-report")));
}
