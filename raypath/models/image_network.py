"""`finetuned`: an image classifier that trains its whole backbone, as a baseline for frozen features."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from raypath.encoders.images import Normalise
from raypath.encoders.networks import load_network
from raypath.encoders.spec import Encoder
from raypath.hardware import mixed_precision
from raypath.learning import loop
from raypath.learning.bag_course import BagCourse, BagNetwork, Verdict, predict
from raypath.learning.checkpoints import set_weights, weights_of
from raypath.learning.context import Context, Team
from raypath.learning.image_variants import variant_of
from raypath.learning.patients import Feed, Patient
from raypath.models.base import Curves, Model, Task
from raypath.storage import files
from raypath.storage.bags import Bag, StoredBag
from raypath.storage.files import Arrays
from raypath.study.model_settings import FinetunedSettings

_SCORED_AT_ONCE = 16


class _Classifier(BagNetwork):
    """Trains on one augmented image of each patient a step, and scores by the mean logit of all their images."""

    scored_at_once = _SCORED_AT_ONCE

    def __init__(self, backbone: Encoder, settings: FinetunedSettings, classes: int) -> None:
        super().__init__()
        self.classes, self._settings = classes, settings
        self.backbone, preprocessing = load_network(backbone)
        own_size = preprocessing.get("test_input_size") or preprocessing["input_size"]
        if not preprocessing.get("fixed_input_size"):
            own_size = (3, settings.side, settings.side) if settings.side else own_size
        self.normalise = Normalise(preprocessing | {"fixed_input_size": True, "input_size": own_size})
        with torch.no_grad():
            self.head = nn.Linear(self.backbone(torch.zeros(1, *own_size)).shape[1], classes)
        self.requires_grad_()

    def forward(self, patients: Sequence[dict[str, Bag]], labels: Tensor | None = None) -> Verdict:
        images = [bags[self._settings.inputs[0]].features for bags in patients]
        if labels is None:
            every = [self._logits(batch) for batch in torch.from_numpy(np.concatenate(images)).split(_SCORED_AT_ONCE)]
            logits = torch.stack([own.mean(0) for own in torch.cat(every).split(list(map(len, images)))])
            return Verdict(logits, logits.new_zeros(()), [])
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        self.backbone.train(len(images) > 1)  # batch normalisation learns nothing sound from one image
        logits = self._logits(torch.from_numpy(np.stack([variant_of(rng.choice(own), rng) for own in images])))
        return Verdict(logits, functional.cross_entropy(logits, labels, reduction="sum"), [])

    def _logits(self, pixels: Tensor) -> Tensor:
        images = self.normalise(pixels.to(self.device))
        with mixed_precision(self.device, wanted=self._settings.precision == "auto"):
            features = self.backbone(images)
        return self.head(features.float())


class ImageNetwork(Model[FinetunedSettings]):
    """Reads the pixels that an `image` input keeps beside its features."""

    def __init__(self, settings: FinetunedSettings, task: Task) -> None:
        super().__init__(settings, task)
        self._backbone = task.backbones[settings.backbone]

    def _fit(self, train: Sequence[Patient], val: Sequence[Patient], context: Context) -> Curves:
        with loop.cpu_settings(context):
            torch.manual_seed(context.seed)
            self._network = self._build().to(context.device)
            course = BagCourse(self._network, train, val, Feed(self._read, context.cache_bytes), self.settings, context)
            return loop.train(self._network, course, self.settings, context)

    def _predict(self, patients: Sequence[Patient]) -> np.ndarray:
        return predict(self._network, patients, Feed(self._read), Team())

    def _read(self, patient: Patient) -> dict[str, Bag]:
        (name,) = self.inputs
        return {name: Bag(np.stack([bag.read_pixels() for bag in patient.bags[name] if isinstance(bag, StoredBag)]))}

    def _build(self) -> _Classifier:
        classifier = _Classifier(self._backbone, self.settings, len(self.classes))
        return classifier.to(memory_format=torch.channels_last)

    def _state(self) -> Arrays:
        return files.prefixed("network", weights_of(self._network))

    def _restore(self, state: Arrays) -> None:
        self._network = self._build()
        set_weights(self._network, files.unprefixed("network", state))
