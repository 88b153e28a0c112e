"""LazySlide's side of `slide_features`, run in its own environment. It prints each slide's tiles and seconds as JSON.

python lazyslide_features.py default|fp32|bf16 FOLDER SLIDE...
"""

import json
import sys
import time
from pathlib import Path

import lazyslide as zs
import numpy as np
import torch
from lazyslide_models.base import TimmModel
from torchvision.transforms import v2

if __name__ == "__main__":
    form, folder, *slides = sys.argv[1:]
    model = TimmModel("resnet18.a1_in1k")
    options = {"amp": form == "bf16", "autocast_dtype": torch.bfloat16}
    timings = []
    if form != "default":  # its own transform shrinks tiles to 224 px and crops them
        normalise = v2.Normalize(model.model.pretrained_cfg["mean"], model.model.pretrained_cfg["std"])
        options["transform"] = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), normalise])
    # LazySlide cannot store bf16, so the features are cast to float32.
    encoder = (lambda images: model.encode_image(images).float()) if form == "bf16" else model
    options["model_name"] = "resnet18"
    for slide in slides:
        started_s = time.perf_counter()
        wsi = zs.open_wsi(slide, store=folder)
        zs.pp.find_tissues(wsi)
        zs.pp.tile_tissues(wsi, 256, mpp=0.5)
        features = zs.tl.feature_extraction(wsi, encoder, num_workers=1, pbar=False, return_features=True, **options)
        wsi.write()
        timings.append((len(features), time.perf_counter() - started_s))
        np.save(Path(folder, f"{Path(slide).stem}.npy"), features)
    print(json.dumps(timings))
