"""Draws augmented batches from the training slices, on the device that trains."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from brainsieve.imaging.cropping import TISSUE_GREY_LEVEL
from brainsieve.schema.findings import UNSURE_TYPE
from brainsieve.training.network import augmentation, diseases, pasting, tumor_appearance
from brainsieve.training.network.samples import (
    BLANK,
    DONOR_ONLY,
    SIZE,
    Sample,
    Tissue,
    compute_sampling_weights,
)
from brainsieve.training.network.tensor_ops import apply_where, draw_bernoulli

NO_TYPE = -1
_PASTED_SHARE = 0.27
_INFARCT_PROBABILITY = 0.35  # for a tumour-free cerebral slice
_MIN_INFARCT_AREA_PX = 600  # of a donor
_MIN_UNENHANCED_AREA_PX = 600  # of a mass that would be visible without contrast
_HARD_NEGATIVE_BOOST = 4  # extra sampling weight of a tumour-free slice that is predicted at 0.5


class _PasteMode(IntEnum):
    RARE_SITE = 0
    SMALL = 1
    UNENHANCED = 2
    SAME_SEQUENCE = 3


_PASTE_MODE_SHARES = (0.25, 0.12, 0.28, 0.35)


@dataclass(frozen=True, eq=False)
class Batch:
    """`images` (0 to 255) and `masks` (0 to 1) have shape (batch, 1, size, size).

    `tissues` has a channel for each of the networks' `TISSUES`, and `tissue_weights` marks where each is
    labelled. The rest have shape (batch,): `types` indexes the tumour types or is `NO_TYPE`, and
    `sample_indices` indexes the training slices.
    """

    images: Tensor
    masks: Tensor
    tissues: Tensor
    tissue_weights: Tensor
    has_mask: Tensor
    has_tumor: Tensor
    types: Tensor
    sample_indices: Tensor

    def resize(self, size: int) -> Batch:
        maps = ("images", "masks", "tissues", "tissue_weights")
        return replace(
            self, **{name: F.interpolate(getattr(self, name), size, mode="bilinear") for name in maps}
        )


class BatchSampler:
    def __init__(self, samples: Sequence[Sample], types: Sequence[str], device: torch.device) -> None:
        def collect(get_value: Callable[[Sample], object]) -> Tensor:
            return torch.from_numpy(np.array([get_value(sample) for sample in samples])).to(device)

        self._planes = collect(lambda s: (s.image, BLANK if s.mask is None else s.mask, s.depth, s.tissues))
        self._tissue_bits = torch.tensor(list(Tissue)[1:], dtype=torch.uint8, device=device)[:, None, None]
        self._labelled_tissues = collect(lambda s: int(s.labelled_tissues)).byte()
        self._has_mask = collect(lambda s: s.mask is not None)
        self._has_tumor = collect(lambda s: s.has_tumor)
        self._types = collect(lambda s: types.index(s.label) if s.has_type else NO_TYPE)
        type_counts = Counter(source for source, _ in {(s.source, s.label) for s in samples if s.has_tumor})
        self._source_has_one_type = collect(lambda s: type_counts[s.source] == 1)
        self._other_type = types.index(UNSURE_TYPE)
        self._is_flair = collect(lambda s: s.sequence == "flair")
        self._is_t2 = collect(lambda s: s.sequence == "t2")
        self._is_plain_t1 = collect(lambda s: s.sequence == "t1")
        is_t1c = collect(lambda s: s.sequence == "t1c")
        self._is_meningioma = collect(lambda s: s.label == "meningioma")
        self._rare_sites = collect(lambda s: s.rare_site[::-1]).float() * 2 / SIZE - 1
        is_donor_only = collect(lambda s: s.source == DONOR_ONLY)
        weights = torch.from_numpy(compute_sampling_weights(samples)).float().to(device)
        self._weights = weights * ~is_donor_only
        self._false_positive_rates = torch.zeros_like(weights)

        # Each pool below is a vector of sampling weights over all slices.
        healthy = self._weights * ~self._has_tumor * (1 + self._is_t2)
        self._hosts = healthy * collect(lambda s: s.depth.max() > 35)
        self._t1_hosts = self._hosts * (self._is_plain_t1 | is_t1c)
        self._rare_site_hosts = healthy * collect(_has_rare_site)
        donors = self._weights * collect(lambda s: s.is_donor)
        self._enhancing_donors = donors * is_t1c * collect(lambda s: s.is_donor and _is_enhancing(s))
        self._is_visible_unenhanced = (self._enhancing_donors > 0) & collect(
            lambda s: (
                s.is_donor
                and not s.labelled_tissues & Tissue.CORE
                and s.donor_mask.sum() > _MIN_UNENHANCED_AREA_PX
            )
        )
        # A pituitary adenoma is recognised by its site, so it does not keep its type elsewhere.
        self._t1_donors = donors * self._is_plain_t1
        self._t1_donors += (
            donors * is_t1c * collect(lambda s: s.label != "pituitary") * (1 + self._is_meningioma)
        )
        flair_donors = donors * self._is_flair
        self._flair_donors = flair_donors if flair_donors.any() else self._enhancing_donors
        self._t2_donors = self._flair_donors + 3 * donors * self._is_t2
        self._rare_t1c_donors, self._rare_t2_donors = (
            pool.float() if (pool := is_donor_only & is_sequence).any() else self._enhancing_donors
            for is_sequence in (is_t1c, self._is_t2)
        )
        self._can_paste = all(
            bool(pool.any())
            for pool in (self._t1_hosts, self._rare_site_hosts, self._t1_donors, self._enhancing_donors)
        )
        infarct_areas = collect(lambda s: np.count_nonzero(s.tissues & Tissue.INFARCT.value))
        self._infarct_donors = (infarct_areas > _MIN_INFARCT_AREA_PX) * self._is_flair * infarct_areas.sqrt()
        # The donors' infarcts are cerebral, and a cerebellar cavity would resemble a cystic tumour.
        is_cerebral = collect(lambda s: s.depth.max() > 48 and s.atlas_z_mm > -18)
        self._is_infarct_host = is_cerebral & ~self._has_tumor & (infarct_areas == 0)

    def draw_batch(self, count: int, size: int) -> Batch:
        pasted_count = int(count * _PASTED_SHARE) if self._can_paste else 0
        # A "tumour-free" slice that is always flagged may be mislabelled, so only uncertain ones are boosted.
        uncertainty = 4 * self._false_positive_rates * (1 - self._false_positive_rates)
        indices = torch.multinomial(self._weights * (1 + _HARD_NEGATIVE_BOOST * uncertainty), count, True)
        modes = torch.multinomial(uncertainty.new_tensor(_PASTE_MODE_SHARES), count, True)[:pasted_count]
        if pasted_count:
            pools = (self._rare_site_hosts, self._t1_hosts, self._hosts, self._hosts)
            indices[:pasted_count] = _draw_from_pools(pools, modes)
        image, mask, depth, tissues = self._read_planes(indices)
        has_tumor, types = self._has_tumor[indices], self._types[indices]
        is_flair, is_t2 = _broadcast(self._is_flair[indices]), _broadcast(self._is_t2[indices])
        is_labelled = _broadcast(self._labelled_tissues[indices]) & self._tissue_bits > 0

        def select(eligible: Tensor, probability: float) -> Tensor:
            return eligible.flatten() & draw_bernoulli(image, probability).flatten()

        # If all tumours of a source have one type, its scanner would predict the type.
        types[select(self._source_has_one_type[indices], 0.65)] = NO_TYPE
        # Hosts of pasted tumours get other diseases too, so that those do not count against a tumour.
        image = apply_where(diseases.add_atrophy, select(~has_tumor, 0.15), image, depth, is_t2)
        infarcted = select(self._is_infarct_host[indices], _INFARCT_PROBABILITY)
        if infarcted.any() and self._infarct_donors.any():
            donors = torch.multinomial(self._infarct_donors, int(infarcted.sum()), True)
            donor, _, _, donor_tissues = self._read_planes(donors)
            image[infarcted], tissues[infarcted, 2:3] = diseases.add_infarct(
                image[infarcted],
                depth[infarcted],
                donor,
                donor_tissues[:, 2:3],
                is_flair[infarcted],
                is_t2[infarcted],
            )
            is_labelled[infarcted, 2] = True
        image, plaques = diseases.add_plaques(image, depth, _broadcast(~has_tumor), is_flair | is_t2)
        tissues[:, 3:] = torch.maximum(tissues[:, 3:], plaques) * (1 - tissues[:, 2:3])
        image = apply_where(
            augmentation.simulate_contrast, select(self._is_plain_t1[indices], 0.3), image, depth
        )
        if pasted_count:
            hosts = slice(pasted_count)
            image[hosts], mask[hosts], types[hosts] = self._paste_tumors(
                indices[hosts], image[hosts], depth[hosts], modes
            )
            has_tumor[hosts], is_labelled[hosts], tissues[hosts] = True, False, 0

        unenhanced = select(self._is_visible_unenhanced[indices], 0.2)
        image = apply_where(tumor_appearance.simulate_plain_t1, unenhanced, image, mask)
        cystic, haemorrhagic = select(has_tumor, 0.15), select(has_tumor, 0.12)
        image = apply_where(tumor_appearance.add_cysts, cystic, image, mask, is_flair, is_t2)
        image = apply_where(tumor_appearance.add_haemorrhage, haemorrhagic, image, mask)
        types[cystic & (types != self._other_type)] = NO_TYPE
        has_infarct = tissues[:, 2:3].amax((2, 3), keepdim=True) > 0  # on T2 it would resemble oedema
        to_t2 = select(~is_t2 & ~has_infarct & (depth.amax((2, 3), keepdim=True) > 0), 0.15)
        image = apply_where(augmentation.simulate_t2, to_t2, image, mask, depth, is_flair)
        is_labelled[cystic | haemorrhagic | to_t2, :2] = False

        was_stripped = augmentation.is_stripped(image, depth)
        gets_skull, brain = was_stripped & draw_bernoulli(image, 0.45), (depth > 0) | (image > 0.25)
        image, loses_skull = augmentation.strip_skull(image, mask, depth * ~was_stripped)
        image, mask, brain, tissues = augmentation.transform_geometry(
            torch.cat([image, mask, brain, tissues], 1), loses_skull.float() - gets_skull.float(), size
        ).split([1, 1, 1, 4], 1)
        image = augmentation.simulate_acquisition(
            apply_where(augmentation.add_skull, gets_skull, image, brain)
        )
        tissue_weights = torch.cat([mask * is_labelled[:, :2], torch.maximum(mask, is_labelled[:, 2:])], 1)
        images = (image * TISSUE_GREY_LEVEL).clamp(0, 255)
        return Batch(
            images, mask, tissues, tissue_weights, self._has_mask[indices], has_tumor, types, indices
        )

    def record_predictions(self, batch: Batch, tumor_probabilities: Tensor) -> None:
        """Update the moving average by which hard negatives are drawn more often."""
        previous = self._false_positive_rates[batch.sample_indices]
        updated = torch.where(batch.has_tumor, previous, (previous + tumor_probabilities) / 2)
        self._false_positive_rates[batch.sample_indices] = updated

    def _read_planes(self, indices: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Float tensors of the image (tissue is 1), the mask, the depth and the four tissue masks."""
        planes = self._planes[indices]
        image, mask, depth = planes[:, :3].float().split(1, 1)
        return image / TISSUE_GREY_LEVEL, mask / 255, depth, (planes[:, 3:] & self._tissue_bits > 0).float()

    def _paste_tumors(
        self, hosts: Tensor, image: Tensor, depth: Tensor, modes: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the images, the masks and the type indices."""
        is_flair, is_t2 = self._is_flair[hosts], self._is_t2[hosts]
        is_rare, is_same_sequence = modes == _PasteMode.RARE_SITE, modes == _PasteMode.SAME_SEQUENCE
        has_rare_donor = is_rare & ~is_flair & draw_bernoulli(image, 0.2).flatten()
        pools = (
            *(self._enhancing_donors, self._t1_donors, self._flair_donors, self._t2_donors),
            *(self._rare_t1c_donors, self._rare_t2_donors),
        )
        pool_indices = torch.where(has_rare_donor, 4 + is_t2, is_same_sequence * (1 + is_flair + 2 * is_t2))
        donors = _draw_from_pools(pools, pool_indices)
        donor, donor_mask, _, donor_tissues = self._read_planes(donors)
        has_core = _broadcast(self._labelled_tissues[donors] & Tissue.ENHANCING.value > 0)
        donor_mask = torch.where(has_core, donor_tissues[:, :1], donor_mask)
        sites = torch.where(is_rare[:, None], self._rare_sites[hosts], torch.nan)[..., None, None]
        is_on_dura = self._is_meningioma[donors]
        is_unenhanced = (
            is_rare & ~self._is_t2[donors] & (is_flair | is_t2 | draw_bernoulli(image, 0.3).flatten())
        )
        options = pasting.PasteOptions(
            site=sites + 0.02 * torch.randn_like(sites),
            is_on_dura=_broadcast(is_on_dura),
            is_small=_broadcast(modes == _PasteMode.SMALL),
            is_unenhanced=_broadcast(is_unenhanced | (modes == _PasteMode.UNENHANCED)),
            is_water_bright=_broadcast(is_flair | is_t2),
        )
        image, mask = pasting.paste_tumors(image, depth, donor, donor_mask, options)
        # A well-defined mass within the brain stands for a metastasis.
        is_other_type = is_rare | ~(is_same_sequence | is_on_dura)
        return image, mask, torch.where(is_other_type, self._other_type, self._types[donors])


def _draw_from_pools(pools: Sequence[Tensor], pool_indices: Tensor) -> Tensor:
    """For each of `pool_indices`, a sample index drawn by the weights of that pool."""
    drawn = torch.stack([torch.multinomial(pool, len(pool_indices), True) for pool in pools])
    return drawn.gather(0, pool_indices[None])[0]


def _has_rare_site(sample: Sample) -> bool:
    """A site that skull stripping has removed does not count."""
    return not np.isnan(sample.rare_site[0]) and sample.image[*map(int, sample.rare_site)] > 3


def _is_enhancing(sample: Sample) -> bool:
    """A hypointense tumour would not be visible in a ventricle."""
    return bool(sample.image[sample.donor_mask].mean() > 1.1 * TISSUE_GREY_LEVEL)


def _broadcast(flags: Tensor) -> Tensor:
    """From shape (batch,) to (batch, 1, 1, 1)."""
    return flags[:, None, None, None]
