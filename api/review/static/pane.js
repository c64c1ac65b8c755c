// One slice of one series on a canvas, turned as radiologists read it.

import { el, fill } from "./dom.js";
import * as format from "./format.js";
import { add, clamp, dot, length, scaled } from "./volume.js";

/** By the patient's axis that runs across the plane: its name, and the directions of right and down. */
const PLANES = [
  { name: "sagittal", right: [0, -1, 0], down: [0, 0, -1], letters: "SPIA" },
  { name: "coronal", right: [-1, 0, 0], down: [0, 0, -1], letters: "SLIR" },
  { name: "axial", right: [-1, 0, 0], down: [0, -1, 0], letters: "ALPR" },
];
export const WHOLE = [255, 180, 84];
export const PARTS = [null, [240, 110, 150], WHOLE, [96, 196, 255]]; // by label

const TOOL_COLOUR = "#c9a7ff"; // --tool in theme.css
const FIT_MARGIN = 1.12; // leaves room for the orientation letters
const LETTER_WIDTH_PX = 28;

const unit = (vector) => scaled(vector, 1 / length(vector));

export class Pane {
  canvas = el("canvas", { role: "img" });
  /** The width and height (mm) that fit the canvas at a zoom of 1. */
  field = null;
  #caption = el("p.caption");

  /**
   * `layer` is `{title, image, mask: {labels, inParts}, window}`. It is cut along `grid`, across that volume's `axis`.
   * `view` is what all panes share: the `cursor` and the `centre` in millimetres, the `zoom`, and more.
   */
  constructor(layer, grid, axis, view) {
    Object.assign(this, { layer, grid, axis, view });
    const across = grid.steps[axis].map(Math.abs);
    this.plane = PLANES[across.indexOf(Math.max(...across))];
    const lean = (other) => Math.abs(dot(unit(grid.steps[other]), this.plane.right));
    this.axes = [0, 1, 2].filter((other) => other !== axis).sort((a, b) => lean(b) - lean(a));
    this.signs = [this.plane.right, this.plane.down].map(
      (to, n) => Math.sign(dot(grid.steps[this.axes[n]], to)) || 1,
    );
    [this.right, this.down] = this.axes.map((other, n) => scaled(grid.steps[other], this.signs[n]));
    const letters = view.oriented && [...this.plane.letters].map((letter) => el("span", {}, letter));
    this.element = el("div.pane", {}, this.canvas, el("div.letters", {}, letters), this.#caption);
  }

  /** The width and height (mm) of a field about `centre` that holds the whole head. */
  measureField(centre) {
    const offsets = this.grid.getForegroundCorners().map((corner) => add(corner, centre, -1));
    return [this.right, this.down].map(
      (step) => 2 * FIT_MARGIN * Math.max(...offsets.map((offset) => Math.abs(dot(offset, unit(step))))),
    );
  }

  /** Whether `point` (mm) lies in the slice in view. */
  containsPoint(point) {
    return Math.abs(this.grid.toIndex(point)[this.axis] - this.slice) < 0.5;
  }

  get slice() {
    return clamp(
      Math.round(this.grid.toIndex(this.view.cursor)[this.axis]),
      0,
      this.grid.shape[this.axis] - 1,
    );
  }

  /** Where the cursor is if it moves to this slice. */
  onSlice(slice) {
    const steps =
      clamp(slice, 0, this.grid.shape[this.axis] - 1) - this.grid.toIndex(this.view.cursor)[this.axis];
    return add(this.view.cursor, this.grid.steps[this.axis], steps);
  }

  /** The place in the patient that a pointer is on. */
  under({ clientX, clientY }) {
    const box = this.canvas.getBoundingClientRect();
    const { x, y } = this.#toScreen()
      .inverse()
      .transformPoint({ x: clientX - box.left, y: clientY - box.top });
    return add(add(this.#cut().corner, this.right, x - 0.5), this.down, y - 0.5);
  }

  draw() {
    const { canvas, layer, view } = this;
    [canvas.width, canvas.height] = [canvas.clientWidth, canvas.clientHeight].map(
      (side) => side * devicePixelRatio,
    );
    const context = canvas.getContext("2d");
    const [cut, toScreen] = [this.#cut(), this.#toScreen()];
    const toCanvas = new DOMMatrix().scale(devicePixelRatio);
    context.setTransform(toCanvas.multiply(toScreen));
    context.imageSmoothingQuality = "high";
    context.drawImage(greys(layer.image.sample(cut), cut, layer.window), 0, 0);
    if (view.outlined && layer.mask) {
      const [labels, { inParts }] = [layer.mask.labels.sample(cut), layer.mask];
      for (const [label, { edge, inside }] of regions(labels, cut)) {
        const colour = (inParts && PARTS[label]) || WHOLE;
        context.setTransform(toCanvas.multiply(toScreen));
        Object.assign(context, { fillStyle: `rgba(${colour}, ${inParts ? 0.16 : 0.06})` }).fill(inside);
        const line = new Path2D();
        line.addPath(edge, toScreen);
        context.setTransform(toCanvas);
        Object.assign(context, { strokeStyle: `rgb(${colour})`, lineWidth: 1.5, lineCap: "square" }).stroke(
          line,
        );
      }
    }
    context.setTransform(toCanvas);
    if (view.toolLabels && !layer.isPrior) {
      const line = new Path2D();
      for (const { edge } of regions(view.toolLabels.sample(cut), cut).values()) line.addPath(edge, toScreen);
      Object.assign(context, { strokeStyle: TOOL_COLOUR, lineWidth: 2, lineCap: "square" }).stroke(line);
    }
    this.#drawMarks(context, (point) => toScreen.transformPoint(this.#toPixel(point)));
    const count = this.grid.shape[this.axis];
    canvas.ariaLabel = format.joined(layer.title, count > 1 && `slice ${this.slice + 1} of ${count}`);
    fill(
      this.#caption,
      el("b", {}, layer.title),
      layer.note && el("span", {}, layer.note),
      count > 1 &&
        el(
          "span",
          {},
          format.joined(`Slice ${this.slice + 1} of ${count}`, view.oriented && this.plane.name),
        ),
      el("span", {}, `W ${format.measure(layer.window.width)} L ${format.measure(layer.window.level)}`),
    );
  }

  /** The cursor, where panes are linked by it, and the ruler on the slice that it was drawn on. */
  #drawMarks(context, place) {
    const { cursor, ruler, diameter, linked, measured } = this.view;
    const isOtherStudysDiameter = this.layer.isPrior && ruler === diameter;
    const path = new Path2D();
    if (linked) {
      const { x, y } = place(cursor);
      path.addPath(new Path2D(`M${x - 13} ${y}h8m10 0h8M${x} ${y - 13}v8m0 10v8`));
    }
    if (!isOtherStudysDiameter && ruler?.every((end) => this.containsPoint(end))) {
      const [from, to] = ruler.map(place);
      path.addPath(new Path2D(`M${from.x} ${from.y}L${to.x} ${to.y}`));
      const text = format.measure(length(add(ruler[1], ruler[0], -1)), measured ? "mm" : "px");
      Object.assign(context, {
        fillStyle: "#fff",
        font: "600 13px system-ui",
        shadowColor: "#000",
        shadowBlur: 4,
      });
      const maxX = this.canvas.clientWidth - context.measureText(text).width - LETTER_WIDTH_PX;
      context.fillText(text, Math.min(to.x + 8, maxX), Math.max(to.y - 6, 14));
    }
    Object.assign(context, { strokeStyle: "#7fcfa5", lineWidth: 1.5 }).stroke(path);
  }

  /** The points of the slice in view. */
  #cut() {
    const index = [0, 0, 0];
    const [width, height] = this.axes.map((other) => this.grid.shape[other]);
    index[this.axis] = this.slice;
    this.axes.forEach((other, n) => (index[other] = this.signs[n] > 0 ? 0 : this.grid.shape[other] - 1));
    return { corner: this.grid.toWorld(index), right: this.right, down: this.down, width, height };
  }

  #toPixel(point) {
    const offset = add(point, this.#cut().corner, -1);
    const [x, y] = [this.right, this.down].map((step) => dot(offset, step) / dot(step, step) + 0.5);
    return { x, y };
  }

  /** From the slice's pixels to the canvas's. */
  #toScreen() {
    const { clientWidth: width, clientHeight: height } = this.canvas;
    const perMm = Math.min(width / this.field[0], height / this.field[1]) * this.view.zoom;
    const centre = this.#toPixel(this.view.centre);
    return new DOMMatrix()
      .translate(width / 2, height / 2)
      .scale(perMm * length(this.right), perMm * length(this.down))
      .translate(-centre.x, -centre.y);
  }
}

function greys(samples, { width, height }, window) {
  const pixels = new ImageData(width, height);
  const [low, gain] = [window.level - window.width / 2, 255 / window.width];
  for (let at = 0; at < samples.length; at++) {
    pixels.data[4 * at] = pixels.data[4 * at + 1] = pixels.data[4 * at + 2] = (samples[at] - low) * gain;
    pixels.data[4 * at + 3] = 255;
  }
  const canvas = new OffscreenCanvas(width, height);
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return canvas;
}

/** For each label in a slice, its area and its edge, which runs between pixels. */
function regions(labels, { width, height }) {
  const found = new Map();
  const at = (x, y) => (x >= 0 && y >= 0 && x < width && y < height && labels[y * width + x]) || 0;
  for (let y = 0; y < height; y++) {
    for (let x = 0, start = 0; x < width; x++) {
      const label = at(x, y);
      if (!label) continue;
      if (!found.has(label)) found.set(label, { edge: new Path2D(), inside: new Path2D() });
      const { edge, inside } = found.get(label);
      const side = (x1, y1, x2, y2) => (edge.moveTo(x1, y1), edge.lineTo(x2, y2));
      if (at(x - 1, y) !== label) side((start = x), y, x, y + 1);
      if (at(x, y - 1) !== label) side(x, y, x + 1, y);
      if (at(x, y + 1) !== label) side(x, y + 1, x + 1, y + 1);
      if (at(x + 1, y) === label) continue;
      side(x + 1, y, x + 1, y + 1);
      inside.rect(start, y, x + 1 - start, 1);
    }
  }
  return found;
}
