// The cohort filters. Their controls are made from the API's own description, so that the two cannot differ.

import { LIST_FILTERS, splitList } from "./address.js";
import { $, el, fill } from "./dom.js";
import * as format from "./format.js";
import { changeFilters, filters, isSignedIn, navigate } from "./store.js";

export const LABELS = {
  min_volume: "From mL",
  max_volume: "To mL",
  since: "From date",
  until: "To date",
  min_age: "From age",
  max_age: "To age",
  region: "Region",
  side: "Side",
  trend: "Trend",
  sex: "Sex",
  min_usable_fraction: "From usable fraction",
  max_usable_fraction: "To usable fraction",
  min_snr: "From SNR",
  max_snr: "To SNR",
  min_motion: "From motion",
  max_motion: "To motion",
  sequences: "Has sequences",
  patients: "Patient IDs",
  accessions: "Accessions",
  measurement: "Tool measurement",
};

const form = $("cohort-form");

let properties; // of the API's StudyQuery

export async function openDialog() {
  properties ??= (await (await fetch("openapi.json")).json()).components.schemas.StudyQuery.properties;
  if (!isSignedIn.value) return;
  const field = ([name, label]) => {
    const { description, anyOf } = properties[name];
    const made = control(name, anyOf[0], filters.value[name] ?? "");
    return el(
      `${name === "sequences" ? "div" : "label"}.of-${anyOf[0].type}`,
      { title: description },
      el("span.quiet", {}, label),
      made,
    );
  };
  fill($("cohort-fields"), Object.entries(LABELS).map(field));
  $("cohort").showModal();
}

form.addEventListener("submit", ({ submitter }) => {
  if (submitter.value === "clear") return navigate("#/worklist");
  const formData = new FormData(form);
  const readField = (name) => {
    const text = formData.getAll(name).join(",");
    return [name, LIST_FILTERS.includes(name) ? [...new Set(splitList(text))].join(",") : text];
  };
  changeFilters(Object.fromEntries(Object.keys(LABELS).map(readField)));
});
isSignedIn.subscribe(() => fill($("cohort-fields")));

function control(name, schema, value) {
  if (schema.enum) {
    const option = (one) =>
      el("option", { value: one, selected: one === value }, one ? format.label(one) : "Any");
    return el("select", { name }, ["", ...schema.enum].map(option));
  }
  if (schema.items?.enum) {
    const box = (one) =>
      el("input", { type: "checkbox", name, value: one, checked: value.split(",").includes(one) });
    const known = schema.items.enum.filter((one) => one !== "unknown");
    return el(
      "p",
      {},
      known.map((sequence) => el("label", {}, box(sequence), format.sequence({ sequence }))),
    );
  }
  if (schema.items)
    return el("textarea", {
      name,
      value: value.replaceAll(",", "\n"),
      rows: 2,
      placeholder: name === "measurement" ? "TOOL.NAME>=3, one a line" : "One a line",
    });
  if (schema.format === "date") return el("input", { name, value, type: "date" });
  return el("input", {
    name,
    value,
    type: "number",
    min: schema.minimum,
    max: schema.maximum,
    step: schema.type === "integer" ? 1 : "any",
  });
}
