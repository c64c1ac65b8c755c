// A patient's studies: a plot of tumour volume, and how the open study differs from its prior.

import { get } from "./api.js";
import { definitions, el, fill } from "./dom.js";
import { link } from "./filters.js";
import * as format from "./format.js";

const [WIDTH, HEIGHT, MARGIN] = [300, 96, 18];
const MOST_STUDIES = 200;

export const element = el("section", { id: "timeline", hidden: true });

export async function show(study, signal) {
  if (!study.patient) return void (element.hidden = true);
  const { items } = await get(
    "studies",
    { patient: study.patient, order: "oldest", limit: MOST_STUDIES },
    signal,
  );
  if (items.length < 2) return void (element.hidden = true);
  const studies = items.toSorted((a, b) => (a.study_date ?? "").localeCompare(b.study_date ?? ""));
  const row = (one) =>
    el(
      "tr",
      { ariaCurrent: one.id === study.id },
      el("td", {}, el("a", { href: address(one) }, one.study_date ?? format.name(one))),
      el("td", {}, format.trend(one.change) ?? (one.status === "done" ? "" : format.capital(one.status))),
      el("td.number", {}, format.measure(volume(one), "mL")),
    );
  fill(
    element,
    el("h3", {}, "Over time"),
    plot(studies, study),
    el("table", {}, studies.map(row)),
    change(study.change),
    !study.change && study.status === "done" && el("p.quiet", {}, format.capital(study.change_reason_text)),
  );
  element.hidden = false;
}

const address = ({ id, patient }) => link({ show: "newest", patient, study: id });

/** Null for a tumour that a verdict or a diagnosis names, but that has no outline. */
const volume = (study) => (study.final_label === format.NO_TUMOR ? 0 : study.tumor_volume_ml || null);

function change(since) {
  const percent = (value) => value != null && `${value > 0 ? "+" : ""}${Math.round(value)}%`;
  const formatWithVolumes = (value, before, after) =>
    before == null || after == null
      ? percent(value)
      : format.joined(percent(value), `${format.measure(before)} to ${format.measure(after, "mL")}`);
  const formatUnlessPrior = (id, value) => id !== since.prior_id && percent(value);
  return (
    since && [
      definitions([
        [
          `Since the prior${since.days == null ? "" : `, ${since.days} days`}`,
          formatWithVolumes(since.volume_percent, since.prior_volume_ml, since.volume_ml),
        ],
        ["Since it was smallest", formatUnlessPrior(since.nadir_id, since.nadir_volume_percent)],
        ["Since the baseline", formatUnlessPrior(since.baseline_id, since.baseline_volume_percent)],
        [
          "Enhancing part",
          formatWithVolumes(since.enhancing_percent, since.prior_enhancing_ml, since.enhancing_ml),
        ],
        [
          "Enhancing, since smallest",
          formatUnlessPrior(since.enhancing_nadir_id, since.nadir_enhancing_percent),
        ],
        [
          "Enhancing, since baseline",
          formatUnlessPrior(since.enhancing_baseline_id, since.baseline_enhancing_percent),
        ],
        ["New lesions", since.new_lesions || null],
        ["Vanished lesions", since.vanished_lesions || null],
      ]),
      since.notes.map((note) => el("p.quiet", {}, format.capital(note))),
    ]
  );
}

/** Two studies are joined only if they were compared on all their sequences, since others' volumes are unlike. */
function plot(studies, open) {
  const sized = studies.filter((one) => volume(one) != null);
  if (sized.length < 2) return null;
  const times = sized.map((one, index) =>
    sized.every((each) => each.study_date) ? Date.parse(one.study_date) : index,
  );
  const most = Math.max(...sized.map(volume)) || 1;
  const places = sized.map((one, index) => ({
    x: MARGIN + ((WIDTH - 2 * MARGIN) * (times[index] - times[0])) / (times.at(-1) - times[0] || 1),
    y: HEIGHT - 8 - ((HEIGHT - 8 - MARGIN) * volume(one)) / most,
  }));
  const joins = sized.flatMap((one, index) => {
    const prior = sized.findIndex(({ id }) => id === one.change?.prior_id);
    const isAlike =
      prior >= 0 &&
      one.change.trend !== "not_comparable" &&
      `${one.sequences}` === `${sized[prior].sequences}`;
    return isAlike ? `M${places[prior].x} ${places[prior].y}L${places[index].x} ${places[index].y}` : [];
  });
  const point = (one, index) => [
    svg("circle", { cx: places[index].x, cy: places[index].y, r: one.id === open.id ? 5 : 3 }),
    (one.id === open.id || sized.length < 7) &&
      svg("text", { x: places[index].x, y: places[index].y - 8 }, format.measure(volume(one))),
  ];
  return svg(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": "Tumour volume over time, in mL" },
    svg("line", { x1: 0, x2: WIDTH, y1: HEIGHT - 8, y2: HEIGHT - 8 }),
    svg("path", { d: joins.join("") }),
    sized.map(point),
  );
}

function svg(tag, attributes, ...children) {
  const shape = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const attribute of Object.entries(attributes)) shape.setAttribute(...attribute);
  return fill(shape, children);
}
