// Asking the dashboard's server.

import { queryString } from "./routes.js";

export const NO_ANSWER = 0;

const PATIENCE_MS = 40_000; // More than the server holds a request for changes.

export class ApiError extends Error {
  constructor(status, reason) {
    super(reason);
    this.status = status;
  }
}

export function sessionPath(session, path = "") {
  return ["sessions", encodeURIComponent(session), path.replace(/^\//, "")]
    .filter(Boolean)
    .join("/");
}

export async function get(path, params = {}, signal = null) {
  const limits = [signal, AbortSignal.timeout(PATIENCE_MS)].filter(Boolean);
  let response, text;
  try {
    response = await fetch(`api/${path}${queryString(params)}`, {
      signal: AbortSignal.any(limits),
    });
    text = await response.text();
  } catch {
    throw new ApiError(
      NO_ANSWER,
      "The dashboard's server does not answer. If it has stopped, run `sunglint dashboard` and open the link that it prints.",
    );
  }
  if (response.ok) return JSON.parse(text);
  const isJson = response.headers.get("content-type")?.includes("json");
  throw new ApiError(
    response.status,
    isJson ? JSON.parse(text).error : `The server answered ${response.status}.`,
  );
}
