// The search view: the search panel, its options, the equivalent curl commands and sample images.

import { createNotice } from "../components/controls.js";
import { h, setChildren } from "../components/dom.js";
import { PaginatedList, createImageCard } from "../components/paginated-list.js";
import { SearchPanel } from "../search/panel.js";

const SAMPLE_IMAGE_COUNT = 18;
const METHOD_LABELS = {
  regions: "Selected regions",
  whole: "Whole photo",
  bosp: "Areas of concepts (BoSP)",
  bosl: "Keypoints by concept (BoSL)",
  bosw: "Appearance by concept (BoSW)",
};

export class SearchView {
  #api;
  #hasTextEncoder;
  #sampleList = new PaginatedList();
  #curlCommands = h("pre", { tabindex: 0, role: "region", "aria-label": "API calls" });

  constructor(api, { onOpen, hasTextEncoder }) {
    this.#hasTextEncoder = hasTextEncoder;
    this.#api = api;
    this.panel = new SearchPanel(api, {
      onOpen,
      onPage: () => setChildren(this.#curlCommands, formatCurlCommands(this.panel.search)),
      sidebarContent: h(
        "details",
        { open: matchMedia("(min-width: 800px)").matches },
        h("summary", {}, "Options"),
        createOptionControls((options) => this.panel.setOptions(options)),
        h("details", {}, h("summary", {}, "This search with curl"), this.#curlCommands),
      ),
    });
    this.element = h(
      "div",
      { class: "search-view" },
      h(
        "div",
        { class: "hero" },
        h("h1", {}, "Find photos by the ", h("mark", {}, "things"), " in them"),
        h(
          "p",
          { class: "muted" },
          "Choose a photo, select objects in it, and find the photos with similar objects.",
        ),
      ),
      this.panel.element,
      h(
        "section",
        { class: "samples" },
        h("h2", {}, "Or start from a stored photo"),
        this.#sampleList.element,
      ),
    );
  }

  render() {
    this.panel.textForm.hidden = !this.#hasTextEncoder();
    const addLink = h("a", { class: "button primary", href: "#/photos" }, "Add photos");
    this.#sampleList.setSource({
      fetchPage: async () => ({
        items: (await this.#api.getJson("/images", { limit: SAMPLE_IMAGE_COUNT })).items,
      }),
      renderPage: ({ items }) =>
        items.map((image) =>
          createImageCard(this.#api, image, { onOpen: () => this.panel.searchByStoredImage(image) }),
        ),
      renderEmpty: () => createNotice("This collection is empty", "Add photos to search them.", addLink),
    });
  }

  reload() {
    this.render();
    if (this.panel.search?.query) this.panel.refreshResults();
  }
}

/** Returns the controls for `method`, `filter` and `strict`. `onChange` receives the changed option. */
function createOptionControls(onChange) {
  const method = h(
    "select",
    { onchange: () => onChange({ method: method.value }) },
    Object.entries(METHOD_LABELS).map(([value, label]) => h("option", { value }, label)),
  );
  const strict = h("input", { type: "checkbox", onchange: () => onChange({ strict: strict.checked }) });
  const filter = h("input", { class: "code", placeholder: '{"price": {"lte": 50}}', spellcheck: "false" });
  filter.addEventListener("input", () => filter.setCustomValidity(""));
  filter.addEventListener("change", () => {
    try {
      onChange({ filter: JSON.parse(filter.value.trim() || "null") });
    } catch {
      filter.setCustomValidity('The filter must be a JSON object, such as {"shop": "north"}.');
      filter.reportValidity();
    }
  });
  return h(
    "div",
    { class: "stack options" },
    h("label", { class: "field" }, "Compare", method),
    h("label", { class: "field" }, "Metadata", filter),
    h("label", { class: "row" }, strict, "Only photos with every concept"),
  );
}

const quoteForShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const listNonEmptyEntries = (object) =>
  Object.entries(object).filter(([, value]) => value && value.length !== 0);

function formatCurlCommands(search) {
  const { api } = search;
  const formatCommand = (path, options) => {
    const url = api.buildUrl(path, { collection: api.collection !== "default" && api.collection });
    const authorisation = api.key && '-H "Authorization: Bearer $KEY"';
    return [`curl ${quoteForShell(url)}`, authorisation, ...options].filter(Boolean).join(" \\\n  ");
  };
  const formatForm = ({ file, ...fields }) => [
    file && `-F ${quoteForShell(`file=@${file.name}`)}`,
    ...listNonEmptyEntries(fields).flatMap(([name, values]) =>
      [values].flat().map((value) => `--form-string ${quoteForShell(`${name}=${value}`)}`),
    ),
  ];
  if (!search.usesSession || !search.queryForm)
    return formatCommand("/search", formatForm(search.searchForm));
  const json = JSON.stringify(Object.fromEntries(listNonEmptyEntries(search.confirmBody)));
  return [
    formatCommand("/query", formatForm(search.queryForm)),
    formatCommand(`/query/${search.query.session_id}/confirm`, [`--json ${quoteForShell(json)}`]),
  ].join("\n\n");
}
