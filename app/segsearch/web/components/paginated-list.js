// A grid of image cards with infinite scrolling.

import { createButton, createErrorAlert } from "./controls.js";
import { h, preserveFocus, setChildren, svg } from "./dom.js";

export const PAGE_SIZE = 30;
const PLACEHOLDER_ASPECT_RATIOS = [1.5, 1, 1.33, 1.33, 0.75, 1.5, 1.33, 1];

export class PaginatedList {
  #grid = h("ul", { class: "grid", tabindex: -1 });
  #footer = h("div", { class: "list-footer" });
  /** Clicks "Show more" when it comes near the viewport. */
  #scrollObserver = new IntersectionObserver(
    (entries) => entries.at(-1).isIntersecting && entries.at(-1).target.click(),
    { rootMargin: "500px" },
  );
  #source;
  element = h("div", { class: "paginated-list" }, this.#grid, this.#footer);

  /**
   * Loads the first page. `source` has `fetchPage(cursor)`, `renderPage(page, isFirstPage)`, `renderEmpty()`
   * and, optionally, `onError()` for a failure of the first page.
   */
  setSource(source) {
    return this.#loadPage(source, null);
  }

  /** Dims the cards, or shows placeholders if there are none. A pending response is discarded. */
  showLoading() {
    this.#source = null;
    this.#scrollObserver.disconnect();
    this.#grid.setAttribute("aria-busy", true);
    setChildren(this.#footer);
    if (this.#grid.hasChildNodes()) return;
    const createPlaceholder = (aspectRatio) =>
      h("li", { class: "card placeholder", "aria-hidden": true, style: { "--aspect-ratio": aspectRatio } });
    setChildren(this.#grid, PLACEHOLDER_ASPECT_RATIOS.map(createPlaceholder));
  }

  /** Replaces the cards with `content`. A pending response is discarded. */
  showMessage(content) {
    this.#source = null;
    setChildren(this.#grid).removeAttribute("aria-busy");
    setChildren(this.#footer, content);
  }

  async #loadPage(source, cursor) {
    if (cursor) this.#scrollObserver.disconnect();
    else this.showLoading();
    this.#source = source;
    const page = await source.fetchPage(cursor).catch((error) => error);
    if (source !== this.#source) return;

    if (page instanceof Error) {
      if (!cursor) source.onError?.();
      const alert = createErrorAlert(page, () => this.#loadPage(source, cursor));
      return cursor ? setChildren(this.#footer, alert) : this.showMessage(alert);
    }
    const cards = source.renderPage(page, !cursor);
    if (!cursor && !cards.length && !page.next_cursor) return this.showMessage(source.renderEmpty());
    if (cursor) this.#grid.append(...cards);
    else preserveFocus(this.#grid, () => setChildren(this.#grid, cards));
    this.#grid.removeAttribute("aria-busy");
    setChildren(this.#footer, page.next_cursor && this.#createNextPageButton(source, page.next_cursor));
  }

  #createNextPageButton(source, cursor) {
    const button = createButton("Show more", () => {
      Object.assign(button, { disabled: true, textContent: "Loading…" });
      this.#loadPage(source, cursor);
    });
    this.#scrollObserver.observe(button);
    return button;
  }
}

/** `boxes` is an array of `{box, colour}`. `badge`, `actions` and `labels` are elements. */
export function createImageCard(
  api,
  image,
  { title = image.image_id, onOpen, boxes = [], badge, actions, labels },
) {
  const { width, height } = image;
  const renderBox = ({ box: [x0, y0, x1, y1], colour }) =>
    svg("rect", {
      x: x0,
      y: y0,
      width: x1 - x0,
      height: y1 - y0,
      rx: width / 80,
      style: { "--colour": colour },
    });
  return h(
    "li",
    { class: "card", style: { "--aspect-ratio": Math.min(2.2, Math.max(0.66, width / height)) } },
    h(
      "button",
      { type: "button", class: "thumbnail", onclick: onOpen, "data-key": `open ${image.image_id}` },
      h("img", { src: api.buildUrl(image.thumbnail_url), alt: title, loading: "lazy", draggable: "false" }),
      svg("svg", { viewBox: `0 0 ${width} ${height}`, "aria-hidden": true }, boxes.map(renderBox)),
    ),
    actions && h("div", { class: "actions" }, actions),
    h("div", { class: "caption" }, h("span", { class: "name", title, dir: "auto" }, title), badge),
    labels && h("div", { class: "labels" }, labels),
  );
}
