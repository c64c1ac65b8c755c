// Numbers, names and labels as people read them.

export const NO_TUMOR = "no_tumor";
export const UNSURE_TYPE = "tumor";

const SHORT_NAME = 8; // "flair.nii.gz" or "DICOM" says little without the folder that holds it
const LABELS = new Map([
  [NO_TUMOR, "No tumour"],
  [UNSURE_TYPE, "Tumour, type unsure"],
]);

const SEQUENCES = {
  t1: "T1",
  t1c: "T1 after contrast",
  t2: "T2",
  flair: "FLAIR",
  unknown: "Unknown sequence",
};

export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** Capitalise a message, unless it starts with a path or a file name. */
export const toSentence = (text) => (/^[a-z]+[,:]? /.test(text) ? capital(text) : text);

export const label = (name) => LABELS.get(name) ?? capital(name.replaceAll("_", " "));

export const sequence = (series) => SEQUENCES[series.sequence];

export const trend = (change) => (change ? label(change.trend) : null);

/** A label as a reviewer gives it: sure of a tumour that is none of the model's types. */
export const choice = (name) => (name === UNSURE_TYPE ? "Other tumour" : label(name));

export const isFlagged = (study) => study.status === "done" && study.label !== NO_TUMOR;

/** The study's one answer: a reviewer's, else the site's reference diagnosis, else the model's. */
export const finalLabel = (study) => study.final_label ?? study.label;

export const hasFinalTumor = (study) => study.status === "done" && finalLabel(study) !== NO_TUMOR;

/** A verdict in a word or two. Rejecting an all-clear says that there is a tumour. */
export function verdict({ decision, label: given }) {
  if (decision === "relabelled") return `Relabelled as ${choice(given).toLowerCase()}`;
  return decision === "rejected" && given !== NO_TUMOR ? "Tumour missed" : capital(decision);
}

/** The tool that a result's `outlined_by` names, or undefined if that is a reviewer or null. */
export const getToolName = (author) => author?.match(/^tool:(.+)/)?.[1];

export const isPending = (study) => study.status === "queued" || study.status === "running";

/** What to call a study: its accession number, else its case or its patient's ID, else its file or folder. */
export function name({ accession, patient_id: patient, source, description, study_uid: uid }) {
  const parts = source.split(/[/\\]/).filter(Boolean);
  const telling = parts.at(-1)?.split(".")[0].length > SHORT_NAME;
  return accession || (!uid && description) || patient || parts.slice(telling ? -1 : -2).join("/");
}

/** Rounding never makes a model sound certain. */
export function probability(value) {
  if (value > 0.99) return ">99%";
  return value < 0.01 ? "<1%" : percent(value);
}

export const percent = (share) => `${Math.round(100 * share)}%`;

export const count = (number) => number.toLocaleString("en");

export const plural = (number, one, many) => `${count(number)} ${number === 1 ? one : many}`;

/** A measurement to three significant digits, or null where it is unknown. */
export function measure(value, unit = "") {
  if (value == null) return null;
  const tiny = value !== 0 && Math.abs(value) < 0.001;
  const digits = Math.abs(value) < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 };
  return `${tiny ? value.toExponential(2) : value.toLocaleString("en", digits)} ${unit}`.trim();
}

export function duration(seconds) {
  if (seconds < 90) return `${Math.ceil(seconds)} s`;
  if (seconds < 90 * 60) return `${Math.round(seconds / 60)} min`;
  return seconds < 48 * 3600 ? `${(seconds / 3600).toFixed(1)} h` : `${(seconds / 86400).toFixed(1)} days`;
}

export const moment = (iso) =>
  new Date(iso).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

export const joined = (...parts) => parts.filter(Boolean).join(" · ");

/** Where a queued or running study stands. */
export function progress({ status, stage, attempts, queue_place: place, waiting_for: waitingFor }) {
  if (waitingFor) return `Waiting: ${waitingFor}`;
  if (status === "queued") return place ? `Number ${count(place)} in the queue` : "Waiting for a worker";
  return joined(stage && `In the ${stage} stage`, attempts > 1 && `attempt ${attempts}`);
}
