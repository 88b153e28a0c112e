"""What pathologists call the tumours that TCGA's study codes stand for."""

# With "carcinoma", because "adenocarcinoma" goes whole, and a "carcinoma" left behind would tell the two apart.
_SQUAMOUS = (
    *("squamous", "squamous cell", "squamous carcinoma", "squamous cell carcinoma", "squamous cell ca", "squamoid"),
    *("epidermoid", "epidermoid carcinoma", "scc", "scca", "sqcc", "keratinizing", "keratinising", "basaloid"),
)
_GLANDULAR = ("adenocarcinoma", "adeno", "adenoca", "adc")

SUBTYPE_TERMS: dict[str, tuple[str, ...]] = {
    "kirc": (
        *("clear cell", "clear type", "conventional", "conventional cell", "clear conventional", "conventional clear"),
        *("ccrcc", "hypernephroma", "grawitz"),
    ),
    "kirp": ("papillary", "chromophil", "chromophilic", "prcc", "type 1", "type 2", "type i", "type ii"),
    "kich": ("chromophobe", "chromophobe cell", "chromophobic", "chrcc"),
    "luad": (
        *_GLANDULAR,
        *("bronchioloalveolar", "bronchioloalveolar carcinoma", "bronchoalveolar", "bronchoalveolar carcinoma"),
        *("bac", "lepidic", "acinar", "papillary", "mucinous"),
    ),
    "lusc": _SQUAMOUS,
    "acc": ("adrenocortical", "adrenal cortical carcinoma"),
    "blca": ("urothelial", "transitional cell"),
    "brca": ("ductal carcinoma", "lobular carcinoma", "mammary carcinoma", "idc", "ilc"),
    "cesc": (*_SQUAMOUS, *_GLANDULAR),
    "chol": ("cholangiocarcinoma",),
    "coad": _GLANDULAR,
    "dlbc": ("diffuse large b cell", "dlbcl"),
    "esca": (*_SQUAMOUS, *_GLANDULAR),
    "gbm": ("glioblastoma", "glioblastoma multiforme", "gliosarcoma"),
    "hnsc": (*_SQUAMOUS, "hnscc"),
    "lgg": ("glioma", "low grade glioma", "astrocytoma", "oligodendroglioma", "oligoastrocytoma"),
    "lihc": ("hepatocellular", "hepatocellular carcinoma", "hepatoma", "hcc"),
    "meso": ("mesothelioma",),
    "ov": ("serous", "serous carcinoma", "cystadenocarcinoma", "hgsc"),
    "paad": (*_GLANDULAR, "ductal adenocarcinoma", "pdac"),
    "pcpg": ("pheochromocytoma", "phaeochromocytoma", "paraganglioma"),
    "prad": _GLANDULAR,
    "read": _GLANDULAR,
    "skcm": ("melanoma",),
    "stad": _GLANDULAR,
    "thca": ("papillary", "papillary carcinoma", "papillary thyroid carcinoma", "ptc"),
    "thym": ("thymoma",),
    "ucec": ("endometrioid", "endometrial carcinoma", "serous", *_GLANDULAR),
    "ucs": ("carcinosarcoma", "mixed mullerian", "mmmt"),
    "uvm": ("melanoma",),
}

# A class name that holds one of these words brings the same terms as the code.
SPELLED_OUT = {"clear cell": "kirc", "papillary": "kirp", "chromophobe": "kich", "adeno": "luad", "squamous": "lusc"}
