// The element that holds a chart. It fetches Plotly when first needed, and keeps the reader's zoom.

import { h, patch } from "./dom.js";
import { count } from "./format.js";
import { note, table } from "./parts.js";
import { chartTheme, themeChanges } from "./theme.js";

const MOST_ROWS = 500;
const TICK_GAP = 4; // In pixels.
const CONFIG = { displayModeBar: false, showTips: false, doubleClick: "autosize" };

let plotly = null;

function loadPlotly() {
  plotly ??= new Promise((resolve, reject) => {
    const script = h("script", { src: "static/plotly.min.js" });
    script.onload = () => resolve(window.Plotly);
    script.onerror = () => {
      plotly = null;
      reject(new Error("Plotly did not load. Is the dashboard still running?"));
    };
    document.head.append(script);
  });
  return plotly;
}

/** `plot(theme, width)` gives Plotly's data and layout. `columns` and `rows()` say it in text. */
export function figure(content) {
  if (content.isEmpty) return note(`${content.label}: nothing to draw yet.`);
  return Object.assign(h("chart-figure", { "data-key": content.label }), { content });
}

class ChartFigure extends HTMLElement {
  #plot = h("div", { class: "plot", role: "img" });
  #text = h("div");
  #details = h("details", {}, h("summary", {}, "Show as table"), this.#text);
  #reset = h("button", { type: "button", class: "reset", hidden: true }, "Reset zoom");
  #redraw = () => this.#draw();
  #resizes = new ResizeObserver(this.#redraw);
  #zooms = 0;
  #drawn = null;
  #isHeld = false;
  #isWired = false;

  connectedCallback() {
    this.setAttribute("aria-busy", "true");
    this.replaceChildren(this.#plot, this.#reset, this.#details);
    this.#details.ontoggle = () => this.#tabulate();
    this.#reset.onclick = () => this.#unzoom();
    // After a context menu, no pointerup would come.
    this.#plot.onpointerdown = ({ button }) => button === 0 && this.#hold();
    this.#plot.style.height = `${this.content.height}px`;
    this.#resizes.observe(this.#plot);
    themeChanges.addEventListener("change", this.#redraw);
  }

  disconnectedCallback() {
    this.#resizes.disconnect();
    themeChanges.removeEventListener("change", this.#redraw);
    window.Plotly?.purge(this.#plot);
    this.#drawn = null;
    this.#isWired = false;
  }

  adopt(fresh) {
    this.content = fresh.content;
    this.#tabulate();
    this.#draw();
  }

  async #draw() {
    try {
      const Plotly = await loadPlotly();
      if (!this.isConnected || this.#isHeld) return;
      const { data, layout } = this.content.plot(chartTheme(), this.#plot.clientWidth);
      this.#plot.ariaLabel = this.content.label;
      const uirevision = `${this.#zooms} ${this.content.range}`; // The zoom lasts while this does.
      const wanted = { data, layout: { ...layout, uirevision }, config: CONFIG };
      // Drawing is slow, and takes away the label under the pointer.
      const text = JSON.stringify(wanted);
      if (text === this.#drawn) return;
      this.#drawn = text;
      this.#plot.style.height = `${layout.height}px`;
      await Plotly.react(this.#plot, wanted);
      if (this.isConnected && !this.#isWired) this.#wire();
    } catch (error) {
      if (!this.isConnected) return;
      console.error(error);
      this.#details.open = true;
      this.#plot.style.height = "0";
    }
    this.removeAttribute("aria-busy");
  }

  #wire() {
    this.#isWired = true;
    this.#plot.on("plotly_click", ({ points }) => {
      if (points[0].customdata) location.hash = points[0].customdata;
    });
    this.#plot.on("plotly_relayout", (change) => this.#zoomed(change));
    this.#plot.on("plotly_afterplot", () => this.#thinTicks());
    this.#thinTicks();
  }

  /** Plotly lets labels that may not rotate run into each other. */
  #thinTicks() {
    if (this.#plot.layout.xaxis.tickangle !== 0) return;
    const labels = [...this.#plot.querySelectorAll(".xtick text")];
    for (const label of labels) label.classList.remove("crowded");
    const boxes = labels.map((label) => ({ label, box: label.getBoundingClientRect() }));
    let taken = -Infinity;
    for (const { label, box } of boxes.sort((a, b) => a.box.left - b.box.left)) {
      if (box.left < taken) label.classList.add("crowded");
      else if (box.width) taken = box.right + TICK_GAP;
    }
  }

  #zoomed(change) {
    const isZoomed = Object.keys(change).some((key) => key.includes(".range["));
    if (!this.content.zoomLink) {
      this.#reset.hidden = !isZoomed;
      return;
    }
    const range = this.#plot.layout.xaxis.range.map((time) => Date.parse(time.replace(" ", "T")));
    location.hash = this.content.zoomLink(isZoomed ? range : null);
  }

  /** Drawing in the middle of a drag would end it. */
  #hold() {
    this.#isHeld = true;
    const before = this.content;
    const held = new AbortController();
    const release = () => {
      held.abort();
      this.#isHeld = false;
      if (this.content !== before) setTimeout(this.#redraw); // After Plotly has ended the drag.
    };
    for (const end of ["pointerup", "pointercancel"])
      addEventListener(end, release, { signal: held.signal });
  }

  #unzoom() {
    this.#zooms += 1;
    this.#details.firstChild.focus({ preventScroll: true }); // The button is about to go.
    this.#reset.hidden = true;
    this.#draw();
  }

  #tabulate() {
    if (!this.#details.open) return;
    const rows = this.content.rows();
    const columns = this.content.columns.map((label, index) => ({
      label,
      cell: (row) => row[index],
    }));
    patch(
      this.#text,
      table(this.content.label, columns, rows.slice(0, MOST_ROWS)),
      rows.length > MOST_ROWS && note(`The first ${MOST_ROWS} of ${count(rows.length)} rows.`),
    );
  }
}

customElements.define("chart-figure", ChartFigure);
