// The page of double readings, and the dialog that creates one from the worklist's filters.

import { get, send, session } from "./api.js";
import { watchCards } from "./cards.js";
import { $, el, fill, guarded, message } from "./dom.js";
import { describeFilters } from "./filters.js";
import { buildReadingCard } from "./reading-card.js";
import "./reading-worklist.js";
import * as store from "./store.js";

const POLL_SECONDS = 5;
const KEY_FIELDS = ["first_reader", "second_reader", "adjudicator"];

export function enter(signal) {
  const emptyMessage = message(
    "No double reading yet",
    el("p", {}, "Filter the worklist, and choose Double read."),
  );
  const options = { path: "readings", pollSeconds: POLL_SECONDS, buildCard: buildReadingCard, emptyMessage };
  watchCards($("reading-list"), options, signal);
}

store.isSignedIn.subscribe((isSignedIn) => {
  $("reading-create").hidden = !isSignedIn || !session.canWrite;
  if (!isSignedIn) fill($("reading-filters"));
});

async function openCreationDialog() {
  const { items: keyNames } = await get("readings/candidates");
  const form = $("reading-form");
  form.reset();
  for (const field of KEY_FIELDS) {
    const options = keyNames.map((name) => el("option", {}, name));
    fill(form.elements[field], el("option", { value: "" }, "Choose a key"), options);
  }
  fill($("reading-filters"), describeFilters(store.getWorklistFilters()));
  fill($("reading-form-error"));
  $("reading-dialog").showModal();
}

async function createReading({ target: form }) {
  const fields = Object.fromEntries(new FormData(form));
  try {
    await send("POST", "readings", {
      name: fields.name,
      readers: [fields.first_reader, fields.second_reader],
      adjudicator: fields.adjudicator,
      count: fields.count || null,
      filters: store.getWorklistFilters(),
    });
  } catch (error) {
    fill($("reading-form-error"), error.message);
    return;
  }
  $("reading-dialog").close();
  store.navigate("#/reading");
}

$("reading-create").addEventListener("click", guarded(openCreationDialog));
$("reading-form").addEventListener("submit", guarded(createReading));
