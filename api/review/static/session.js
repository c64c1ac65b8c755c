// Signing in and out. The key is in this tab's sessionStorage, so that a reload stays signed in.

import { get, session, site, sleep } from "./api.js";
import { $, fill, guarded } from "./dom.js";
import { effect, signal } from "./signals.js";
import { isSignedIn, navigate } from "./store.js";

const STORAGE = {
  key: "brainsieve.key",
  callerName: "brainsieve.callerName",
  activeAt: "brainsieve.activeAt",
  reason: "brainsieve.signOutReason",
};
const IDLE_MINUTES = 15;
const IDLE_REASON = `You were signed out after ${IDLE_MINUTES} idle minutes.`;
const CHECK_INTERVAL_MS = 5000;
const FLUSH_INTERVAL_MS = 1500;

const unsavedWorkSources = [];
/** Null while the form is hidden, else `{error, unsavedWork}`, both optional text. */
const signInPrompt = signal(null);
/** `{reason, callerName}` from the start of a sign-out until the reload that ends it. */
let pendingSignOut = null;

/**
 * `describe({isUnloading})` returns null if no work would be lost, else a noun phrase without patient data.
 * `flush()` stores the work on the server. It may reject, and is then called again.
 */
export function registerUnsavedWork(source) {
  unsavedWorkSources.push(source);
}

const describeUnsavedWork = (isUnloading = false) =>
  unsavedWorkSources
    .map((source) => source.describe({ isUnloading }))
    .filter(Boolean)
    .join(", ");

const recordActivity = () => sessionStorage.setItem(STORAGE.activeAt, Date.now());

const isIdle = () => Math.abs(Date.now() - sessionStorage.getItem(STORAGE.activeAt)) > IDLE_MINUTES * 60_000;

async function signIn(key) {
  const [caller, siteInfo] = await Promise.all(["me", "site"].map((path) => get(path, {}, null, { key })));
  if (pendingSignOut && caller.name !== pendingSignOut.callerName)
    throw new Error("The unsaved work is another key's. Discard it to sign in with this one.");
  pendingSignOut = null;
  Object.assign(session, { key, caller });
  sessionStorage.setItem(STORAGE.key, key);
  sessionStorage.setItem(STORAGE.callerName, caller.name);
  recordActivity();
  site.value = siteInfo;
  signInPrompt.value = null;
  $("sign-in-form").reset();
  navigate();
  isSignedIn.value = true;
}

/** Remove all patient data from the page and its storage at once, then store unsaved work and reload. */
async function signOut(reason = "") {
  if (pendingSignOut) return;
  const attempt = (pendingSignOut = { reason, callerName: sessionStorage.getItem(STORAGE.callerName) });
  const isPending = () => pendingSignOut === attempt;
  isSignedIn.value = false;
  sessionStorage.clear();
  for (const dialog of document.querySelectorAll("dialog[open]")) dialog.close();
  fill($("notice"));
  let flushing = null;
  while (isPending() && describeUnsavedWork()) {
    flushing ??= Promise.allSettled(unsavedWorkSources.map(async (source) => source.flush()));
    const interval = sleep(FLUSH_INTERVAL_MS);
    if (await Promise.race([flushing, interval])) flushing = null;
    if (!describeUnsavedWork()) break;
    if (isPending())
      signInPrompt.value = { error: reason, ...signInPrompt.value, unsavedWork: describeUnsavedWork() };
    await interval;
  }
  if (isPending()) finishSignOut();
}

/** The reload frees the studies and the key in the page's memory. */
function finishSignOut() {
  unsavedWorkSources.length = 0;
  sessionStorage.clear();
  if (pendingSignOut.reason) sessionStorage.setItem(STORAGE.reason, pendingSignOut.reason);
  location.reload();
}

/** Sign out if idle. Otherwise fetch new labels, which also detects a revoked key. */
async function checkSession() {
  if (!isSignedIn.value) return;
  if (isIdle()) return signOut(IDLE_REASON);
  const siteInfo = await get("site", {}, null, { timeoutMs: 2 * CHECK_INTERVAL_MS }).catch(() => site.value);
  if (JSON.stringify(siteInfo) !== JSON.stringify(site.value)) site.value = siteInfo;
}

function handleActivity(event) {
  if (!isSignedIn.value) return;
  if (!isIdle()) return recordActivity();
  event.stopImmediatePropagation(); // timers do not run while the computer sleeps
  signOut(IDLE_REASON);
}

function renderSignIn() {
  const { error, unsavedWork } = signInPrompt.value ?? {};
  const wasHidden = $("sign-in").hidden;
  $("sign-in").hidden = !signInPrompt.value;
  $("unsaved-work").hidden = !unsavedWork;
  fill($("sign-in-error"), error);
  fill($("unsaved-work-text"), unsavedWork);
  if (wasHidden && signInPrompt.value) $("key").focus();
  if (isSignedIn.value) $("sign-out").title = `Signed in as ${session.caller.name} (${session.caller.role})`;
}

async function trySignIn(key) {
  try {
    await signIn(key);
  } catch (error) {
    if (error.status === 401) sessionStorage.clear();
    signInPrompt.value = { ...signInPrompt.value, error: error.message };
  }
}

/** Resume this tab's session if it is not idle, or else prompt for a key. */
export function startSession() {
  session.onRevoked = (isChange) => {
    const reason = `Your key was revoked.${isChange ? " Your last change was not saved." : ""}`;
    if (pendingSignOut && isChange) pendingSignOut.reason = reason; // a poll was refused before the change
    signOut(reason);
  };
  $("sign-in-form").addEventListener(
    "submit",
    guarded(() => trySignIn($("key").value.trim())),
  );
  $("sign-out").addEventListener("click", () => signOut());
  $("unsaved-work-discard").addEventListener("click", finishSignOut);
  for (const type of ["pointerdown", "keydown", "wheel"]) addEventListener(type, handleActivity, true);
  addEventListener("beforeunload", (event) => void (describeUnsavedWork(true) && event.preventDefault()));
  // The back/forward cache restores a page as it was, even after a timeout or a later sign-out.
  addEventListener("pagehide", () => (document.body.hidden = true));
  addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
  document.addEventListener("visibilitychange", () => document.hidden || checkSession());
  setInterval(checkSession, CHECK_INTERVAL_MS);
  effect(renderSignIn);

  const key = sessionStorage.getItem(STORAGE.key);
  if (!key) {
    signInPrompt.value = { error: sessionStorage.getItem(STORAGE.reason) };
    sessionStorage.clear();
  } else if (isIdle()) {
    session.key = key; // for unsaved work in sessionStorage
    signOut(IDLE_REASON);
  } else trySignIn(key);
}
