// Divides chosen files into uploads, and packs several files as one tar, so that a study arrives whole.

import * as format from "./format.js";
import { readArchiveKeys, readDirectoryKeys, readPrefix } from "./study-keys.js";

const BLOCK = 512;
const ARCHIVE_NAME = /\.(zip|tar(\.(gz|bz2|xz))?|tgz|tbz2?|txz)$/i;
const ARCHIVE_SIGNATURE = /^(PK(\x03\x04|\x05\x06)|.{257}ustar)/s;
// A top-level entry that shows the selection to be the contents of one data set, subject or session.
const DATASET_ENTRY = /^(dataset(_description)?\.json|participants\.tsv|DICOMDIR|ses-.+|anat|imagesTr)$/;
const encoder = new TextEncoder();

/** The files of a drop, as [path, file], through all its folders. Call it within the event. */
export async function dropped({ items, files }) {
  const entries = [...items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
  return entries.length ? (await Promise.all(entries.map(walk))).flat() : [...files].map(named);
}

export const named = (file) => [file.webkitRelativePath || file.name, file];

async function walk(entry) {
  const call = (object, method) => new Promise((resolve, reject) => object[method](resolve, reject));
  if (entry.isFile) return [[entry.fullPath.slice(1), await call(entry, "file")]];
  const [reader, found] = [entry.createReader(), []];
  for (let some; (some = await call(reader, "readEntries")).length;)
    found.push(...(await Promise.all(some.map(walk))));
  return found.flat();
}

/**
 * Divide `files`, as [path, file], into uploads of `{title, files}`. An upload's name is the source of its
 * studies, so each archive and each top-level directory is its own upload, and the loose files are one more.
 * Those with series of one DICOM study stay together, since each upload is analysed, and may be cleared, alone.
 * So do the parts of one data set.
 */
export async function buildUploads(files) {
  const [archives, others] = [[], []];
  for (const entry of files) ((await isArchive(entry[1])) ? archives : others).push(entry);
  const isOneDataset = others.some(([path]) => DATASET_ENTRY.test(getTopName(path)));
  const directories = Map.groupBy(others, ([path]) =>
    path.includes("/") && !isOneDataset ? getTopName(path) : "",
  );
  const parts = [
    ...[...directories.values()].map((entries) => ({ entries })),
    ...archives.map(([path, file]) => ({ archive: new File([file], path.replaceAll("/", "_")) })),
  ];
  return Promise.all((parts.length > 1 ? await groupByStudy(parts) : [parts]).map(buildUpload));
}

const getTopName = (path) => path.split("/")[0];

const isArchive = async (file) =>
  ARCHIVE_NAME.test(file.name) || ARCHIVE_SIGNATURE.test(await readPrefix(file, BLOCK).catch(() => ""));

/** Return `parts` in groups that share no study key. */
async function groupByStudy(parts) {
  let groups = [];
  for (const part of parts) {
    const keys = new Set(
      await (part.archive ? readArchiveKeys(part.archive) : readDirectoryKeys(part.entries)),
    );
    const { related = [], unrelated = [] } = Object.groupBy(groups, (group) =>
      group.keys.isDisjointFrom(keys) ? "unrelated" : "related",
    );
    const merged = {
      keys: related.reduce((union, group) => union.union(group.keys), keys),
      parts: [...related.flatMap((group) => group.parts), part],
    };
    groups = [...unrelated, merged];
  }
  return groups.map((group) => group.parts);
}

async function buildUpload(parts) {
  const entries = parts.flatMap((part) => part.entries ?? []);
  const archives = parts.flatMap((part) => part.archive ?? []);
  const files = entries.length ? [packFiles(entries), ...archives] : archives;
  const fileCount = entries.length + archives.length;
  const title = fileCount > 1 ? `${files[0].name} (${format.count(fileCount)} files)` : files[0].name;
  return { title, files: files.length > 1 ? await Promise.all(files.map(addArchiveExtension)) : files };
}

/** Among several files, the service recognises an archive by its name. */
async function addArchiveExtension(file) {
  if (ARCHIVE_NAME.test(file.name) || !(await isArchive(file))) return file;
  return new File([file], `${file.name}.${(await readPrefix(file, 2)) === "PK" ? "zip" : "tar"}`);
}

/** Return a loose file itself, or else a tar that is named after the top-level entries. */
function packFiles(files) {
  if (files.length === 1 && !files[0][0].includes("/")) return files[0][1];
  const [firstName, ...otherNames] = [...new Set(files.map(([path]) => getTopName(path)))].toSorted();
  const members = files.flatMap(([path, file]) => [
    member("L", "long name", new Blob([`${path}\0`])),
    member("0", path, file),
  ]);
  const name = otherNames.length ? `${firstName} and ${format.count(otherNames.length)} more` : firstName;
  return new File([...members.flat(), new Uint8Array(2 * BLOCK)], name);
}

/** As GNU tar writes one. A member of type L holds the whole path of the next. */
function member(type, path, content) {
  const header = new Uint8Array(BLOCK);
  const put = (at, text, most = 12) => encoder.encodeInto(text, header.subarray(at, at + most));
  put(0, path, 100);
  put(100, "0000600");
  put(124, content.size.toString(8).padStart(11, "0"));
  put(148, " ".repeat(8) + type);
  put(257, "ustar  ");
  put(
    148,
    `${header
      .reduce((sum, byte) => sum + byte)
      .toString(8)
      .padStart(6, "0")}\0`,
  );
  return [header, content, new Uint8Array((BLOCK - (content.size % BLOCK)) % BLOCK)];
}
