import { h, setStyle } from "./dom.js";

/** Movement per arrow key press, as a fraction of the frame's width or height. */
const STEP = 0.025;
const MIN_DRAG_PIXELS = 8;
const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const clamp = (value, min = 0, max = 1) => Math.min(max, Math.max(min, value));

/** Converts a point or box from fractions of the image size to pixels. A box is rounded outwards. */
export const convertToPixels = (fractions, { width, height }) =>
  fractions.map((fraction, n) => (n < 2 ? Math.floor : Math.ceil)(fraction * (n % 2 ? height : width)));

/** Draws a box on `frame` with the pointer or the keyboard. Coordinates are fractions of the frame size. */
export class BoxTool {
  box = null;
  #frame;
  #onBox;
  #dragStart = null;
  #outline = h("div", {
    class: "box-outline",
    hidden: true,
    tabindex: 0,
    role: "application",
    "aria-label": "Box. Arrow keys move it, Shift and arrow keys resize it, Enter accepts it.",
    onkeydown: (event) => this.#handleKeyDown(event),
  });

  constructor(frame, { onBox, onPoint }) {
    this.#frame = frame;
    this.#onBox = onBox;
    frame.append(this.#outline);
    frame.addEventListener("pointerdown", (event) => {
      if (event.button) return;
      this.#dragStart = { event, previousBox: this.box, hasMoved: false };
      frame.setPointerCapture(event.pointerId);
    });
    frame.addEventListener("pointermove", (event) => this.#dragStart && this.#handleDrag(event));
    frame.addEventListener("pointercancel", () => {
      if (this.#dragStart) this.setBox(this.#dragStart.previousBox);
      this.#dragStart = null;
    });
    frame.addEventListener("pointerup", (event) => {
      if (this.#dragStart?.hasMoved) this.#acceptBox();
      else if (this.#dragStart) onPoint?.(this.getPoint(event));
      this.#dragStart = null;
    });
  }

  /** Focuses a box for the keyboard, and makes a touch drag draw instead of scroll. */
  startDrawing() {
    this.#frame.classList.add("drawing");
    this.setBox(this.box ?? [0.25, 0.25, 0.75, 0.75]);
    this.#outline.focus();
  }

  setBox(box) {
    this.box = box;
    this.#outline.hidden = !box;
    if (!box) return this.#frame.classList.remove("drawing");
    const [x0, y0, x1, y1] = box.map((fraction) => 100 * fraction);
    setStyle(this.#outline, { inset: `${y0}% ${100 - x1}% ${100 - y1}% ${x0}%` });
  }

  getPoint({ clientX, clientY }) {
    const { left, top, width, height } = this.#frame.getBoundingClientRect();
    return [clamp((clientX - left) / width), clamp((clientY - top) / height)];
  }

  #handleDrag(event) {
    const startEvent = this.#dragStart.event;
    const offsets = [event.clientX - startEvent.clientX, event.clientY - startEvent.clientY];
    if (offsets.some((offset) => Math.abs(offset) < MIN_DRAG_PIXELS)) return;
    this.#dragStart.hasMoved = true;
    const [[ax, ay], [bx, by]] = [this.getPoint(startEvent), this.getPoint(event)];
    this.setBox([Math.min(ax, bx), Math.min(ay, by), Math.max(ax, bx), Math.max(ay, by)]);
  }

  #handleKeyDown(event) {
    if (event.key === "Enter") this.#acceptBox();
    else if (event.key === "Escape") this.#onBox(null);
    else if (event.key in ARROW_DIRECTIONS) this.#adjustBox(ARROW_DIRECTIONS[event.key], event.shiftKey);
    else return;
    event.preventDefault();
  }

  #adjustBox([dx, dy], isResize) {
    const [x0, y0, x1, y1] = this.box;
    if (isResize) {
      this.setBox([x0, y0, clamp(x1 + dx * STEP, x0 + STEP), clamp(y1 + dy * STEP, y0 + STEP)]);
    } else {
      const [x, y] = [clamp(dx * STEP, -x0, 1 - x1), clamp(dy * STEP, -y0, 1 - y1)];
      this.setBox([x0 + x, y0 + y, x1 + x, y1 + y]);
    }
  }

  #acceptBox() {
    this.#frame.classList.remove("drawing");
    this.#onBox(this.box);
  }
}
