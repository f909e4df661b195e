// The address of every view: #/sessions/SESSION/PAGE/ID?PARAMETERS.

export const PAGES = new Map([
  ["overview", "Overview"],
  ["tasks", "Tasks"],
  ["actors", "Actors"],
  ["train", "Train"],
  ["data", "Data"],
  ["serve", "Serve"],
]);

export function parse(hash) {
  const [, path, query] = hash.match(/^#?\/?([^?]*)\??(.*)$/);
  const [, session, page, id] = path.split("/").map(decode);
  return {
    session: session || null,
    page: page || (session ? "overview" : "sessions"),
    id: id || null,
    params: Object.fromEntries(new URLSearchParams(query)),
  };
}

export function href({ session, page = "overview", id = null, params = {} }) {
  const path = session ? ["sessions", session, page, id].filter((part) => part !== null) : [];
  return `#/${path.map(encodeURIComponent).join("/")}${queryString(params)}`;
}

/** "?a=1&b=2", or "". Empty values are left out, and an array repeats its name. */
export function queryString(params) {
  const pairs = Object.entries(params)
    .flatMap(([name, values]) => [values].flat().map((value) => [name, value]))
    .filter(([, value]) => value !== null && value !== undefined && value !== "");
  return pairs.length ? `?${new URLSearchParams(pairs)}` : "";
}

function decode(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part; // A stray "%" is part of the name.
  }
}
