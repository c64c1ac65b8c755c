// Calls to the service. The key travels only in a header.

import { toSentence } from "./format.js";
import { signal as createSignal } from "./signals.js";

const TIMEOUT_MS = 30_000;
const FILE_TIMEOUT_MS = 120_000;
const NO_USER_CHANGE_PATH = /^(hold|export)$|^validation|\/search$|\/draft\//;

/** GET /v1/site: the site's labels and archive roots. */
export const site = createSignal({ labels: [], archive_roots: [] });

/** False from a request that got no response until the next one that does. */
export const isConnected = createSignal(true);

/** session.js sets `key`, `caller` (GET /v1/me) and `onRevoked(isChange)`. */
export const session = {
  key: null,
  caller: null,
  onRevoked: null,
  get site() {
    return site.value;
  },
  get canWrite() {
    return Boolean(this.caller) && this.caller.role !== "read";
  },
};

/** `status` is 0 if no response came, in which case a write may have been stored. `problem` is the body. */
export class ApiError extends Error {
  constructor(status, problem) {
    super(describeProblem(problem) ?? `The service answered ${status}`);
    Object.assign(this, { status, problem });
  }
}

const describeField = ({ location, message }) =>
  `${location.findLast((part) => typeof part === "string").replaceAll("_", " ")}: ${message}`;

/** Only the names of fields are reworded: the rest may quote what the user typed. */
function describeProblem(problem) {
  const text = problem?.errors?.map(describeField).join("; ") ?? problem?.detail;
  return text && toSentence(text.replace(/^paths\.\d+ /, "that path "));
}

function unreachable(isTimeout = false) {
  isConnected.value = false;
  return new ApiError(0, {
    detail: `the service ${isTimeout ? "did not answer in time" : "cannot be reached"}`,
  });
}

function refusal(status, body, isChange, key = session.key) {
  if (status === 401 && session.caller && key === session.key) session.onRevoked(isChange);
  return new ApiError(status, body);
}

const readJson = (response) => (response.status === 204 ? null : response.json());

/** Return `readBody(response)`. `timeoutMs` covers the body too; Infinity disables it. */
async function request(path, options, readBody = readJson) {
  const { method = "GET", query = {}, body, signal, keepalive, key = session.key } = options;
  const isFile = body instanceof FormData || body instanceof Blob;
  const { timeoutMs = isFile ? FILE_TIMEOUT_MS : TIMEOUT_MS + 1000 * (query.wait ?? 0) } = options;
  const timeout = timeoutMs === Infinity ? null : AbortSignal.timeout(timeoutMs);
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  let response;
  try {
    response = await fetch(`v1/${path}?${new URLSearchParams(given)}`, {
      method,
      keepalive,
      signal: AbortSignal.any([signal, timeout].filter(Boolean)),
      headers: {
        Authorization: `Bearer ${key}`,
        ...(body && !isFile && { "Content-Type": "application/json" }),
      },
      ...(body && { body: isFile ? body : JSON.stringify(body) }),
    });
    isConnected.value = true;
    if (response.ok) return await readBody(response);
  } catch (error) {
    throw signal?.aborted ? error : unreachable(timeout?.aborted);
  }
  const isChange = method !== "GET" && !NO_USER_CHANGE_PATH.test(path);
  throw refusal(response.status, await response.json().catch(() => null), isChange, key);
}

export const get = (path, query, signal, options) => request(path, { query, signal, ...options });

export const getBlob = (path, query, signal) =>
  request(path, { query, signal, timeoutMs: FILE_TIMEOUT_MS }, (response) => response.blob());

/** `body` is JSON data, a FormData or a Blob. `options` may have `signal`, `timeoutMs` and `keepalive`. */
export const send = (method, path, body, query, options) =>
  request(path, { method, body, query, ...options });

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Save a response as a file, under the name that the service gives it. */
export async function download(path, options) {
  const { headers, blob } = await request(path, { timeoutMs: Infinity, ...options }, async (response) => ({
    headers: response.headers,
    blob: await response.blob(),
  }));
  saveBlob(blob, headers.get("Content-Disposition")?.match(/filename="([^"]+)"/)?.[1] ?? "");
}

export function saveBlob(blob, filename) {
  const link = Object.assign(document.createElement("a"), {
    download: filename,
    href: URL.createObjectURL(blob),
  });
  link.click();
  URL.revokeObjectURL(link.href);
}

/** Submit `files` as one upload. This is XMLHttpRequest because `fetch` does not report how much has been sent. */
export function upload(files, onProgress, signal) {
  return new Promise((resolve, reject) => {
    signal.throwIfAborted();
    const form = new FormData();
    for (const file of files) form.append("file", file);
    const xhr = Object.assign(new XMLHttpRequest(), { responseType: "json" });
    xhr.open("POST", "v1/studies");
    xhr.setRequestHeader("Authorization", `Bearer ${session.key}`);
    let stallTimer;
    const restartStallTimer = () => {
      clearTimeout(stallTimer);
      stallTimer = setTimeout(() => xhr.abort(), FILE_TIMEOUT_MS);
    };
    xhr.addEventListener("loadstart", restartStallTimer);
    xhr.addEventListener("loadend", () => clearTimeout(stallTimer));
    xhr.upload.addEventListener("progress", (event) => {
      restartStallTimer();
      onProgress(event.loaded / event.total);
    });
    xhr.addEventListener("load", () =>
      xhr.status < 300 ? resolve(xhr.response) : reject(refusal(xhr.status, xhr.response, true)),
    );
    xhr.addEventListener("error", () => reject(unreachable()));
    xhr.addEventListener("abort", () => reject(signal.aborted ? signal.reason : unreachable(true)));
    signal.addEventListener("abort", () => xhr.abort());
    xhr.send(form);
  });
}

/** Call `step` now and every `seconds` until `signal` aborts, resting while the tab is hidden. */
export async function poll(step, seconds, signal) {
  while (!signal.aborted) {
    if (!document.hidden) await step();
    await sleep(1000 * seconds);
  }
}
