// Learning that a session has changed. The server holds each request until it has.

import { NO_ANSWER, get, sessionPath } from "./api.js";

const CALM_MS = 1000;
const RETRY_MS = 3000;

/**
 * Yields `{session}` at once and after each change, or `{error}`, until the session has ended.
 * Without a name it follows the list of sessions. A hidden tab asks for nothing.
 */
export async function* watch(name, signal) {
  let seen = null;
  for (; !signal.aborted; await untilVisible(signal)) {
    try {
      const version = await nextVersion(name, seen, signal);
      if (version === seen) continue;
      seen = version;
      const session = name && (await get(sessionPath(name), {}, signal));
      yield { session };
      if (session && session.state !== "RUNNING") return;
      await pause(CALM_MS);
    } catch (error) {
      yield { error };
      // A restarted dashboard's link, opened in any tab, ends a 401. A store may be unreadable
      // (409) only because its session is starting.
      if (![NO_ANSWER, 401, 409].includes(error.status) && error.status < 500) return;
      seen = null;
      await pause(RETRY_MS);
    }
  }
}

/** A browser gives all of a server's tabs six connections, so a tab lets go of its own when hidden. */
async function nextVersion(name, seen, signal) {
  const hidden = new AbortController();
  const hide = () => seen !== null && hidden.abort();
  document.addEventListener("visibilitychange", hide);
  try {
    const path = name ? sessionPath(name, "changes") : "changes";
    return (await get(path, { seen }, AbortSignal.any([signal, hidden.signal]))).version;
  } catch (error) {
    if (hidden.signal.aborted) return seen;
    throw error;
  } finally {
    document.removeEventListener("visibilitychange", hide);
  }
}

function untilVisible(signal) {
  if (!document.hidden) return null;
  return new Promise((resolve) =>
    document.addEventListener("visibilitychange", resolve, { once: true, signal }),
  );
}

function pause(ms) {
  return new Promise((resolve) => setTimeout(resolve, ms));
}
