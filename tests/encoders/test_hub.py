from unittest.mock import Mock

import pytest
from huggingface_hub import errors

from raypath.encoders.catalogue import image_encoder
from raypath.errors import InputError


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (errors.GatedRepoError("", response=Mock()), r"gated.*huggingface\.co/MahmoodLab/UNI2-h.*HF_TOKEN"),
        (errors.RepositoryNotFoundError("", response=Mock()), "Correct the name"),
        (errors.RevisionNotFoundError("", response=Mock()), "no longer has the revision"),
        (errors.LocalEntryNotFoundError(""), "hf download MahmoodLab/UNI2-h.*`weights`"),
    ],
)
def test_a_model_that_cannot_be_downloaded_says_what_to_do(error, advice, monkeypatch):
    def download(*_, local_files_only, **__):
        raise errors.LocalEntryNotFoundError("") if local_files_only else error

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(InputError, match=advice):
        image_encoder("uni2-h")
