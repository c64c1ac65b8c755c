// The images of the open study and their controls. Its stored preview shows at once; its series then take over.

import { session } from "./api.js";
import { saveDrawing } from "./corrections.js";
import { $, button, el, fill, notify, refill } from "./dom.js";
import { DraftState, draftStatuses, hasDraft, loadDrawing } from "./drafts.js";
import { Drawing, Label } from "./drawing.js";
import { link } from "./filters.js";
import * as format from "./format.js";
import { PARTS } from "./pane.js";
import { Panes, fetchLabels, fetchLayer, fetchToolLabels } from "./panes.js";
import * as sheet from "./sheet.js";
import { openStudy } from "./store.js";
import { shownToolResult } from "./tool-results.js";

const DWELL_MS = 300; // a study that is only passed is not read from its source
const TOOLS = {
  window: ["Window", "Drag for window and level; click to place the cursor"],
  pan: ["Pan", "Or drag with Shift"],
  ruler: ["Ruler", "Drag to measure"],
  paint: ["Paint", "Add to the outline"],
  erase: ["Erase", "Take from the outline"],
  remove: ["Remove lesion", "Click a false lesion"],
};
const EDITING = ["paint", "erase", "remove"];
const PART_NAMES = [
  [Label.EDEMA, "Oedema"],
  [Label.CORE, "Core"],
  [Label.ENHANCING, "Enhancing"],
];
const DRAFT_TEXTS = {
  [DraftState.STORED]: "Draft kept",
  [DraftState.STORING]: "Keeping the draft…",
  [DraftState.FAILED]: "Draft only in this tab",
};

const slider = $("slice-slider");
const savingStudyIds = new Set();
let open = null; // {study, preview, signal, isEditable, hasLoadFailed, lesion}
let panes = null;
let layout = "0"; // it carries over to the next study
let tool = "window";

/** Show `study`. A later call with the same `signal` and series replaces the mask, and retains the view. */
export function show(study, preview, signal) {
  const previous = open?.signal === signal && open.study;
  const isEditable = session.canWrite && study.current && !study.reading;
  const isSameAnalysis = previous.analysis_id === study.analysis_id;
  const isSameSeries = panes && JSON.stringify(previous.series) === JSON.stringify(study.series);
  if (previous && isEditable === open.isEditable && (isSameAnalysis || isSameSeries)) {
    Object.assign(open, { study, preview });
    if (!isSameAnalysis) loadMask(open);
    return showControls();
  }
  hide();
  const mine = (open = { study, preview, signal, isEditable });
  tool = "window";
  $("part").value = "";
  $("viewer").hidden = false;
  sheet.show(preview, { flagged: format.isFlagged(study), title: format.sequence(study.series[0]) });
  if (study.source.startsWith("pacs://") && !hasDraft(study.id))
    say(
      "Preview. ",
      button("Fetch the series from the PACS", () => load(mine)),
    );
  else setTimeout(() => load(mine), DWELL_MS);
  loadToolMask();
  showControls();
}

export function hide() {
  panes?.drawing.detach();
  open = panes = null;
  sheet.hide();
  fill($("steps"));
  fill($("tool-legend"));
  fill($("panes")).hidden = $("viewer").hidden = true;
  say();
}

/** Whether `study` has unsaved painting that the reviewer can save or discard. */
export const isUnsaved = (study) =>
  open?.study.id === study.id && open.isEditable && !open.hasLoadFailed && hasDraft(study.id);

/** Make a change to whichever is in view. */
function act(onPanes, onSheet) {
  if (!panes) return open && (onSheet?.(), showControls());
  onPanes();
  panes.draw();
}

export const move = (slices) =>
  act(
    () => panes.goToSlice(panes.active.slice + slices),
    () => sheet.move(slices),
  );

export const reset = () => act(() => panes.reset(), sheet.reset);

export const zoom = (factor) => act(() => panes.zoomBy(factor));

export const toggleOutline = () =>
  act(() => (panes.view.outlined = !panes.view.outlined), sheet.toggleOutline);

export const undoStroke = () => act(() => panes.drawing.undo());

export async function goToLesion(lesion) {
  if (open) open.lesion = lesion;
  act(
    () => panes.goToLesion(lesion),
    () => sheet.goToSlice(lesion.centre_voxel[0]),
  );
  if (!panes) return;
  if (lesion.series)
    notify(`Its diameter was measured on ${format.sequence(open.study.series[lesion.series])}`);
  else if (panes.view.ruler && !panes.isRulerInView) await arrange("0");
}

export function choose(name) {
  if (panes && (open.isEditable || !EDITING.includes(name))) act(() => (tool = name));
}

export function nextLayout() {
  const names = layouts().map(([name]) => name);
  return panes && arrange(names[(names.indexOf(layout) + 1) % names.length]);
}

const say = (...content) => fill($("viewer-state"), content);

function sayFailure(text, retry) {
  say(text, button("Read again", retry));
}

async function load(mine) {
  const isOpen = () => open === mine && !mine.signal.aborted;
  if (!isOpen()) return;
  say("Preview. Reading the series…");
  const { study, preview, signal } = mine;
  try {
    const [first, drawing] = await Promise.all([
      fetchLayer(study, 0, signal),
      mine.isEditable ? loadDrawing(study, signal) : new Drawing(),
    ]);
    const labels = await fetchLabels(study, signal);
    if (!isOpen()) return;
    const loaded = new Panes(study, first, drawing, preview.layout, signal, showControls);
    await loaded.arrange(0);
    if (!isOpen()) return;
    loaded.replaceMask(study, labels);
    loaded.goToSlice(sheet.slice());
    if (mine.lesion) loaded.goToLesion(mine.lesion);
    else if (drawing.isChanged) loaded.goToChanges();
    loaded.view.outlined = sheet.isOutlined();
    sheet.hide();
    [panes, mine.hasLoadFailed, $("panes").hidden] = [loaded, false, false];
    panes.draw();
    loadToolMask();
    await arrange(layouts().some(([name]) => name === layout) && isNaN(layout) ? layout : "0");
  } catch (error) {
    mine.hasLoadFailed = true;
    if (isOpen()) sayFailure(`Preview only. ${error.message}. `, () => load(mine));
  }
}

/** Replace the mask in the panes by that of `mine.study`. Unsaved painting is applied on top of it. */
async function loadMask(mine) {
  const { study, signal } = mine;
  const isCurrent = () => open === mine && mine.study.analysis_id === study.analysis_id;
  sheet.showSteps(mine.preview, format.isFlagged(study));
  say("Reading the new outline…");
  try {
    const labels = await fetchLabels(study, signal);
    if (!isCurrent()) return;
    panes.replaceMask(study, labels);
    say(panes.drawing.isChanged && "The saved outline has changed. Your unsaved painting is on top of it.");
    panes.draw();
  } catch (error) {
    if (isCurrent()) sayFailure(`This outline is out of date. ${error.message}. `, () => loadMask(mine));
  }
}

/** Draw the mask of `shownToolResult` over the series. The legend says when it is not on screen. */
async function loadToolMask() {
  const [result, mine] = [shownToolResult.peek(), panes];
  const isCurrent = () => panes === mine && shownToolResult.peek() === result;
  const showLegend = (...content) => isCurrent() && fill($("tool-legend"), result && content);
  if (!mine) return showLegend(`The mask of ${result?.tool} needs the series`);
  mine.view.toolLabels = null;
  mine.draw();
  showLegend(`Reading the mask of ${result?.tool}…`);
  if (!result) return;
  try {
    const labels = await fetchToolLabels(open.study, result.tool, open.signal);
    if (!isCurrent()) return;
    mine.view.toolLabels = labels;
    mine.draw();
    const isEmpty = !labels.values.some(Boolean);
    showLegend(
      el("span", {}, `Mask of ${result.tool}${isEmpty ? ": empty" : ""}`),
      !isEmpty && button("Go to it", () => act(() => panes.goToToolMask())),
    );
  } catch (error) {
    showLegend(
      `The mask of ${result.tool} did not load. ${error.message}. `,
      button("Read again", loadToolMask),
    );
  }
}

async function arrange(name, seriesNumber) {
  const mine = panes;
  const isMaskCurrent = () => panes === mine && mine.study.analysis_id === open.study.analysis_id;
  layout = name;
  if (isMaskCurrent()) say("Reading the series…");
  try {
    await mine.arrange(name, { seriesNumber, priorId: open.study.change?.prior_id });
    if (isMaskCurrent())
      say(
        layout === "prior" &&
          !mine.comparableSeries.length &&
          "The prior has none of this study's sequences.",
      );
  } catch (error) {
    if (isMaskCurrent()) sayFailure(`${error.message}. `, () => arrange(name, seriesNumber));
  }
  if (panes === mine) mine.draw();
}

async function save() {
  const { study } = open;
  savingStudyIds.add(study.id);
  showControls();
  try {
    const saved = await saveDrawing(study, panes.drawing);
    // The service drops specks. If nothing else was painted, no new analysis replaces the mask on screen.
    if (panes?.study.analysis_id === saved.analysis_id) await loadMask(open);
  } finally {
    savingStudyIds.delete(study.id);
    showControls();
  }
}

function layouts() {
  const { series = [], change, reading } = open?.study ?? {};
  return [
    ...series.map((one, number) => [`${number}`, format.sequence(one)]),
    series.length > 1 && ["sequences", "Side by side"],
    panes?.first.image.shape[2] > 1 && ["planes", "Three planes"],
    change && !reading && ["prior", "With the prior"],
  ].filter(Boolean);
}

function showControls() {
  if (!open) return;
  const pressed = (control, isOn, title = "") =>
    Object.assign(control, { ariaPressed: isOn, title, disabled: !panes });
  const tools = Object.entries(TOOLS).filter(([name]) => open.isEditable || !EDITING.includes(name));
  refill($("layouts"), [layouts(), layout, !panes], () =>
    layouts().map(([name, text]) =>
      pressed(
        button(text, () => arrange(name)),
        Boolean(panes) && name === layout,
      ),
    ),
  );
  refill($("tools"), [tools.length, tool, !panes], () =>
    tools.map(([name, [text, title]]) =>
      pressed(
        button(text, () => choose(name)),
        name === tool,
        title,
      ),
    ),
  );
  $("outline-toggle").hidden = !(format.isFlagged(open.study) || panes?.drawing.isChanged);
  $("outline-toggle").ariaPressed = panes ? panes.view.outlined : sheet.isOutlined();
  $("editing").hidden =
    !panes || !(EDITING.includes(tool) || panes.drawing.isChanged || panes.drawing.canUndo);
  const inParts = Boolean(panes?.drawing.inParts);
  refill($("legend"), inParts, () => inParts && PART_NAMES.map(swatch));
  showPriorSequences();
  showOtherDrafts();
  $("draft-state").hidden = !panes;
  if (!panes) return;
  $("part").hidden = !inParts;
  showEditingControls();
  panes.tool = { name: tool, radius: $("brush").valueAsNumber, part: Number($("part").value) };
  showSlider(panes.active);
}

function showEditingControls() {
  const [{ study }, { drawing }] = [open, panes];
  const { state, error } = draftStatuses.peek().get(study.id) ?? {};
  const isSaving = savingStudyIds.has(study.id);
  // Saving over a mask that is not on screen yet would overwrite it unseen.
  const isMaskCurrent = panes.study.analysis_id === study.analysis_id;
  $("stroke-undo").disabled = !drawing.canUndo;
  $("outline-discard").disabled = !drawing.isChanged || isSaving;
  $("outline-save").disabled = !drawing.isChanged || isSaving || !isMaskCurrent;
  refill($("stroke-undo"), drawing.canUndoDiscard, (isDiscard) =>
    isDiscard ? "Undo discard" : "Undo stroke",
  );
  refill($("outline-save"), isSaving, () => (isSaving ? "Saving…" : "Save outline"));
  refill(
    $("draft-state"),
    [state, drawing.isChanged, error?.message],
    () =>
      drawing.isChanged &&
      el(error ? "span.error" : "span", { title: error?.message ?? "" }, DRAFT_TEXTS[state]),
  );
}

function showPriorSequences() {
  const numbers = layout === "prior" && panes ? panes.comparableSeries : [];
  const options = numbers.map((number) => [number, format.sequence(open.study.series[number])]);
  $("prior-sequence").hidden = !numbers.length;
  refill($("prior-sequence"), [options, panes?.seriesNumber], () =>
    options.map(([value, text]) => el("option", { value, selected: value === panes.seriesNumber }, text)),
  );
}

function showOtherDrafts() {
  const ids = open.study.reading
    ? []
    : [...draftStatuses.peek().keys()].filter((id) => id !== open.study.id && hasDraft(id));
  const text = `Unsaved painting on ${format.plural(ids.length, "other study", "other studies")}`;
  refill(
    $("other-drafts"),
    ids,
    () => ids.length > 0 && el("a", { href: link({ show: "newest", study: ids[0] }) }, text),
  );
}

function swatch([label, name]) {
  const entry = el("span", {}, name);
  entry.style.color = `rgb(${PARTS[label]})`;
  return entry;
}

/** With a tick for each slice, amber where the outlined series has a lesion. */
function showSlider({ grid, axis, slice }) {
  const { values, shape } = panes.drawing.labels;
  const [count, area] = [grid.shape[axis], shape[0] * shape[1]];
  const isOwn = grid === panes.first.image && axis === 2;
  const marked = (n) => isOwn && values.subarray(n * area, (n + 1) * area).some(Boolean);
  refill($("ticks"), [panes.study.analysis_id, count, isOwn, panes.drawing.isChanged], () =>
    Array.from({ length: count }, (_, n) => el(marked(n) ? "span.lesion" : "span")),
  );
  $("scrubber").hidden = count === 1;
  Object.assign(slider, { max: count - 1, value: slice, ariaValueText: `Slice ${slice + 1} of ${count}` });
}

fill(
  $("part"),
  el(
    "option",
    { value: "", title: "Extends the part where the stroke starts, and changes no part" },
    "Keep parts",
  ),
  PART_NAMES.map(([value, name]) => el("option", { value }, name)),
);
slider.oninput = () =>
  act(
    () => panes.goToSlice(slider.valueAsNumber),
    () => sheet.goTo(slider.valueAsNumber),
  );
$("brush").oninput = $("part").onchange = showControls;
$("prior-sequence").onchange = ({ target }) => arrange("prior", Number(target.value));
$("outline-toggle").onclick = toggleOutline;
$("viewer-reset").onclick = reset;
$("stroke-undo").onclick = undoStroke;
$("outline-discard").onclick = () => act(() => panes.drawing.discard());
$("outline-save").onclick = (event) => event.detail > 1 || save();
draftStatuses.subscribe(showControls);
shownToolResult.subscribe(() => void loadToolMask());
// The comparison with the prior arrives after its analysis, without a new version.
openStudy.subscribe((study) => {
  if (!open || study?.analysis_id !== open.study.analysis_id) return;
  open.study = study;
  showControls();
});
new ResizeObserver(() => panes?.draw()).observe($("panes"));
