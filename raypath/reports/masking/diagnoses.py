"""The names of diagnoses: what a class may be called, and what pathologists write for it."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Diagnosis:
    """One diagnosis, in small letters.

    Attributes:
        codes: TCGA study codes, OncoTree codes and abbreviations that a class may be called.
        names: What reports call it. A class whose name holds one of these is this diagnosis too.
        variants: Words that are deleted with it, but that alone do not name it.
    """

    codes: tuple[str, ...]
    names: tuple[str, ...]
    variants: tuple[str, ...]


def _diagnosis(codes: str, names: str, variants: str = "") -> Diagnosis:
    """Builds an entry from codes between spaces and terms between commas. "a [b]" stands for both "a" and "a b"."""
    return Diagnosis(tuple(codes.split()), _terms(names), _terms(variants))


def _terms(listed: str) -> tuple[str, ...]:
    terms = []
    for term in filter(None, listed.split(", ")):
        stem, _, ending = term.partition(" [")
        terms.append(stem)
        if ending:
            terms.append(f"{stem} {ending.removesuffix(']')}")
    return tuple(terms)


# An adjective is listed with "carcinoma" too: "adenocarcinoma" goes whole, and a "carcinoma" left behind would tell
# the two apart. Renal carcinomas are the exception, since all of them leave the same "renal cell carcinoma".
_GLANDULAR = "adenocarcinoma, adeno, adenoca, adc"
_RENAL_CARCINOMAS = (
    _diagnosis(
        "kirc ccrcc sccrcc",
        "clear cell, ccrcc, hypernephroma, grawitz",
        "clear type, conventional [cell], clear conventional, conventional clear",
    ),
    _diagnosis("kirp prcc", "papillary, chromophil, prcc", "chromophilic, type 1, type 2, type i, type ii"),
    _diagnosis("kich chrcc crcc", "chromophobe [cell], chrcc", "chromophobic"),
    _diagnosis("ccprc ccprcc", "clear cell papillary"),
    _diagnosis("cdrcc", "collecting duct, bellini"),
    _diagnosis("trcc", "xp11, mit family", "translocation"),
    _diagnosis("mtscc", "mucinous tubular [and spindle cell]"),
    _diagnosis("fhrcc", "fh deficient, fumarate hydratase deficient, hlrcc"),
    _diagnosis("urcc", "unclassified renal cell", "unclassified"),
)
_RENAL_CARCINOMA = _diagnosis("rcc nccrcc", "renal cell carcinoma, renal carcinoma, rcc", "renal cell ca")

_OTHER_DIAGNOSES = (
    # Many organs
    _diagnosis(
        "scc sqcc scca lusc hnsc hnscc oscc ocsc ophsc opscc lxsc hphsc snsc cesc escc esca cscc ansc blsc vsc pscc",
        "squamous [cell], squamous carcinoma, squamous cell carcinoma, epidermoid [carcinoma], scc, scca, sqcc",
        "squamous cell ca, squamoid, keratinizing, keratinising, basaloid",
    ),
    _diagnosis(
        "ac adca adnos coad read coadread crc stad egc gej esca eac paad pdac prad cead ecad cesc ucec blad gbad apad "
        "macr dstad istad mstad tstad",
        _GLANDULAR,
    ),
    _diagnosis("luas ceas paasc asc", "adenosquamous [carcinoma]"),
    _diagnosis(
        "net nec netnos necnos lnet lune lcnec panet pnet ginet prne",
        "neuroendocrine [carcinoma], neuroendocrine tumor, neuroendocrine tumour",
        "large cell neuroendocrine carcinoma, lcnec",
    ),
    _diagnosis("luca aluca", "carcinoid [tumor], carcinoid tumour"),
    _diagnosis("mov macr mstad immc cemu maap", "mucinous carcinoma, mucinous adenocarcinoma", "mucinous, colloid"),
    _diagnosis("srcc ssrcc srccr", "signet ring [cell], signet ring cell carcinoma, poorly cohesive [carcinoma]"),
    _diagnosis("", "adenoma", "adenomatous"),
    _diagnosis("", "papilloma"),
    # Kidney and adrenal gland
    _diagnosis("rocy ro", "oncocytoma"),
    _diagnosis("raml", "angiomyolipoma"),
    _diagnosis("wt", "wilms [tumor], nephroblastoma"),
    _diagnosis("acc aca", "adrenocortical [carcinoma], adrenal cortical carcinoma", "adrenal cortical adenoma"),
    _diagnosis("pcpg phc pgng", "pheochromocytoma, phaeochromocytoma, paraganglioma"),
    _diagnosis("nbl gnbl", "neuroblastoma, ganglioneuroblastoma"),
    # Lung, pleura and thymus
    _diagnosis(
        "luad adc lais",
        f"{_GLANDULAR}, bronchioloalveolar [carcinoma]",
        "bronchoalveolar [carcinoma], bac, lepidic, acinar, papillary, mucinous",
    ),
    _diagnosis("sclc csclc", "small cell [carcinoma], small cell lung carcinoma, oat cell [carcinoma], sclc"),
    _diagnosis("nsclc nsclcpd", "non small cell [carcinoma], non small cell lung carcinoma, nsclc"),
    _diagnosis("lclc lcc", "large cell carcinoma", "large cell, large cell undifferentiated carcinoma"),
    _diagnosis("meso plmeso plemeso plbmeso plsmeso pemeso", "mesothelioma"),
    _diagnosis("thym", "thymoma"),
    _diagnosis("thyc", "thymic carcinoma"),
    # Breast
    _diagnosis(
        "idc nst brca mdlc",
        "ductal [carcinoma], duct carcinoma, idc, no special type",
        "ductal adenocarcinoma, carcinoma of no special type, nst, mammary carcinoma",
    ),
    _diagnosis("ilc brca mdlc", "lobular [carcinoma], ilc"),
    _diagnosis("dcis", "ductal carcinoma in situ, intraductal carcinoma, dcis"),
    _diagnosis("lcis", "lobular carcinoma in situ, lcis"),
    _diagnosis("mbc", "metaplastic carcinoma", "metaplastic"),
    _diagnosis("fa", "fibroadenoma"),
    _diagnosis("bpt blpt mpt", "phyllodes [tumor], phyllodes tumour"),
    _diagnosis("tnbc", "triple negative, tnbc"),
    # Head and neck
    _diagnosis("oscc ocsc hnsc hnscc opscc ophsc", "oscc, hnscc, opscc", "verrucous carcinoma"),
    _diagnosis("olk", "leukoplakia, leucoplakia, erythroplakia"),
    _diagnosis("olp", "lichen planus"),
    _diagnosis("osmf", "submucous fibrosis"),
    _diagnosis("npc", "nasopharyngeal carcinoma, npc"),
    _diagnosis("acyc adcc acc", "adenoid cystic [carcinoma]"),
    _diagnosis("mucc mec", "mucoepidermoid [carcinoma]"),
    _diagnosis("accc", "acinic cell [carcinoma]"),
    _diagnosis("sdca", "salivary duct carcinoma"),
    _diagnosis("pada", "pleomorphic adenoma"),
    _diagnosis("", "warthin [tumor]"),
    _diagnosis("", "ameloblastoma"),
    # Thyroid
    _diagnosis("thca thpa ptc", "papillary thyroid carcinoma, ptc", "papillary [carcinoma], papillary microcarcinoma"),
    _diagnosis("thfo ftc", "follicular carcinoma, follicular thyroid carcinoma, ftc", "follicular"),
    _diagnosis("fta", "follicular adenoma"),
    _diagnosis("thme mtc cmc mrc", "medullary carcinoma, medullary thyroid carcinoma, mtc", "medullary"),
    _diagnosis("thap atc", "anaplastic carcinoma, anaplastic thyroid carcinoma", "anaplastic"),
    _diagnosis("thhc", "hurthle cell [carcinoma], oncocytic carcinoma"),
    _diagnosis("niftp", "niftp"),
    # Digestive tract, liver and pancreas
    _diagnosis("dstad", "diffuse type"),
    _diagnosis("istad", "intestinal type"),
    _diagnosis("gist", "gastrointestinal stromal tumor, gastrointestinal stromal tumour, gist"),
    _diagnosis("ta", "tubular adenoma"),
    _diagnosis("tva", "tubulovillous [adenoma], villous adenoma"),
    _diagnosis("ssa ssl tsa", "sessile serrated [adenoma], sessile serrated lesion, serrated adenoma"),
    _diagnosis("hp", "hyperplastic polyp"),
    _diagnosis("", "barrett"),
    _diagnosis("", "crohn"),
    _diagnosis("", "ulcerative colitis"),
    _diagnosis("lihc hcc hccihch", "hepatocellular [carcinoma], hepatoma, hcc"),
    _diagnosis("chol ihch ehch phch icc cca hccihch", "cholangiocarcinoma"),
    _diagnosis("flc", "fibrolamellar [carcinoma]"),
    _diagnosis("lihb", "hepatoblastoma"),
    _diagnosis("liad hca", "hepatocellular adenoma, hepatic adenoma"),
    _diagnosis("paad pdac", "ductal adenocarcinoma, pdac"),
    _diagnosis("paac", "acinar cell carcinoma"),
    _diagnosis("ipmn", "intraductal papillary mucinous neoplasm, ipmn"),
    _diagnosis("mcn", "mucinous cystic neoplasm"),
    _diagnosis("spn", "solid pseudopapillary [neoplasm]"),
    # Ovary, uterus and cervix
    _diagnosis(
        "ov soc hgsoc hgsc lgsoc lgsc usc ucec",
        "serous [carcinoma], serous adenocarcinoma, cystadenocarcinoma, hgsc, lgsc",
        "papillary serous [carcinoma], high grade serous [carcinoma], low grade serous [carcinoma]",
    ),
    _diagnosis("ucec uec eov eec enoc ec", "endometrioid [carcinoma], endometrioid adenocarcinoma"),
    _diagnosis("ucec", "endometrial carcinoma, endometrial adenocarcinoma"),
    _diagnosis("ccov uccc cecc ccoc occc ccc", "", "clear cell [carcinoma], clear cell adenocarcinoma"),
    _diagnosis("ucs ocs mmmt", "carcinosarcoma, mixed mullerian [tumor], mmmt"),
    _diagnosis("grct", "granulosa cell tumor, granulosa cell tumour"),
    _diagnosis("ess lgess hgess", "endometrial stromal sarcoma"),
    _diagnosis(
        "cin cin1 cin2 cin3 hsil lsil",
        "intraepithelial neoplasia, squamous intraepithelial lesion, cin, hsil, lsil",
        "cin1, cin2, cin3, cin 1, cin 2, cin 3, cin i, cin ii, cin iii",
    ),
    # Prostate, bladder and testis
    _diagnosis("prad", "prostatic adenocarcinoma, acinar adenocarcinoma"),
    _diagnosis("bph", "prostatic hyperplasia, nodular hyperplasia, bph"),
    _diagnosis("blca utuc ucu uc tcc", "urothelial [carcinoma], transitional cell [carcinoma], tcc"),
    _diagnosis("tgct sem odys gmn", "seminoma, dysgerminoma, germinoma", "seminomatous"),
    _diagnosis(
        "tgct nsgct mgct embca tyst",
        "germ cell tumor, germ cell tumour, embryonal carcinoma, yolk sac [tumor], teratoma, choriocarcinoma",
    ),
    # Nervous system
    _diagnosis("gbm gb gsarc", "glioblastoma [multiforme], gliosarcoma, gbm"),
    _diagnosis("lgg hgg difg gnos lggnos hggnos", "glioma", "low grade glioma, high grade glioma"),
    _diagnosis("lgg difg astr aastr dastr past", "astrocytoma", "pilocytic"),
    _diagnosis("lgg difg odg aodg", "oligodendroglioma"),
    _diagnosis("lgg difg oast aoast", "oligoastrocytoma"),
    _diagnosis("epm ape", "ependymoma"),
    _diagnosis("mbl", "medulloblastoma"),
    _diagnosis("mng atm anm", "meningioma"),
    _diagnosis("schw", "schwannoma, neurilemmoma"),
    _diagnosis("nfib", "neurofibroma"),
    _diagnosis("mpnst sarc", "malignant peripheral nerve sheath tumor, mpnst"),
    # Skin and eye
    _diagnosis("skcm mel uvm um acrm desm mup", "melanoma", "malignant melanoma"),
    _diagnosis("bcc", "basal cell carcinoma, basalioma, bcc"),
    _diagnosis("mcc", "merkel cell [carcinoma]"),
    _diagnosis("nev nv", "nevus, naevus, nevi, naevi"),
    _diagnosis("ak ack akiec", "actinic keratosis, solar keratosis"),
    _diagnosis("sk sek", "seborrheic keratosis, seborrhoeic keratosis"),
    _diagnosis("df", "dermatofibroma"),
    _diagnosis("dfsp", "dermatofibrosarcoma [protuberans], dfsp"),
    # Soft tissue and bone
    _diagnosis("sarc sarcnos", "sarcoma"),
    _diagnosis("sarc lms ulms", "leiomyosarcoma"),
    _diagnosis("lm ulm", "leiomyoma"),
    _diagnosis(
        "sarc lipo lps ddls ddlps wdls wdlps mrls plls alt",
        "liposarcoma, atypical lipomatous tumor",
        "dedifferentiated liposarcoma, well differentiated liposarcoma, myxoid liposarcoma, pleomorphic liposarcoma",
    ),
    _diagnosis(
        "sarc mfh ups", "pleomorphic sarcoma, fibrous histiocytoma", "undifferentiated pleomorphic sarcoma, mfh"
    ),
    _diagnosis("sarc mfs fibs", "myxofibrosarcoma, fibrosarcoma"),
    _diagnosis("sarc syns", "synovial sarcoma"),
    _diagnosis("rms arms erms", "rhabdomyosarcoma", "alveolar rhabdomyosarcoma, embryonal rhabdomyosarcoma, embryonal"),
    _diagnosis("angs", "angiosarcoma"),
    _diagnosis("des", "desmoid [tumor], fibromatosis"),
    _diagnosis("sft", "solitary fibrous tumor, hemangiopericytoma"),
    _diagnosis("os", "osteosarcoma, osteogenic sarcoma"),
    _diagnosis("chs", "chondrosarcoma"),
    _diagnosis("es ews", "ewing [sarcoma]"),
    _diagnosis("chdm", "chordoma"),
    # Lymphoid and myeloid
    _diagnosis("nhl mbn", "lymphoma", "non hodgkin lymphoma, b cell lymphoma"),
    _diagnosis("dlbc dlbcl dlbclnos", "diffuse large b cell [lymphoma], large b cell lymphoma, dlbcl"),
    _diagnosis("fl", "follicular lymphoma"),
    _diagnosis("mcl", "mantle cell [lymphoma]"),
    _diagnosis("mzl nmzl emalt malt", "marginal zone lymphoma, malt lymphoma"),
    _diagnosis("bl", "burkitt [lymphoma]"),
    _diagnosis("hl chl nschl mcchl nlphl", "hodgkin [lymphoma], hodgkin s lymphoma, hodgkin disease"),
    _diagnosis("cll sll cllsll", "chronic lymphocytic leukemia, small lymphocytic lymphoma, cll, sll"),
    _diagnosis("ptcl aitl alcl mycf", "t cell lymphoma, anaplastic large cell lymphoma, mycosis fungoides"),
    _diagnosis("pcm", "myeloma, plasmacytoma", "multiple myeloma, plasma cell myeloma"),
    _diagnosis("laml aml", "acute myeloid leukemia, acute myeloid leukaemia, acute myelogenous leukemia, aml"),
    _diagnosis("cml lcml", "chronic myeloid leukemia, chronic myelogenous leukemia, cml"),
    _diagnosis("bll tll", "lymphoblastic [leukemia], lymphoblastic lymphoma"),
    _diagnosis("mds", "myelodysplastic [syndrome], mds"),
)
DIAGNOSES = (*_RENAL_CARCINOMAS, _RENAL_CARCINOMA, *_OTHER_DIAGNOSES)
NAMES = frozenset(name for diagnosis in DIAGNOSES for name in diagnosis.names)
TERMS = NAMES.union(*(diagnosis.variants for diagnosis in DIAGNOSES))

_DISEASE_ENDING = re.compile(r"[a-z]{2,}(?:oma|a?emia|plasia|plakia|itis|osis|iasis|pathy)")
# Findings and other words that merely end like a diagnosis.
_NO_DIAGNOSES = frozenset(
    """stroma stoma aroma diploma oklahoma tacoma sonoma paloma hematoma haematoma seroma granuloma atheroma
    hyperemia hyperaemia ischemia ischaemia academia desmoplasia anaplasia metaplasia adenopathy lymphadenopathy
    diagnosis prognosis necrosis fibrosis mitosis apoptosis anastomosis sclerosis anthracosis thrombosis stenosis
    elastosis acanthosis keratosis hyperkeratosis parakeratosis dyskeratosis koilocytosis histiocytosis spongiosis
    gliosis pyknosis hyalinosis hemosiderosis arteriosclerosis arteriolosclerosis atherosclerosis nephrosclerosis
    glomerulosclerosis""".split()  # noqa: SIM905  A list of this many words is harder to read.
)
# As a word within a longer class name, a shorter code is too often something else, such as "WT" for wild type.
_MIN_CODE_LETTERS = 3
_CODES_THAT_ARE_WORDS = ("read", "net", "past", "alt", "ups", "arms", "atm", "brca")


def words_of(text: str) -> list[str]:
    """A text's runs of letters and digits, in small letters."""
    return re.findall(r"[^\W_]+", text.lower())


def ends_like_diagnosis(word: str) -> bool:
    """Whether a word in small letters has the ending of a disease's name, such as -oma or -itis."""
    return bool(_DISEASE_ENDING.fullmatch(word)) and word not in _NO_DIAGNOSES


def diagnoses_called(class_name: str) -> list[Diagnosis]:
    """The diagnoses that a class's name stands for, by their codes or by their names."""
    words = words_of(class_name)
    if by_code := [diagnosis for diagnosis in DIAGNOSES if "".join(words) in diagnosis.codes]:
        return by_code
    codes = {word for word in words if len(word) >= _MIN_CODE_LETTERS and word not in _CODES_THAT_ARE_WORDS}
    phrase = f" {' '.join(words)} "
    return [
        diagnosis
        for diagnosis in DIAGNOSES
        if codes.intersection(diagnosis.codes) or any(f" {name} " in phrase for name in diagnosis.names)
    ]


def terms_for(classes: list[list[Diagnosis]]) -> set[str]:
    """What reports write for the diagnoses of each class, with "renal cell carcinoma" if that singles one out."""
    chosen = {diagnosis for diagnoses in classes for diagnosis in diagnoses}
    is_renal = [not {*_RENAL_CARCINOMAS, _RENAL_CARCINOMA}.isdisjoint(diagnoses) for diagnoses in classes]
    terms = set()
    if all(is_renal):
        chosen.discard(_RENAL_CARCINOMA)
    elif any(is_renal) and 1 in (is_renal.count(True), is_renal.count(False)):
        terms = {f"{diagnosis.names[0]} carcinoma" for diagnosis in chosen.intersection(_RENAL_CARCINOMAS)}
        chosen.add(_RENAL_CARCINOMA)
    return terms.union(*((*diagnosis.names, *diagnosis.variants) for diagnosis in chosen))
