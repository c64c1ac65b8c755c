// Renders the filter controls from the store's `filters`. A change goes to the address, never to a control.

import * as address from "./address.js";
import * as cohort from "./cohort.js";
import { $, button, el, fill, refill } from "./dom.js";
import * as format from "./format.js";
import { computed, effect } from "./signals.js";
import * as store from "./store.js";

/** Return the worklist's address with `show`, the open `study`, and any filters of the API. */
export const link = address.buildWorklistAddress;

const CHIP_LABELS = { id: "Study", batch: "Batch", patient: "Patient no.", reason: "", ...cohort.LABELS };
const MAX_LISTED_VALUES = 4;
const ID_NOUNS = { patients: ["patient ID", "patient IDs"], accessions: ["accession", "accessions"] };

const { search, show, verdict } = $("filters").elements;
const activeFilters = computed(() => address.getActiveFilters(store.filters.value));
const isNarrowed = computed(() => Object.keys(activeFilters.value).length > 1);

/** Return a map from each value of `show` to `[text, count]`. A site's labels come with its summary. */
function listPresets(summary) {
  const { total, counts = {}, labels = {}, for_review: reviewCount } = summary ?? {};
  const statuses = Object.entries(counts).filter(([status]) => status !== "done");
  return new Map([
    [address.getDefaultPreset(activeFilters.value) ? "status:done" : "", ["Analysed", counts.done]],
    ["flagged", ["Flagged", summary && counts.done - (labels[format.NO_TUMOR] ?? 0)]],
    ["model_flagged", ["Flagged by the model"]],
    ["for_review", ["Flagged prior", reviewCount]],
    ["informative", ["Most to learn from", counts.done]],
    ["trend:growing", ["Growing"]],
    ["sampled", ["Random sample of cleared"]],
    ...Object.entries(labels).map(([label, count]) => [`label:${label}`, [format.label(label), count]]),
    ...statuses.map(([status, count]) => [`status:${status}`, [format.capital(status), count]]),
    ["newest", ["All, newest first", total]],
  ]);
}

/** Return how many studies pass the filters, or null if `summary` does not say. */
export const getKnownTotal = (summary) =>
  (!isNarrowed.value && listPresets(summary).get(activeFilters.value.show)?.[1]) || null;

function renderMenus() {
  const { show: preset, verdict: verdictFilter = "", search: searchText } = activeFilters.value;
  const presets = listPresets(store.summary.value);
  if (!presets.has(preset)) presets.set(preset, [format.label(preset.replace(/^\w+:/, ""))]);
  const options = [...presets].map(([value, [text, count]]) => ({
    value,
    text: isNarrowed.value || count == null ? text : `${text} (${format.count(count)})`,
  }));
  refill(show, options, () => options.map(({ value, text }) => el("option", { value }, text)));
  show.value = preset;
  verdict.value = verdictFilter;
  show.disabled = verdict.disabled = $("cohort-open").disabled = Boolean(searchText);
}

function describeFilter(name, value) {
  if (Object.hasOwn(ID_NOUNS, name)) return format.plural(address.splitList(value).length, ...ID_NOUNS[name]);
  return `${Object.hasOwn(CHIP_LABELS, name) ? CHIP_LABELS[name] : format.label(name)} ${value}`.trim();
}

const describeValue = (value) =>
  Array.isArray(value) && value.length > MAX_LISTED_VALUES ? `${value.length} listed` : value;

/** Return `filters`, an object of API filters, as text. */
export function describeFilters(filters) {
  const conditions = Object.entries(filters).map(([name, value]) =>
    value === true ? format.label(name) : `${format.label(name)}: ${describeValue(value)}`,
  );
  return format.joined(...conditions) || "All studies";
}

const hasControl = ([name, value]) =>
  ["show", "search"].includes(name) ||
  (name === "verdict" && [...verdict.options].some((option) => option.value === value));

/** Every filter in force has a chip, unless a control shows it. */
function buildChips() {
  const chips = Object.entries(activeFilters.value)
    .filter((entry) => !hasControl(entry))
    .map(([name, value]) => {
      const text = describeFilter(name, value);
      const chip = button(`${text} ✕`, () => store.changeFilters({ [name]: "" }));
      return Object.assign(chip, { ariaLabel: `Remove the filter ${text}` });
    });
  return [chips, Object.keys(store.filters.value).length > 0 && el("a", { href: link({}) }, "Clear all")];
}

function buildUnmatchedNote([name, ids]) {
  const title = `No match for ${format.plural(ids.length, ...ID_NOUNS[name])}`;
  const content = [el("summary.error", {}, title), el("p", {}, ids.join(", "))];
  return ids.length > 0 && el("details", { open: true }, content);
}

const unmatchedIds = computed(() => store.listing.value.unmatched);

function buildFilterNotes() {
  const text =
    "This address had a search or a list of IDs. Those are not shared, nor kept after sign-out, " +
    "so this list is not filtered by them.";
  return [
    store.arePrivateFiltersMissing.value && el("p.error", {}, text),
    Object.entries(unmatchedIds.value ?? {}).map(buildUnmatchedNote),
  ];
}

function buildReviewLink() {
  const count = store.summary.value?.for_review;
  if (!count || activeFilters.value.show === "for_review") return null;
  const subject = format.plural(count, "cleared study needs", "cleared studies need");
  return el("a.flagged", { href: link({ show: "for_review" }) }, `${subject} review: flagged prior`);
}

export function focusSearch() {
  search.select();
  search.focus();
}

function applySearch() {
  const text = search.value.trim();
  if (text || store.filters.value.search) store.changeFilters({ search: text });
}

effect(renderMenus);
effect(() => void (search.value = store.filters.value.search ?? ""));
effect(() => void fill($("scope"), buildChips()));
effect(() => void fill($("filter-notes"), buildFilterNotes()));
effect(() => void fill($("for-review"), buildReviewLink()));

// The Worklist tab returns to the last filters and study, also after a reload on another page.
effect(() => {
  const [{ page }, studyId] = [store.route.value, store.openStudyId.value];
  if (page === "worklist" && !store.readingId.value)
    sessionStorage.setItem("brainsieve.worklist", store.buildStudyAddress(studyId));
  $("worklist-tab").href = sessionStorage.getItem("brainsieve.worklist") ?? link({});
});

$("filters").addEventListener("submit", (event) => {
  event.preventDefault();
  applySearch();
  if (search.value) $("rows-scroller").focus();
});
search.addEventListener("input", () => search.value || applySearch());
search.addEventListener("keydown", ({ key }) => {
  if (key !== "Escape") return;
  search.value = "";
  applySearch();
});
show.addEventListener("change", () => {
  const overridden = Object.keys(address.getPresetFilter(show.value)).map((name) => [name, ""]);
  store.changeFilters({ show: show.value, reason: "", id: "", ...Object.fromEntries(overridden) });
});
verdict.addEventListener("change", () => store.changeFilters({ verdict: verdict.value }));
$("cohort-open").addEventListener("click", () => cohort.openDialog());
$("cohort").addEventListener("close", () => $("rows-scroller").focus());
