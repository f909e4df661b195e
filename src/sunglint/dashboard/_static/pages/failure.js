// What stands in for a page that could not be made, and the way on from there.

import { NO_ANSWER } from "../api.js";
import { h } from "../dom.js";
import { empty } from "../parts.js";
import { PAGES, href } from "../routes.js";

const TITLES = new Map([
  [NO_ANSWER, "No answer"],
  [400, "This link asks for something invalid"],
  [401, "This link needs its token"],
  [403, "Refused"],
  [404, "Not found"],
]);

export function failurePage(error, route) {
  const hasDetail = route.id || Object.keys(route.params).length > 0;
  const back =
    hasDetail && PAGES.has(route.page)
      ? h(
          "a",
          { href: href({ session: route.session, page: route.page }) },
          `Back to ${PAGES.get(route.page)}`,
        )
      : h("a", { href: href({}) }, "All sessions");
  return empty(
    TITLES.get(error.status) ?? "This page could not be shown",
    h("p", {}, error.message),
    h("p", {}, back),
  );
}
