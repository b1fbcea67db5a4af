import { PAGE_SIZE } from "../components/paginated-list.js";

const COLOURS = ["#ffb020", "#22c8e6", "#ff5fa2", "#7ed957", "#a58bff", "#ff7a45", "#4f9dff", "#e8e04a"];

/** The state and the requests of one search: its query, the user's selection and feedback. No DOM access. */
export class SearchState {
  /** The response of `POST /query`. Without a query image, it has only a session. */
  query = null;
  /** The region number of each selected concept, or undefined if the query image does not contain it. */
  selected = new Map();
  excluded = new Set();
  /** Whether a result is relevant, by image id. */
  relevanceLabels = new Map();
  /** While false, the server selects the concepts. */
  #hasUserSelection = false;
  #colours = new Map();
  #unsentLabels = new Map();

  /** `queryForm` is the form of `POST /query`, or null for a search by text alone. `options` is shared. */
  constructor(api, queryForm, options) {
    Object.assign(this, { api, queryForm, options });
  }

  async createQuery() {
    const { text, phrases } = this.options;
    this.query = this.queryForm
      ? await this.api.postForm("/query", this.queryForm)
      : {
          candidates: [],
          suggestions: [],
          ...(await this.api.postForm("/search", { text, phrases, limit: 1 })),
        };
    this.relevanceLabels.clear();
    for (const { concept } of this.query.candidates) this.getColour(concept);
  }

  /** Colours are assigned in order of first use. */
  getColour(concept) {
    if (!this.#colours.has(concept)) this.#colours.set(concept, COLOURS[this.#colours.size % COLOURS.length]);
    return this.#colours.get(concept);
  }

  getCandidates(concept) {
    return this.query.candidates.filter((candidate) => candidate.concept === concept);
  }

  /**
   * Returns the canonical form of `name`, such as "couch" for "sofa", because the server rejects a
   * repeated concept. An unknown `name` is returned unchanged, and the next search reports it.
   */
  async resolveConcept(name) {
    const page = await this.api.postForm("/search", { concepts: name, limit: 1 }).catch(() => null);
    return page?.concepts[0] ?? name;
  }

  selectConcept(concept, region = this.getCandidates(concept)[0]?.region) {
    this.#recordSelectionChange();
    this.excluded.delete(concept);
    this.selected.set(concept, region);
  }

  /** If another region of `concept` is selected, `region` replaces it. */
  toggleSelected(concept, region = this.selected.get(concept)) {
    const isSelected = this.selected.has(concept) && this.selected.get(concept) === region;
    if (!isSelected) return this.selectConcept(concept, region);
    this.#recordSelectionChange();
    this.selected.delete(concept);
  }

  toggleExcluded(concept) {
    this.#recordSelectionChange();
    this.selected.delete(concept);
    if (!this.excluded.delete(concept)) this.excluded.add(concept);
  }

  /** Replaces the selection with the concepts that the server used for `page`. */
  syncConcepts(page) {
    const getRegion = (name) =>
      this.#hasUserSelection ? this.selected.get(name) : this.getCandidates(name)[0]?.region;
    this.selected = new Map(page.concepts.map((name) => [name, getRegion(name)]));
  }

  setRelevance(imageId, isRelevant) {
    this.relevanceLabels.set(imageId, isRelevant);
    this.#unsentLabels.set(imageId, isRelevant);
  }

  clearFeedback() {
    this.relevanceLabels.clear();
    this.#unsentLabels.clear();
  }

  /** "regions" falls back to "whole" when the user deselects every concept. */
  get method() {
    if (!this.queryForm) return "regions";
    const isSelectionEmpty = this.#hasUserSelection && !this.selected.size;
    return this.options.method === "regions" && isSelectionEmpty ? "whole" : this.options.method;
  }

  /** True if the search uses confirm and feedback, and false if it uses `POST /search`. */
  get usesSession() {
    return this.method === "regions";
  }

  /** Whether the results are sorted by their number of missing concepts, and only then by score. */
  get isTiered() {
    return this.#hasUserSelection && this.selected.size > 0;
  }

  get confirmBody() {
    const selected = this.#hasUserSelection ? this.selected : new Map();
    const { text, phrases, strict, filter } = this.options;
    const regions = [...selected.values()].filter((region) => region !== undefined);
    return {
      text,
      phrases,
      concepts: [...selected.keys()],
      regions,
      exclude: [...this.excluded],
      filter,
      strict,
      limit: PAGE_SIZE,
    };
  }

  get searchForm() {
    const [{ file, image_id }, { regions, filter, ...fields }] = [this.queryForm ?? {}, this.confirmBody];
    return { file, image_id, method: this.method, ...fields, filter: filter && JSON.stringify(filter) };
  }

  async fetchPage(cursor) {
    if (!this.usesSession) return this.api.postForm("/search", { ...this.searchForm, cursor });
    const body = { ...this.confirmBody, cursor };
    try {
      return await (this.#unsentLabels.size ? this.#sendFeedback() : this.#postToSession("confirm", body));
    } catch (error) {
      if (error.code !== "not_found") throw error;
      await this.createQuery(); // The session has expired.
      this.#unsentLabels.clear();
      return this.#postToSession("confirm", body);
    }
  }

  async #sendFeedback() {
    const labels = [...this.#unsentLabels];
    const listIds = (isRelevant) => labels.filter(([, label]) => label === isRelevant).map(([id]) => id);
    const page = await this.#postToSession("feedback", {
      relevant: listIds(true),
      irrelevant: listIds(false),
    });
    for (const [id] of labels) this.#unsentLabels.delete(id);
    return page;
  }

  #postToSession(action, body) {
    return this.api.postJson(`/query/${this.query.session_id}/${action}`, body);
  }

  #recordSelectionChange() {
    this.#hasUserSelection = true;
    this.clearFeedback();
  }
}
