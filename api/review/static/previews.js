// Fetches the pictures of a study, and keeps the latest so that going back and forth costs nothing.

import { get, getBlob } from "./api.js";

/** Memoise `load(folder, query)` for the `size` analyses last asked for. A failure is forgotten. */
function cached(size, load) {
  const entries = new Map();
  return ({ id, analysis_id: analysis }) => {
    const entry = entries.get(analysis) ?? load(`studies/${id}/artifacts`, { analysis });
    entry.catch(() => entries.delete(analysis));
    entries.delete(analysis);
    entries.set(analysis, entry);
    if (entries.size > size) entries.delete(entries.keys().next().value);
    return entry;
  };
}

const picture = async (path, query) => createImageBitmap(await getBlob(path, query));

/** Two squares side by side: the key slice plain, then outlined. */
export const thumbnail = cached(400, (folder, query) => picture(`${folder}/thumbnail.jpg`, query));

/** `{layout, sheet}`, as brainsieve/preview.py describes them. */
export const slices = cached(8, async (folder, query) => {
  const [layout, sheet] = await Promise.all([
    get(`${folder}/preview.json`, query),
    picture(`${folder}/slices.jpg`, query),
  ]);
  return { layout, sheet };
});
