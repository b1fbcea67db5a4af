import { createButton, createForm, createIcon, createIconButton } from "../components/controls.js";
import { formatPercent, h, preserveFocus, setChildren } from "../components/dom.js";

const MAX_SUGGESTIONS = 5;

/** Controls that select, exclude and add the concepts of a search. */
export class ConceptChips {
  #conceptList = h("ul", { class: "chips", "aria-label": "Concepts" });
  #suggestionList = h("ul", { class: "chips", "aria-label": "Suggestions" });
  #vocabulary = h("datalist", { id: "segsearch-vocabulary" });
  #input = h("input", {
    list: this.#vocabulary.id,
    placeholder: "Add a concept…",
    "aria-label": "Add a concept",
    autocapitalize: "off",
    required: true,
  });
  #search;

  constructor({ onChange, onHighlight }) {
    Object.assign(this, { onChange, onHighlight });
    const addButton = createIconButton("plus", "Add", null, { type: "submit" });
    const addForm = createForm(
      { class: "add-concept" },
      () => this.#addTypedConcept(),
      this.#input,
      this.#vocabulary,
      addButton,
    );
    this.element = h(
      "div",
      { class: "concept-controls", tabindex: -1 },
      this.#conceptList,
      this.#suggestionList,
      addForm,
    );
    this.#input.addEventListener("focus", () => this.#loadVocabulary());
  }

  render(search) {
    this.#search = search;
    this.element.hidden = !search;
    if (!search) return;
    const { candidates, suggestions } = search.query;
    const names = new Set([
      ...candidates.map((candidate) => candidate.concept),
      ...search.selected.keys(),
      ...search.excluded,
    ]);
    const newSuggestions = suggestions.filter(({ concept }) => !names.has(concept)).slice(0, MAX_SUGGESTIONS);
    preserveFocus(this.element, () => {
      setChildren(
        this.#conceptList,
        [...names].map((concept) => this.#renderChip(concept)),
      );
      setChildren(
        this.#suggestionList,
        newSuggestions.map(({ concept }) => this.#renderSuggestion(concept)),
      );
    });
  }

  #renderChip(concept) {
    const search = this.#search;
    const regions = search.getCandidates(concept);
    const [isSelected, isExcluded] = [search.selected.has(concept), search.excluded.has(concept)];
    const activeCandidate =
      regions.find(({ region }) => region === search.selected.get(concept)) ?? regions[0];
    const createHighlightHandlers = (candidate) => ({
      onpointerenter: () => this.onHighlight(candidate),
      onfocus: () => this.onHighlight(candidate),
      onpointerleave: () => this.onHighlight(),
      onblur: () => this.onHighlight(),
    });
    const renderInstance = (candidate, index) =>
      createButton(
        `${index + 1}`,
        () => this.#updateSearch(() => search.toggleSelected(concept, candidate.region)),
        {
          class: "instance",
          "aria-label": `${concept} ${index + 1}`,
          "aria-pressed": isSelected && candidate === activeCandidate,
          "data-key": `region ${candidate.region}`,
          ...createHighlightHandlers(candidate),
        },
      );
    return h(
      "li",
      {
        class: `chip ${isSelected ? "selected" : isExcluded ? "excluded" : ""}`,
        style: { "--colour": search.getColour(concept) },
      },
      createButton(h("span", {}, concept), () => this.#updateSearch(() => search.toggleSelected(concept)), {
        class: "concept",
        title: activeCandidate
          ? `${formatPercent(activeCandidate.confidence)} confidence`
          : "Not in this photo",
        "aria-pressed": isSelected,
        "data-key": `select ${concept}`,
        ...createHighlightHandlers(activeCandidate),
      }),
      regions.length > 1 && regions.map(renderInstance),
      concept !== "object" &&
        createIconButton(
          "ban",
          `Exclude ${concept}`,
          () => this.#updateSearch(() => search.toggleExcluded(concept)),
          {
            "aria-pressed": isExcluded,
            "data-key": `exclude ${concept}`,
          },
        ),
    );
  }

  #renderSuggestion(concept) {
    const attributes = {
      class: "suggestion",
      "aria-label": `Add ${concept}`,
      "data-key": `select ${concept}`,
    };
    return h(
      "li",
      {},
      createButton([createIcon("plus"), concept], () => this.#addConcept(concept), attributes),
    );
  }

  #addConcept(concept) {
    this.#updateSearch(() => this.#search.selectConcept(concept));
  }

  #updateSearch(applyChange) {
    applyChange();
    this.onChange();
  }

  async #addTypedConcept() {
    const [search, name] = [this.#search, this.#input.value.trim().toLowerCase()];
    this.#input.value = "";
    if (!name) return;
    const concept = await search.resolveConcept(name);
    if (search === this.#search) this.#addConcept(concept);
  }

  async #loadVocabulary() {
    // Errors are ignored, because names can be typed without autocompletion.
    const { items } = await this.#search.api.getJson("/concepts").catch(() => ({ items: [] }));
    setChildren(
      this.#vocabulary,
      items.filter((item) => item.images).map(({ concept }) => h("option", { value: concept })),
    );
  }
}
