"""TransMIL (Shao et al. 2021), with Nyström attention that never holds a tokens-by-landmarks matrix."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from raypath.models.aggregators.base import Aggregator, Bags, Summary
from raypath.registry import register_aggregator

_WIDTH = 512
_HEADS = 8
_LANDMARKS = 256
_KERNEL_LENGTH = 33


class NystromAttention(nn.Module):
    """Self-attention through 256 landmarks, on one sequence (tokens, width)."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(_WIDTH)
        self.qkv = nn.Linear(_WIDTH, 3 * _WIDTH, bias=False)
        self.along_sequence = nn.Conv2d(_HEADS, _HEADS, (_KERNEL_LENGTH, 1), padding="same", groups=_HEADS, bias=False)
        self.out = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.Dropout(0.1))

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the change to each token, and the exact attention of the first token to the rest."""
        padding = -len(tokens) % _LANDMARKS
        projected = self.qkv(functional.pad(self.norm(tokens), (0, 0, padding, 0)))
        q, k, v = projected.view(1, -1, 3, _HEADS, _WIDTH // _HEADS).permute(2, 0, 3, 1, 4)
        q_landmarks, k_landmarks = (x.unflatten(2, (_LANDMARKS, -1)).mean(3) for x in (q, k))
        scale = 1 / math.sqrt(q.shape[-1])
        between_landmarks = (scale * q_landmarks @ k_landmarks.mT).softmax(-1)
        gathered = _pseudo_inverse(between_landmarks) @ functional.scaled_dot_product_attention(q_landmarks, k, v)
        mixed = self._convolve(projected[:, -_WIDTH:])
        mixed += functional.scaled_dot_product_attention(q, k_landmarks, gathered)[0].transpose(0, 1).flatten(1)
        with torch.no_grad():
            first_to_rest = (scale * q[0, :, padding, None] @ k[0, :, padding + 1 :].mT).softmax(-1).mean((0, 1))
        return self.out(mixed[padding:]), first_to_rest

    def _convolve(self, values: Tensor) -> Tensor:
        """Applies each head's filter channel by channel: with only eight channels, CPUs make padded copies."""
        filters = self.along_sequence.weight.repeat_interleave(_WIDTH // _HEADS, 0)
        column = values.contiguous()[None, :, None].permute(0, 3, 1, 2)
        return functional.conv2d(column, filters, padding="same", groups=_WIDTH)[0, :, :, 0].T


def _pseudo_inverse(matrix: Tensor) -> Tensor:
    """Approximates the Moore-Penrose inverse of each softmax matrix in six iterations."""
    identity = torch.eye(_LANDMARKS, device=matrix.device)
    inverse = matrix.mT / (matrix.sum(-1).amax(-1) * matrix.sum(-2).amax(-1))[..., None, None]
    for _ in range(6):
        product = matrix @ inverse
        inverse = inverse @ (13 * identity - product @ (15 * identity - product @ (7 * identity - product))) / 4
    return inverse


@register_aggregator("transmil")
class TransMil(Aggregator):
    """Two attention blocks, with convolutions between them over the instances laid out as a square."""

    width = _WIDTH
    bears_bf16 = False  # the pseudo-inverse's iteration would magnify rounding

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(features, _WIDTH), nn.ReLU())
        self.class_token = nn.Parameter(torch.randn(1, _WIDTH))
        self.first = NystromAttention()
        self.second = NystromAttention()
        self.positions = nn.ModuleList(
            nn.Conv2d(_WIDTH, _WIDTH, side, padding="same", groups=_WIDTH) for side in (7, 5, 3)
        )
        self.norm = nn.LayerNorm(_WIDTH)
        self.classifier = nn.Linear(_WIDTH, classes)

    def forward(self, bags: Bags, labels: Tensor | None = None) -> Summary:
        # The square and the landmarks follow a bag's own length, so bags are summarised one at a time.
        summaries = [self._summarise(features[:size]) for features, size in zip(bags.features, bags.sizes, strict=True)]
        vector = torch.stack([bag_vector for bag_vector, _ in summaries])
        attention = pad_sequence([bag_attention for _, bag_attention in summaries], batch_first=True)
        attention = functional.pad(attention, (0, bags.shares.shape[1] - attention.shape[1]))
        return Summary(vector, self.classifier(vector), attention[..., None])

    def _summarise(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Returns one bag's vector, and the class token's attention to each of its instances."""
        count = len(features)
        side = math.isqrt(count - 1) + 1
        repeated = torch.arange(side**2, device=features.device) % count
        tokens = torch.cat([self.class_token, self.embed(features)[repeated]])
        tokens = tokens + self.first(tokens)[0]
        square = tokens[1:].view(1, side, side, _WIDTH).permute(0, 3, 1, 2)
        square = sum((convolve(square) for convolve in self.positions), square)
        tokens = torch.cat([tokens[:1], square[0].flatten(1).T])
        change, attention = self.second(tokens)
        return self.norm(tokens[0] + change[0]), attention.new_zeros(count).index_add(0, repeated, attention)
