"""How far a lesion is from every known type. A classifier is often confident on a type that it never saw."""

import numpy as np
import torch
from sklearn.covariance import LedoitWolf
from torch import Tensor, nn

_MIN_COVARIANCE_COUNT = 200  # with fewer embeddings, only the means are fitted
_UNSEEN_MEAN = 100.0  # of a type without examples: far from any lesion


class Novelty(nn.Module):
    """The log of the mean squared Mahalanobis distance from an embedding to the nearest type's mean."""

    def __init__(self, embedding_size: int, type_count: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.full((type_count, embedding_size), _UNSEEN_MEAN))
        self.register_buffer("whitening", torch.eye(embedding_size))

    def forward(self, embeddings: Tensor) -> Tensor:
        whitened = (embeddings.float()[:, None] - self.means) @ self.whitening
        return whitened.square().mean(2).amin(1).log()

    def fit(self, embeddings: Tensor, type_indices: Tensor) -> None:
        for index in type_indices.unique():
            self.means[index] = embeddings[type_indices == index].mean(0)
        if len(embeddings) >= _MIN_COVARIANCE_COUNT:
            residuals = (embeddings - self.means[type_indices]).double().numpy()
            self.whitening.copy_(torch.from_numpy(np.linalg.cholesky(LedoitWolf().fit(residuals).precision_)))
