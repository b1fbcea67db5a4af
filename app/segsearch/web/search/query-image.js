// The query image, with the mask of each candidate region drawn over it.

import { BoxTool } from "../components/box-tool.js";
import { formatPercent, h, setChildren, setStyle } from "../components/dom.js";

/** The longer side of an overlay's canvas, in pixels. */
const OVERLAY_SIZE = 560;
/** Opacity inside a region, from 0 to 255. */
const FILL_ALPHA = 56;
/** The outline extends this many pixels to each side of a region's edge. */
const OUTLINE_RADIUS = 2;

/** Handles pointer input only. `ConceptChips` provides the same actions for the keyboard. */
export class QueryImage {
  #image = h("img", { alt: "The photo to search by", draggable: "false" });
  #overlayContainer = h("div", { class: "overlays", "aria-hidden": true });
  #frame = h("div", { class: "frame" }, this.#image, this.#overlayContainer);
  #overlays = [];
  #search;
  #imageSource;
  element = h("div", { class: "image-viewer" }, this.#frame);

  constructor({ onRegion, onPoint, onBox }) {
    this.boxTool = new BoxTool(this.#frame, {
      onBox,
      onPoint: (point) => {
        const candidate = this.#findCandidate(point);
        return candidate ? onRegion(candidate) : onPoint(point);
      },
    });
    this.#frame.addEventListener("pointermove", (event) =>
      this.highlightRegion(this.#findCandidate(this.boxTool.getPoint(event))),
    );
    this.#frame.addEventListener("pointerleave", () => this.highlightRegion());
  }

  /** Displays `thumbnailUrl` if it is given, or else `imageSource.file`. */
  async loadImage(api, imageSource, thumbnailUrl) {
    this.#imageSource = imageSource;
    this.#image.hidden = true;
    if (await this.#displayUrl(thumbnailUrl ?? URL.createObjectURL(imageSource.file))) return;
    // The server converts formats that browsers cannot decode, such as HEIC. The query reports any error.
    const jpeg = imageSource.file && (await api.postForm("/preview", imageSource).catch(() => null));
    if (jpeg && this.#imageSource === imageSource) await this.#displayUrl(URL.createObjectURL(jpeg));
  }

  /** Returns false if `url` cannot be decoded and no later call has replaced it. */
  async #displayUrl(url) {
    URL.revokeObjectURL(this.#image.src);
    this.#image.src = url;
    const isHandled = await this.#image.decode().then(
      () => true,
      () => this.#image.src !== url,
    );
    if (isHandled && this.#image.naturalWidth) {
      this.#image.hidden = false;
      setStyle(this.#frame, { "--aspect-ratio": this.#image.naturalWidth / this.#image.naturalHeight });
    }
    return isHandled;
  }

  clearRegions({ isLoading }) {
    this.#search = null;
    this.#overlays = [];
    setChildren(this.#overlayContainer);
    this.#frame.classList.toggle("loading", isLoading);
  }

  async drawRegions(search) {
    this.#search = search;
    const { query } = search;
    const overlays = await Promise.all(
      query.candidates.map((candidate) =>
        createOverlay(candidate, search.getColour(candidate.concept), query),
      ),
    );
    if (this.#search !== search) return;
    this.#overlays = overlays;
    this.#frame.classList.remove("loading");
    setStyle(this.#frame, { "--aspect-ratio": query.width / query.height });
    setChildren(
      this.#overlayContainer,
      overlays.map(({ canvas }) => canvas),
      overlays.map(({ label }) => label),
    );
    this.renderSelection();
  }

  renderSelection() {
    this.#toggleClass("selected", ({ concept, region }) => this.#search.selected.get(concept) === region);
    this.#toggleClass("excluded", ({ concept }) => this.#search.excluded.has(concept));
  }

  highlightRegion(candidate) {
    this.#toggleClass("highlighted", ({ region }) => region === candidate?.region);
  }

  #toggleClass(className, predicate) {
    for (const { candidate, canvas, label } of this.#overlays) {
      for (const element of [canvas, label]) element.classList.toggle(className, predicate(candidate));
    }
  }

  /** Returns the smallest candidate that contains `point`. */
  #findCandidate(point) {
    const overlays = this.#overlays.filter((overlay) => overlay.containsPoint(point));
    return overlays.map(({ candidate }) => candidate).sort((a, b) => a.area - b.area)[0];
  }
}

/** Upscales the mask of `candidate` to a smooth, outlined shape on a canvas that covers the image. */
async function createOverlay(candidate, colour, imageSize) {
  const mask = h("img", { src: candidate.mask });
  await mask.decode();
  const scale = OVERLAY_SIZE / Math.max(imageSize.width, imageSize.height);
  const [width, height] = [imageSize.width, imageSize.height].map((side) => Math.ceil(side * scale));
  const canvas = h("canvas", { class: "region", width, height });
  const context = canvas.getContext("2d", { willReadFrequently: true });

  // Blurring at twice the mask's size rounds its corners.
  const blurred = h("canvas", { width: 2 * mask.width, height: 2 * mask.height });
  const blurredContext = Object.assign(blurred.getContext("2d"), { filter: "blur(1px)" });
  blurredContext.drawImage(mask, 0, 0, blurred.width, blurred.height);
  context.drawImage(blurred, 0, 0, width, height);
  const pixels = context.getImageData(0, 0, width, height);
  const alpha = new Uint8Array(width * height);
  for (let n = 0; n < alpha.length; n++) alpha[n] = pixels.data[4 * n + 3];
  drawOutline(alpha, width, pixels.data);
  context.putImageData(pixels, 0, 0);
  Object.assign(context, { globalCompositeOperation: "source-in", fillStyle: colour });
  context.fillRect(0, 0, width, height);

  const [x, y] = findLabelPosition(alpha, width);
  const [left, top] = [x / width, y / height].map((fraction) =>
    formatPercent(Math.min(0.88, Math.max(0.1, fraction))),
  );
  const label = h(
    "span",
    { class: "region-label", style: { left, top, "--colour": colour } },
    candidate.concept,
  );
  const containsPoint = ([x, y]) =>
    alpha[Math.round(y * (height - 1)) * width + Math.round(x * (width - 1))] > 127;
  return { candidate, canvas, label, containsPoint };
}

/** Sets the opacity of each pixel in `rgba` from its distance to the 50% contour of `alpha`. */
function drawOutline(alpha, width, rgba) {
  for (let n = 0; n < alpha.length; n++) {
    let outlineOpacity = 0;
    if (alpha[n] % 255 && n > width && n < alpha.length - width) {
      const [dx, dy] = [alpha[n + 1] - alpha[n - 1], alpha[n + width] - alpha[n - width]];
      outlineOpacity = OUTLINE_RADIUS - (2 * Math.abs(alpha[n] - 127.5)) / Math.sqrt(dx * dx + dy * dy);
    }
    rgba[4 * n + 3] = Math.max(alpha[n] > 127 ? FILL_ALPHA : 0, 255 * outlineOpacity);
  }
}

/** Returns the centre of the largest square inside the mask, in pixels. */
function findLabelPosition(alpha, width) {
  const sides = new Uint16Array(alpha.length);
  let corner = 0;
  for (let n = width + 1; n < alpha.length; n++) {
    if (alpha[n] > 127 && n % width)
      sides[n] = 1 + Math.min(sides[n - 1], sides[n - width], sides[n - width - 1]);
    if (sides[n] > sides[corner]) corner = n;
  }
  return [corner % width, corner / width].map((coordinate) => coordinate - sides[corner] / 2);
}
