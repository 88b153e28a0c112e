"""The shipped comparison of five text encoders, from slides and reports to results, with small stand-in encoders."""

import shutil
from collections import Counter
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import BertConfig, BertModel

from raypath.inputs.report import recipe
from raypath.models.saving.saved_model import load_model
from raypath.storage.sheets import write_csv
from raypath.study.candidates import fingerprint_of
from raypath.study.loading import load_study
from tests.builders import read_csv, train_here
from tests.slides.tiff_files import write_slide

CONFIGS = Path(__file__).parents[2] / "configs"
VARIANTS = {
    "v1": "sentence-bert",
    "v2": "biobert",
    "v3": "clinicalbert",
    "v4": "bio-clinicalbert",
    "v5": "pathologybert",
}
WIDTHS = dict(zip(VARIANTS.values(), (8, 12, 16, 20, 24), strict=True))
FINDINGS = {"KIRC": "clear", "LUAD": "glandular"}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FINDINGS.values()]
PATIENTS = 20


def save_bert(folder, width):
    torch.manual_seed(width)
    sizes = {"hidden_size": width, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": width}
    BertModel(BertConfig(vocab_size=len(WORDS), **sizes)).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    return folder


def write_cohort(folder):
    """Slides of noise, and reports that give away the label."""
    rng, rows = np.random.default_rng(0), []
    for number in range(PATIENTS):
        subtype = list(FINDINGS)[number % 2]
        pixels = np.array([170, 90, 160]) + rng.integers(-60, 60, (128, 128, 1))
        write_slide(folder / f"{number}.svs", pixels.astype(np.uint8), mpp=0.5)
        sentence = f"The tumour is made of {FINDINGS[subtype]} cells, and measures {number + 10} mm across. "
        (folder / f"{number}.txt").write_text(sentence * 3)
        files = {"slide": f"{number}.svs", "report": f"{number}.txt"}
        rows.append({"case_id": f"p{number}", "subtype": subtype, "hospital": "AB"[number // 10], **files})
    write_csv(str(folder / "cohort.csv"), rows)


def test_each_variant_is_the_published_network_with_another_text_encoder():
    published, study = (load_study(CONFIGS / name) for name in ("mpath_net.yaml", "text_encoders.yaml"))
    assert (study.split, study.store) == (published.split, published.store)
    assert study.inputs["slide"] == published.inputs["slide"]
    models = {candidate.name: candidate.settings for candidate in study.candidates if candidate.role == "asked"}
    assert models.keys() == VARIANTS.keys()
    for variant, encoder in VARIANTS.items():
        assert study.inputs[encoder] == published.inputs["report"].model_copy(update={"encoder": encoder})
        expected = published.candidates[0].settings.on({"slide": "slide", "report": encoder})
        assert fingerprint_of(models[variant]) == fingerprint_of(expected)


def test_the_published_study_keeps_the_published_maximum():
    models = {candidate.name: candidate.settings for candidate in load_study(CONFIGS / "mpath_net.yaml").candidates}
    for name in ("mpath_net", "mpath_net-slide", "dsmil-slide", "max_mil-slide"):
        assert models[name].max_pooling == "published"


@pytest.mark.slow
def test_five_encoders_are_compared_on_slides_and_reports_that_are_read_once(tiny_encoder, tmp_path, monkeypatch):
    write_cohort(tmp_path)
    overrides = [f"inputs.slide.encoder={tiny_encoder}", "inputs.slide.weights=null", "inputs.slide.tile=64"]
    for encoder, width in WIDTHS.items():
        overrides.append(f"inputs.{encoder}.weights={save_bert(tmp_path / f'bert-{width}', width)}")
    overrides += [f"models.{position}.epochs=2" for position in range(len(VARIANTS))]
    reads, read_report = Counter(), recipe.read_report

    def counted_read(uri, *arguments):
        reads[uri] += 1
        return read_report(uri, *arguments)

    monkeypatch.setattr(recipe, "read_report", counted_read)
    trained = train_here(shutil.copy(CONFIGS / "text_encoders.yaml", tmp_path), *overrides, "case_pages=1")

    assert list(reads.values()) == [1] * PATIENTS
    output = Path(trained.study.output)
    done = Counter(row["input"] for row in read_csv(output / "ledger.csv") if row["status"] == "done")
    assert done == dict.fromkeys(["slide", *WIDTHS], PATIENTS)
    assert not trained.failed_models
    ranked = {(row.model, row.against) for row in trained.comparisons if row.question == "ranking"}
    assert ranked == set(combinations(VARIANTS, 2))
    for variant, encoder in VARIANTS.items():
        assert trained.results[variant].candidate.singles == ("v1-slide", f"{variant}-{encoder}")
        (model,) = load_model(output / "models" / variant).members
        assert list(model.inputs) == ["slide", encoder]
        assert trained.prepared.patients[0].read(encoder).features.shape[1] == WIDTHS[encoder]
