// Light or dark: as the system has it, until the reader chooses the other.

const KEY = "sunglint-theme";
const SERIES_COLORS = 7;
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const root = document.documentElement;

export const themeChanges = new EventTarget();

export function startTheme(toggle) {
  const system = () => (systemIsDark.matches ? "dark" : "light");
  const apply = () => {
    root.dataset.theme = localStorage.getItem(KEY) ?? system();
    toggle.ariaPressed = root.dataset.theme === "dark";
    themeChanges.dispatchEvent(new Event("change"));
  };
  toggle.onclick = () => {
    const other = root.dataset.theme === "dark" ? "light" : "dark";
    if (other === system()) localStorage.removeItem(KEY);
    else localStorage.setItem(KEY, other);
    apply();
  };
  systemIsDark.onchange = apply;
  apply();
}

/** The style sheet's present colours, for Plotly, which cannot read them itself. */
export function chartTheme() {
  const style = getComputedStyle(root);
  const value = (name) => {
    const both = style.getPropertyValue(`--${name}`).match(/#\w{6}/g);
    return root.dataset.theme === "dark" ? both.at(-1) : both[0];
  };
  return {
    font: style.fontFamily,
    surface: value("surface"),
    text: value("text"),
    muted: value("muted"),
    line: value("line"),
    colors: SERIES_COLORS,
    color: (tone, index = 0) => value(tone ?? `series-${index % SERIES_COLORS}`),
  };
}
