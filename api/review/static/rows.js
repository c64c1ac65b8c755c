// Renders the worklist's rows, its messages and its footer.

import { send, session } from "./api.js";
import { $, button, el, fill, guarded, message, notify } from "./dom.js";
import { offerExport } from "./exporting.js";
import * as format from "./format.js";
import { thumbnail } from "./previews.js";
import { computed, effect } from "./signals.js";
import * as store from "./store.js";
import { VirtualList } from "./virtual-list.js";
import { loadNextPage } from "./worklist.js";

const { filters, listing, openIndex, openStudyId } = store;

const READ_AHEAD_ROWS = 40;
const THUMBNAIL_DELAY_MS = 40; // a row that is scrolled past costs no request

const list = new VirtualList($("rows-scroller"), $("rows"), {
  build: buildRow,
  onReach: (index) => index + READ_AHEAD_ROWS > listing.peek().ids.length && loadNextPage(),
});

function buildRow(index, signal) {
  const { ids, cursor } = listing.peek();
  const id = ids[index];
  const row = el("div.row", {
    id: `row-${index}`,
    role: "option",
    ariaPosInSet: index + 1,
    ariaSetSize: cursor ? -1 : ids.length,
    onclick() {
      openStudyId.value = id;
      $("stage").scrollIntoView({ block: "nearest" }); // on a phone, the list is below it
    },
  });
  const [canvas, text] = [el("canvas", { width: 96, height: 96, ariaHidden: "true" }), el("div")];
  const study = computed(() => store.getStudy(id));
  const saveStatus = computed(() => study.value && store.getSaveStatus(study.value));
  const watch = (select, listener) =>
    store.subscribeUntil(signal, select, (value) => study.peek() && listener(value));
  watch(
    () => openStudyId.value === id,
    (isOpen) => (row.ariaSelected = isOpen),
  );
  watch(
    () => [study.value, saveStatus.value],
    (values) => fill(text, buildRowText(...values)),
  );
  watch(
    () => study.value && `${study.value.analysis_id} ${study.value.status} ${isOutlined(study.value)}`,
    () => {
      canvas.classList.toggle("absent", study.peek().status !== "done");
      setTimeout(() => signal.aborted || drawThumbnail(canvas, study), THUMBNAIL_DELAY_MS);
    },
  );
  return fill(row, canvas, text);
}

const isOutlined = (study) => format.isFlagged(study) && format.hasFinalTumor(study);

async function drawThumbnail(canvas, study) {
  const requested = study.peek();
  if (requested?.status !== "done") return;
  const image = await thumbnail(requested).catch(() => null); // the stage reports it, once the study is open
  if (image && study.peek()?.analysis_id === requested.analysis_id)
    canvas.getContext("2d").drawImage(image, isOutlined(study.peek()) ? -canvas.width : 0, 0);
}

function buildRowText(study, saveStatus) {
  const isDone = study.status === "done";
  const isReferenceDifferent =
    study.reference_label && (!isDone || study.reference_label !== study.final_label);
  const reference = isReferenceDifferent && `reference: ${format.label(study.reference_label).toLowerCase()}`;
  const finding = isDone
    ? format.joined(
        format.label(format.finalLabel(study)),
        isOutlined(study) && format.measure(study.tumor_volume_ml, "mL"),
        isOutlined(study) && study.change?.trend === "growing" && "growing",
        reference,
        study.caution && !study.review_reason && "weak sequences",
      )
    : format.joined(format.capital(study.status), reference, study.reason);
  const probability = isDone && format.probability(study.tumor_probability);
  return [
    el("b.name", { title: format.name(study) }, format.name(study)),
    el("small.date.quiet", {}, study.study_date),
    el(format.hasFinalTumor(study) ? "b.probability.flagged" : "span.probability.quiet", {}, probability),
    el(`small.finding.${study.status === "failed" ? "failed" : "quiet"}`, { title: finding }, finding),
    buildReviewBadge(study, saveStatus),
  ];
}

const buildBadge = (className, text) => el(`small.badge.${className}`, {}, text);

function buildReviewBadge({ verdict, review_reason: reviewReason, final_label_source: source }, saveStatus) {
  if (saveStatus === "failed") return buildBadge("failed", "Not saved");
  if (verdict?.needs_review) return buildBadge("flagged", "Look again");
  if (verdict?.decision === "relabelled") return buildBadge("relabelled", "Relabelled");
  if (verdict) return buildBadge(verdict.decision, format.verdict(verdict));
  if (reviewReason) return buildBadge("flagged", "Flagged prior");
  return source === "reference" && buildBadge("relabelled", "Reference");
}

function buildListMessage() {
  const { status, error, ids } = listing.value;
  if (status === "failed") {
    const retryButton = button("Try again", () => store.navigate());
    return message("The worklist did not load", el("p", {}, error.message), retryButton);
  }
  if (status === "loading" || ids.length) return null;
  if (filters.value.search)
    return message(
      "No study matches",
      el("p", {}, "Type a whole accession number, patient ID or file name."),
    );
  if (Object.keys(filters.value).length || store.readingId.value)
    return message("No study matches", el("a", { href: "#/worklist" }, "Clear the filters"));
  const scanLink = el("a", { href: "#/batches" }, "scan an archive");
  return message(
    "No study is analysed yet",
    el("p", {}, "Drop a file or a zip on this page, or ", scanLink, "."),
  );
}

function describePosition() {
  const { ids, cursor, total } = listing.value;
  if (openIndex.value < 0) return openStudyId.value && "The open study is not in this list";
  const knownCount = cursor ? (total ?? 0) : ids.length;
  const count = knownCount >= ids.length ? format.count(knownCount) : `${format.count(ids.length)}+`;
  return `${format.count(openIndex.value + 1)} of ${count}`;
}

// Rows are only appended: a new list starts as "loading", which removes them all.
const rowCount = computed(() => (listing.value.status === "ready" ? listing.value.ids.length : 0));
rowCount.subscribe((count) => (list.length = count));
openIndex.subscribe((index) => {
  list.length = rowCount.peek(); // effects run in no fixed order
  if (index >= 0) list.reveal(index);
  $("rows-scroller").setAttribute("aria-activedescendant", index < 0 ? "" : `row-${index}`);
});
effect(() => void fill($("rows-message"), buildListMessage()));
effect(() => void fill($("position"), describePosition()));
effect(() => void ($("sample").hidden = !store.worklistQuery.value.sampled || !session.canWrite));
effect(() => void $("worklist").toggleAttribute("data-reading", Boolean(store.readingId.value)));

$("refresh").addEventListener("click", () => store.reloadWorklist());
$("export").addEventListener("click", () =>
  offerExport(
    store.getWorklistFilters(),
    "Every study that passes the filters, whether or not it could be analysed.",
  ),
);
$("sample").addEventListener(
  "submit",
  guarded(async ({ target }) => {
    const [route, count] = [store.route.value, target.elements.count.value];
    const { drawn } = await send("POST", "samples", { count, batch: filters.value.batch });
    notify(`${format.plural(drawn, "cleared study", "cleared studies")} drawn`);
    if (store.route.value === route) store.reloadWorklist();
  }),
);
