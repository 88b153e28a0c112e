import re

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer

from raypath.encoders.catalogue import text_encoder
from raypath.encoders.passages import cut_passages
from raypath.encoders.texts import PassageEncoder


def tokens_of(text):
    return [match.span() for match in re.finditer(r"\w{1,3}|\S", text)]


@given(st.text("abc .\n", max_size=900), st.integers(8, 60))
def test_passages_hold_every_token_once_and_fit_the_limit(text, limit):
    passages = cut_passages(text, tokens_of(text), limit)
    assert "".join("".join(text[first:end].split()) for first, end, _ in passages) == "".join(text.split())
    assert sum(count for *_, count in passages) == len(tokens_of(text))
    assert all(0 < count <= limit for *_, count in passages)


def test_passages_end_at_sentences():
    text = "a b c d e f g. h i j k l m n o p. q r s t u v."
    assert [text[first:end] for first, end, _ in cut_passages(text, tokens_of(text), 12)] == [
        "a b c d e f g.",
        "h i j k l m n o p.",
        "q r s t u v.",
    ]


def test_the_end_of_a_long_report_is_embedded_as_sentence_transformers_would():
    encoder = text_encoder("minilm")
    text = "The specimen is received in formalin and measures 3.5 cm. " * 90 + "Hepatocellular carcinoma is present."
    short, long = PassageEncoder(encoder, "cpu", passage_tokens=10_000)(["Benign.", text])
    reference = SentenceTransformer(str(encoder.fetch()), device="cpu")
    passages = [text[first:end] for first, end in long.records["span"]]
    assert passages[-1].endswith("carcinoma is present.")
    assert max(len(reference.tokenizer(passage).input_ids) for passage in passages) <= reference.max_seq_length
    assert long.records["tokens"].sum() == len(reference.tokenizer.tokenize(text))
    np.testing.assert_allclose(long.features, reference.encode(passages), atol=1e-5)
    np.testing.assert_allclose(short.features, reference.encode(["Benign."]), atol=1e-5)
