// Converts between the address's fragment, the worklist's filters and the API's query.
// `filters` is always an object of non-empty strings: `show`, and any filter of the API by its name.

/** Filters that identify patients. The address has only a random token for them, under `private`. */
const PRIVATE_FILTERS = ["search", "patients", "accessions"];
export const LIST_FILTERS = ["patients", "accessions", "sequences", "measurement"];
/** With one of these, the default is every status: the caller asks for studies, not for results. */
const ANY_STATUS_FILTERS = ["patients", "accessions", "id", "status", "reason", "reason_code"];
const NOT_FILTERS = ["study", "private", "reading", "order", "limit", "cursor", "history"];
const BOOLEAN_PRESETS = ["flagged", "model_flagged", "for_review", "sampled"];
/** Values of `show` that filter nothing, and name an order of the API. */
const ORDER_PRESETS = ["newest", "informative"];
const PRIVATE_STORAGE_KEY = "brainsieve.privateFilters";
const MAX_PRIVATE_ENTRIES = 10;

const filterEntries = (object, predicate) => Object.fromEntries(Object.entries(object).filter(predicate));

const readPrivateEntries = () => new Map(JSON.parse(sessionStorage.getItem(PRIVATE_STORAGE_KEY)));

export const createToken = () => crypto.getRandomValues(new Uint32Array(1))[0].toString(36);

/** Store `values` for this tab, until sign-out, and return their token. */
function storePrivateFilters(values) {
  const [entries, json] = [readPrivateEntries(), JSON.stringify(values)];
  const token = [...entries].find(([, stored]) => stored === json)?.[0] ?? createToken();
  entries.delete(token);
  entries.set(token, json);
  sessionStorage.setItem(PRIVATE_STORAGE_KEY, JSON.stringify([...entries].slice(-MAX_PRIVATE_ENTRIES)));
  return token;
}

/** Return the worklist's address for `parameters`: filters, and optionally `study` and `reading`. */
export function buildWorklistAddress(parameters) {
  const secret = filterEntries(parameters, ([name, value]) => value && PRIVATE_FILTERS.includes(name));
  const visible = filterEntries(parameters, ([name, value]) => value && !PRIVATE_FILTERS.includes(name));
  if (Object.keys(secret).length) visible.private = storePrivateFilters(secret);
  return `#/worklist?${new URLSearchParams(visible)}`.replace(/\?$/, "");
}

export function parseAddress(hash) {
  const [, page, query] = hash.match(/^#\/(\w+)(?:\?(.*))?/) ?? [];
  return { page: page ?? "worklist", parameters: Object.fromEntries(new URLSearchParams(query)) };
}

/** Return the `filters` of an address. `isIncomplete`: its private filters belong to another tab or session. */
export function parseFilters(parameters) {
  const stored = readPrivateEntries().get(parameters.private);
  const { show = "", ...filters } = filterEntries(
    { ...parameters, ...JSON.parse(stored ?? "{}") },
    ([name, value]) => value && !NOT_FILTERS.includes(name),
  );
  // An explicit filter overrides a preset of the same name, which must then not appear to be in force.
  const [presetName] = Object.keys(getPresetFilter(show));
  if (ORDER_PRESETS.includes(show) || (presetName && !(presetName in filters))) filters.show = show;
  return { filters, isIncomplete: Boolean(parameters.private) && !stored };
}

/** Return the API filter that a value of `show` stands for, as an object with at most one entry. */
export function getPresetFilter(show) {
  const [, name, value] = show.match(/^(label|status|trend):(.+)/) ?? [];
  if (name) return { [name]: value };
  return BOOLEAN_PRESETS.includes(show) ? { [show]: true } : {};
}

export const getDefaultPreset = (filters) =>
  ANY_STATUS_FILTERS.some((name) => name in filters) ? "newest" : "";

/** Return the filters that are in force, always with `show`. A search suspends all others. */
export function getActiveFilters(filters) {
  if (filters.search) return { show: "newest", search: filters.search };
  return { show: getDefaultPreset(filters), ...filters };
}

export const splitList = (text) =>
  text
    .split(/[\n\t,;]/)
    .map((entry) => entry.trim())
    .filter(Boolean);

export function buildQuery(filters) {
  const { show, ...query } = getActiveFilters(filters);
  for (const name of LIST_FILTERS) if (name in query) query[name] = splitList(query[name]);
  Object.assign(query, getPresetFilter(show));
  const defaultOrder = (query.status ?? "done") === "done" ? "probability" : "newest";
  return { order: ORDER_PRESETS.includes(show) ? show : defaultOrder, ...query };
}
