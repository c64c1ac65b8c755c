// The keyboard. One table both binds the keys and lists them in the help dialog.

import { session } from "./api.js";
import { $, definitions, el, fill } from "./dom.js";
import { focusSearch } from "./filters.js";
import { route } from "./store.js";
import { showNextToolMask } from "./tool-results.js";
import { undoLastVerdict } from "./undo.js";
import * as verdicts from "./verdicts.js";
import * as viewer from "./viewer.js";
import { moveSelection } from "./worklist.js";

const CAPS = {
  ArrowDown: "↓",
  ArrowUp: "↑",
  ArrowLeft: "←",
  ArrowRight: "→",
  PageDown: "PgDn",
  PageUp: "PgUp",
};
const ROWS_IN_A_LEAP = 10;

const help = () => $("help").showModal();

// `repeats`: a held key acts again. A verdict never does. `shown`: what the dialog prints in place of the keys.
const GROUPS = {
  Studies: [
    { keys: ["ArrowDown", "j"], does: "Next study", run: () => moveSelection(1), repeats: true },
    { keys: ["ArrowUp", "k"], does: "Previous study", run: () => moveSelection(-1), repeats: true },
    { keys: ["PageDown"], does: "Ten on", run: () => moveSelection(ROWS_IN_A_LEAP), repeats: true },
    { keys: ["PageUp"], does: "Ten back", run: () => moveSelection(-ROWS_IN_A_LEAP), repeats: true },
    { keys: ["/"], does: "Search", run: focusSearch },
  ],
  Verdict: [
    { keys: ["c"], does: "Confirm", run: verdicts.confirmFinding },
    { keys: ["x"], does: "Reject: no tumour, or a tumour missed", run: verdicts.rejectFinding },
    { keys: [..."123456789"], shown: ["1–9"], does: "Relabel", run: verdicts.relabelByKey },
    { keys: ["u"], does: "Undo the last verdict", run: undoLastVerdict },
    { keys: ["y"], does: "Replace a verdict or diagnosis, when asked", run: verdicts.acceptReplacement },
    { keys: ["n"], does: "Keep it, when asked", run: verdicts.cancelReplacement },
  ],
  Images: [
    {
      keys: ["ArrowRight"],
      shown: ["→", "Wheel"],
      does: "Next slice",
      run: () => viewer.move(1),
      repeats: true,
    },
    {
      keys: ["ArrowLeft"],
      shown: ["←", "Wheel"],
      does: "Previous slice",
      run: () => viewer.move(-1),
      repeats: true,
    },
    { keys: ["o"], does: "Outline on or off", run: viewer.toggleOutline },
    { keys: ["t"], does: "Next tool's mask, or none", run: showNextToolMask },
    { keys: ["v"], does: "Next view", run: viewer.nextLayout },
    {
      keys: ["+", "="],
      shown: ["+", "Ctrl Wheel"],
      does: "Zoom in",
      run: () => viewer.zoom(1.25),
      repeats: true,
    },
    { keys: ["-"], does: "Zoom out", run: () => viewer.zoom(0.8), repeats: true },
    { keys: ["l"], does: "Drag for window and level", run: () => viewer.choose("window") },
    { keys: [], shown: ["Shift Drag"], does: "Pan" },
    { keys: ["m"], does: "Ruler", run: () => viewer.choose("ruler") },
    { keys: ["r"], does: "Reset to the key slice", run: viewer.reset },
  ],
  Outline: [
    { keys: ["p"], does: "Paint", run: () => viewer.choose("paint") },
    { keys: ["e"], does: "Erase", run: () => viewer.choose("erase") },
    { keys: ["d"], does: "Remove a lesion", run: () => viewer.choose("remove") },
    { keys: ["z"], does: "Undo a stroke", run: viewer.undoStroke, repeats: true },
  ],
  Anywhere: [
    { keys: ["w"], does: "Worklist", run: () => $("worklist").hidden && $("worklist-tab").click() },
    { keys: ["b"], does: "Batches", run: () => $("batches-tab").click() },
    { keys: ["?"], does: "This list", run: help },
  ],
};

function available() {
  if ($("worklist").hidden) return GROUPS.Anywhere;
  return Object.values(GROUPS).flatMap((group) =>
    ![GROUPS.Verdict, GROUPS.Outline].includes(group) || session.canWrite ? group : [],
  );
}

function onKey(event) {
  const isModified = event.altKey || ((event.ctrlKey || event.metaKey) && event.key !== "z");
  if (!route.value.page || isModified || document.querySelector("dialog[open]")) return;
  if (event.target.closest("input:not([type=range]), select, textarea")) {
    if (event.key === "Escape") $("rows-scroller").focus();
    return;
  }
  // The facts scroll by keyboard for those who tab to them.
  if (event.key in CAPS && event.target.matches("#facts:focus-visible")) return;
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  const shortcut = available().find(({ keys }) => keys.includes(key));
  if (!shortcut) return;
  event.preventDefault();
  if (shortcut.repeats || !event.repeat) shortcut.run(key);
}

export function enable() {
  const caps = ({ keys, shown }) => shown ?? keys.map((key) => CAPS[key] ?? key.toUpperCase());
  const entry = (shortcut) => [shortcut.does, caps(shortcut).map((cap) => el("kbd", {}, cap))];
  const section = ([title, group]) => el("section", {}, el("h3", {}, title), definitions(group.map(entry)));
  fill($("help-list"), Object.entries(GROUPS).map(section));
  $("help-open").onclick = help;
  document.addEventListener("keydown", onKey);
  // A menu keeps all keys while it has the focus.
  $("worklist").addEventListener(
    "change",
    ({ target }) => target.matches("select") && $("rows-scroller").focus(),
  );
}
