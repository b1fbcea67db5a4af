// Entry point of the page: creates the views and dialogs, and renders the view of the current route.

import { ApiClient } from "../components/api-client.js";
import { createErrorAlert, createNotice } from "../components/controls.js";
import { setChildren } from "../components/dom.js";
import { ApiKeyDialog } from "./api-key-dialog.js";
import { ConceptEditor } from "./concept-editor.js";
import { ConceptsView } from "./concepts-view.js";
import { ImageDialog } from "./image-dialog.js";
import { ImagesView } from "./images-view.js";
import { parseRoute } from "./routes.js";
import { SearchView } from "./search-view.js";
import { TreeView } from "./tree-view.js";

const main = document.querySelector("main");
const api = new ApiClient({});
const apiKeyDialog = new ApiKeyDialog(api, openCollection);
const conceptEditor = new ConceptEditor(api, renderRoute);
const imageDialog = new ImageDialog(api, {
  conceptEditor,
  onSearch: searchByStoredImage,
  onDelete: () => views[parseRoute().view].reload(),
});
const callbacks = { onOpen: (image) => imageDialog.open(image), onSearch: searchByStoredImage };
const views = {
  search: new SearchView(api, {
    ...callbacks,
    hasTextEncoder: () => collection.model?.startsWith("siglip2-"),
  }),
  photos: new ImagesView(api, callbacks),
  concepts: new ConceptsView(api, conceptEditor),
  tree: new TreeView(api),
};
/** The selected item of `GET /collections`, or null until it is loaded. */
let collection = null;

async function openCollection() {
  collection = null;
  views.search.panel.close();
  conceptEditor.close();
  try {
    collection = (await apiKeyDialog.loadCollections()) ?? {};
  } catch (error) {
    const message =
      error.code === "unauthorized"
        ? createNotice("An API key is required", "Enter one with the Key button.")
        : createErrorAlert(error, openCollection);
    return setChildren(main, message);
  }
  renderRoute();
}

function renderRoute() {
  if (!collection) return;
  const { view, concepts } = parseRoute();
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#/${view}` ? "page" : null;
    if (link.ariaCurrent) document.title = `${link.textContent} · segsearch`;
  }
  if (!main.contains(views[view].element)) setChildren(main, views[view].element);
  views[view].render(concepts);
}

function openSearchPanel() {
  if (parseRoute().view !== "search") history.pushState(null, "", "#/search");
  renderRoute();
  return views.search.panel;
}

function searchByStoredImage(image) {
  openSearchPanel().searchByStoredImage(image);
}

document.querySelector("#header-controls").append(...apiKeyDialog.headerControls);
document.body.append(conceptEditor.element, imageDialog.element, apiKeyDialog.element);
document.querySelector("#home").addEventListener("click", () => views.search.panel.close());
addEventListener("hashchange", renderRoute);
addEventListener(
  "paste",
  ({ clipboardData: { files } }) => files.length && openSearchPanel().searchByFile(files[0]),
);
// By default, the browser navigates to a file that is dropped outside a drop target.
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  const [file] = event.dataTransfer.files;
  if (!file || event.defaultPrevented) return;
  event.preventDefault();
  openSearchPanel().searchByFile(file);
});
openCollection();
