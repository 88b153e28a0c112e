"""Makes `format-1-raw.tar.xz`: a swept study of synthetic raw files, with its output as the first release stored it.

Run it with a checkout of commit 902eabf as PYTHONPATH. To be small, the archive leaves out the raw files, the caches
and the pages, and shrinks the thumbnails. MLflow's database is kept as SQL, and the copy of raypath in each registered
model is replaced by one that only raises.
"""

import json
import re
import shutil
import sqlite3
import string
import tempfile
import zipfile
from contextlib import chdir, closing
from pathlib import Path

import pandas as pd
import timm
import torch
from archives import pack, released_bag_key
from PIL import Image
from raw_files import TRAINED, write_raw_files
from safetensors.torch import save_file
from transformers import BertConfig, BertModel, BertTokenizer

import raypath
from raypath.inputs.spread import InProcess
from raypath.models.bundle import MODEL_FORMAT
from raypath.study.tables import read_table
from tests.builders import tune_here, write_study

# What the first release left to a default stays unset, but for `precision`, whose default depends on the machine.
PICTURES = {"encoder": "./encoders/pictures", "precision": "fp32"}
INPUTS = {
    "slide": {"kind": "slide", "column": "slide"} | PICTURES,
    "image": {"kind": "image", "column": "image", "size": [32, 32]} | PICTURES,
    "report": {"kind": "report", "column": "report", "encoder": "./encoders/texts"},
    "cells": {"kind": "cells", "column": "cells"},
    "scans": {"kind": "scans", "brightfield": "brightfield", "fluorescence": "fluorescence", "mpp": 0.5, "patch": 64},
}
CELL_NETWORK = {
    "backbone": "./encoders/cells",
    "first_layer": "pretrained",
    "side": 32,
    "epochs": 30,
    "batch_size": 6,
    "lr": 0.03,
    "augmentation": "flips",
    "precision": "fp32",
}
MODELS = [
    {"model": "max_mil", "name": "network", "inputs": ["slide"], "epochs": 4, "lr": 0.003, "precision": "fp32"},
    {"model": "logistic", "name": "classical", "inputs": ["slide", "image", "report"], "c": 1},
    {
        "model": "ensemble",
        "members": ["network", {"model": "logistic", "inputs": ["image"], "c": 1}, {"model": "tfidf", "c": 10}],
    },
    {"model": "single_stream", "name": "on_cells", "inputs": ["cells"], "modality": "brightfield"} | CELL_NETWORK,
    {"model": "early_fusion", "name": "on_scans", "inputs": ["scans"]} | CELL_NETWORK,
]
SETTINGS = {
    "models": MODELS,
    "tune": {"model": "network", "search": "grid", "space": {"inputs.slide.tile": [256, 128], "lr": [0.001, 0.003]}},
    "split": {"column": "fold", "val": 0.13},
    "controls": False,
    "synthetic": True,
    "case_pages": 0,
}
LIVE_CHANNELS = 3


def save_timm(folder, network, architecture, **config):
    folder.mkdir(parents=True)
    save_file(network.state_dict(), folder / "model.safetensors")
    config |= {"architecture": architecture, "pretrained_cfg": network.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config))


def write_picture_encoder(folder):
    shape = {"img_size": 16, "patch_size": 4, "embed_dim": 8, "depth": 1, "num_heads": 1, "global_pool": "avg"}
    network = timm.create_model("test_vit", num_classes=0, **shape)
    network.pretrained_cfg |= {"input_size": [3, 16, 16]}
    save_timm(folder, network, "test_vit", model_args=shape)


def write_text_encoder(folder):
    """A BERT that reads letter by letter, so that any change of a text changes its features."""
    letters = string.ascii_lowercase + string.digits
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *".,:", *letters, *(f"##{letter}" for letter in letters)]
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    BertModel(BertConfig(vocab_size=len(tokens), max_position_embeddings=96, **shape)).save_pretrained(folder)
    BertTokenizer({token: number for number, token in enumerate(tokens)}).save_pretrained(folder)


def write_cell_backbone(folder):
    """A ResNet of zeros but for a few channels. Training leaves the zeros, so the saved models compress well."""
    network = timm.create_model("test_resnet", num_classes=0, zero_init_last=False)
    for weights in network.parameters():
        weights.data[LIVE_CHANNELS:] = 0
        if weights.ndim == 4:
            weights.data[:, LIVE_CHANNELS:] = 0
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.bias.data[:LIVE_CHANNELS] = 1  # or ReLU would often silence all of so few
    save_timm(folder, network, "test_resnet")


def describe_bag(entry, recipe, source):
    """What a stored bag's key is made of, and what the bag holds."""
    kind, bag = recipe.settings.kind, entry.bag.read()
    paths = [Path(uri) for uri, _, _ in recipe.identities(source)]
    assert released_bag_key(kind, paths, recipe.shaping()) == entry.bag.key
    return {
        "patient": entry.patient,
        "input": entry.input,
        "kind": kind,
        "sources": [str(path) for path in paths],
        "shaping": recipe.shaping(),
        "key": entry.bag.key,
        "shape": bag.features.shape,
        "sum": bag.features.sum(dtype=float),
        "records": sorted(bag.records),
    }


def describe_bags(folder, listings, entries):
    described = []
    for cohort in ("cohort.csv", "new.csv"):
        table = read_table(str(folder / cohort), "id")
        for name, listing in listings.items():
            for source in filter(None, listing.recipe.sources(table, table.cells("id"))):
                described.append(describe_bag(entries[source.patient, name], listing.recipe, source))
    return described


def trim(folder):
    out = folder / "out"
    for rebuilt in ("raw", "out/cache"):
        shutil.rmtree(folder / rebuilt)
    for page in list(out.rglob("*.html")):
        page.unlink()
    for picture in out.rglob("*.jpg"):
        Image.open(picture).resize((24, 8)).save(picture)
    for packed in out.rglob("raypath.zip"):
        with zipfile.ZipFile(packed, "w") as archive:
            archive.writestr(zipfile.ZipInfo("raypath/__init__.py"), "raise ImportError('the packed copy was used')\n")
    for description in out.rglob("MLmodel"):
        description.write_text(re.sub(r": /\S+/", ": ", description.read_text()))
    with closing(sqlite3.connect(out / "mlflow.db")) as database:
        (folder / "mlflow.sql").write_text("\n".join(database.iterdump()))
    (out / "mlflow.db").unlink()


def main(folder):
    assert MODEL_FORMAT == 1
    torch.manual_seed(0)
    write_picture_encoder(folder / "encoders/pictures")
    write_text_encoder(folder / "encoders/texts")
    write_cell_backbone(folder / "encoders/cells")
    rows = write_raw_files(folder)
    pd.DataFrame(rows[len(TRAINED) :]).to_csv(folder / "new.csv", index=False)
    with chdir(folder):  # MLflow writes the working folder into its database
        trained = tune_here(write_study(folder, rows[: len(TRAINED)], INPUTS, **SETTINGS)).trained

    probabilities, cell_probabilities = {}, {}
    entries = {(entry.patient, entry.input): entry for entry in trained.prepared.ledger}
    for name in trained.results:
        arguments = folder / "out/models" / name, folder / "new.csv", folder.parent / name
        predicted = raypath.predict(*arguments, f"bag_store={folder}/out", spread=InProcess())
        probabilities[name] = [answer.row("ab")["p_b"] for answer in predicted.answers]
        of_cells = [cells[:, 1].tolist() for answer in predicted.answers for cells in answer.finding.cells.values()]
        cell_probabilities[name] = [probability for cells in of_cells for probability in cells]
        entries |= {(entry.patient, entry.input): entry for entry in predicted.ledger}
    bags = describe_bags(folder, trained.prepared.plan.listings, entries)
    expected = {"probabilities": probabilities, "cell_probabilities": cell_probabilities, "bags": bags}
    (folder / "expected.json").write_text(json.dumps(expected))
    trim(folder)
    pack(folder, "format-1-raw.tar.xz")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch, "study"))
