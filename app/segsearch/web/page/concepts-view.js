import { createButton, createIcon, createIconButton, loadContent } from "../components/controls.js";
import { formatCount, formatPercent, h } from "../components/dom.js";
import { buildImagesHash } from "./routes.js";

/** Lists the concepts by image count. */
export class ConceptsView {
  #api;
  #conceptEditor;
  #body = h("div", { class: "stack wide" });

  constructor(api, conceptEditor) {
    this.#api = api;
    this.#conceptEditor = conceptEditor;
    const heading = h(
      "div",
      {},
      h("h1", {}, "Concepts"),
      h(
        "p",
        { class: "muted" },
        "The classes that can be detected. Teach your own from a few example boxes.",
      ),
    );
    const teachButton = createButton([createIcon("plus"), "Teach a concept"], () => this.#teachConcept(), {
      class: "button primary",
    });
    this.element = h(
      "div",
      { class: "view" },
      h("div", { class: "view-header" }, heading, teachButton),
      this.#body,
    );
  }

  render() {
    loadContent(this.#body, () => this.#renderSections());
  }

  async #renderSections() {
    const items = (await this.#api.getJson("/concepts")).items.sort((a, b) => b.images - a.images);
    const renderTiles = (sectionItems) =>
      h(
        "ul",
        { class: "tiles" },
        sectionItems.map((item) => this.#renderTile(item, items[0].images)),
      );
    const renderNames = (sectionItems) =>
      h("p", { class: "muted" }, sectionItems.map(({ concept }) => concept).join(", "));
    const renderSection = (title, predicate, renderItems) =>
      items.some(predicate) &&
      h("section", { class: "stack" }, h("h2", {}, title), renderItems(items.filter(predicate)));
    return [
      renderSection("Taught", (item) => item.taught, renderTiles),
      renderSection("In this collection", (item) => !item.taught && item.images, renderTiles),
      renderSection("Not detected in any photo", (item) => !item.taught && !item.images, renderNames),
    ];
  }

  #renderTile({ concept, images, taught }, maxImageCount) {
    return h(
      "li",
      { class: "tile", style: { "--fraction": formatPercent(images / (maxImageCount || 1)) } },
      h(
        "a",
        { href: buildImagesHash([concept]) },
        h("strong", {}, concept),
        " ",
        h("span", { class: "muted" }, formatCount(images, "photo")),
      ),
      taught && [
        createIconButton("plus", `Add examples of ${concept}`, () => this.#teachConcept(concept)),
        createIconButton("trash", `Delete ${concept}`, () => this.#deleteConcept(concept)),
      ],
    );
  }

  #teachConcept(concept) {
    location.hash = concept ? buildImagesHash([concept]) : "#/photos";
    this.#conceptEditor.open(concept);
  }

  #deleteConcept(concept) {
    if (!confirm(`Delete the concept ${concept}? No photo is deleted.`)) return;
    loadContent(this.#body, () => this.#api.deleteConcept(concept).then(() => this.#renderSections()));
  }
}
