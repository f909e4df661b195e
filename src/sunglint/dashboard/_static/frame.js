// What surrounds every page: navigation, the session switcher, and word of trouble.

import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { badge, note } from "./parts.js";
import { PAGES, href, parse } from "./routes.js";
import { startTheme } from "./theme.js";

const MOST_SESSIONS = 8;

const element = (id) => document.getElementById(id);
const switcher = element("switcher");
const [opener, menu] = switcher.children;

export function startFrame() {
  startTheme(element("theme"));
  element("skip").onclick = (event) => {
    event.preventDefault(); // The address's fragment names the view.
    element("main").focus();
  };
  switcher.ontoggle = () => switcher.open && listSessions();
  switcher.onkeydown = (event) => {
    if (event.key !== "Escape") return;
    switcher.open = false;
    opener.focus();
  };
  addEventListener("hashchange", () => (switcher.open = false));
  addEventListener("click", ({ target }) => {
    if (!opener.contains(target)) switcher.open = false;
  });
}

export function showFrame(route, session) {
  const link = ([page, label]) =>
    h(
      "a",
      {
        href: href({ session: route.session, page }),
        "aria-current": page === route.page && "page",
      },
      label,
    );
  patch(element("pages"), route.session && [...PAGES].map(link));
  patch(element("liveness"), session && sessionBadge(session));
  patch(opener, route.session);
  switcher.hidden = !route.session;
}

export function showTrouble(error) {
  patch(element("trouble"), error && [h("strong", {}, "Not updating. "), error.message]);
}

export function sessionBadge({ state }) {
  return state === "RUNNING" ? badge("LIVE", "busy") : badge(state);
}

async function listSessions() {
  const route = parse(location.hash);
  const link = (session) =>
    h(
      "a",
      {
        href: href({ session: session.name, page: route.page }),
        "aria-current": session.name === route.session && "true",
      },
      h("span", {}, session.name),
      h("span", {}, sessionBadge(session)),
    );
  const all = h("a", { href: href({}), "data-key": "all" }, "All sessions…");
  try {
    patch(menu, (await get("sessions", { limit: MOST_SESSIONS })).rows.map(link), all);
  } catch (error) {
    patch(menu, note(error.message), all);
  }
}
