"""Codes and English terms of brain tumours. Patterns match lower-case ASCII words between single spaces."""

from brainsieve.schema.findings import UNSURE_TYPE

METASTASIS = "metastasis"


def _build_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


# ICD-10 and ICD-O-3 topography, by prefix without the dot. The value is the type that the site implies.
BRAIN_SITE_CODES = {
    **dict.fromkeys(
        _build_word_set(
            "c70 c71 c722 c723 c724 c725 c752 c753 d330 d331 d332 d354 d42 d430 d431 d432 d433 d445 d496"
        ),
        UNSURE_TYPE,
    ),
    **dict.fromkeys(("c751", "d352", "d443"), "pituitary"),
    **dict.fromkeys(("d353", "d444"), "craniopharyngioma"),
    "d32": "meningioma",
    "d333": "schwannoma",
    "c793": METASTASIS,
    "c83390": "lymphoma",
}
SPINAL_MENINGES_CODES = ("c701", "d321", "d421")

# ICD-O-3 morphology, as inclusive ranges.
MORPHOLOGY_CODES = {
    "glioma": "9380-9382 9384-9385 9400-9401 9410-9411 9420-9425 9430-9431 9440-9445 9450-9451 9460",
    "meningioma": "9530-9539",
    "pituitary": "8271-8272",
    "schwannoma": "9560",
    "lymphoma": "9590-9729",
    "ependymoma": "9383 9391-9393 9396",
    "medulloblastoma": "9470-9472 9474-9477",
    "craniopharyngioma": "9350-9352",
    "hemangioblastoma": "9161",
    "glioneuronal": "9412-9413 9492-9493 9505-9506 9509",
    "choroid_plexus": "9390",
    "pineal": "9360-9362 9395",
    UNSURE_TYPE: "9432 9473 9478 9508",
}
VASCULAR_MALFORMATION_CODES = range(9120, 9126)

_TUMOR = "(?:tumou?r|neoplasm)"
TYPE_PATTERNS = {
    "glioma": "(?:gli|glioblast|gliosarc|(?:xantho|oligo)?astrocyt|oligodendrogli|astroblast)omas?"
    f"|gliomatosis|gbm|hgg|lgg|dipg|pxa|glial {_TUMOR}",
    "meningioma": "meningiomas?|meningiomatosis",
    "pituitary": f"pituitary (?:gland |neuroendocrine )?(?:(?:macro |micro )?adenomas?|carcinoma|{_TUMOR})"
    f"|(?:adenoma|{_TUMOR}) of (?:the )?pituitary|(?:macro|micro)adenomas?|pitnet"
    "|(?:macro|micro)?prolactinoma|(?:somato|lacto|cortico|gonado|thyro)troph adenoma",
    "schwannoma": "schwannomas?|neurinomas?|neurilemm?omas?|acoustic neuromas?",
    METASTASIS: "metasta(?:sis|ses|tic)|mets|secondary malignant neoplasm",
    "lymphoma": "lymphomas?|pcnsl|dlbcl",
    "ependymoma": "(?:sub)?ependymomas?",
    "medulloblastoma": "medulloblastomas?",
    "craniopharyngioma": "craniopharyngiomas?",
    "hemangioblastoma": "ha?emangioblastomas?",
    "glioneuronal": "ganglio(?:gli|cyt)omas?|neurocytomas?|dnet"
    f"|(?:glioneuronal|dysembryoplastic neuroepithelial) {_TUMOR}",
    "choroid_plexus": f"choroid plexus (?:papilloma|carcinoma|{_TUMOR})",
    "pineal": f"pineo(?:cyt|blast)omas?|pineal parenchymal {_TUMOR}",
    UNSURE_TYPE: "germinomas?|pituicytomas?|atrt|teratoid rhabdoid",
}
# Tumours of any organ: `UNSURE_TYPE` beside one of `BRAIN_WORDS`, and else not located in the brain.
GENERIC_TUMOR_WORDS = _build_word_set(
    """cancer carcinoma adenocarcinoma adenoma melanoma sarcoma chordoma chondrosarcoma teratoma
    neuroblastoma hemangiopericytoma haemangiopericytoma neurofibroma fibrous leukemia leukaemia myeloma
    nsclc sclc rcc"""
)
TUMOR_WORDS = _build_word_set("tumor tumors tumour tumours neoplasm neoplasms")

BRAIN_WORDS = _build_word_set(
    """brain cerebral cerebrum cerebri intracranial intracerebral cns supratentorial infratentorial
    hemisphere hemispheric frontal parietal temporal occipital frontoparietal frontotemporal temporoparietal
    bifrontal parietooccipital insula insular thalamus thalamic hypothalamic ganglia callosum cerebellum
    cerebellar vermis brainstem pons pontine midbrain tectal ventricle ventricles intraventricular pineal
    pituitary sella sellar suprasellar parasellar sellae meninges meningeal leptomeningeal dura dural falx
    falcine parafalcine parasagittal convexity tentorial tentorium cerebellopontine cpa cranial vestibular
    acoustic trigeminal"""
)
OTHER_SITE_WORDS = _build_word_set(
    """spine spinal cord vertebral cauda filum myxopapillary cervical thoracic lumbar sacral lung lungs
    pulmonary bronchus breast liver hepatic kidney renal adrenal colon colorectal rectum rectal stomach
    gastric pancreas pancreatic oesophagus esophagus esophageal oesophageal prostate bladder ovary ovarian
    uterus endometrial cervix testis testicular thyroid skin cutaneous bone skull scalp orbit orbital nasal
    lymph node nodes nodal mediastinal peritoneal peripheral systemic"""
)
# A text is accepted only if each word is known, so an unforeseen negation cannot give a label.
QUALIFIER_WORDS = _build_word_set(
    """of the in to from and with left right lt rt l r bilateral midline anterior posterior superior
    inferior medial lateral middle upper lower third fourth deep central lobe lobes region fossa base stem
    gland angle basal corpus optic pathway chiasm nerve nerves nervous system sheath sphenoid sphenoidal
    wing ridge olfactory groove planum sphenoidale tuberculum clinoid clinoidal petrous petroclival clival
    cavernous sinus foramen magnum jugular intracanalicular internal auditory canal iac facial axial extra
    intra intrinsic overlapping lesion lesions mass who grade gr i ii iii iv low high benign malignant
    atypical anaplastic primary secondary origin recurrent recurrence residual progressive multiple
    multifocal multicentric single solitary confirmed proven biopsy histologically histology pathology
    diagnosis newly diagnosed known incidental type subtype variant features component nos nec unspecified
    other parts adult pediatric paediatric infant childhood juvenile icd m idh wildtype wild wt mutant
    mutated mutation altered codeleted codeletion co deleted deletion methylated unmethylated amplified
    amplification activated fusion positive promoter mgmt atrx tert egfr braf mapk myb wnt shh zfta rela pfa
    pfb group molecular multiforme diffuse infiltrating infiltrative pilocytic pilomyxoid piloid pleomorphic
    gemistocytic fibrillary protoplasmic subependymal giant cell cells small large clear epithelioid
    angiocentric chordoid mixed astrocytic oligodendroglial desmoplastic nodular classic dysplastic rosette
    forming meningothelial fibroblastic transitional psammomatous angiomatous microcystic secretory
    metaplastic papillary rhabdoid lymphoplasmacyte rich invasive invasion plaque en calcified cystic solid
    necrosis enhancing cellular ancient adamantinomatous functioning functional secreting nonfunctioning
    nonfunctional silent null prolactin growth hormone gh acth somatotroph lactotroph corticotroph
    gonadotroph thyrotroph plurihormonal lineage neuroendocrine embryonal germ b t squamous ductal poorly
    moderately well differentiated disease"""
)
# Phrases that negate or doubt something else than the tumour.
NEUTRAL_PATTERN = (
    "not otherwise specified|not elsewhere classified|(?:uncertain or )?(?:uncertain|unknown) behaviou?r"
    "|unknown primary|except lobes|triple negative|non (?:functioning|functional|secreting|secretory"
    "|hodgkin(?: s|s)?|small|wnt|shh|enhancing|codeleted|mutant|mutated|methylated)"
    r"|(?:not|no|without) (?:1p 19q )?(?:co ?delet\w+|methylat\w+)"
    r"|(?:idh\d?|mgmt|atrx|tert|egfr|braf|ebv|r132h|v600e) (?:negative|not \w+)"
)
# These two select only the cause that is reported for a text without a label.
UNCERTAIN_PATTERN = (
    "no|not|non|without|negative|absent|free|exclu\\w+|rul\\w+ out|r o|vs|versus|or|possibl\\w+|probabl\\w+"
    "|(?:un)?likely|susp\\w+|query|presum\\w+|favou?r\\w*|suggest\\w+|concern\\w*|differential|ddx|mimic\\w*"
    "|history|hx|s p|post|resected|z\\d\\d+"
)
NON_NEOPLASTIC_PATTERN = (
    "stroke|infarct\\w*|ischa?emi\\w+|ha?emorrhage|ha?ematoma|aneurysm|malformation|cavernoma|sclerosis|ms"
    "|demyelinat\\w+|abscess|\\w+itis|cyst|gliosis|epilepsy|seizures?|migraine|headaches?|dementia|atrophy"
    "|hydrocephalus|trauma|injury|pseudotumou?r|radionecrosis"
)
# The whole text must match.
NORMAL_PATTERN = (
    "(?:(?:brain |head )?mri (?:brain )?)?"
    "(?:normal|unremarkable|healthy|negative|within normal limits|nad|wnl)"
    "(?: (?:brain|head|mri|mr|scan|study|exam|examination|findings?|control|of|the))*"
    f"|(?:no|no evidence of|no signs? of|negative for|non) ?(?:brain |intracranial )?{_TUMOR}s?"
    "|no (?:intracranial )?abnormalit(?:y|ies)(?: detected| seen)?"
)
