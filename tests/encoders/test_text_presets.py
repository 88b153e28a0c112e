import json

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from transformers import BertConfig, BertForMaskedLM

from raypath.encoders.catalogue import text_encoder
from raypath.encoders.presets import TEXT_ENCODERS
from raypath.encoders.texts import PassageEncoder
from raypath.errors import InputError
from raypath.inputs.report.recipe import ReportRecipe
from raypath.study.input_settings import ReportInput
from raypath.testing import check_encoder

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "benign", "tumour", "margin", "clear"]
WINDOWS = {"sentence-bert": 384, "biobert": 512, "clinicalbert": 256, "bio-clinicalbert": 512, "pathologybert": 64}


@pytest.fixture
def bert(tmp_path):
    """A checkpoint as the first BERT models were published: no tokenizer settings, safetensors or pooler."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = BertForMaskedLM(BertConfig(vocab_size=len(WORDS), **sizes)).eval()
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert", "vocab_size": len(WORDS)} | sizes))
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS))
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    return model


@pytest.mark.parametrize("name", [*sorted(TEXT_ENCODERS.keys() - {"minilm"}), None])
def test_a_plain_bert_gives_the_unit_mean_of_its_tokens_within_the_window(name, bert, tmp_path):
    encoder = text_encoder(name, str(tmp_path)) if name else text_encoder(str(tmp_path))
    check_encoder(encoder, text=True)
    window = WINDOWS[name] if name else 512
    texts = ["benign margin", "tumour clear " * (window // 2 - 2), "clear " * (window - 3)]
    bags = PassageEncoder(encoder, "cpu", passage_tokens=10_000)(texts)
    assert [len(bag.features) for bag in bags] == [1, 1, 2]
    for text, bag in zip(texts[:2], bags, strict=False):
        ids = torch.tensor([[WORDS.index(word) for word in ["[CLS]", *text.split(), "[SEP]"]]])
        mean = bert.bert(ids).last_hidden_state.mean(1).detach()
        np.testing.assert_allclose(bag.features, mean / mean.norm(), atol=1e-5)


def test_a_missing_tensor_is_refused(bert, tmp_path):
    tensors = {key: tensor for key, tensor in bert.state_dict().items() if "query.weight" not in key}
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"1 missing .*query\.weight"):
        PassageEncoder(text_encoder(str(tmp_path)), "cpu", 80)


@pytest.mark.usefixtures("bert")
def test_a_missing_vocabulary_is_refused(tmp_path):
    (tmp_path / "vocab.txt").unlink()
    with pytest.raises(InputError, match="no vocabulary"):
        PassageEncoder(text_encoder(str(tmp_path)), "cpu", 80)


@pytest.mark.usefixtures("bert")
def test_a_preset_refuses_a_folder_that_pools_otherwise(tmp_path):
    model = SentenceTransformer(str(tmp_path), device="cpu", local_files_only=True)
    model[1].pooling_mode = "cls"
    model.save(str(tmp_path / "other"), create_model_card=False)
    with pytest.raises(InputError, match="mean pooling"):
        PassageEncoder(text_encoder("biobert", str(tmp_path / "other")), "cpu", 80)


def test_the_key_holds_the_passage_length_that_a_window_leaves():
    settings = ReportInput(kind="report", column="report", encoder="any")
    keys = [
        ReportRecipe(settings=settings, encoder=TEXT_ENCODERS[name], terms=()).cache_key() for name in TEXT_ENCODERS
    ]
    limits = {name: key[-1] for name, key in zip(TEXT_ENCODERS, keys, strict=True)}
    assert (limits["minilm"], limits["pathologybert"]) == (80, 60)
