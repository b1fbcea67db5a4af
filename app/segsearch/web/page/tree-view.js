import { createButton, createNotice, loadContent } from "../components/controls.js";
import { formatCount, formatList, formatPercent, h } from "../components/dom.js";
import { buildImagesHash } from "./routes.js";

/** Shows one card for each set of concepts. A node expands to the nodes that have one more concept. */
export class TreeView {
  #api;
  #body = h("div");

  constructor(api) {
    this.#api = api;
    const description = h(
      "p",
      { class: "muted" },
      "Concepts that occur together form sets. Each node contains the photos with all of its concepts.",
    );
    const rebuildButton = createButton("Rebuild", () =>
      loadContent(this.#body, () => api.postJson("/tree/rebuild").then(renderTree), "Rebuilding…"),
    );
    const header = h(
      "div",
      { class: "view-header" },
      h("div", {}, h("h1", {}, "Tree"), description),
      rebuildButton,
    );
    this.element = h("div", { class: "view" }, header, this.#body);
  }

  render() {
    loadContent(this.#body, () => this.#api.getJson("/tree").then(renderTree));
  }
}

function renderTree({ sets, nodes }) {
  if (!nodes.length)
    return createNotice("There is no tree yet", "It is built automatically as photos are added.");
  nodes.sort((a, b) => b.images - a.images);
  const renderSet = (title, names) => {
    const setNodes = nodes.filter(({ concepts }) => concepts.every((name) => names.includes(name)));
    const roots = setNodes.filter(({ concepts }) => concepts.length === 1);
    return (
      roots.length > 0 && h("section", { class: "set" }, h("h2", {}, title), renderNodes(roots, [], setNodes))
    );
  };
  const assignedConcepts = sets.flatMap(({ concepts }) => concepts);
  const unassignedConcepts = nodes
    .flatMap(({ concepts }) => concepts)
    .filter((name) => !assignedConcepts.includes(name));
  return h(
    "div",
    { class: "sets" },
    sets.map(({ concepts }, index) => renderSet(`Set ${index + 1}`, concepts)),
    renderSet("Not in a set", unassignedConcepts),
  );
}

function renderNodes(siblings, parentConcepts, nodes) {
  const renderNode = ({ concepts, images, sub_nodes }) => {
    const name =
      (parentConcepts.length ? "+ " : "") + concepts.find((concept) => !parentConcepts.includes(concept));
    const size = formatCount(images, "photo") + (sub_nodes > 1 ? `, ${sub_nodes} sub-nodes` : "");
    const link = h(
      "a",
      { href: buildImagesHash(concepts) },
      h("strong", {}, name),
      " ",
      h("span", { class: "muted" }, size),
    );
    const children = nodes.filter(
      (node) =>
        node.concepts.length === concepts.length + 1 &&
        concepts.every((concept) => node.concepts.includes(concept)),
    );
    const toggleChildren = () => {
      const isExpanded = expander.ariaExpanded !== "true";
      expander.ariaExpanded = isExpanded;
      if (isExpanded) item.append(renderNodes(children, concepts, nodes));
      else item.lastChild.remove();
    };
    const expander = createButton("", toggleChildren, {
      class: "expander",
      "aria-label": `Nodes under ${formatList(concepts)}`,
      "aria-expanded": false,
      disabled: !children.length,
    });
    const item = h(
      "li",
      {},
      h(
        "div",
        { class: "tile", style: { "--fraction": formatPercent(images / nodes[0].images) } },
        expander,
        link,
      ),
    );
    return item;
  };
  return h("ul", { class: "tree-nodes" }, siblings.map(renderNode));
}
