import { createButton, createForm, createIcon } from "../components/controls.js";
import { h, setChildren } from "../components/dom.js";

/** The API key dialog and the collection selector. The key is kept in `sessionStorage`. */
export class ApiKeyDialog {
  #api;
  #storageKey = `segsearch key for ${location.pathname}`;
  #collectionSelect = h("select", { "aria-label": "Collection", hidden: true });
  #keyInput = h("input", { type: "password", autocomplete: "off", pattern: "\\s*[!-~]*\\s*" });
  #errorAlert = h(
    "p",
    { class: "error-alert", role: "alert", hidden: true },
    "The API key is unknown or revoked.",
  );

  constructor(api, onChange) {
    this.#api = api;
    api.key = sessionStorage.getItem(this.#storageKey);
    api.addEventListener("unauthorized", () => this.#promptForKey(Boolean(api.key)));
    const submitKey = () => {
      sessionStorage.setItem(this.#storageKey, (api.key = this.#keyInput.value.trim()));
      this.element.close();
      onChange();
    };
    this.#collectionSelect.addEventListener("change", () => {
      history.replaceState(null, "", `?collection=${this.#collectionSelect.value}${location.hash}`);
      onChange();
    });
    this.headerControls = [
      this.#collectionSelect,
      createButton([createIcon("key"), "Key"], () => this.#promptForKey(false)),
    ];
    this.element = h(
      "dialog",
      { "aria-labelledby": "key-title" },
      createForm(
        { class: "stack" },
        submitKey,
        h("h2", { id: "key-title" }, "Enter an API key"),
        h(
          "p",
          { class: "muted" },
          "Create one with ",
          h("code", {}, "segsearch keys create"),
          ". It is kept until this tab closes.",
        ),
        h("label", { class: "field" }, "API key", this.#keyInput),
        this.#errorAlert,
        h(
          "div",
          { class: "row end" },
          createButton("Cancel", () => this.element.close()),
          createButton("Use key", null, { type: "submit", class: "button primary" }),
        ),
      ),
    );
  }

  /** Selects and returns the collection in the page URL if the key has access to it, or else a default. */
  async loadCollections() {
    const { items } = await this.#api.getJson("/collections");
    const names = items.map(({ name }) => name);
    const requestedName = new URLSearchParams(location.search).get("collection");
    this.#api.collection = [requestedName, "default", ...names].find((name) => names.includes(name));
    setChildren(
      this.#collectionSelect,
      names.map((name) => h("option", { selected: name === this.#api.collection }, name)),
    );
    this.#collectionSelect.hidden = false;
    return items.find(({ name }) => name === this.#api.collection);
  }

  #promptForKey(wasRejected) {
    this.#errorAlert.hidden = !wasRejected;
    if (this.element.open) return;
    this.#keyInput.value = "";
    this.element.showModal();
  }
}
