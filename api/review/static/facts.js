// What is known of a study, as the panel beside its pictures.

import { buildMaskSection } from "./corrections.js";
import { button, definitions, el, segment } from "./dom.js";
import * as filters from "./filters.js";
import * as format from "./format.js";
import { buildQualitySection } from "./quality.js";
import { goToLesion } from "./viewer.js";

const OTHER_FINDINGS = { infarct: "Infarct", white_matter: "White matter disease" };

const unfolded = new Set(); // stays the same from study to study

/** The panel's parts, from the top: study.js puts its own sections between them. */
export function buildFindingSections(study) {
  const status = el("header", {}, el("h2", {}, format.capital(study.status)), buildReference(study));
  return [identity(study), study.status === "done" ? finding(study) : status, buildNotesSection(study)];
}

export function buildMeasurementSections(study) {
  return [
    format.isFlagged(study) && measurements(study),
    study.other_findings?.length > 0 &&
      section("Judged no tumour", definitions(study.other_findings.map(other))),
    buildQualitySection(study),
  ];
}

export function buildDetailSections(study) {
  if (study.status !== "done") return section("Source and model", record(study));
  return [
    folded("Why these series", study.series.map(series)),
    folded("Mask files", buildMaskSection(study)),
    folded("Noise and features", features(study)),
    folded("Source and model", record(study)),
  ];
}

const section = (title, ...content) => el("section", {}, el("h3", {}, title), content);

function buildNotesSection(study) {
  const notes = (study.notes ?? []).filter((note) => !study.caution?.includes(note));
  const items = notes.map((note) => el("li", {}, format.capital(note)));
  return notes.length > 0 && section("Notes", el("ul", {}, items));
}

function folded(title, ...content) {
  const ontoggle = ({ target }) => (target.open ? unfolded.add(title) : unfolded.delete(title));
  return el("details", { open: unfolded.has(title), ontoggle }, el("summary", {}, title), content);
}

function identity(study) {
  const patient = study.accession && study.patient_id && `Patient ${study.patient_id}`;
  const age = study.patient_age != null && `${study.patient_age}${study.patient_age === 90 ? "+" : ""} years`;
  return [
    el(
      "p.between.identity",
      {},
      el("b", { id: "study-name" }, format.name(study)),
      el("span.quiet.number", {}, study.study_date),
    ),
    el(
      "div",
      {},
      el("p.quiet", {}, format.joined(patient, age, study.patient_sex, study.description)),
      study.series && el("p.quiet", {}, `Series used: ${study.series.map(format.sequence).join(", ")}`),
    ),
  ];
}

/** Say whose answer the heading is, unless it is the model's own. */
function describeLabelSource(study) {
  const modelLabel = study.model_label ?? study.label;
  const source = {
    reviewer: study.verdict && !study.verdict.needs_review && `Verdict of ${study.verdict.by}`,
    reference: "The site's reference diagnosis",
  }[study.final_label_source];
  const isModelDifferent = modelLabel !== format.finalLabel(study);
  return format.joined(source, isModelDifferent && `Model: ${format.label(modelLabel)}`);
}

const buildReference = ({ reference_label: label }) =>
  label && el("p.relabelled", {}, `Reference diagnosis: ${format.label(label)}`);

function describeOutlineAuthor(author) {
  const tool = format.getToolName(author);
  return tool ? `Outline by the tool ${tool}` : `Outline corrected by ${author}`;
}

function describeProbability({ tumor_probability: probability, threshold }) {
  const toPercent = (value, digits) => Number((100 * value).toFixed(digits));
  const [isBelow, limit] = [probability < threshold, toPercent(threshold, 6)];
  // Use as many decimals as keep the probability on its side of the threshold.
  const digitCount =
    [0, 1, 2, 3, 4].find((digits) => toPercent(probability, digits) < limit === isBelow) ?? 6;
  const text = digitCount ? `${toPercent(probability, digitCount)}%` : format.probability(probability);
  return `Probability of any tumour ${text}, ${isBelow ? "below" : "at or above"} the threshold of ${limit}%`;
}

function finding(study) {
  const ranked = Object.entries(study.probabilities).sort(([, a], [, b]) => b - a);
  const priorLink = filters.link({ show: "newest", patient: study.patient, study: study.review_prior_id });
  const bar = ([label, probability]) => [
    el("span", {}, format.label(label)),
    el("span.bar", {}, segment("share", probability)),
    el("span.number", {}, format.probability(probability)),
  ];
  return el(
    "header",
    {},
    el(format.hasFinalTumor(study) ? "h2.flagged" : "h2", {}, format.label(format.finalLabel(study))),
    el("p", {}, describeLabelSource(study)),
    el("p.quiet", {}, describeProbability(study)),
    !study.current && el("p.flagged", {}, "This is not the study's current analysis."),
    study.reanalysing && el("p.flagged", {}, "A newer analysis is under way, so this result may change."),
    study.final_label_source !== "reference" && buildReference(study),
    study.outlined_by && el("p.relabelled", {}, describeOutlineAuthor(study.outlined_by)),
    study.caution && el("p.flagged", {}, `${format.capital(study.caution)}.`),
    study.review_prior_id && el("p", {}, el("a", { href: priorLink }, "Open the prior study")),
    el("div.probabilities", {}, ranked.map(bar)),
  );
}

function measurements(study) {
  const { lesions } = study;
  if (!lesions.length) return section("Measurements", el("p", {}, "Flagged, but nothing was outlined."));
  const lesion = ({ side, region, volume_ml: ml, longest_diameter_mm: mm, longest_diameter_px: px }, index) =>
    el(
      "tr",
      { onclick: () => goToLesion(lesions[index]) },
      el(
        "td",
        {},
        el("button.link", { title: "Go to it" }, format.joined(`${index + 1}`, place(side, region))),
      ),
      el("td.number", {}, format.measure(mm, "mm") ?? format.measure(px, "px")),
      el("td.number", {}, format.measure(ml, "mL") ?? "–"),
    );
  const head = el(
    "tr",
    {},
    el("th", {}, "Lesion"),
    el("th.number", {}, "Longest"),
    el("th.number", {}, "Volume"),
  );
  return section(
    format.hasFinalTumor(study) ? "Measurements" : "Measurements of the overruled finding",
    definitions([
      ["Tumour volume", format.measure(study.tumor_volume_ml, "mL")],
      ["Core", format.measure(study.core_volume_ml, "mL")],
      ["Enhancing", format.measure(study.enhancing_volume_ml, "mL")],
      ["Oedema", format.measure(study.edema_volume_ml, "mL")],
      ["Area on the key slice", format.measure(study.tumor_area_mm2, "mm²")],
      ["In pixels", `${format.count(study.tumor_area_px)} of ${format.count(study.image_area_px)}`],
    ]),
    el("table.lesions", {}, head, lesions.map(lesion)),
  );
}

const place = (side, region) => [side, region?.replaceAll("_", " ")].filter(Boolean).join(" ");

function other({ kind, volume_ml: ml, side, region }) {
  const where = kind === "infarct" && place(side, region);
  return [OTHER_FINDINGS[kind] ?? kind, format.joined(format.measure(ml, "mL"), where) || "seen"];
}

function series({ sequence, description, why }, index, all) {
  const shown = all.length > 1 && index === 0 && "outlined";
  return el(
    "div",
    {},
    el(
      "p.between",
      {},
      el("span", {}, format.joined(format.sequence({ sequence }), shown)),
      el("span.quiet", {}, description && `“${description}”`),
    ),
    why && el("p.quiet", {}, format.capital(why)),
  );
}

function features(study) {
  return definitions([
    ["PSNR against denoised", format.measure(study.psnr, "dB")],
    ["MSE", format.measure(study.mse)],
    ...Object.entries(study.features ?? {}).map(([name, value]) => [name, format.measure(value)]),
  ]);
}

function record(study) {
  const seconds = study.seconds && Object.values(study.seconds).reduce((sum, part) => sum + part, 0);
  return [
    definitions([
      ["Source", study.source],
      ["Study UID", study.study_uid],
      ["Batch", el("a", { href: filters.link({ batch: study.batch_id, show: "newest" }) }, study.batch_id)],
      [
        "Scanner",
        format.joined(study.manufacturer, study.scanner_model, format.measure(study.field_strength_t, "T")),
      ],
      ["Method", study.method],
      ["Model", study.model_checksum.slice(0, 12)],
      ["Release", study.pipeline_version],
      ["Segmenter", study.segmenter_version],
      ["Classifier", study.classifier_version],
      ["Finished", study.finished_at && format.moment(study.finished_at)],
      ["Took", format.measure(seconds, "s")],
      ["Attempts", study.attempts],
    ]),
  ];
}
