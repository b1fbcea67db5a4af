import {
  IMAGE_INPUT_ATTRIBUTES,
  addDropHandler,
  createFileButton,
  createIcon,
  createIconButton,
  createNotice,
} from "../components/controls.js";
import { formatCount, formatList, h, setChildren } from "../components/dom.js";
import { PAGE_SIZE, PaginatedList, createImageCard } from "../components/paginated-list.js";
import { UploadQueue, listDroppedFiles, listSelectedFiles } from "./uploads.js";

/** Lists the collection's images, or those that contain given concepts, and accepts uploads. */
export class ImagesView {
  #api;
  #callbacks;
  #concepts = [];
  #title = h("h1");
  #subtitle = h("p", { class: "muted" });
  #list = new PaginatedList();

  constructor(api, callbacks) {
    this.#api = api;
    this.#callbacks = callbacks;
    const uploads = new UploadQueue(api, () => this.reload());
    const uploadFiles = (files) => uploads.enqueueFiles(listSelectedFiles(files));
    const buttons = [
      createFileButton([createIcon("directory"), "Add a folder"], uploadFiles, { webkitdirectory: true }),
      createFileButton(
        [createIcon("plus"), "Add photos"],
        uploadFiles,
        { multiple: true, ...IMAGE_INPUT_ATTRIBUTES },
        { class: "button primary" },
      ),
    ];
    const header = h(
      "div",
      { class: "view-header" },
      h("div", {}, this.#title, this.#subtitle),
      h("div", { class: "row" }, buttons),
    );
    this.element = h("div", { class: "view" }, header, uploads.element, this.#list.element);
    addDropHandler(this.element, async (transfer) => uploads.enqueueFiles(await listDroppedFiles(transfer)));
  }

  render(concepts) {
    this.#concepts = concepts;
    const isFiltered = concepts.length > 0;
    const resetLink = h("a", { href: "#/photos" }, "Show all photos");
    setChildren(this.#title, isFiltered ? `Photos with ${formatList(concepts)}` : "Photos");
    setChildren(this.#subtitle, isFiltered && ["Sorted by confidence. ", resetLink]);
    this.#list.setSource({
      fetchPage: (cursor) =>
        isFiltered
          ? this.#api.postForm("/search", { concepts, strict: true, limit: PAGE_SIZE, cursor })
          : this.#api.getJson("/images", { limit: PAGE_SIZE, cursor }),
      renderPage: (page) => {
        if (!isFiltered)
          setChildren(this.#subtitle, `${formatCount(page.total, "photo")} in ${this.#api.collection}`);
        return (page.items ?? page.results).map((image) => this.#renderCard(image));
      },
      renderEmpty: () =>
        isFiltered
          ? createNotice("No photo matches", "No stored photo contains all of these concepts.")
          : createNotice("No photos yet", [
              "Drop photos or folders here, or run ",
              h("code", {}, "segsearch add DIRECTORY"),
              ".",
            ]),
    });
  }

  reload() {
    this.render(this.#concepts);
  }

  #renderCard(image) {
    return createImageCard(this.#api, image, {
      onOpen: () => this.#callbacks.onOpen(image),
      boxes: image.matches?.map(({ box }) => ({ box, colour: "#ffb020" })),
      actions: createIconButton("search", "Search by this photo", () => this.#callbacks.onSearch(image)),
    });
  }
}
