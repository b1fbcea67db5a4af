// <segsearch-box>: an embeddable search panel. docs/web.md lists its attributes and events.

import { ApiClient } from "./components/api-client.js";
import { h } from "./components/dom.js";
import { SearchPanel } from "./search/panel.js";

class SegsearchBox extends HTMLElement {
  static observedAttributes = ["url", "key", "collection", "filter", "text-search"];
  #panel = null;

  constructor() {
    super();
    this.attachShadow({ mode: "open" });
    this.addEventListener("paste", (event) => this.search(event.clipboardData.files[0]));
  }

  connectedCallback() {
    if (!this.#panel) this.#createPanel();
  }

  attributeChangedCallback(name) {
    if (name === "filter") this.#applyFilter();
    else if (this.#panel) this.#createPanel();
  }

  /** Searches with a File or Blob as the query image. */
  search(file) {
    this.#panel.searchByFile(file);
  }

  #createPanel() {
    const [url, key, collection] = ["url", "key", "collection"].map((name) => this.getAttribute(name));
    this.#panel = new SearchPanel(new ApiClient({ url, key, collection }), {
      getTitle: (result) => this.#getMetadataValue(result, "title-field"),
      onPage: (page, isFirstPage) => this.#emitEvent("segsearch-results", { ...page, first: isFirstPage }),
      onOpen: (result) => this.#openResult(result),
    });
    this.#panel.textForm.hidden = !this.hasAttribute("text-search");
    this.#applyFilter();
    const stylesheet = h("link", { rel: "stylesheet", href: new URL("styles/box.css", import.meta.url) });
    stylesheet.addEventListener("load", () => (this.#panel.element.hidden = false));
    this.#panel.element.hidden = true;
    this.shadowRoot.replaceChildren(stylesheet, this.#panel.element);
  }

  #applyFilter() {
    this.#panel?.setOptions({ filter: JSON.parse(this.getAttribute("filter") || "null") });
  }

  #openResult(result) {
    if (!this.#emitEvent("segsearch-select", result)) return;
    const link = this.#getMetadataValue(result, "link-field");
    const url = link && URL.canParse(link, document.baseURI) && new URL(link, document.baseURI);
    // Metadata is untrusted, and a `javascript:` URL would execute code.
    if (url && ["http:", "https:"].includes(url.protocol)) location.assign(url);
    else this.#panel.searchByStoredImage(result);
  }

  /** Returns the value of the metadata field that the attribute `attributeName` names. */
  #getMetadataValue({ metadata }, attributeName) {
    return metadata[this.getAttribute(attributeName)]?.toString();
  }

  /** Returns false if a listener called `preventDefault()`. */
  #emitEvent(type, detail) {
    return this.dispatchEvent(new CustomEvent(type, { detail, bubbles: true, cancelable: true }));
  }
}

customElements.define("segsearch-box", SegsearchBox);
