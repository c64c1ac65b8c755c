// The open study's most similar lesions in other patients, with their thumbnails and final labels.

import { get } from "./api.js";
import { button, el, fill } from "./dom.js";
import { link } from "./filters.js";
import * as format from "./format.js";
import { thumbnail } from "./previews.js";

const LESION_COUNT = 6;
const THUMBNAIL_PX = 96;
const SOURCE_NAMES = { reviewer: "verdict", reference: "diagnosis", model: "model only" };

function buildLesionLink(lesion) {
  const { study_id: id, analysis_id: analysisId, final_label: label } = lesion;
  const canvas = el("canvas", { width: THUMBNAIL_PX, height: THUMBNAIL_PX, ariaHidden: "true" });
  thumbnail({ id, analysis_id: analysisId }).then(
    (image) => canvas.getContext("2d").drawImage(image, -THUMBNAIL_PX, 0), // the outlined half
    () => {}, // the link works without it
  );
  const title = format.joined(
    format.name(lesion),
    format.measure(lesion.volume_ml, "mL"),
    `similarity ${lesion.similarity.toFixed(2)}`,
  );
  return el(
    "a",
    { href: link({ show: "newest", study: id }), title },
    canvas,
    el("span", {}, format.label(label)),
    el("small.quiet", {}, SOURCE_NAMES[lesion.final_label_source]),
  );
}

/** Fill `section` for `study`. It stays empty if the study has nothing to compare. */
export async function showSimilarLesions(section, study, signal) {
  fill(section);
  if (!format.isFlagged(study) || !study.current) return;
  let content;
  try {
    const { items } = await get(`studies/${study.id}/similar`, { limit: LESION_COUNT }, signal);
    content = items.length > 0 && el("div", {}, items.map(buildLesionLink));
  } catch (error) {
    const retryButton =
      error.status !== 409 && button("Try again", () => showSimilarLesions(section, study, signal));
    content = el("p.quiet", {}, `${error.message}. `, retryButton);
  }
  if (!signal.aborted) fill(section, content && [el("h3", {}, "Similar lesions"), content]);
}
