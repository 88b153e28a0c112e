"""Reports to passage embeddings."""

from collections.abc import Sequence

import numpy as np
from sentence_transformers import SentenceTransformer
from transformers.utils import logging

from raypath.encoders.catalogue import Encoder
from raypath.encoders.passages import cut_passages
from raypath.storage.bags import Bag

# The start and end tokens, and slack for a word that splits differently at the edge of a passage.
_RESERVED_TOKENS = 4


class PassageEncoder:
    """A sentence-transformers model that reads every passage of a report, so that nothing is cut off."""

    def __init__(self, encoder: Encoder, device: str, passage_tokens: int) -> None:
        logging.disable_progress_bar()
        self._model = SentenceTransformer(str(encoder.fetch()), device=device, local_files_only=True)
        self._limit = min(passage_tokens, (self._model.max_seq_length or 512) - _RESERVED_TOKENS)

    def __call__(self, texts: Sequence[str]) -> list[Bag]:
        """A bag of unit vectors for each text. One with no tokens gives an empty bag."""
        tokenized = self._model.tokenizer(
            list(texts), add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        cuts = [
            np.array(cut_passages(text, tokens, self._limit), np.int64).reshape(-1, 3)
            for text, tokens in zip(texts, tokenized["offset_mapping"], strict=True)
        ]
        passages = [text[first:end] for text, own in zip(texts, cuts, strict=True) for first, end, _ in own]
        vectors = self._model.encode(passages, batch_size=16, normalize_embeddings=True, show_progress_bar=False)
        groups = np.split(np.asarray(vectors, np.float32), np.cumsum([len(own) for own in cuts])[:-1])
        return [Bag(group, {"span": own[:, :2], "tokens": own[:, 2]}) for group, own in zip(groups, cuts, strict=True)]
