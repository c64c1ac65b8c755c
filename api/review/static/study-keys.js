// Reads which DICOM studies a directory or an archive holds, from a sample of its headers. Two that share a
// key hold series of one study, by the rules in docs/identity.md.

const HEADER_BYTES = 65_536;
const TAR_PREFIX_BYTES = 4_000_000;
const MAX_ZIP_TRAILER_BYTES = 22 + 65_535; // the end record and its comment
const ZIP_ENTRY_BYTES = 46;
const MAX_SAMPLED_DIRECTORIES = 256;
const SAMPLED_FILE_COUNT = 8; // besides one file of each directory
/** The key of every archive whose members a browser cannot read, such as a tar.xz. */
const UNREADABLE_KEY = "unreadable";

// Little-endian elements: the tag, four bytes of VR and length, and the value, which the next tag ends.
const buildElementPattern = (tag, valuePattern) => new RegExp(`${tag}.{4}(${valuePattern})`, "gs");
const STUDY_UID = buildElementPattern("\x20\0\x0d\0", "[0-9.]{3,64}");
const PATIENT_DATE_ACCESSION = ["\x10\0\x20\0", "\x08\0\x20\0", "\x08\0\x50\0"].map((tag) =>
  buildElementPattern(tag, "[ -~]*"),
);

const decodeBytes = (bytes) => new TextDecoder("latin1").decode(bytes);

const readView = async (blob) => new DataView(await blob.arrayBuffer());

/** Return about the first `byteCount` bytes of `blob`, one character each, after decompressing `format`. */
export async function readPrefix(blob, byteCount, format = null) {
  if (!format) return decodeBytes(await blob.slice(0, byteCount).arrayBuffer());
  const reader = blob.stream().pipeThrough(new DecompressionStream(format)).getReader();
  let text = "";
  while (text.length < byteCount) {
    const { value, done } = await reader.read();
    if (done) return text;
    text += decodeBytes(value);
  }
  await reader.cancel();
  return text;
}

function parseStudyKeys(text) {
  const findValues = (pattern) => Array.from(text.matchAll(pattern), ([, value]) => value.trim());
  const values = PATIENT_DATE_ACCESSION.map((pattern) => findValues(pattern)[0]);
  return [...findValues(STUDY_UID), ...(values.every(Boolean) ? [values.join("\\")] : [])];
}

/** Return at most `count` of `items`, evenly spaced. */
function sampleEvenly(items, count) {
  const step = Math.max(items.length / count, 1);
  return Array.from({ length: Math.min(count, items.length) }, (_, n) => items[Math.floor((n + 0.5) * step)]);
}

/** `members` are `[path, member]`, and `readHeader(member)` returns the start of one as text. */
async function sampleStudyKeys(members, readHeader) {
  const directories = [...Map.groupBy(members, ([path]) => path.replace(/[^/\\]*$/, "")).values()];
  const sample = new Set([
    ...sampleEvenly(directories, MAX_SAMPLED_DIRECTORIES).flatMap((entries) => sampleEvenly(entries, 1)),
    ...sampleEvenly(members, SAMPLED_FILE_COUNT),
  ]);
  const keys = await Promise.all([...sample].map(([, member]) => readHeader(member).then(parseStudyKeys)));
  return keys.flat();
}

/** Return `[path, {offset, size, isStored}]` for each file in the central directory of `zip`. */
async function listZipMembers(zip) {
  const trailer = await readView(zip.slice(-MAX_ZIP_TRAILER_BYTES));
  const endOffset = decodeBytes(trailer).lastIndexOf("PK\x05\x06");
  const [size, start] = [12, 16].map((offset) => trailer.getUint32(endOffset + offset, true));
  if (endOffset < 0 || start + size > zip.size) throw new RangeError("The zip is truncated, or is ZIP64");
  const [directory, members] = [await readView(zip.slice(start, start + size)), []];
  for (let index = 0; index < size;) {
    const lengths = [28, 30, 32].map((offset) => directory.getUint16(index + offset, true));
    const member = {
      isStored: directory.getUint16(index + 10, true) === 0,
      size: directory.getUint32(index + 20, true),
      offset: directory.getUint32(index + 42, true),
    };
    const path = decodeBytes(new Uint8Array(directory.buffer, index + ZIP_ENTRY_BYTES, lengths[0]));
    if (member.size && !path.endsWith("/")) members.push([path, member]);
    index += lengths.reduce((sum, length) => sum + length, ZIP_ENTRY_BYTES);
  }
  return members;
}

async function readZipMemberHeader(zip, { offset, size, isStored }) {
  const header = await readView(zip.slice(offset, offset + 30));
  const start = offset + 30 + header.getUint16(26, true) + header.getUint16(28, true);
  return readPrefix(zip.slice(start, start + size), HEADER_BYTES, isStored ? null : "deflate-raw");
}

/** Return the study keys of `files`, as `[path, file]`. */
export const readDirectoryKeys = (files) =>
  sampleStudyKeys(files, (file) => readPrefix(file, HEADER_BYTES).catch(() => ""));

/** Return the study keys of a zip, or those of the first `TAR_PREFIX_BYTES` of a tar. */
export async function readArchiveKeys(archive) {
  try {
    const signature = await readPrefix(archive, 2);
    if (signature === "PK")
      return await sampleStudyKeys(await listZipMembers(archive), (member) =>
        readZipMemberHeader(archive, member),
      );
    const text = await readPrefix(archive, TAR_PREFIX_BYTES, signature[0] === "\x1f" ? "gzip" : null);
    return text.startsWith("ustar", 257) ? parseStudyKeys(text) : [UNREADABLE_KEY];
  } catch {
    return [UNREADABLE_KEY]; // the service says what is wrong with it
  }
}
