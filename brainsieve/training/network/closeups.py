"""Fits the linear classifier that names a lesion from the features of a frozen DINOv2-small."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from brainsieve.imaging import threads
from brainsieve.imaging.cropping import TISSUE_GREY_LEVEL
from brainsieve.imaging.volume import Array
from brainsieve.methods.network.closeups import (
    CLASSIFIER_FILE,
    CLOSEUP_SIZE,
    CROP_SIZE,
    ENCODER_GRAPH,
    TYPED_SEQUENCES,
    extract_closeup,
)
from brainsieve.models import Model
from brainsieve.models.inference import Graph
from brainsieve.training.network import augmentation, graphs
from brainsieve.training.network.samples import Sample, compute_sampling_weights

_DINO = "vit_small_patch14_dinov2.lvd142m"
_DINO_BLOCKS = [2, 4, 6]  # whose tokens describe a lesion. The five after them named no more types right.
_PATCH_SIZE = 14
_MAX_EXAMPLE_COUNT = 2500
_UNAUGMENTED_SHARE = 0.3
_PROTOTYPES_PER_TYPE = 60  # a model keeps them, so that fine-tuning does not forget a type
_RING_WEIGHT = 0.6  # the ring shows the site, and so also the choice of slice
_REGULARISATION = 100
_UNSEEN_LOGIT = -20.0  # of a type without examples


@dataclass(frozen=True, eq=False)
class Examples:
    """The encoder's features of some lesions, with each one's type, split and source."""

    features: Array
    labels: Array
    is_validation: Array
    sources: Array

    def select(self, is_kept: Array) -> Examples:
        return Examples(*(values[is_kept] for values in vars(self).values()))


class CloseupEncoder(nn.Module):
    """From close-ups to the mean tokens under each lesion, and then those of the ring around it."""

    def __init__(self) -> None:
        import timm

        super().__init__()
        self.dino = timm.create_model(_DINO, pretrained=True, img_size=CLOSEUP_SIZE)
        self._mean, self._std = (
            255 * torch.tensor(self.dino.pretrained_cfg[name])[:, None, None] for name in ("mean", "std")
        )

    def forward(self, closeups: Tensor) -> Tensor:
        lesion = F.avg_pool2d(closeups[:, 1:], _PATCH_SIZE)
        ring = F.max_pool2d((3 * lesion).clamp(0, 1), 3, 1, 1) * (1 - lesion)
        shares = torch.cat([lesion, ring], 1).flatten(2) + 1e-6
        blocks = self.dino.forward_intermediates(
            (closeups[:, :1] - self._mean) / self._std,
            indices=_DINO_BLOCKS,
            stop_early=True,
            output_fmt="NLC",
            intermediates_only=True,
        )
        tokens = torch.cat([F.layer_norm(block, (self.dino.embed_dim,)) for block in blocks], 2)
        return (shares / shares.sum(2, keepdim=True) @ tokens).flatten(1)


def load_encoder_graph(base: Model | None) -> bytes:
    """That of `base`; DINOv2 is downloaded only if it has none."""
    if base is not None and base.has_member(ENCODER_GRAPH):
        return base.read(ENCODER_GRAPH)
    return graphs.export_graph(CloseupEncoder(), ["features"], torch.zeros(1, 2, CLOSEUP_SIZE, CLOSEUP_SIZE))


def collect_examples(samples: Sequence[Sample], encoder: bytes, base: Model | None, seed: int) -> Examples:
    """The lesions of `samples`, most as another scanner might show them; and the prototypes of `base`."""
    typed = [
        one for one in samples if one.has_type and one.sequence in TYPED_SEQUENCES and one.mask is not None
    ]
    graph, rng, closeups = Graph(encoder), np.random.default_rng(seed), []
    torch.manual_seed(seed)
    if typed:
        weights = compute_sampling_weights(typed)
        for index in rng.choice(
            len(typed), min(_MAX_EXAMPLE_COUNT, 2 * len(typed)), p=weights / weights.sum()
        ):
            sample = typed[index]
            image, mask = (
                (sample.image, sample.mask) if rng.random() < _UNAUGMENTED_SHARE else _augment(sample)
            )
            if np.count_nonzero(inside := np.asarray(mask) > 127) > 10:
                closeups.append((extract_closeup(image, inside), sample))
    rows = threads.map_in_threads(
        lambda pair: (graph.run(pair[0][None])[0][0], pair[1].label, pair[1].is_validation, pair[1].source),
        closeups,
    )
    if base is not None and base.has_member(CLASSIFIER_FILE):
        stored = np.load(io.BytesIO(base.read(CLASSIFIER_FILE)))
        prototypes = zip(stored["prototypes"].astype(np.float32), stored["labels"], strict=True)
        rows += [(features, label, False, "") for features, label in prototypes]
    columns = zip(*rows, strict=True) if rows else [[]] * 4
    return Examples(*(np.array(values, dtype) for values, dtype in zip(columns, "fU?U", strict=True)))


def fit_classifier(examples: Examples, types: Sequence[str]) -> bytes | None:
    """A logistic regression over `types`, with prototypes of each. None unless two have examples."""
    if len(names := np.unique(examples.labels)) < 2:
        return None
    mean, feature_count = examples.features.mean(axis=0), examples.features.shape[1]
    scale = np.repeat([1, _RING_WEIGHT], feature_count // 2) / (examples.features.std(axis=0) + 1e-3)
    regression = LogisticRegression(alpha=_REGULARISATION, class_weight="balanced", max_iter=500)
    regression.fit((examples.features - mean) * scale, examples.labels)
    weights = np.zeros((len(types), feature_count), np.float32)
    bias, rows = np.full(len(types), _UNSEEN_LOGIT, np.float32), [types.index(name) for name in names]
    bias[rows], rows = 0, rows[-len(regression.coef_) :]  # of two types, only the second has a row
    weights[rows] = regression.coef_ * scale
    bias[rows] = regression.intercept_ - weights[rows] @ mean
    prototypes = [_find_prototypes(examples.features[examples.labels == name]) for name in names]
    np.savez(
        buffer := io.BytesIO(),
        weights=weights,
        bias=bias,
        prototypes=np.concatenate(prototypes).astype(np.float16),
        labels=names.repeat([len(of_type) for of_type in prototypes]),
    )
    return buffer.getvalue()


def _find_prototypes(features: Array) -> Array:
    distinct = np.unique(features, axis=0)
    if len(distinct) <= _PROTOTYPES_PER_TYPE:
        return distinct
    return KMeans(_PROTOTYPES_PER_TYPE, random_state=0).fit(distinct).cluster_centers_


def _augment(sample: Sample) -> tuple[Array, Array]:
    planes = torch.from_numpy(np.array([[sample.image / TISSUE_GREY_LEVEL, sample.mask]], np.float32))
    image, mask = augmentation.transform_geometry(planes, torch.zeros(1, 1, 1, 1), CROP_SIZE).split(1, 1)
    image = (augmentation.simulate_acquisition(image) * TISSUE_GREY_LEVEL).clamp(0, 255)
    return image[0, 0].numpy(), mask[0, 0].numpy()
