// DOM construction and text formatting. No string is ever parsed as markup.

/** Hyperscript element factory: `h("a", {href, onclick, style: {"--hue": 3}}, "text", node)`. */
export const h = (tag, attributes, ...children) =>
  initialiseElement(document.createElement(tag), attributes, children);

/** `h` for the SVG namespace. */
export const svg = (tag, attributes, ...children) =>
  initialiseElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function initialiseElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") setStyle(element, value);
    else if (name.startsWith("aria-") && value != null) element.setAttribute(name, value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  return setChildren(element, children);
}

export function setStyle(element, properties) {
  for (const [name, value] of Object.entries(properties)) element.style.setProperty(name, value);
}

/** Replaces the children of `element`. Arrays are flattened, and falsy values are omitted. */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

/** Calls `render`, then restores the focus to the control in `element` that has the same `data-key`. */
export function preserveFocus(element, render) {
  const { activeElement } = element.getRootNode();
  const key = element.contains(activeElement) && activeElement.dataset.key;
  render();
  if (!key) return;
  const replacement = [...element.querySelectorAll("[data-key]")].find(({ dataset }) => dataset.key === key);
  (replacement ?? element).focus({ preventScroll: true });
}

export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const formatPercent = (fraction) => `${Math.round(fraction * 100)}%`;
export const formatList = (names) => new Intl.ListFormat("en-GB").format(names);
