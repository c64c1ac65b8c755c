"""Maps a diagnosis, as codes or words, to a label or to the `RowCause` for which it has none."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from brainsieve.ingest.diagnoses import vocabulary
from brainsieve.ingest.diagnoses.vocabulary import METASTASIS
from brainsieve.schema.diagnoses import RowCause
from brainsieve.schema.findings import NO_TUMOR, UNSURE_TYPE

_MAX_TEXT_LENGTH = 500
_METASTATIC_BEHAVIOR = "6"
_LAST_EPITHELIAL_CODE = 8399  # pituitary adenomas are also coded as plain adenomas


def _compile_words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{pattern})\b")


_TYPES = {label: _compile_words(pattern) for label, pattern in vocabulary.TYPE_PATTERNS.items()}
_NEUTRAL = _compile_words(vocabulary.NEUTRAL_PATTERN)
_UNCERTAIN = _compile_words(vocabulary.UNCERTAIN_PATTERN)
_NON_NEOPLASTIC = _compile_words(vocabulary.NON_NEOPLASTIC_PATTERN)
_NORMAL = re.compile(vocabulary.NORMAL_PATTERN)
_PRIMARY_SITE = re.compile(r"\b(?:from|primary) (?:the )?\w+|\w+ (?:primary|origin)\b")
# Any symbol but plain punctuation, such as ? or a cross; the O with stroke that stands for "no"; `: 0`.
_DOUBT_MARK = re.compile(
    r"""[^\w\s,.;:()\[\]/+&#'"\u0300-\u036f\u2010-\u201d-]|[\u00d8\u00f8]|\(-\)|\+/-|: *[-0] *$"""
)
_NEOPLASM_CODE = re.compile(r"\b(c\d\d|d[0-4]\d)(?:[.,]?(\d{1,3})|\.[x-]|\.?x)?(?!\.?\w)")
_MORPHOLOGY_CODE = re.compile(r"\bm?([89]\d{3})(?: ?/ ?(\d)\d?|(\d))?\b")
_ICD10_CODE = re.compile(r"([a-z]\d\d)\.?(\d{0,4})")
_OTHER_DISEASE_CODE = re.compile(r"(?:[abe-z]\d|d[5-8])\d{1,5}\b")
_MARKER = re.compile(r"\d+(?:[a-z]|st|nd|rd|th|p19q)?|[a-z]{1,5}\d+[a-z]?")  # 4, 19q, 8th, idh1, k27m
_LABEL_BY_MORPHOLOGY = {
    code: label
    for label, ranges in vocabulary.MORPHOLOGY_CODES.items()
    for bounds in ranges.split()
    for code in range(int(bounds[:4]), int(bounds[-4:]) + 1)
}
_KNOWN_WORDS = vocabulary.QUALIFIER_WORDS.union(
    vocabulary.BRAIN_WORDS,
    vocabulary.OTHER_SITE_WORDS,
    vocabulary.TUMOR_WORDS,
    vocabulary.GENERIC_TUMOR_WORDS,
)


@dataclass
class _Evidence:
    """What the codes and words of one diagnosis state.

    `types` are named outright. `site_types` are implied by a site code, and count only without `types`.
    """

    types: set[str] = field(default_factory=set)
    site_types: set[str] = field(default_factory=set)
    is_tumor: bool = False
    has_brain_site: bool = False
    has_other_site: bool = False
    needs_brain_site: bool = False


def normalize_term(text: str) -> str:
    """Return the key of `text` in a map. Case, spacing and the dot of an ICD-10 code are ignored."""
    term = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return "".join(code.groups()) if (code := _ICD10_CODE.fullmatch(term)) else term


def map_diagnosis(
    cells: Sequence[str], site_terms: Mapping[str, str], site_labels: Collection[str]
) -> str | RowCause:
    """Return the label for a row's non-empty diagnosis `cells`, such as its text, morphology and topography.

    `site_terms` has labels by `normalize_term`, of all cells joined with "; " or of the first. They take
    precedence, and then the names of `site_labels`. Test the result with `isinstance(result, RowCause)`.
    """
    if not cells:
        return RowCause.NO_DIAGNOSIS
    text = "; ".join(cells)
    if label := site_terms.get(normalize_term(text)) or site_terms.get(normalize_term(cells[0])):
        return label
    if len(text) > _MAX_TEXT_LENGTH:
        return RowCause.UNKNOWN_DIAGNOSIS
    if _DOUBT_MARK.search(text):
        return RowCause.UNCERTAIN_DIAGNOSIS
    # Accents are dropped, but not the letters of other scripts, which are unknown words.
    text = "".join(char for char in unicodedata.normalize("NFKD", text) if not unicodedata.combining(char))
    evidence = _Evidence()
    words = _split_words(_extract_codes(text.casefold(), evidence))
    if _is_normal(cells):
        return RowCause.UNCERTAIN_DIAGNOSIS if evidence.is_tumor else NO_TUMOR
    if (label := words.replace(" ", "_")) in (*_TYPES, *site_labels) and not evidence.is_tumor:
        return label
    return _extract_words(words, evidence, site_labels) or _decide_label(evidence)


def _split_words(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", text))


def _is_normal(cells: Sequence[str]) -> bool:
    clauses = [_split_words(clause) for cell in cells for clause in re.split(r"[,;.]", cell.casefold())]
    return any(clauses) and all(_NORMAL.fullmatch(clause) for clause in clauses if clause)


def _extract_codes(text: str, evidence: _Evidence) -> str:
    """Add the ICD-10 and ICD-O-3 codes of neoplasms in `text` to `evidence`, and return the rest."""
    for code in map("".join, _NEOPLASM_CODE.findall(text)):
        evidence.is_tumor = True
        prefixes = (code[:length] for length in range(len(code), 2, -1))
        site_type = next(filter(None, map(vocabulary.BRAIN_SITE_CODES.get, prefixes)), None)
        if site_type and not code.startswith(vocabulary.SPINAL_MENINGES_CODES):
            evidence.has_brain_site = True
            (evidence.types if site_type == METASTASIS else evidence.site_types).add(site_type)
        elif "c82" <= code < "c87":  # lymphomas are coded by type, whatever their site
            evidence.types.add("lymphoma")
            evidence.needs_brain_site = True
        else:
            evidence.has_other_site = True
    for number, *behavior in _MORPHOLOGY_CODE.findall(text):
        if int(number) in vocabulary.VASCULAR_MALFORMATION_CODES:
            return "malformation"
        evidence.is_tumor = True
        if _METASTATIC_BEHAVIOR in behavior:
            evidence.types.add(METASTASIS)
        elif label := _LABEL_BY_MORPHOLOGY.get(int(number)):
            evidence.types.add(label)
        else:
            evidence.needs_brain_site = True
            if int(number) > _LAST_EPITHELIAL_CODE:
                evidence.site_types.clear()
    return _MORPHOLOGY_CODE.sub(" ", _NEOPLASM_CODE.sub(" ", text))


def _extract_words(words: str, evidence: _Evidence, site_labels: Collection[str]) -> RowCause | None:
    """Add the types and sites in `words` to `evidence`. Returns a cause if the words rule out a label."""
    evidence.has_brain_site |= not vocabulary.BRAIN_WORDS.isdisjoint(words.split())
    words = _NEUTRAL.sub(" ", words)
    if _UNCERTAIN.search(words):
        return RowCause.UNCERTAIN_DIAGNOSIS
    refined_types = set()
    for label in sorted(set(site_labels) - _TYPES.keys(), key=lambda label: (-len(label), label)):
        phrase = label.replace("_", " ")
        if f" {phrase} " in f" {words} ":
            words = f" {words} ".replace(f" {phrase} ", " ")
            evidence.types.add(label)
            refined_types |= {general for general, pattern in _TYPES.items() if pattern.search(phrase)}
    for label, pattern in _TYPES.items():
        words, match_count = pattern.subn(" ", words)
        if match_count:
            evidence.types.add(label)
    evidence.types -= refined_types
    remaining_words = set(words.split())
    sites = _PRIMARY_SITE.sub(" ", words).split() if METASTASIS in evidence.types else remaining_words
    evidence.has_other_site |= not vocabulary.OTHER_SITE_WORDS.isdisjoint(sites)
    is_generic = not remaining_words.isdisjoint(vocabulary.GENERIC_TUMOR_WORDS)
    evidence.needs_brain_site |= is_generic and not evidence.types
    evidence.is_tumor |= is_generic or not remaining_words.isdisjoint(vocabulary.TUMOR_WORDS)
    if not (evidence.is_tumor or evidence.types):
        is_other_disease = _NON_NEOPLASTIC.search(words) or _OTHER_DISEASE_CODE.match(words)
        return RowCause.NOT_A_TUMOR if is_other_disease else RowCause.UNKNOWN_DIAGNOSIS
    if not all(map(_MARKER.fullmatch, remaining_words - _KNOWN_WORDS)):
        return RowCause.NOT_A_TUMOR if words == "malformation" else RowCause.UNKNOWN_DIAGNOSIS
    return None


def _decide_label(evidence: _Evidence) -> str | RowCause:
    types = evidence.types - {UNSURE_TYPE} or evidence.types or evidence.site_types - {UNSURE_TYPE}
    is_brain_metastasis = evidence.has_brain_site and METASTASIS in types  # the other site is the primary's
    if evidence.has_other_site and not is_brain_metastasis:
        return RowCause.OUTSIDE_BRAIN
    if evidence.needs_brain_site and not evidence.has_brain_site:
        return RowCause.OUTSIDE_BRAIN
    return RowCause.UNCERTAIN_DIAGNOSIS if len(types) > 1 else next(iter(types), UNSURE_TYPE)
