import { convertToPixels } from "../components/box-tool.js";
import {
  IMAGE_INPUT_ATTRIBUTES,
  addDropHandler,
  createButton,
  createErrorAlert,
  createFileButton,
  createForm,
  createIcon,
} from "../components/controls.js";
import { h } from "../components/dom.js";
import { ConceptChips } from "./concept-chips.js";
import { QueryImage } from "./query-image.js";
import { ResultList } from "./results.js";
import { SearchState } from "./search-state.js";

const QUOTED_PHRASE = /["“”„]([^"“”„]*)["“”]/g;

/** The search UI, from the drop zone to the results. Both the page and <segsearch-box> contain one. */
export class SearchPanel {
  options = { method: "regions", strict: false, filter: null, text: null, phrases: [] };
  search = null;
  #api;
  /** `{file}`, `{image_id}`, or null if there is no query image. */
  #imageSource = null;
  #imageSize = null;
  #queryImage = new QueryImage({
    onRegion: ({ concept, region }) => {
      this.search.toggleSelected(concept, region);
      this.refreshResults();
    },
    onPoint: (point) => this.#queryByPrompt("point", point),
    onBox: (box) => (box ? this.#queryByPrompt("box", box) : this.#clearPrompt()),
  });
  #chips = new ConceptChips({
    onChange: () => this.refreshResults(),
    onHighlight: (candidate) => this.#queryImage.highlightRegion(candidate),
  });
  #drawButton = createButton(
    [createIcon("box"), "Draw a box"],
    () => this.#queryImage.boxTool.startDrawing(),
    { class: "button draw-button" },
  );
  #clearPromptButton = createButton("Whole photo", () => this.#clearPrompt());
  #results;
  #textInput = h("input", {
    type: "search",
    "aria-label": "Search text",
    placeholder: 'Describe a photo, or quote its objects: "red bus" "umbrella"',
  });
  /** Hide it if the collection's model has no text encoder. */
  textForm = createForm(
    { class: "text-search", role: "search" },
    () => this.#searchByText(this.#textInput.value),
    this.#textInput,
    createButton([createIcon("search"), "Search"], null, { type: "submit" }),
  );

  /** `onOpen(result)` handles a click on a result. `onPage(page, isFirstPage)` receives each page. */
  constructor(api, { onOpen, onPage, getTitle, sidebarContent }) {
    this.#api = api;
    this.#results = new ResultList({
      onOpen,
      getTitle,
      onSearch: (image) => this.searchByStoredImage(image),
      onPage: (page, isFirstPage) => {
        this.search.syncConcepts(page);
        this.#renderSelection();
        onPage(page, isFirstPage);
      },
    });
    const createImageButton = (content, attributes) =>
      createFileButton(content, ([file]) => this.searchByFile(file), IMAGE_INPUT_ATTRIBUTES, attributes);
    const dropZone = h(
      "div",
      { class: "drop-zone" },
      createIcon("image"),
      h(
        "p",
        {},
        h("strong", {}, "Drop or paste a photo"),
        "JPEG, PNG, HEIC, WebP, AVIF or TIFF. It is not stored.",
      ),
      createImageButton("Choose a photo", { class: "button primary" }),
    );
    const newImageButton = createImageButton([createIcon("image"), "New photo"]);
    const sidebar = h(
      "div",
      { class: "sidebar" },
      this.#queryImage.element,
      h("div", { class: "row" }, newImageButton, this.#drawButton, this.#clearPromptButton),
      h("p", { class: "hint muted select-hint" }, "Select regions, or draw a box around any other object."),
      h(
        "p",
        { class: "hint muted draw-hint" },
        "Drag over the photo. Or use the arrow keys, with Shift to resize, then Enter.",
      ),
      this.#chips.element,
      sidebarContent,
    );
    const workspace = h("div", { class: "workspace" }, sidebar, this.#results.element);
    this.element = h("div", { class: "panel", tabindex: -1 }, this.textForm, dropZone, workspace);
    addDropHandler(this.element, ({ files }) => this.searchByFile(files[0]));
  }

  searchByFile(file) {
    if (file) this.#openImage({ file });
  }

  searchByStoredImage({ image_id, thumbnail_url }) {
    this.#openImage({ image_id }, this.#api.buildUrl(thumbnail_url, { large: true }));
  }

  close() {
    this.search = this.#imageSource = null;
    this.#setText("");
    this.#results.list.showMessage();
    this.element.classList.remove("open");
  }

  setOptions(options) {
    Object.assign(this.options, options);
    this.search?.clearFeedback();
    if (this.search?.query) this.refreshResults();
  }

  refreshResults() {
    this.#renderSelection();
    this.#results.loadResults(this.search);
    if (this.#results.element.getBoundingClientRect().top < 0) this.element.scrollIntoView();
  }

  /** With a query image, `input` modifies its search. */
  #searchByText(input) {
    this.#setText(input);
    if (this.#imageSource) return this.setOptions({});
    if (!this.options.text && !this.options.phrases.length) return this.close();
    this.element.classList.add("open", "text-only");
    this.#runQuery({});
  }

  /** The quoted parts of `input` become `phrases`, and the rest becomes `text`. */
  #setText(input) {
    this.#textInput.value = input;
    const normalise = (text) => text.replaceAll(/\s+/g, " ").trim();
    const phrases = [...input.matchAll(QUOTED_PHRASE)].map(([, phrase]) => normalise(phrase).toLowerCase());
    const text = normalise(input.replaceAll(QUOTED_PHRASE, " "));
    this.options.phrases = [...new Set(phrases.filter(Boolean))];
    this.options.text = /[^\s,;]/.test(text) ? text : null;
  }

  #openImage(imageSource, thumbnailUrl) {
    this.#setText("");
    this.element.classList.remove("text-only");
    this.#imageSource = imageSource;
    this.#imageSize = null;
    this.element.classList.add("open");
    this.element.focus({ preventScroll: true });
    if (this.element.getBoundingClientRect().top < 0) this.element.scrollIntoView();
    this.#queryImage.element.parentElement.scrollTop = 0;
    this.#queryImage.loadImage(this.#api, imageSource, thumbnailUrl);
    this.#queryImage.boxTool.setBox(null);
    this.#runQuery({});
  }

  /** `promptType` is "point" or "box". `fractions` are its coordinates relative to the image size. */
  #queryByPrompt(promptType, fractions) {
    if (promptType === "point" || !this.#imageSize) this.#queryImage.boxTool.setBox(null);
    if (this.#imageSize) this.#runQuery({ [promptType]: convertToPixels(fractions, this.#imageSize).join() });
  }

  #clearPrompt() {
    this.#queryImage.boxTool.setBox(null);
    this.#drawButton.focus();
    if (!this.#clearPromptButton.hidden) this.#runQuery({});
  }

  async #runQuery(prompt) {
    const search = (this.search = new SearchState(
      this.#api,
      this.#imageSource && { ...this.#imageSource, ...prompt },
      this.options,
    ));
    this.#clearPromptButton.hidden = !(prompt.box || prompt.point);
    this.#queryImage.clearRegions({ isLoading: true });
    this.#chips.render(null);
    this.#results.setHeading(this.#imageSource ? "Analysing the photo…" : "Searching…");
    this.#results.list.showLoading();

    const error = await search.createQuery().catch((error) => error);
    if (search !== this.search) return;
    if (error) {
      this.#queryImage.clearRegions({ isLoading: false });
      this.#results.setHeading("The search failed");
      const onRetry = error.isRetryable && (() => this.#runQuery(prompt));
      return this.#results.list.showMessage(createErrorAlert(error, onRetry));
    }
    if (this.#imageSource) {
      this.#imageSize = search.query;
      this.#queryImage.drawRegions(search);
    }
    this.#results.setHeading("Searching…");
    this.refreshResults();
  }

  #renderSelection() {
    this.#chips.render(this.search);
    this.#queryImage.renderSelection();
  }
}
