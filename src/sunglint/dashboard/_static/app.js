// Shows the view that the address names, and shows it again whenever its session changes.
//
// A page is a module in pages/ whose default export turns a view into elements. It keeps no state:
// what it returns is patched into the document.

import { ApiError, get, sessionPath } from "./api.js";
import { patch } from "./dom.js";
import { showFrame, showTrouble, startFrame } from "./frame.js";
import { watch } from "./live.js";
import { failurePage } from "./pages/failure.js";
import { notice } from "./parts.js";
import { PAGES, href, parse } from "./routes.js";

const main = document.getElementById("main");

let visit = new AbortController();
let shownPlace = null;

async function navigate() {
  visit.abort();
  visit = new AbortController();
  const { signal } = visit;
  const route = parse(location.hash);
  main.setAttribute("aria-busy", "true");
  let hasShown = false;
  for await (const { session, error } of watch(route.session, signal)) {
    const outcome = error ? { error } : await render(route, session, signal);
    if (signal.aborted) return;
    showFrame(route, session);
    // What is on show is worth more to the reader than an error in its place.
    showTrouble(hasShown && outcome.error);
    if (hasShown && outcome.error) continue;
    const warning = session?.warning && notice(session.warning);
    show(route, [warning, outcome.content ?? failurePage(outcome.error, route)]);
    hasShown = !outcome.error;
  }
}

async function render(route, session, signal) {
  try {
    if (route.session && !PAGES.has(route.page))
      throw new ApiError(404, `There is no page "${route.page}".`);
    const page = await import(`./pages/${route.session ? route.page : "sessions"}.js`);
    return { content: await page.default(viewOf(route, session, signal)) };
  } catch (error) {
    if (!(error instanceof ApiError) && !signal.aborted) console.error(error);
    return { error };
  }
}

function viewOf(route, session, signal) {
  return {
    ...route,
    about: session,
    isLive: session?.state === "RUNNING",
    api: (path, params) =>
      get(route.session ? sessionPath(route.session, path) : path, params, signal),
    link: (page, id = null, params = {}) => href({ session: route.session, page, id, params }),
    with: (changes) => href({ ...route, params: { ...route.params, ...changes } }),
  };
}

/** New parameters leave the reader where they are. Another place opens where they left it. */
function show(route, content) {
  const place = href({ ...route, params: {} });
  const hasMoved = shownPlace !== null && place !== shownPlace;
  shownPlace = place;
  if (hasMoved) main.replaceChildren();
  patch(main, content);
  main.removeAttribute("aria-busy");
  const title = main.querySelector("h1, h2")?.textContent;
  document.title = [title, route.session, "Sunglint"].filter(Boolean).join(" · ");
  if (hasMoved) {
    main.focus({ preventScroll: true });
    scrollTo(0, history.state?.top ?? 0);
  }
}

/** A form's fields become the view's parameters. */
function filter(event) {
  event.preventDefault();
  const route = parse(location.hash);
  const fields = Object.fromEntries(new FormData(event.target));
  location.hash = href({ ...route, params: { ...route.params, offset: null, ...fields } });
}

startFrame();
main.addEventListener("submit", filter);
// On Back the browser scrolls too soon, before the page is there.
addEventListener("click", () => history.replaceState({ top: scrollY }, ""));
addEventListener("hashchange", navigate);
navigate();
