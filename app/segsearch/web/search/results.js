import { createIconButton, createNotice } from "../components/controls.js";
import { formatList, formatPercent, h } from "../components/dom.js";
import { PaginatedList, createImageCard } from "../components/paginated-list.js";

/** The results of a search, each with the boxes of its matches and its missing concepts. */
export class ResultList {
  #heading = h("h2", { "aria-live": "polite" });
  #callbacks;
  list = new PaginatedList();
  element = h("div", { class: "results" }, this.#heading, this.list.element);

  /** `callbacks` has `onPage`, `onOpen`, `onSearch` and, optionally, `getTitle`. */
  constructor(callbacks) {
    this.#callbacks = callbacks;
  }

  setHeading(text) {
    this.#heading.textContent = text;
  }

  loadResults(search) {
    let previousMissingCount = 0;
    const renderPage = (page, isFirstPage) => {
      if (isFirstPage) this.setHeading(formatHeading(search, page));
      this.#callbacks.onPage(page, isFirstPage);
      return page.results.flatMap((result) => {
        const divider =
          search.isTiered && result.missing.length > previousMissingCount && renderDivider(result, page);
        previousMissingCount = result.missing.length;
        return [divider, this.#renderCard(search, result)].filter(Boolean);
      });
    };
    this.list.setSource({
      fetchPage: (cursor) => search.fetchPage(cursor),
      renderPage,
      renderEmpty: () =>
        createNotice("No photo matches", "Deselect a concept, change the options, or try another photo."),
      onError: () => this.setHeading("The search failed"),
    });
  }

  #renderCard(search, result) {
    const { onOpen, onSearch, getTitle } = this.#callbacks;
    const createFeedbackButton = (iconName, label, isRelevant) => {
      const sendFeedback = () => {
        search.setRelevance(result.image_id, isRelevant);
        this.loadResults(search);
      };
      return createIconButton(iconName, label, sendFeedback, {
        "aria-pressed": search.relevanceLabels.get(result.image_id) === isRelevant,
        "data-key": `${iconName} ${result.image_id}`,
      });
    };
    return createImageCard(search.api, result, {
      title: getTitle?.(result),
      onOpen: () => onOpen(result),
      boxes: result.matches.map(({ box, concept }) => ({ box, colour: search.getColour(concept) })),
      badge: h("span", { class: "score", title: "Similarity" }, formatPercent(result.score)),
      labels: result.missing.map((concept) => h("span", { class: "missing" }, `no ${concept}`)),
      actions: [
        search.usesSession && [
          createFeedbackButton("thumbUp", "Good match", true),
          createFeedbackButton("thumbDown", "Bad match", false),
        ],
        createIconButton("search", "Search by this photo", () => onSearch(result)),
      ],
    });
  }
}

function renderDivider({ missing }, { concepts }) {
  const matchCount = concepts.length - missing.length;
  const text = matchCount
    ? `With ${matchCount} of the ${concepts.length} concepts`
    : "Similar only as a whole";
  return h("li", { class: "divider" }, text);
}

function formatHeading(search, { concepts }) {
  const names = concepts.map((concept) => (concept === "object" ? "this object" : concept));
  const exclusions = search.excluded.size ? `, without ${formatList(search.excluded)}` : "";
  const { text, phrases } = search.options;
  names.push(...phrases.map((phrase) => `“${phrase}”`));
  const subject = names.length ? ` with ${formatList(names)}` : search.queryForm ? " like this one" : "";
  return `Photos${subject}${text ? ` matching “${text}”` : ""}${exclusions}`;
}
