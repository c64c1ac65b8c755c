"""Reading registries' files, and mapping their diagnoses to labels."""

import csv
import io
from datetime import date, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from brainsieve.errors import BrainsieveError
from brainsieve.ingest.diagnoses import tables
from brainsieve.ingest.diagnoses.mapping import map_diagnosis
from brainsieve.ingest.diagnoses.tables import read_diagnoses, read_site_terms
from brainsieve.schema.diagnoses import RowCause
from tests.diagnoses import build_table_file, build_workbook

# The texts for each outcome, separated by vertical bars.
TEXTS_BY_OUTCOME = {
    "glioma": "Glioblastoma, IDH-wildtype|GBM|glioblastoma multiforme (WHO grade IV)|9440/3|M9440/3|94403"
    "|9440|C71.1 9440/3|C71.9 - Glioblastoma, NOS|Astrocytoma, IDH-mutant, CNS WHO grade 2|Low-grade glioma"
    "|Oligodendroglioma, IDH-mutant and 1p/19q-codeleted|Diffuse midline glioma, H3 K27-altered|gliosarcoma"
    "|Glioblastoma, IDH1 negative, MGMT unmethylated|Glioma, not otherwise specified|Pilocytic astrocytoma"
    "|Glioblastoma\u00a0\u2013 IDH\u2011wildtype"
    "|recurrent left frontal glioblastoma|Glioma of the optic nerve"
    "|Diffuse hemispheric glioma, H3 G34-mutant",
    "meningioma": "D32.0|d320|D32|D32,0|D32.9|9530/0|9539/1 C70.0|Atypical meningioma, WHO grade II"
    "|Méningioma|left sphenoid wing meningioma|D32.0 Benign neoplasm of cerebral meninges|Fibrous meningioma",
    "pituitary": "D35.2|pituitary|Pituitary adenoma|Non-functioning pituitary macroadenoma|PitNET|8272/0"
    "|8140/0 C75.1|prolactinoma|Benign neoplasm of pituitary gland|Pituitary neuroendocrine tumour (PitNET)",
    "schwannoma": "vestibular schwannoma|Acoustic neuroma|D33.3|9560/0|C72.4 9560/0",
    "metastasis": "C79.3|C79.31|C7931|Brain metastases|metastasis from lung"
    "|Lung cancer with brain metastases|C34.1, C79.31|8140/6 C71.9"
    "|Metastatic adenocarcinoma (breast primary)|Pituitary metastasis|Metastatic melanoma"
    "|Secondary malignant neoplasm of brain",
    "lymphoma": "Primary CNS lymphoma|Diffuse large B-cell lymphoma|9680/3 C71.0|C83.390|C83.3 C71.9",
    "craniopharyngioma": "9351/1 C75.1|Adamantinomatous craniopharyngioma|D44.4",
    "glioneuronal": "Ganglioglioma",
    "choroid_plexus": "choroid_plexus|Choroid plexus papilloma",
    "tumor": "C71.9|C719|C71.x|C71|D43.2|C70.0|Brain tumour|tumor|8000/3 C71.9|8815/1 D32.0|germinoma"
    "|9064/3 C75.1|Malignant neoplasm of brain, unspecified|Neoplasm of uncertain behaviour of brain",
    "no_tumor": "normal|Normal.|no_tumor|No tumour|Normal brain MRI|no evidence of tumor"
    "|Unremarkable; no tumour",
    RowCause.UNCERTAIN_DIAGNOSIS: "no evidence of glioma|?meningioma|meningioma?|glioma vs metastasis"
    "|r/o glioma|R/O meningioma|glioma/metastasis|glioma excluded|suspected glioma|normal?|not normal"
    "|no residual tumour|family history of glioma|no evidence of malignancy|Z85.841 glioma|9440/3 meningioma"
    "|glioma: 0|glioma (-)|non-glioma|s/p meningioma resection|glioma negative"
    "|glioma \u2717|~glioma|glioma 50%|no",
    RowCause.UNKNOWN_DIAGNOSIS: "V.a. glioma|kein glioma|нет glioma|D32.0 A|D32.0V|father had a glioma|xyz"
    "|consistent with glioma|mass|abnormal|glioma screening|none|normal D32.0",
    RowCause.NOT_A_TUMOR: "Multiple sclerosis|G35|I63.9|stroke|normal pressure hydrocephalus|gliosis"
    "|meningitis|Pituitary cyst|9121/0 C71.1",
    RowCause.OUTSIDE_BRAIN: "C50.9|D32.1|C72.0|spinal meningioma|Breast cancer|liver metastases|9560/0 C47.1"
    "|C83.3|9680/3 C77.0|8140/3|melanoma|metastatic breast carcinoma|9530/0 C70.1|Lung tumour",
}


def read_outcomes(content, **options):
    """Return each row's identifier, label and date, or its cause."""
    rows = read_diagnoses(build_table_file(content), options.get("site_terms", {}), ())
    return [
        row.outcome if isinstance(row.outcome, RowCause) else (row.value, row.outcome.label, row.outcome.date)
        for row in rows
    ]


@pytest.mark.parametrize(("expected", "texts"), TEXTS_BY_OUTCOME.items(), ids=list(TEXTS_BY_OUTCOME))
def test_codes_and_names_map_to_labels(expected, texts):
    outcomes = {text: map_diagnosis([text], {}, ()) for text in texts.split("|")}
    assert outcomes == dict.fromkeys(outcomes, expected)


@pytest.mark.parametrize(
    "template", ["no evidence of {}", "?{}", "{} unlikely", "cannot exclude {}", "mother: {}", "{} verneint"]
)
def test_a_negated_or_uncertain_diagnosis_gives_no_type(template):
    texts = [text for key, texts in TEXTS_BY_OUTCOME.items() if type(key) is str for text in texts.split("|")]
    outcomes = {text: map_diagnosis([template.format(text)], {}, ()) for text in texts}
    labels = {text: outcome for text, outcome in outcomes.items() if not isinstance(outcome, RowCause)}
    negated_tumors = {"tumor": "no_tumor", "Brain tumour": "no_tumor"}
    assert labels == (negated_tumors if template == "no evidence of {}" else {})


def test_site_labels_and_a_map_take_precedence():
    site_labels = ["vestibular_schwannoma", "schwannoma", "epidermoid"]
    for text, expected in (
        ("Left vestibular schwannoma, 9560/0", "vestibular_schwannoma"),
        ("trigeminal schwannoma", "schwannoma"),
        ("Epidermoid", "epidermoid"),
        ("no epidermoid", RowCause.UNCERTAIN_DIAGNOSIS),
    ):
        assert map_diagnosis([text], {}, site_labels) == expected
    rows = [["Meningeom", "Meningioma"], ["C71.9", "glioma"], ["G35", "normal"], [17, "Colloid cyst"]]
    body = "".join(f"{term};{label}\n" for term, label in rows)
    for content in (body, f"Diagnosis;Label\n{body}", build_workbook(map=[["term", "label"], *rows])):
        site_terms = read_site_terms(build_table_file(content))
        outcomes = read_outcomes(
            "mrn,dx\n1,MENINGEOM\n2,c719\n3,G35\n4,17\n5,?Meningeom", site_terms=site_terms
        )
        assert [outcome[1] for outcome in outcomes[:4]] == [
            "meningioma",
            "glioma",
            "no_tumor",
            "colloid_cyst",
        ]
        assert outcomes[4] is RowCause.UNCERTAIN_DIAGNOSIS
    for content, message in (
        ("a,glioma\nA,normal", "row 2: an earlier row"),
        ("term,label\na,", "row 2: a label"),
    ):
        with pytest.raises(BrainsieveError, match=message):
            read_site_terms(build_table_file(content))


@given(
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    delimiter=st.sampled_from(",;\t"),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    title=st.sampled_from([[], [["Diagnosis"], []], [["Tumour registry, 2024"], ["Exported by", "x"]]]),
    header=st.sampled_from([("patient_id", "diagnosis", "date"), ("MRN", "Final Diagnosis ", "Date of Dx")]),
    date_format=st.sampled_from(
        ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%d-%b-%y", "%Y%m%d", "%m/%d/%y %H:%M"]
    ),
)
@settings(max_examples=40)
def test_a_csv_file_reads_alike_however_it_is_saved(encoding, delimiter, newline, title, header, date_format):
    days = [date(2021, 3, 4), date(2019, 11, 25)]
    rows = [
        ("Ré1", "Glioblastoma,\nIDH-wildtype", days[0].strftime(date_format)),
        ("007", "D32.0", days[1].strftime(date_format)),
    ]
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(
        [*title, header, *rows]
    )
    content = text.getvalue().replace("\n", newline).encode(encoding)
    assert read_outcomes(content) == [("Ré1", "glioma", "2021-03-04"), ("007", "meningioma", "2019-11-25")]


def test_each_sheet_of_a_workbook_is_read_with_its_numbers_and_dates():
    content = build_workbook(
        Legend=[["code", "diagnosis"], ["D32", "meningioma"]],
        Old=[
            ["Registry"],
            [],
            [None, "Patient ID", "Morphology", "Topography", "Diagnosis date"],
            [None, 12345, 94403, "C71.1", datetime(2020, 3, 4, 9, 30)],
            [None, "007", date(9560, 3, 1), "C72.4", 43831],
            [None, 12345678901234567, "9440/3", None, None],
            [None, "P4", "9560/0", "C47.1", None],
        ],
        New=[["accession", "diagnosis"], ["A1", "normal"]],
    )
    assert read_outcomes(content) == [
        ("12345", "glioma", "2020-03-04"),
        ("007", "schwannoma", "2020-01-01"),
        RowCause.ROUNDED_IDENTIFIER,
        RowCause.OUTSIDE_BRAIN,
        ("A1", "no_tumor", None),
    ]
    rows = read_diagnoses(build_table_file(content), {}, ())
    assert [(row.sheet, row.line) for row in rows] == [
        ("Old", 4),
        ("Old", 5),
        ("Old", 6),
        ("Old", 7),
        ("New", 2),
    ]
    assert [row.outcome.may_lack_zeros for row in rows[:2]] == [True, False]


def test_unusable_cells_are_reported_by_cause():
    rows = [
        "1.23457E+11,GBM,",
        "1.2345E+04,GBM,",
        "12.0,GBM,N/A",
        '"=""012""",GBM,2020-03',
        ",GBM,",
        "P,,",
        "P,GBM,2020",
        "P,GBM,31/02/2020",
        "P,GBM,9999-12-31",
    ]
    assert read_outcomes("\n".join(["patient_id,diagnosis,date", *rows])) == [
        RowCause.ROUNDED_IDENTIFIER,
        ("12345", "glioma", None),
        ("12", "glioma", None),
        ("012", "glioma", "2020-03-15"),
        RowCause.NO_IDENTIFIER,
        RowCause.NO_DIAGNOSIS,
        *[RowCause.INVALID_DATE] * 3,
    ]


def test_a_heading_settles_the_order_of_day_and_month():
    for order, expected in (("dd/mm", "2020-04-03"), ("MM/DD", "2020-03-04")):
        assert read_outcomes(f"mrn,dx,Date ({order}/yyyy)\nP,GBM,03/04/2020") == [("P", "glioma", expected)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("mrn,dx,date\nP,GBM,01/01/2020\nQ,GBM,03/04/2020", "row 3: the date is ambiguous.*no date"),
        ("mrn,dx,date\nP,GBM,13/01/2020\nP,GBM,01/13/2020\nQ,GBM,03/04/2020", "row 4: .*both orders"),
        ("mrn,dx,Date of birth,OP date\nP,GBM,1960-02-03,2020-03-04", "'OP date' may be the date"),
        ("name,diagnosis\nP,GBM", "one of accession, patient_id and source"),
        ("mrn,diagnosis\nP,Glioblastoma, IDH-wildtype", "line 2: 3 cells"),
        ("mrn,diagnosis\n" + "P,GBM\n" * 4, "over 3 rows"),
        ("", "no rows"),
        (b"PK\x03\x04 truncated", "damaged"),
        (b"\xd0\xcf\x11\xe0 truncated", "damaged"),
        (b"\x89PNG\0", "not UTF-8 text"),
    ],
)
def test_an_ambiguous_or_damaged_file_is_refused_with_the_cause(content, message, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROW_COUNT", 3)
    with pytest.raises(BrainsieveError, match=message):
        read_outcomes(content)
