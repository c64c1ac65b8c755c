import pytest
from pydicom import uid

from brainsieve.errors import Irrelevant
from brainsieve.ingest.sequence_terms import Technique
from brainsieve.ingest.sequences import PixelEvidence, classify_file, classify_series, decide_sequence


def make_timing_tags(scanning, tr_ms, te_ms, ti_ms=""):
    times = {"RepetitionTime": tr_ms, "EchoTime": te_ms, "InversionTime": ti_ms}
    return {"ScanningSequence": scanning} | {keyword: str(value) for keyword, value in times.items()}


@pytest.mark.parametrize(
    ("sequence", "descriptions"),
    [
        ("flair", "Ax T2 FLAIR|t2_tirm_tra_dark-fluid|3D_Brain_VIEW_FLAIR|FLAIR +C|t2_spc_da-fl_sag|AXFLAIR"),
        ("t1c", "AX T1 +C|t1_mprage_sag_KM|T1 POST|3D BRAVO Gad|sT1W_3D_TFE GADO|T1C|T1CE|T1 post perfusion"),
        ("t1c", "T1 AX con contraste|T1 TRA mit Kontrastmittel|T1 MDC|T1 контраст|T1 增强"),
        (
            "t1c",
            "T1 SE AX DOTAREM|AX T1 POST NO FS|T1 gadovist|T1 ProHance|T1 nach KM|T1 apres injection|T1 造影",
        ),
        ("t1c", "T1 +C without FS|T1 POS GD|T1 kontrastli|T1 조영증강|T1 z kontrastem"),
        (
            "t1",
            "T1 ohne KM|T1 nativ|T1 sans gado|T1 NO FS|T1 zonder contrast",
        ),
        ("t1", "T1 bez kontrastu|T1 平扫|T1 non-contrast"),
        ("t1", "T1 senza mdc|T1 без контраста|T1 sem contraste"),
        ("flair", "Blocked unmasked FLAIR local|McKneely FLAIR"),
        (
            "t1",
            "Sag T1 FLAIR|MPRAGE|T1 pre-contrast|T1 w/o contrast|AXT1|T1 posterior fossa|T1 for fMRI|T1 COR",
        ),
        ("t2", "T2W_TSE|Ax T2 PROPELLER|eT2W|t2_tse_tra_512"),
        ("unknown", "|Series 4|AX|頭部|t2_ci3d_tra|T2* GRE|t2_star|STIR|test1|Brain mapping"),
    ],
)
def test_descriptions_name_the_sequence(sequence, descriptions):
    for description in descriptions.split("|"):
        verdict = classify_series({"SeriesDescription": description})
        assert (description, verdict.sequence, verdict.refusal) == (description, sequence, None)


@pytest.mark.parametrize(
    ("tags", "sequence"),
    [
        (make_timing_tags("SE\\IR", 9000, 120, 2500), "flair"),
        (make_timing_tags("SE", 4000, 100), "t2"),
        (make_timing_tags("SE", 500, 10), "t1"),
        (make_timing_tags("GR\\IR", 2300, 3, 900), "t1"),
        (make_timing_tags("SE\\IR", 2000, 20, 800), "t1"),
        (make_timing_tags("SE", 2300, 22), "unknown"),
        (make_timing_tags("SE", 500, 10) | {"ContrastBolusAgent": "Dotarem"}, "t1c"),
        (make_timing_tags("SE", 500, 10) | {"ContrastBolusAgent": "10"}, "t1c"),
        (make_timing_tags("SE", 500, 10) | {"ContrastBolusAgent": "0"}, "t1"),
        (make_timing_tags("SE", 500, 10) | {"ContrastBolusAgent": "NONE"}, "t1"),
        (make_timing_tags("SE", 500, 10) | {"SeriesDescription": "AX T2"}, "t1"),
        (make_timing_tags("SE", 4800, 300) | {"SeriesDescription": "3D FLAIR"}, "flair"),
        (make_timing_tags("SE", "n/a", "nan"), "unknown"),
    ],
)
def test_timing_names_the_sequence_and_overrules_the_description(tags, sequence):
    series_type = classify_series(tags)
    assert (series_type.sequence, series_type.refusal) == (sequence, None)


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"SOPClassUID": uid.CTImageStorage}, "CT Image Storage"),
        ({"Modality": "PT"}, "modality is PT"),
        (make_timing_tags("GR", 3, 1.4) | {"SeriesDescription": "AAHead_Scout", "Rows": "160"}, "localizer"),
        ({"SeriesDescription": "3-pl T2* FGRE loc", "SliceThickness": "10"}, "localizer"),
        ({"ProtocolName": "ep2d_diff_3scan_trace", "SequenceName": "*ep_b0"}, "DWI"),
        (make_timing_tags("SE", 4000, 89) | {"SeriesDescription": "isoDWI", "DiffusionBValue": "0"}, "DWI"),
        ({"SeriesDescription": "nRCBV_reg", "ImageType": "DERIVED\\SECONDARY"}, "computed map"),
        ({"SeriesDescription": "T2", "ScanningSequence": "EP", "PixelSpacing": "2\\2"}, "echo-planar"),
        (make_timing_tags("GR", 25, 3.5) | {"AngioFlag": "Y"}, "angiography"),
        ({"DiffusionBValue": "1000.0"}, "DWI"),
        ({"ImageType": "DERIVED\\PRIMARY\\DIFFUSION\\ADC"}, "DWI"),
        ({"SeriesDescription": "REST1", "ScanningSequence": "EP"}, "fMRI"),
        ({"ScanningSequence": "EP"}, "echo-planar"),
        ({"SeriesDescription": "TOF_3D_multi-slab", "AngioFlag": "Y"}, "angiography"),
        ({"ImageType": "DERIVED\\SECONDARY\\PROJECTION IMAGE"}, "projection"),
        ({"ImageType": "DERIVED\\SECONDARY\\MODULUS SUBTRACT"}, "computed map"),
        (make_timing_tags("GR", 28, 20) | {"SeriesDescription": "t2_swi_tra"}, "SWI"),
        ({"ImageType": "DERIVED\\PRIMARY\\F\\F\\DERIVED"}, "computed map"),
        (make_timing_tags("GR", 25, 3.5) | {"SeriesDescription": "TOF"}, "angiography"),
        (make_timing_tags("EP\\SE", 5000, 90) | {"SeriesDescription": "DWI"}, "DWI"),
        (
            make_timing_tags("SE", 900, 80) | {"SeriesDescription": "3-pl loc", "SliceThickness": "10"},
            "localizer",
        ),
        ({"ImageType": "ORIGINAL\\PRIMARY\\P\\ND"}, "computed map"),
    ],
)
def test_what_is_not_structural_mri_is_refused_with_the_cause(tags, cause):
    assert cause in classify_series(tags).refusal


@pytest.mark.parametrize(
    "tags",
    [
        {"ImageType": "DERIVED\\SECONDARY\\PROJECTION IMAGE", "SeriesDescription": "MPR tra"},
        {"ImageType": "DERIVED\\SECONDARY\\REFORMATTED\\MIP", "SeriesDescription": "Ax Cube FLAIR"},
        {"StudyDescription": "fMRI and DTI study", "SeriesDescription": "anatomy"},
        {"ProtocolName": "BRAIN + MRA + DWI"},
        {"ImageType": "DERIVED\\SECONDARY\\MPR", "Modality": "OT", "SOPClassUID": uid.MRImageStorage},
        {"ScanningSequence": "EP\\SE", "SeriesDescription": "Ax T2 SSFSE"},
    ],
)
def test_odd_headers_do_not_refuse_a_brain(tags):
    assert classify_series(tags).refusal is None


@pytest.mark.parametrize(
    "description",
    [
        "localizer",
        "DWI",
        "TOF",
        "perfusion",
        "swi",
        "T1Map",
        "REST1",
        "3D GADO post perf",
        "gre_field_mapping",
    ],
)
@pytest.mark.parametrize(
    "tags",
    [
        {},
        make_timing_tags("SE", 500, 10),
        make_timing_tags("GR\\IR", 2300, 3, 900),
        make_timing_tags("GR", 8, 3.7),
        make_timing_tags("GR", 25, 3.5) | {"ContrastBolusAgent": "Dotarem", "AngioFlag": "Y"},
        make_timing_tags("SE\\IR", 9000, 120, 2500)
        | {"ImageType": "DERIVED\\SECONDARY", "DiffusionBValue": "0"},
    ],
)
def test_a_name_alone_raises_a_doubt_and_refuses_nothing(tags, description):
    series_type = classify_series(tags | {"SeriesDescription": description, "SliceThickness": "4"})
    assert series_type.refusal is None and series_type.doubt in Technique


@pytest.mark.parametrize(
    ("sequence", "names"),
    [
        (
            "t1",
            "acq-pregad|acq-nogad|acq-postop|rec-postproc|ce-native|ce-none|ce-no|ce-pre|ce-false|ce-nogd",
        ),
        ("t1", "acq-precontrast|acq-mpragepregado|acq-noncontrast|acq-posterior|acq-posttreatment|acq-space"),
        ("t1c", "ce-gad|ce-gadovist|ce-true|acq-post|acq-postgd|acq-ce|acq-mpragegad|rec-postcontrast"),
        ("t1c", "acq-postop_ce-gadolinium|acq-preop_ce-gd|acq-mpragepost"),
    ],
)
def test_bids_entities_tell_contrast(sequence, names):
    for entities in names.split("|"):
        series_type = classify_file(f"/data/sub-1/anat/sub-1_{entities}_T1w.nii.gz", {})
        assert (entities, series_type.sequence, series_type.doubt) == (entities, sequence, None)


@pytest.mark.parametrize(
    ("path", "sidecar", "expected"),
    [
        ("5_t1_mprage_5c.nii", {}, ("t1", None, None)),
        ("5_t1_mprage_post_5.nii", {}, ("t1c", None, None)),
        ("post_t1.nii", {}, ("t1", None, None)),
        ("x.nii", {"RepetitionTime": "9", "EchoTime": "0.1", "InversionTime": "2.5"}, ("flair", None, None)),
        ("x_t1.nii", {"RepetitionTime": "4000", "EchoTime": "100"}, ("t2", None, None)),
        ("x_t1.nii", {"ContrastBolusIngredient": "GADOLINIUM"}, ("t1c", None, None)),
        ("x_t1.nii", {"SeriesDescription": "T1 POST OP"}, ("t1", None, None)),
        ("x_t2.nii", {"DiffusionBValue": "1000"}, ("unknown", Technique.DIFFUSION, None)),
        ("x.nii", {"ArterialSpinLabelingType": "PCASL"}, ("unknown", Technique.PERFUSION, None)),
        (
            "x.nii",
            {"PulseSequenceDetails": "%SiemensSeq%\\ep2d_bold"},
            ("unknown", Technique.ECHO_PLANAR, None),
        ),
        ("ep2d_diff_ADC_20200101_7.nii.gz", {}, ("unknown", None, Technique.DIFFUSION)),
        ("adc_to_flair.nii.gz", {}, ("flair", None, Technique.DIFFUSION)),
        ("head_ct.nii.gz", {}, ("unknown", None, Technique.OTHER_MODALITY)),
        ("sub-dwi/anat/sub-dwi_FLAIR.nii", {}, ("flair", None, None)),
        ("sub-1/anat/sub-1_dwi.nii", {}, ("unknown", None, Technique.DIFFUSION)),
        ("sub-1/dwi/sub-1_dwi.nii", {}, ("unknown", Technique.DIFFUSION, None)),
        ("sub-1/anat/sub-1_T1map.nii", {}, ("unknown", Technique.MAP, None)),
        ("sub-1/anat/sub-1_part-phase_T1w.nii", {}, ("unknown", Technique.MAP, None)),
    ],
)
def test_a_file_is_classified_by_its_whole_name_and_its_sidecar(path, sidecar, expected):
    series_type = classify_file(path, sidecar)
    assert (series_type.sequence, series_type.refusal, series_type.doubt) == expected


def make_evidence(sequence, pixel_mm=1.0, *, lacks_scalp=False):
    """`sequence` may also be `pd`, which the anatomy model takes for FLAIR."""
    probabilities = dict.fromkeys(("t1", "t1c", "t2", "flair"), 0.01) | {
        sequence.replace("pd", "flair"): 0.97
    }
    ratios = {"t2": (0.7, 2.5), "pd": (0.8, 1.3)}.get(sequence, (0.2, 1.3))
    return PixelEvidence(
        probabilities, *ratios, 1.1, pixel_mm, is_interpolated=False, is_stack=True, lacks_scalp=lacks_scalp
    )


@pytest.mark.parametrize(
    ("tags", "pixels", "expected"),
    [
        ({}, make_evidence("flair"), ("flair", True, False)),
        ({}, make_evidence("pd"), ("unknown", True, False)),
        (make_timing_tags("SE", 2300, 22), make_evidence("flair"), ("unknown", True, False)),
        ({"SeriesDescription": "T2* GRE"}, make_evidence("t2"), ("unknown", True, False)),
        ({"SeriesDescription": "FLAIR"}, make_evidence("pd"), ("flair", False, False)),
        (make_timing_tags("SE", 500, 10), make_evidence("t1c"), ("t1c", False, False)),
        ({"SeriesDescription": "T1 +C"}, make_evidence("t1"), ("t1c", True, False)),
        ({"SeriesDescription": "T2"}, make_evidence("flair"), ("flair", True, False)),
        ({"SeriesDescription": "FLAIR"}, make_evidence("t1"), ("t1", True, False)),
        (make_timing_tags("SE", 4000, 100), make_evidence("flair"), ("t2", True, False)),
        ({}, make_evidence("t1", 2), ("t1", True, False)),
        ({}, make_evidence("t2", 2), ("t2", False, True)),
        (make_timing_tags("SE", 4000, 100), make_evidence("t2", 2), ("t2", True, True)),
        ({}, make_evidence("flair", 2, lacks_scalp=True), ("flair", False, True)),
        ({}, make_evidence("t1", 3), ("t1", True, True)),
        ({"SeriesDescription": "T2"}, make_evidence("t2", 3), ("t2", True, False)),
        ({"SeriesDescription": "ADC"}, make_evidence("t2"), ("unknown", True, True)),
        ({"SeriesDescription": "ADC"}, make_evidence("t1c", 2), ("t1c", False, True)),
    ],
)
def test_header_and_pixels_decide_together(tags, pixels, expected):
    decision = decide_sequence(classify_series(tags), pixels)
    assert (decision.sequence, decision.is_confirmed, decision.doubt is not None) == expected


@pytest.mark.parametrize(
    ("description", "pixels"),
    [
        ("ADC", make_evidence("t2", 2)),
        ("perfusion", make_evidence("t1", 3)),
        ("CBV", make_evidence("pd")),
        ("", make_evidence("pd", 3)),
        ("", make_evidence("flair", 3, lacks_scalp=True)),
    ],
)
def test_two_weak_signs_leave_a_series_out(description, pixels):
    with pytest.raises(Irrelevant):
        decide_sequence(classify_series({"SeriesDescription": description}), pixels)
