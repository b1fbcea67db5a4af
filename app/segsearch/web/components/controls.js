// Buttons, forms, status messages and drop handling.

import { h, setChildren, svg } from "./dom.js";

const ICON_PATHS = {
  thumbDown:
    "M8 14V4H4v10zM8 14l3.5 7c2 0 3-1.2 2.6-3.2L13.5 15H19a1.8 1.8 0 0 0 1.7-2.2l-1.5-7A2.2 2.2 0 0 0 17 4H8",
  thumbUp:
    "M8 10v10H4V10zM8 10l3.5-7c2 0 3 1.2 2.6 3.2L13.5 9H19a1.8 1.8 0 0 1 1.7 2.2l-1.5 7A2.2 2.2 0 0 1 17 20H8",
  ban: "M12 4a8 8 0 1 0 0 16 8 8 0 0 0 0-16zM6.5 6.5l11 11",
  box: "M4 9V4h5M15 4h5v5M20 15v5h-5M9 20H4v-5",
  close: "M6 6l12 12M18 6 6 18",
  directory: "M3 19V5h6l2 3h10v11z",
  key: "M8 11a4.5 4.5 0 1 0 0 9 4.5 4.5 0 0 0 0-9zM11.2 12.3 20 3.5M16.5 7l3 3",
  image: "M3.5 5h17v14h-17zM3.5 16l5-5 4.5 4.5 2.5-2.5 5 5M16 9h.01",
  plus: "M12 5v14M5 12h14",
  search: "M10.5 4a6.5 6.5 0 1 0 0 13 6.5 6.5 0 0 0 0-13zM15.5 15.5 20 20",
  trash: "M4 7h16M9 7V4h6v3M6.5 7l1 13h9l1-13",
};

export const createIcon = (name) =>
  svg(
    "svg",
    { class: "icon", viewBox: "0 0 24 24", "aria-hidden": true },
    svg("path", { d: ICON_PATHS[name] }),
  );

export const createButton = (content, onclick, attributes) =>
  h("button", { type: "button", class: "button", onclick, ...attributes }, content);

export const createIconButton = (iconName, label, onclick, attributes) =>
  createButton(createIcon(iconName), onclick, {
    class: "icon-button",
    "aria-label": label,
    title: label,
    ...attributes,
  });

/** Returns a button that opens the file picker, and its hidden <input>. */
export function createFileButton(content, onFiles, inputAttributes, attributes) {
  const handleChange = () => {
    if (input.files.length) onFiles([...input.files]);
    input.value = "";
  };
  const input = h("input", { type: "file", hidden: true, onchange: handleChange, ...inputAttributes });
  return [createButton(content, () => input.click(), attributes), input];
}

export const IMAGE_INPUT_ATTRIBUTES = { accept: "image/*,.heic,.heif,.tif,.tiff" };

export function createForm(attributes, onSubmit, ...children) {
  const handleSubmit = (event) => {
    event.preventDefault();
    onSubmit();
  };
  return h("form", { onsubmit: handleSubmit, ...attributes }, children);
}

export const createNotice = (title, text, ...actions) =>
  h(
    "div",
    { class: "notice" },
    h("strong", {}, title),
    h("p", {}, text),
    h("div", { class: "row" }, actions),
  );

export const createErrorAlert = (error, onRetry) =>
  h(
    "div",
    { class: "error-alert", role: "alert" },
    h("span", {}, error.message),
    onRetry && createButton("Try again", onRetry),
  );

const latestRenderers = new WeakMap();

/** Shows `loadingText` in `element`, then the result or the error of `render`. The latest call wins. */
export async function loadContent(element, render, loadingText = "Loading…") {
  latestRenderers.set(element, render);
  setChildren(element, h("p", { class: "muted", role: "status" }, loadingText));
  const retryLoad = () => loadContent(element, render, loadingText);
  const content = await render().catch((error) => createErrorAlert(error, retryLoad));
  if (latestRenderers.get(element) === render) setChildren(element, content);
}

/** Calls `onDrop(dataTransfer)` when files are dropped on `element`. */
export function addDropHandler(element, onDrop) {
  const addListener = (type, isDragOver, callback) =>
    element.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      element.classList.toggle("drag-over", isDragOver);
      callback?.(event.dataTransfer);
    });
  addListener("dragover", true);
  addListener("dragleave", false);
  addListener("drop", false, onDrop);
}
