// Tables of text and figures.

import { el } from "./dom.js";

/**
 * `headings` and each of `rows` are arrays of cell contents. The columns from `firstNumberIndex` on are
 * aligned as numbers. A table that is too wide scrolls.
 */
export function buildTable(caption, headings, rows, firstNumberIndex = 1) {
  const buildCells = (tag, cells, properties = {}) =>
    cells.map((cell, index) => el(index < firstNumberIndex ? tag : `${tag}.number`, properties, cell ?? "–"));
  return el(
    "div.table",
    {},
    el(
      "table",
      {},
      el("caption", {}, caption),
      el("tr", {}, buildCells("th", headings, { scope: "col" })),
      rows.map((cells) => el("tr", {}, buildCells("td", cells))),
    ),
  );
}
