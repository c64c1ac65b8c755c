"""Decides the sequence of a series, or that it is not structural MRI, from its header, name and pixels.

`classify_series` (DICOM) and `classify_file` (a volume file and its sidecar) give a `SeriesType` when a file
is indexed. `decide_sequence` combines it with the pixels. A series is then one of:

| Kind | Evidence against it | Effect |
|---|---|---|
| structural | none | can flag and clear |
| doubtful | one weak sign: its name, `AngioFlag`, or a coarse grid | can flag only |
| not structural | a technique attribute, or two weak signs that agree | left out |
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from pydicom import uid

from brainsieve.errors import Irrelevant, ReasonCode, Skipped
from brainsieve.ingest import sequence_terms as terms
from brainsieve.ingest.dicom.anatomy import HEAD_TERMS
from brainsieve.ingest.dicom.values import normalize_text
from brainsieve.ingest.names import ParsedName, parse_name
from brainsieve.ingest.sequence_terms import Technique
from brainsieve.schema.findings import SEQUENCE_DISPLAY_NAMES, SequenceName

Tags = Mapping[str, str]  # DICOM keywords and their text; any keyword may be absent

# The attributes that `classify_series` reads.
KEYWORDS = (
    *("SOPClassUID", "Modality", "ImageType", "FrameType", "ComplexImageComponent", "AcquisitionContrast"),
    *("SeriesDescription", "ProtocolName", "AngioFlag", "SequenceName"),
    *("ScanningSequence", "EchoPlanarPulseSequence", "EchoPulseSequence", "DiffusionBValue"),
    *("RepetitionTime", "EchoTime", "EffectiveEchoTime", "InversionTime", "InversionTimes"),
    *("ContrastBolusAgent", "ContrastBolusAgentAdministered"),
    *("ContrastBolusIngredient", "ContrastBolusVolume"),
    *("ImageOrientationPatient", "PixelSpacing", "SliceThickness", "Rows"),
)
MR_SOP_CLASSES = (uid.MRImageStorage, uid.EnhancedMRImageStorage, uid.LegacyConvertedEnhancedMRImageStorage)
DICOMDIR = "a DICOMDIR index"

# In-plane pixel sizes. Clinical T2 and FLAIR are finer than the first, and most echo-planar images are
# coarser. Research sets resample structural series to 2 mm, but hardly to the second.
_COARSE_PIXEL_MM, _VERY_COARSE_PIXEL_MM = 1.7, 2.45
_PLAUSIBLE_PROBABILITY, _MIN_SEQUENCE_PROBABILITY, _CONFIDENT_PROBABILITY = 0.5, 0.7, 0.9
_MIN_CONTRAST_PROBABILITY, _MIN_CONTRAST_PROBABILITY_AGAINST_HEADER = 0.6, 0.8
# Intensity of cerebrospinal fluid over that of brain tissue. Proton density lies between the two.
_MAX_FLAIR_FLUID_RATIO, _MIN_T2_FLUID_RATIO = 0.7, 1.75
# Brain tissue forms a peak in the histogram of a structural image, but not in that of an anisotropy map.
_MAX_STRUCTURAL_QUARTILE_RATIO = 1.4
_SIDECAR_TIMES = ("RepetitionTime", "EchoTime", "InversionTime")


class SeriesType(NamedTuple):
    """What the header and the name say. Stored as a JSON array: keep the field order.

    `why`: the evidence for `sequence`.
    `refusal`: why the image is not read; None if it is.
    `doubt`: the `Technique` that one weak sign suggests.
    `is_named`, `is_timed`: a name, or TR, TE and TI, support `sequence`.
    `is_explicit`: the header rules out what the pixels may resemble: it says "no contrast" of a T1, or
        proton density or T2* of an `unknown` sequence.
    `is_derived`: the series may have been computed from another one.
    `is_essential`: it is FLAIR or after contrast, so it may be the only series that shows a tumour. Only its
        geometry or its pixels can then confirm a `doubt`.
    """

    sequence: SequenceName = "unknown"
    why: str = ""
    refusal: str | None = None
    doubt: str | None = None
    is_named: bool = True
    is_timed: bool = True
    is_explicit: bool = False
    is_derived: bool = False
    is_essential: bool = False

    def describe_doubt(self) -> Skipped | None:
        return _build_doubt(f"its header or name suggests {self.doubt}") if self.doubt else None


class PixelEvidence(NamedTuple):
    """What the pixels of a series show.

    `probabilities`: the anatomy model's, for t1, t1c, t2 and flair. They sum to 1 for any image.
    `dark_ratio`, `bright_ratio`: the 1st and 99th percentile inside the brain, over its median.
    `quartile_ratio`: the factor between the median and the nearer quartile inside the brain.
    `pixel_mm`: the in-plane pixel size; 0 if unknown.
    `is_interpolated`: the pixels are finer than the acquisition, whose resolution was 2 mm or coarser.
    `is_stack`: several slices were sampled.
    `lacks_scalp`: little but the brain has signal, as in echo-planar and skull-stripped images.
    """

    probabilities: Mapping[SequenceName, float]
    dark_ratio: float
    bright_ratio: float
    quartile_ratio: float
    pixel_mm: float
    is_interpolated: bool
    is_stack: bool
    lacks_scalp: bool

    @property
    def is_coarse(self) -> bool:
        return self.is_interpolated or self.pixel_mm >= _COARSE_PIXEL_MM


class SequenceDecision(NamedTuple):
    """`why` is None if the header's `sequence` stands. A series with a `doubt` cannot clear a study.

    Unless `is_confirmed`, `sequence` guides the analysis but does not lift an all-clear's caution.
    """

    sequence: SequenceName
    why: str | None
    is_confirmed: bool
    doubt: Skipped | None


def classify_series(tags: Tags) -> SeriesType:
    """Classify a DICOM image or series."""
    description, protocol = normalize_text(tags, "SeriesDescription"), normalize_text(tags, "ProtocolName")
    # On some scanners the protocol names the whole examination, as in "Brain with MRA".
    title = description or ("" if HEAD_TERMS.search(protocol) else protocol)
    named_sequence = _find_first_match(terms.SEQUENCES, description or protocol)
    series_type = _classify(tags, title, named_sequence, _match_technique(title, named_sequence))
    if _is_converted_mr_slice(tags) and not series_type.refusal:
        # `unknown`, so that any original is read before it.
        return SeriesType(why="saved as a secondary capture", doubt=series_type.doubt, is_derived=True)
    return series_type


def classify_file(path: str, sidecar: Tags) -> SeriesType:
    """Classify the volume file at `path`. `sidecar` has BIDS keys and units."""
    *_, directory, file_name = f"/{path}".split("/")
    name, tags = parse_name(file_name), _convert_sidecar(sidecar)
    tags["FileName"] = name.descriptor
    descriptor, description = normalize_text(tags, "FileName"), normalize_text(tags, "SeriesDescription")
    if name.contrast_agent:
        tags["ContrastBolusAgent"] = name.contrast_agent
    named_sequence = _get_named_sequence(name, description)
    technique = _match_technique(descriptor, named_sequence) or _match_technique(description, named_sequence)
    if name.technique_suffix:
        technique = technique or _find_first_match(terms.SUFFIX_TECHNIQUES, name.technique_suffix)
    elif name.case and not name.is_bids:  # as in "adc_to_t1", a map that was resampled to the T1's grid
        technique = technique or _find_first_match(terms.TECHNIQUES, name.case.lower())
    if technique and name.is_declared_in(directory):
        return SeriesType(refusal=technique)
    title = f"{description} {descriptor} {'+c' if name.sequence == 't1c' else ''}"
    return _classify(tags, title, named_sequence, technique, "its name")


def is_mr_series(tags: Tags) -> bool:
    """Return whether SOPClassUID and Modality are compatible with MR images."""
    return _check_sop_class({"ImageOrientationPatient": "", **tags}) is None


def build_refusal_error(refusal: str) -> Irrelevant:
    return Irrelevant(str(refusal), ReasonCode.NOT_STRUCTURAL if refusal in Technique else ReasonCode.NOT_MRI)


def decide_sequence(header: SeriesType, pixels: PixelEvidence) -> SequenceDecision:
    """Combine `header` with `pixels`. Raises `Irrelevant` if together they rule out structural MRI."""
    stated, (likeliest, probability) = header.sequence, _classify_pixels(pixels)
    seen = likeliest if probability >= _MIN_SEQUENCE_PROBABILITY else "unknown"
    is_open = stated == "unknown" and not header.is_explicit
    is_only_named = stated != "unknown" and not header.is_timed
    is_contradicted = is_only_named and pixels.is_stack and seen not in ("unknown", get_weighting(stated))
    sequence = seen if is_open or is_contradicted else stated
    if sequence == "t1" and _looks_enhanced(pixels, is_denied=header.is_explicit):
        sequence = "t1c"
    doubt = _check_structural(header, pixels, sequence, probability)

    if sequence == stated:
        is_confirmed = header.is_timed or not pixels.is_stack or _has_fluid_contrast(sequence, pixels)
        return SequenceDecision(sequence, None, is_confirmed, doubt)
    if header.doubt and get_weighting(sequence) != "t1":  # a map must not be fused as a T2 or FLAIR
        return SequenceDecision("unknown", "a sequence not known as T1, T2 or FLAIR", True, doubt)
    # Pixels never confirm contrast: vessels are bright on some plain T1.
    is_confirmed = sequence == "t1" or (
        sequence != "t1c" and not pixels.is_coarse and _has_fluid_contrast(sequence, pixels)
    )
    why = f"{SEQUENCE_DISPLAY_NAMES[sequence]} by its pixels{', against its name' if is_contradicted else ''}"
    return SequenceDecision(sequence, why, is_confirmed, doubt)


def get_weighting(sequence: SequenceName) -> SequenceName:
    """Return `sequence` without regard to contrast."""
    return "t1" if sequence == "t1c" else sequence


def _check_structural(
    header: SeriesType, pixels: PixelEvidence, sequence: SequenceName, probability: float
) -> Skipped | None:
    """Return the doubt if there is one weak sign against structural MRI. Raises `Irrelevant` for two."""
    is_coarse, is_very_coarse = pixels.is_coarse, pixels.pixel_mm >= _VERY_COARSE_PIXEL_MM
    resolution = "interpolated pixels" if pixels.is_interpolated else f"pixels of {pixels.pixel_mm:.1f} mm"
    # Diffusion and functional images and maps resemble T2 or FLAIR, but not T1.
    is_distinct = get_weighting(sequence) == "t1" or (header.sequence == "flair" and header.is_timed)
    is_unidentified = bool(header.doubt) or not header.is_named
    if is_unidentified and pixels.is_stack and pixels.quartile_ratio > _MAX_STRUCTURAL_QUARTILE_RATIO:
        if is_coarse:
            raise Irrelevant(f"not structural MRI: {resolution} with the histogram of an FA map")
        return _build_doubt("it has the histogram of an FA map, and is not named for what it shows")
    if header.doubt:
        if is_very_coarse or (is_coarse and not is_distinct):
            raise Irrelevant(f"{header.doubt}: by its name, and its {resolution}")
        if sequence == "unknown" and probability < _PLAUSIBLE_PROBABILITY:
            raise Irrelevant(f"{header.doubt}: by its name, and pixels that are not T1, T2 or FLAIR")
        return header.describe_doubt()
    is_stated = get_weighting(sequence) == get_weighting(header.sequence) != "unknown"
    if not is_coarse or (is_stated and (header.is_named or is_distinct)):
        return None
    if is_very_coarse and (pixels.lacks_scalp or probability < _CONFIDENT_PROBABILITY):
        raise Irrelevant(f"not structural MRI: {resolution} that do not look like T1, T2 or FLAIR")
    if is_very_coarse or (not is_distinct and (pixels.lacks_scalp or sequence != "flair")):
        return _build_doubt(f"it has {resolution}, as DWI and fMRI do, and is not named for what it shows")
    return None


def _looks_enhanced(pixels: PixelEvidence, *, is_denied: bool) -> bool:
    threshold = _MIN_CONTRAST_PROBABILITY_AGAINST_HEADER if is_denied else _MIN_CONTRAST_PROBABILITY
    plain, enhanced = pixels.probabilities["t1"], pixels.probabilities["t1c"]
    return enhanced > threshold * (plain + enhanced)


def _build_doubt(evidence: str) -> Skipped:
    return Skipped(f"may not be structural MRI: {evidence}", ReasonCode.UNCERTAIN_SEQUENCE)


def _classify_pixels(pixels: PixelEvidence) -> tuple[SequenceName, float]:
    """Return the likeliest weighting and its probability, which is 0 for proton density's flat contrast."""
    shares = pixels.probabilities
    candidates: dict[SequenceName, float] = {
        "t1": shares["t1"] + shares["t1c"],
        "t2": shares["t2"],
        "flair": shares["flair"],
    }
    sequence, probability = max(candidates.items(), key=lambda item: item[1])
    is_flat = not (_has_fluid_contrast("flair", pixels) or _has_fluid_contrast("t2", pixels))
    return sequence, 0.0 if is_flat and sequence != "t1" else probability


def _has_fluid_contrast(sequence: SequenceName, pixels: PixelEvidence) -> bool:
    if sequence == "flair":
        return pixels.dark_ratio <= _MAX_FLAIR_FLUID_RATIO
    return sequence != "t2" or pixels.bright_ratio >= _MIN_T2_FLUID_RATIO


def _convert_sidecar(sidecar: Tags) -> dict[str, str]:
    """Return `sidecar` with the keywords and units of DICOM."""
    tags = {keyword: sidecar[keyword] for keyword in KEYWORDS if sidecar.get(keyword)}
    unit_ms = 1 if _get_number(tags, "EchoTime") >= 1 else 1000  # BIDS requires seconds, but not all comply
    tags |= {keyword: str(_get_number(tags, keyword) * unit_ms) for keyword in _SIDECAR_TIMES}
    tags["SequenceName"] = f"{tags.get('SequenceName', '')} {sidecar.get('PulseSequenceDetails', '')}"
    if "ArterialSpinLabelingType" in sidecar:
        tags["AcquisitionContrast"] = "PERFUSION"
    return tags


def _get_named_sequence(name: ParsedName, description: str) -> SequenceName | None:
    if name.sequence == "unknown":
        return _find_first_match(terms.SEQUENCES, description)
    return get_weighting(name.sequence)


def _classify(
    tags: Tags,
    title: str,
    named_sequence: SequenceName | None,
    named_technique: Technique | None,
    name_source: str = "its description",
) -> SeriesType:
    """`title` is the normalised description or name. `named_sequence` is never t1c."""
    is_named = named_sequence not in (None, "unknown")
    if refusal := _check_sop_class(tags) or _check_technique(tags):
        return SeriesType(refusal=refusal)
    # A single-shot spin echo may be marked echo-planar too, so the name of a sequence can outweigh that.
    if _is_echo_planar(tags) and (named_technique or not is_named or _is_coarse(tags)):
        return SeriesType(refusal=named_technique or Technique.ECHO_PLANAR)

    timed_sequence = _infer_weighting(tags, named_sequence)
    is_other_weighting = timed_sequence == "unknown" or (
        not is_named and terms.OTHER_WEIGHTING.search(title) is not None
    )
    sequence = timed_sequence or named_sequence or "unknown"
    if named_sequence == "unknown" or is_other_weighting:
        sequence = "unknown"
    why = _describe_evidence(sequence, named_sequence, timed_sequence, name_source)
    denies_contrast = tags.get("ContrastBolusAgentAdministered") == "NO" or (
        bool(terms.NO_CONTRAST.search(title)) and not terms.POST.search(title)
    )
    contrast_evidence = None if denies_contrast else _find_contrast_evidence(tags, title)
    if sequence == "t1" and contrast_evidence:
        sequence, why = "t1c", f"{why} ({contrast_evidence})"

    is_reformat = bool(terms.REFORMAT.search(f"{title} {normalize_text(tags, 'ImageType')}"))
    is_marked_angiography = tags.get("AngioFlag") == "Y" or (_is_projection(tags) and not is_reformat)
    doubt = named_technique or (Technique.ANGIOGRAPHY if is_marked_angiography and not is_named else None)
    is_essential = sequence in ("t1c", "flair") or (
        sequence == "unknown" and bool(contrast_evidence and terms.CONTRAST.search(title))
    )
    if doubt and not is_essential and _is_corroborated(doubt, tags, sequence, named_technique is not None):
        return SeriesType(refusal=doubt)
    image_type = tags.get("ImageType", "").upper()
    is_original = image_type.startswith("ORIGINAL") and "MPR" not in image_type  # `t1_mpr` is an MPRAGE
    return SeriesType(
        sequence,
        why,
        doubt=doubt,
        is_named=is_named,
        is_timed=timed_sequence is not None,
        is_explicit=denies_contrast if sequence == "t1" else is_other_weighting,
        is_derived=image_type.startswith("DERIVED") or (is_reformat and not is_original),
        is_essential=is_essential,
    )


def _is_corroborated(technique: Technique, tags: Tags, sequence: SequenceName, is_in_name: bool) -> bool:
    """Return whether the attributes agree with `technique`, which the name or one attribute suggests."""
    tr_ms, te_ms = _get_number(tags, "RepetitionTime"), _get_number(tags, "EffectiveEchoTime", "EchoTime")
    is_plain_gradient_echo = _is_gradient_echo(tags) and not _get_inversion_time_ms(tags)
    if technique is Technique.LOCALIZER:
        thickness_mm = _get_number(tags, "SliceThickness")
        is_low_resolution = thickness_mm >= 5 or 0 < _get_number(tags, "Rows") < 192
        is_fast = is_plain_gradient_echo and tr_ms < 50
        return is_low_resolution if is_fast else thickness_mm >= 8 and sequence == "unknown"
    is_time_of_flight = is_plain_gradient_echo and 15 <= tr_ms < 50
    if not is_in_name:
        return is_time_of_flight or sequence == "unknown"
    if tags.get("ImageType", "").upper().startswith("DERIVED") and sequence == "unknown":
        return True
    match technique:
        case Technique.DIFFUSION:  # some scanners write a b-value of 0 into every series
            return "DiffusionBValue" in tags and sequence != "t1"
        case Technique.ANGIOGRAPHY:
            return is_time_of_flight or _is_projection(tags) or tags.get("AngioFlag") == "Y"
        case Technique.SUSCEPTIBILITY | Technique.MAP:
            return is_plain_gradient_echo and te_ms > 8
    return False


def _is_converted_mr_slice(tags: Tags) -> bool:
    """Return whether a Secondary Capture is an MR slice with geometry, and not a screenshot."""
    return (
        tags.get("SOPClassUID") == uid.SecondaryCaptureImageStorage
        and tags.get("Modality") == "MR"
        and "ImageOrientationPatient" in tags
    )


def _check_sop_class(tags: Tags) -> str | None:
    # An unregistered SOP Class UID is assumed to come from an anonymiser, and Modality decides.
    sop_class = uid.UID(tags.get("SOPClassUID", ""), validation_mode=0)
    modality = tags.get("Modality", "").upper()
    if sop_class == uid.MediaStorageDirectoryStorage:
        return DICOMDIR
    if sop_class.keyword and sop_class not in MR_SOP_CLASSES and not _is_converted_mr_slice(tags):
        return f"not an MR image: {sop_class.name}"
    if modality not in ("MR", "MRI", "") and not (modality == "OT" and sop_class in MR_SOP_CLASSES):
        code = modality if re.fullmatch("[A-Z]{2,8}", modality) else "unknown"
        return f"not an MR image: the modality is {code}"
    return None


def _list_image_types(tags: Tags) -> list[str]:
    image_types = (tags.get("FrameType") or tags.get("ImageType", "")).upper().split("\\")[2:]
    others = tags.get("ComplexImageComponent", ""), tags.get("AcquisitionContrast", "")
    return [image_type.strip() for image_type in (*image_types, *others)]


def _check_technique(tags: Tags) -> Technique | None:
    image_types = _list_image_types(tags)
    for technique, pattern in terms.IMAGE_TYPES.items():
        if any(map(pattern.fullmatch, image_types)):
            return technique
    return Technique.DIFFUSION if _get_number(tags, "DiffusionBValue") >= 50 else None


def _match_technique(title: str, named_sequence: SequenceName | None) -> Technique | None:
    return _find_first_match(terms.TECHNIQUES, title) or (
        _find_first_match(terms.AMBIGUOUS_TECHNIQUES, title) if named_sequence in (None, "unknown") else None
    )


def _is_projection(tags: Tags) -> bool:
    return any(map(terms.PROJECTION_TYPE.fullmatch, _list_image_types(tags)))


def _is_echo_planar(tags: Tags) -> bool:
    return (
        "EP" in tags.get("ScanningSequence", "")
        or tags.get("EchoPlanarPulseSequence") == "YES"
        or terms.ECHO_PLANAR_SEQUENCE.search(tags.get("SequenceName", "")) is not None
    )


def _is_gradient_echo(tags: Tags) -> bool:
    return "GR" in tags.get("ScanningSequence", "") or tags.get("EchoPulseSequence") == "GRADIENT"


def _is_coarse(tags: Tags) -> bool:
    return _get_number(tags, "PixelSpacing") >= _COARSE_PIXEL_MM


def _describe_evidence(
    sequence: SequenceName, named: SequenceName | None, timed: SequenceName | None, name_source: str
) -> str:
    if sequence == "unknown":
        return "not known as T1, T2 or FLAIR"
    if timed is None:
        return f"by {name_source}"
    if named is None:
        return "by its timing"
    return f"by {name_source} and timing" if named == timed else f"by its timing, against {name_source}"


def _infer_weighting(tags: Tags, named_sequence: SequenceName | None) -> SequenceName | None:
    """Return the weighting that TR, TE and TI imply: `unknown` for proton density or T2*, None if unclear."""
    tr_ms, te_ms = _get_number(tags, "RepetitionTime"), _get_number(tags, "EffectiveEchoTime", "EchoTime")
    ti_ms = _get_inversion_time_ms(tags)
    if not (tr_ms > 0 and te_ms > 0):
        return None
    if te_ms >= 70 and tr_ms >= 1500:
        if ti_ms > 0:
            return "flair" if ti_ms >= 1400 else None
        return None if named_sequence == "flair" else "t2"  # a FLAIR's inversion time is often absent
    if _is_gradient_echo(tags):
        return "t1" if te_ms <= 8 else "unknown" if te_ms >= 15 and named_sequence != "t1" else None
    if te_ms <= 30 and (tr_ms <= 900 or 300 <= ti_ms < 1400):
        return "t1"
    is_spin_echo = tags.get("ScanningSequence") == "SE" or tags.get("EchoPulseSequence") == "SPIN"
    if te_ms <= 40 and tr_ms >= 2000 and not ti_ms and is_spin_echo and named_sequence not in ("t1", "flair"):
        return "unknown"
    return None


def _find_contrast_evidence(tags: Tags, title: str) -> str | None:
    """Return the evidence that a contrast agent was administered, or None."""
    agents = [normalize_text(tags, keyword) for keyword in ("ContrastBolusAgent", "ContrastBolusIngredient")]
    has_agent = any(
        re.search(r"[^\W\d]{2}|^y|[1-9]", agent) and not terms.NO_CONTRAST.search(agent) for agent in agents
    )
    is_administered = tags.get("ContrastBolusAgentAdministered") == "YES"
    if has_agent or is_administered or _get_number(tags, "ContrastBolusVolume") > 0:
        return "an agent is recorded"
    return "described as with contrast" if terms.CONTRAST.search(title) else None


def _find_first_match[Key](patterns: Mapping[Key, re.Pattern[str]], text: str) -> Key | None:
    return next((key for key, pattern in patterns.items() if pattern.search(text)), None)


def _get_inversion_time_ms(tags: Tags) -> float:
    return _get_number(tags, "InversionTimes", "InversionTime")


def _get_number(tags: Tags, *keywords: str) -> float:
    """Return the first value of the first of `keywords` that is numeric, or 0."""
    for keyword in keywords:
        try:
            return float(tags[keyword].partition("\\")[0])
        except KeyError, ValueError:
            continue
    return 0.0
