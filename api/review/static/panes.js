// A study at full resolution: its panes, the position that links them, and what the pointer does on them.

import { get, getBlob } from "./api.js";
import { $, fill, notify, onWheelStep } from "./dom.js";
import { Label, TUMOR_LABEL } from "./drawing.js";
import * as format from "./format.js";
import { findDiameter, matchLesions } from "./lesions.js";
import { Pane } from "./pane.js";
import { PointerTracker } from "./pointers.js";
import { Volume, add, clamp, scaled } from "./volume.js";

const LEAST_ZOOM = 0.5;
const MOST_ZOOM = 16;

const fetchVolume = async (study, number, query, signal) =>
  Volume.parse(
    await getBlob(`studies/${study.id}/series/${number}`, { analysis: study.analysis_id, ...query }, signal),
  );

export const fetchLabels = (study, signal, onto) => fetchVolume(study, 0, { labels: true, onto }, signal);

export const fetchToolLabels = (study, tool, signal) => fetchVolume(study, 0, { labels: true, tool }, signal);

/** Fetch a series, without its mask. `onto` is the id of a later study, with which it is to be aligned. */
export async function fetchLayer(study, number, signal, onto) {
  const image = await fetchVolume(study, number, { onto }, signal);
  return {
    title: format.joined(
      onto && `Prior, ${study.study_date ?? format.name(study)}`,
      format.sequence(study.series[number]),
    ),
    sequence: study.series[number].sequence,
    image,
    window: image.usualWindow(),
    isPrior: Boolean(onto),
  };
}

/** Whether two series have one sequence. Two of unknown sequence must have the same description. */
const areComparable = (a, b) =>
  a.sequence === b.sequence && (a.sequence !== "unknown" || a.description === b.description);

export class Panes {
  /** What a drag does, and the brush. The caller sets them. */
  tool = { name: "window" };
  /** The number of the series that the single view, the three planes and the prior's view show. */
  seriesNumber = 0;
  /** The prior study, once the layout "prior" has fetched it. */
  prior = null;
  #panes = [];
  #layers = new Map();
  #listedLesions = null;
  #arranged = 0;
  #frame = 0;
  #pointers = new PointerTracker({
    onDrag: (pane, event) => this.#beginDrag(pane, event),
    onPinch: (pane, from, to, factor) => {
      this.#panTo(pane.under(from), pane.under(to));
      this.zoomBy(factor, pane.under(to));
    },
    onChange: (isFinal) => (isFinal ? this.draw() : this.#requestDraw()),
  });

  /**
   * `first` is the layer of the outlined series, `drawing` has its mask, and `sheet` is the layout of the
   * study's preview. `onChange` is called after each redraw.
   */
  constructor(study, first, drawing, sheet, signal, onChange) {
    Object.assign(this, { study, first, drawing, signal, onChange });
    this.view = { oriented: Boolean(sheet.letters), measured: Boolean(sheet.mm_per_px), outlined: true };
    const corners = first.image.getForegroundCorners();
    this.headCentre = scaled(add(corners[0], corners.at(-1)), 0.5);
    this.#layers.set(0, Object.assign(first, { mask: drawing }));
    this.reset();
  }

  /** The pane that keys and the slider move: the last one that was pointed at. */
  get active() {
    return this.#panes.includes(this.pointed) ? this.pointed : this.#panes[0];
  }

  /** The numbers of the series that `prior` has as well. */
  get comparableSeries() {
    return this.study.series.flatMap((series, number) =>
      this.prior?.series.some((other) => areComparable(series, other)) ? [number] : [],
    );
  }

  /** Show the mask `labels` of `study`, another analysis of the same series. The view does not change. */
  replaceMask(study, labels) {
    this.study = study;
    this.#listedLesions = this.view.ruler = null;
    this.drawing.attach(labels, Boolean(study.parts_mask));
  }

  /** `layout` is a series' number, "sequences", "planes" or "prior", which shows the study `priorId`. */
  async arrange(layout, { seriesNumber = isNaN(layout) ? this.seriesNumber : Number(layout), priorId } = {}) {
    const turn = ++this.#arranged;
    if (layout === "prior") {
      this.prior = await get(`studies/${priorId ?? this.prior.id}`, {}, this.signal);
      if (!this.comparableSeries.includes(seriesNumber))
        seriesNumber = this.comparableSeries[0] ?? seriesNumber;
    }
    const cuts = await this.#loadCuts(layout, seriesNumber);
    if (turn !== this.#arranged || this.signal.aborted) return;
    this.seriesNumber = seriesNumber;
    this.view.linked = cuts.length > 1;
    this.#panes = cuts.map((cut) => this.#listen(new Pane(...cut, this.view)));
    const fields = this.#panes.map((pane) => pane.measureField(this.headCentre));
    const commonField = [0, 1].map((axis) => Math.max(...fields.map((field) => field[axis])));
    this.#panes.forEach((pane, index) => (pane.field = layout === "planes" ? fields[index] : commonField));
    fill(
      $("panes"),
      this.#panes.map((pane) => pane.element),
    ).dataset.count = cuts.length;
  }

  /** Back to the key slice, the whole head and the usual windows. */
  reset() {
    const { image } = this.first;
    const [column, row] = this.study.lesions[0]?.centre_voxel.toReversed() ?? image.toIndex(this.headCentre);
    const cursor = image.toWorld([column, row, this.study.key_slice]);
    Object.assign(this.view, { cursor, centre: this.headCentre, zoom: 1, ruler: null });
    for (const { layer } of this.#panes) layer.window = layer.image.usualWindow();
  }

  goToSlice(slice, pane = this.active) {
    this.view.cursor = pane.onSlice(slice);
  }

  /** Go to `lesion`, and put the ruler on its listed diameter if that was measured on the outlined series. */
  goToLesion(lesion) {
    const { view, drawing } = this;
    const index = this.study.lesions.findIndex((one) => `${one.centre_voxel}` === `${lesion.centre_voxel}`);
    view.ruler = view.diameter = findDiameter(
      lesion,
      this.#getListedLesions()[index]?.voxels ?? [],
      drawing.labels,
    );
    view.cursor = view.ruler
      ? scaled(add(...view.ruler), 0.5)
      : this.first.image.toWorld(lesion.centre_voxel.toReversed());
    if (view.zoom > 1) view.centre = view.cursor;
  }

  /** Go to the slice of the outlined series that has the most unsaved changes. */
  goToChanges() {
    this.#goToVoxels(this.drawing.labels, this.drawing.listChangedOffsets());
  }

  goToToolMask() {
    const { toolLabels: labels } = this.view;
    this.#goToVoxels(
      labels,
      labels.values.keys().filter((offset) => labels.values[offset]),
    );
  }

  /** Go to the slice of `grid` that has the most of `offsets`. */
  #goToVoxels(grid, offsets) {
    const bySlice = Map.groupBy(offsets, (offset) => grid.offsetToIndex(offset)[2]);
    const [largest] = [...bySlice.values()].toSorted((a, b) => b.length - a.length);
    this.view.cursor = grid.toWorld(grid.offsetToIndex(largest[0]));
  }

  get isRulerInView() {
    return this.#panes.some((pane) => this.view.ruler?.every((end) => pane.containsPoint(end)));
  }

  /** Keeping the place `fixed` where it is on screen. */
  zoomBy(factor, fixed = this.view.cursor) {
    const zoom = clamp(this.view.zoom * factor, LEAST_ZOOM, MOST_ZOOM);
    this.view.centre = add(fixed, add(this.view.centre, fixed, -1), this.view.zoom / zoom);
    this.view.zoom = zoom;
  }

  draw() {
    if (this.signal.aborted || !this.#panes.length) return;
    for (const pane of this.#panes) pane.draw();
    this.onChange();
  }

  #requestDraw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = requestAnimationFrame(() => this.draw());
  }

  #getListedLesions() {
    this.#listedLesions ??= matchLesions(
      this.drawing.getSavedValues(),
      this.drawing.labels,
      this.study.lesions,
    );
    return this.#listedLesions;
  }

  /** Return `[layer, grid, axis]` for each pane of `layout`. */
  async #loadCuts(layout, seriesNumber) {
    const numbers = layout === "sequences" ? [...this.study.series.keys()] : [seriesNumber];
    const layers = await Promise.all(numbers.map((number) => this.#loadLayer(number)));
    if (layout === "planes") return [2, 1, 0].map((axis) => [layers[0], layers[0].image, axis]);
    const cuts = layers.map((layer) => [layer, layer.image, 2]);
    if (layout === "prior" && this.comparableSeries.length)
      cuts.push([await this.#loadPriorLayer(this.study.series[seriesNumber]), layers[0].image, 2]);
    return cuts;
  }

  async #loadLayer(number) {
    if (!this.#layers.has(number))
      this.#layers.set(number, {
        ...(await fetchLayer(this.study, number, this.signal)),
        mask: this.drawing,
      });
    return this.#layers.get(number);
  }

  /** Load the prior's series that is comparable with `series`. It has no mask if its final label is no tumour. */
  async #loadPriorLayer(series) {
    const { prior, signal, study } = this;
    const number = prior.series.findIndex((other) => areComparable(series, other));
    const isCleared = prior.final_label === format.NO_TUMOR;
    const key = `prior ${prior.analysis_id} ${number} ${isCleared}`;
    if (!this.#layers.has(key)) {
      const layer = await fetchLayer(prior, number, signal, study.id);
      if (isCleared) layer.note = format.label(format.NO_TUMOR);
      else
        layer.mask = {
          labels: await fetchLabels(prior, signal, study.id),
          inParts: Boolean(prior.parts_mask),
        };
      this.#layers.set(key, layer);
    }
    return this.#layers.get(key);
  }

  #listen(pane) {
    const { canvas } = pane;
    onWheelStep(canvas, (step, event) => {
      this.pointed = pane;
      if (event.ctrlKey) this.zoomBy(1.2 ** step, pane.under(event));
      else this.goToSlice(pane.slice + step, pane);
      this.#requestDraw();
    });
    canvas.oncontextmenu = (event) => event.preventDefault();
    this.#pointers.observe(canvas, pane);
    return pane;
  }

  /** Move the image so that the point `from` (mm) is drawn where `to` is now. */
  #panTo(from, to) {
    this.view.centre = add(this.view.centre, add(from, to, -1));
  }

  /** Begin what the tool does, and return its handlers for `PointerTracker`. */
  #beginDrag(pane, down) {
    this.pointed = pane;
    const [{ view, drawing, tool }, { layer }, start] = [this, pane, pane.under(down)];
    const name = down.shiftKey || down.button > 0 ? "pan" : tool.name;
    if (name === "pan") return { move: (event) => this.#panTo(start, pane.under(event)) };
    if (name === "ruler") {
      const { ruler } = view;
      view.ruler = null;
      return {
        move: (event) => (view.ruler = [start, pane.under(event)]),
        cancel: () => (view.ruler = ruler),
      };
    }
    if (name === "window" || layer.isPrior) {
      const { width, level } = layer.window;
      return {
        move: ({ clientX: x, clientY: y }) =>
          (layer.window = {
            width: width * 2 ** ((x - down.clientX) / 200),
            level: level + (width * (y - down.clientY)) / 400,
          }),
        click: (event) => name === "window" && (view.cursor = pane.under(event)),
        cancel: () => (layer.window = { width, level }),
      };
    }
    view.outlined = true;
    if (name === "remove") {
      const removeLesion = () => drawing.removeLesion(start, this.#getListedLesions());
      return { click: () => removeLesion() || notify("Click inside the lesion that is to go.") };
    }
    const brush = { radius: tool.radius, ...this.#chooseLabel(layer, start) };
    let last = start;
    const move = (event) => drawing.paint(last, (last = pane.under(event)), pane, brush);
    drawing.beginStroke();
    move(down);
    return { move, end: () => drawing.endStroke(), cancel: () => drawing.cancelStroke() };
  }

  /**
   * Return the `label` of a stroke on `layer` from `start` (mm), and whether it `overwrites` other labels.
   * Unless a part is chosen, it extends the part under `start`, or else paints what the sequence shows best.
   */
  #chooseLabel(layer, start) {
    const { labels, inParts } = this.drawing;
    if (this.tool.name === "erase") return { label: Label.BACKGROUND, overwrites: true };
    if (!inParts) return { label: TUMOR_LABEL, overwrites: false };
    if (this.tool.part) return { label: this.tool.part, overwrites: true };
    const labelAtStart = labels.values[labels.offset(...labels.toIndex(start))];
    return {
      label: labelAtStart || (layer.sequence === "t1c" ? Label.ENHANCING : Label.EDEMA),
      overwrites: false,
    };
  }
}
