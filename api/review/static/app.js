// Starts the session, and shows the page that the address names.

import { isConnected } from "./api.js";
import * as batches from "./batches.js";
import { $, notify } from "./dom.js";
import * as model from "./model.js";
import * as reading from "./reading.js";
import { startSession } from "./session.js";
import * as shortcuts from "./shortcuts.js";
import { computed, effect } from "./signals.js";
import { isSignedIn, navigate, route, switchOnChange } from "./store.js";
import * as runs from "./tools.js";
import * as uploads from "./uploads.js";
import "./actions.js";
import "./precision.js";
import "./rows.js";
import "./study.js";

/** Each has a `<main>` and a tab of its name, and optionally `enter(signal)` and `leave()`. */
const PAGES = {
  worklist: {},
  batches,
  reading,
  model,
  runs,
};

switchOnChange(route, ({ page }, signal) => {
  if (page && !Object.hasOwn(PAGES, page)) return location.replace("#/worklist");
  $("app").hidden = !page;
  for (const name of Object.keys(PAGES)) {
    $(name).hidden = name !== page;
    $(`${name}-tab`).ariaCurrent = name === page ? "page" : null;
  }
  document.title = page ? `${$(`${page}-tab`).textContent} · brainsieve` : "brainsieve";
  if (page === "worklist" && !document.activeElement.matches("[name=search]")) $("rows-scroller").focus();
  PAGES[page]?.enter?.(signal);
  signal.addEventListener("abort", () => PAGES[page]?.leave?.());
});

const isOffline = computed(() => isSignedIn.value && !isConnected.value);
effect(() => void ($("offline").hidden = !isOffline.value));

addEventListener("hashchange", () => navigate());
// A link to the current address fires no `hashchange`.
addEventListener("click", ({ target }) => target.closest("a")?.href === location.href && navigate());

// An action that fails says why; none fails in silence.
addEventListener("unhandledrejection", (event) => {
  event.preventDefault();
  if (event.reason.name !== "AbortError") notify(event.reason.message, { error: true });
});

isSignedIn.subscribe((value) => value && uploads.enable());
shortcuts.enable();
startSession();
