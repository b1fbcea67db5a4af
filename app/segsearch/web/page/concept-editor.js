import { createButton, createErrorAlert, createForm, createIconButton } from "../components/controls.js";
import { formatCount, h, setChildren, svg } from "../components/dom.js";
import { buildImagesHash } from "./routes.js";

/** Collects examples from any view, and submits them as a custom concept. */
export class ConceptEditor {
  #api;
  #onSubmitted;
  #examples = [];
  #nameInput = h("input", {
    required: true,
    "aria-label": "Name of the concept",
    placeholder: "Name, such as guitar",
  });
  #exampleList = h("ul", { class: "examples" });
  #hint = h("p", { class: "muted", role: "status" });
  #errorContainer = h("div");
  #submitButton = createButton("Teach", null, { type: "submit", class: "button primary" });
  element = h(
    "aside",
    { class: "concept-editor", hidden: true, "aria-label": "Teach a concept" },
    createForm(
      { class: "row" },
      () => this.#submitConcept(),
      this.#nameInput,
      this.#submitButton,
      createIconButton("close", "Discard the examples", () => this.close()),
    ),
    this.#exampleList,
    this.#hint,
    this.#errorContainer,
  );

  constructor(api, onSubmitted) {
    this.#api = api;
    this.#onSubmitted = onSubmitted;
  }

  /** If `name` is an existing custom concept, the examples are added to it. */
  open(name = "") {
    this.#nameInput.value = name;
    this.#render();
    this.#nameInput.focus();
  }

  addExample(example) {
    this.#examples.push(example);
    this.#render();
  }

  close() {
    this.#examples = [];
    this.#nameInput.value = "";
    this.element.hidden = true;
  }

  #render() {
    this.element.hidden = false;
    this.#submitButton.disabled = !this.#examples.length;
    setChildren(this.#errorContainer);
    setChildren(
      this.#exampleList,
      this.#examples.map((example) => this.#renderExample(example)),
    );
    const exampleCount = formatCount(this.#examples.filter(({ isPositive }) => isPositive).length, "example");
    setChildren(
      this.#hint,
      `${exampleCount}. Open a photo and draw a box to add one. About five are enough.`,
    );
  }

  #renderExample(example) {
    const { image, imageUrl, isPositive, box } = example;
    const [x0, y0, x1, y1] = box ?? [0, 0, image.width, image.height];
    const attributes = {
      viewBox: `${x0} ${y0} ${x1 - x0} ${y1 - y0}`,
      preserveAspectRatio: "xMidYMid slice",
      "aria-hidden": true,
    };
    const removeExample = () => {
      this.#examples.splice(this.#examples.indexOf(example), 1);
      this.open(this.#nameInput.value);
    };
    const label = `Remove ${isPositive ? "example" : "counter-example"} ${image.image_id}`;
    const crop = svg(
      "svg",
      attributes,
      svg("image", { href: imageUrl, width: image.width, height: image.height }),
    );
    return h(
      "li",
      {},
      createButton(crop, removeExample, {
        class: isPositive ? "crop" : "crop negative",
        "aria-label": label,
        title: label,
      }),
    );
  }

  async #submitConcept() {
    const listExamples = (isPositive) =>
      this.#examples
        .filter((example) => example.isPositive === isPositive)
        .map(({ image, box }) => ({ image_id: image.image_id, box }));
    this.#submitButton.disabled = true;
    setChildren(this.#hint, "Training…");
    try {
      const body = {
        name: this.#nameInput.value,
        examples: listExamples(true),
        counter_examples: listExamples(false),
      };
      const { concept } = await this.#api.postJson("/concepts", body);
      this.close();
      history.pushState(null, "", buildImagesHash([concept]));
      this.#onSubmitted();
    } catch (error) {
      this.#render();
      setChildren(this.#errorContainer, createErrorAlert(error));
    }
  }
}
