import { BoxTool, convertToPixels } from "../components/box-tool.js";
import { createButton, createErrorAlert, createIcon, createIconButton } from "../components/controls.js";
import { formatPercent, h, setChildren } from "../components/dom.js";

/** Shows a stored image and its metadata, with search, teach and delete actions. */
export class ImageDialog {
  #api;
  #callbacks;
  element = h("dialog", { class: "image-dialog", "aria-labelledby": "image-title", closedby: "any" });

  constructor(api, callbacks) {
    this.#api = api;
    this.#callbacks = callbacks;
  }

  open(image) {
    const { conceptEditor, onSearch } = this.#callbacks;
    const imageUrl = this.#api.buildUrl(image.thumbnail_url, { large: true });
    const img = h("img", { src: imageUrl, alt: image.image_id, draggable: "false" });
    const frame = h(
      "div",
      { class: "frame draw-only", style: { "--aspect-ratio": image.width / image.height } },
      img,
    );
    const createCloseHandler = (action) => () => {
      this.element.close();
      action?.();
    };
    const createExampleHandler = (isPositive) =>
      createCloseHandler(() =>
        conceptEditor.addExample({
          image,
          imageUrl,
          isPositive,
          box: boxTool.box && convertToPixels(boxTool.box, image),
        }),
      );
    const exampleButton = createButton("Example", createExampleHandler(true));
    const boxTool = new BoxTool(frame, {
      onBox: (box) => {
        boxTool.setBox(box);
        exampleButton.focus();
      },
    });
    const errorContainer = h("div");

    const details = h(
      "div",
      { class: "stack" },
      h(
        "div",
        { class: "row title-row" },
        h("h2", { id: "image-title", dir: "auto" }, image.image_id),
        createIconButton("close", "Close", createCloseHandler()),
      ),
      renderProperties(image),
      createButton(
        [createIcon("search"), "Search by this photo"],
        createCloseHandler(() => onSearch(image)),
        { class: "button primary" },
      ),
      h(
        "div",
        { class: "row teach-row" },
        h("h3", {}, "Teach a concept"),
        createButton([createIcon("box"), "Draw a box"], () => boxTool.startDrawing()),
      ),
      h("p", { class: "muted" }, "Draw a box around the object, then add it as one of these."),
      h("div", { class: "row" }, exampleButton, createButton("Counter-example", createExampleHandler(false))),
      createButton([createIcon("trash"), "Delete photo"], () => this.#deleteImage(image, errorContainer), {
        class: "button danger",
      }),
      errorContainer,
    );
    setChildren(this.element, h("div", { class: "image-viewer" }, frame), details).showModal();
  }

  async #deleteImage({ image_id }, errorContainer) {
    if (!confirm(`Delete ${image_id} from the collection?`)) return;
    try {
      await this.#api.deleteImage(image_id);
    } catch (error) {
      return setChildren(errorContainer, createErrorAlert(error));
    }
    this.element.close();
    this.#callbacks.onDelete();
  }
}

function renderProperties({ width, height, concepts, matches, metadata }) {
  const rows = [
    ["Size", `${width} × ${height}`],
    ["Concepts", concepts?.join(", ")],
    ["Matches", matches?.map(({ concept, score }) => `${concept} ${formatPercent(score)}`).join(", ")],
    ...Object.entries(metadata).map(([name, value]) => [
      name,
      typeof value === "string" ? value : JSON.stringify(value),
    ]),
  ];
  return h(
    "dl",
    {},
    rows.map(([name, value]) => value && [h("dt", {}, name), h("dd", { dir: "auto" }, value)]),
  );
}
