// Numbers, times and states as people read them. A missing value is a dash.

export const MISSING = "–";

const orMissing = (format) => (value) =>
  value === null || value === undefined ? MISSING : format(value);
const pad = (value, width = 2) => String(value).padStart(width, "0");
const digits = (value, most) => value.toLocaleString("en-US", { maximumSignificantDigits: most });

export const count = orMissing((value) => Math.round(value).toLocaleString("en-US"));

export const number = orMissing((value) => {
  if (typeof value !== "number") return String(value);
  const size = Math.abs(value);
  if (size >= 1e15 || (size > 0 && size < 1e-4)) return value.toExponential(2);
  return size >= 1e5 ? count(value) : digits(value, size >= 100 ? 6 : 4);
});

export const percent = orMissing((share) => `${digits(share * 100, 3)}%`);

export const duration = orMissing((ms) => {
  if (ms > 0 && ms < 0.9995) return `${digits(ms * 1000, 3)} µs`;
  if (ms < 999.5) return `${digits(ms, 3)} ms`;
  if (ms < 59_950) return `${digits(ms / 1000, 3)} s`;
  const seconds = Math.round(ms / 1000);
  const minutes = Math.floor(seconds / 60);
  const hours = Math.floor(minutes / 60);
  if (hours === 0) return `${minutes} min ${seconds % 60} s`;
  return hours < 48
    ? `${hours} h ${minutes % 60} min`
    : `${Math.floor(hours / 24)} d ${hours % 24} h`;
});

export const bytes = orMissing((size) => {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  let power = 0;
  while (size / 1024 ** power >= 999.5 && power < units.length - 1) power += 1;
  return `${digits(size / 1024 ** power, 3)} ${units[power]}`;
});

/** The local time of day, to the millisecond. */
export const clock = orMissing((ms) => {
  const at = new Date(ms);
  const time = [at.getHours(), at.getMinutes(), at.getSeconds()].map((part) => pad(part));
  return `${time.join(":")}.${pad(at.getMilliseconds(), 3)}`;
});

/** The local date and time, to the second. */
export const moment = orMissing((ms) => {
  const at = new Date(ms);
  return `${at.getFullYear()}-${pad(at.getMonth() + 1)}-${pad(at.getDate())} ${clock(ms).slice(0, 8)}`;
});

/** The local date and time, to the millisecond. */
export const instant = orMissing((ms) => `${moment(ms).slice(0, 10)} ${clock(ms)}`);

/** Output as a terminal would leave it: without its codes, and a redrawn line as last drawn. */
export function printed(text) {
  const lastDrawn = (line) => line.split("\r").findLast(Boolean) ?? "";
  return text
    .replace(/\x1b\[[0-?]*[ -/]*[@-~]/g, "")
    .split("\n")
    .map(lastDrawn)
    .join("\n");
}

/** An error in one line. A traceback names its exception at the outdent after its last frame. */
export function gist(message) {
  if (!message) return null;
  const lines = printed(message).replace(/^\n+/, "").split("\n");
  const indent = (line) => line.match(/^[ |]*/)[0].length;
  const frame = lines.findLastIndex((line) => /^[ |]*File "/.test(line));
  const isException = (line, at) => at > frame && line && indent(line) < indent(lines[frame]);
  const line = (frame >= 0 && lines.find(isException)) || lines[0];
  return shorten(line.slice(indent(line)), 160);
}

export function shorten(text, most) {
  const letters = [...String(text)];
  return letters.length > most ? `${letters.slice(0, most - 1).join("")}…` : text;
}

/** "WORKER_DIED" as "Worker died". */
export const words = orMissing((name) => {
  const text = name
    .replace(/([a-z])([A-Z])/g, "$1 $2")
    .replaceAll("_", " ")
    .toLowerCase();
  return text.charAt(0).toUpperCase() + text.slice(1);
});

export function plural(total, noun) {
  return `${count(total)} ${noun}${total === 1 ? "" : "s"}`;
}

/** An amount of a resource: memory is in bytes, and the rest are plain numbers. */
export function amount(resource, value) {
  return resource.endsWith("memory") ? bytes(value) : number(value);
}

/** An object as "key=value, key=value", or null if it has no entries. */
export function pairs(object) {
  const text = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  return (
    Object.entries(object ?? {})
      .map(([key, value]) => `${key}=${text(value)}`)
      .join(", ") || null
  );
}
