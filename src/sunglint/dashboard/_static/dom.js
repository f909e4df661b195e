// Building elements, and patching the page to match them. A string is always text, never markup.

/** An element. Attributes and children that are null, undefined or false are left out. */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (isPresent(value)) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter(isPresent));
  return element;
}

/**
 * Make `parent` hold `content`, touching only what differs, so that focus, scroll and selected
 * text survive. An element with an `adopt(fresh)` method updates itself.
 */
export function patch(parent, ...content) {
  patchChildren(parent, h("div", {}, content));
}

function patchChildren(parent, model) {
  const wanted = [...model.childNodes];
  const unused = Map.groupBy(parent.childNodes, identity);
  const kept = wanted.map((fresh) => unused.get(identity(fresh))?.shift());
  // These go first, so that nothing which stays has to move: a moved element loses the focus.
  for (const old of [...unused.values()].flat()) old.remove();
  wanted.forEach((fresh, index) => {
    const node = kept[index] ?? fresh;
    if (node !== fresh) patchNode(node, fresh);
    const occupant = parent.childNodes[index] ?? null;
    if (node !== occupant) parent.insertBefore(node, occupant);
  });
}

function patchNode(old, fresh) {
  if (old instanceof Text) return patchText(old, fresh.data);
  if (old.adopt) return old.adopt(fresh);
  const before = defaultOf(old);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  patchChildren(old, fresh);
  // What the reader has typed stays, until the page itself asks for another value.
  if (defaultOf(old) !== before) old.value = defaultOf(old);
}

function patchText(node, text) {
  if (!text.startsWith(node.data)) node.data = text;
  else if (text !== node.data) node.appendData(text.slice(node.length));
}

function defaultOf(control) {
  if (control instanceof HTMLSelectElement) return control.querySelector("[selected]")?.value ?? "";
  return control instanceof HTMLInputElement ? control.defaultValue : null;
}

function identity(node) {
  return `${node.nodeName} ${node.dataset?.key ?? ""}`;
}

function isPresent(value) {
  return value !== null && value !== undefined && value !== false;
}
