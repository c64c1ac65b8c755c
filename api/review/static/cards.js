// A list of cards that polls one of the API's lists, a page at a time.

import { get, poll } from "./api.js";
import { button, el, fill, refill } from "./dom.js";

const PAGE_SIZE = 10;

/**
 * Like `fill`, but keep each child whose markup is unchanged, so that polling disturbs neither a click nor a
 * text selection. If the focused control is replaced, its successor's first control gets the focus.
 */
export function patchChildren(parent, ...content) {
  const children = content.flat(Infinity).filter(Boolean);
  const previous = [...parent.children];
  const focusedIndex = previous.findIndex((child) => child.contains(document.activeElement));
  const kept = children.map((child) => {
    const index = previous.findIndex((old) => old?.isEqualNode(child));
    return index < 0 ? child : previous.splice(index, 1)[0];
  });
  for (const child of previous) child.remove();
  for (const [index, child] of kept.entries())
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  if (focusedIndex >= 0 && !parent.contains(document.activeElement))
    (kept[focusedIndex] ?? kept.at(-1))?.querySelector("button, a")?.focus();
}

export const buildControls = (...controls) => el("p.card-controls", {}, controls);

/**
 * Render the list at `path` into `container` until `signal` aborts, and return a function that refreshes it.
 * `buildCard(item, refresh)` returns a card's elements, whose handlers may use only the item's constant fields.
 */
export function watchCards(container, { path, pollSeconds, buildCard, emptyMessage }, signal) {
  const [errorText, list, pager] = [el("p.error", { role: "alert" }), el("div.cards"), buildControls()];
  let cardsById = new Map();
  let cursors = []; // one for each step into older items
  let latestRequest;

  const buildPageButton = (text, nextCursors) =>
    button(text, () => {
      cursors = nextCursors;
      return refresh();
    });

  function renderPage({ items, next_cursor: olderCursor }) {
    cardsById = new Map(items.map(({ id }) => [id, cardsById.get(id) ?? el("article.card")]));
    for (const item of items) patchChildren(cardsById.get(item.id), buildCard(item, refresh));
    refill(list, [...cardsById.keys()], () => (items.length ? [...cardsById.values()] : emptyMessage));
    refill(pager, [cursors, olderCursor], () => [
      cursors.length > 0 && buildPageButton("Newer", cursors.slice(0, -1)),
      olderCursor && buildPageButton("Older", [...cursors, olderCursor]),
    ]);
  }

  async function refresh() {
    const request = (latestRequest = get(path, { limit: PAGE_SIZE, cursor: cursors.at(-1) }, signal));
    const page = await request.catch((error) => ({ error }));
    if (signal.aborted || request !== latestRequest) return;
    refill(
      errorText,
      page.error?.message,
      (text) => text && `${text}. These figures may be old; trying again.`,
    );
    if (!page.error) renderPage(page);
  }

  fill(container, errorText, list, pager);
  signal.addEventListener("abort", () => fill(container));
  poll(refresh, pollSeconds, signal);
  return refresh;
}
