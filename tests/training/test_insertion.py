import numpy as np
import pytest

from brainsieve.anatomy.lesions import Geometry, measure_lesions
from brainsieve.demo.heads import make_head
from brainsieve.imaging.cropping import TISSUE_GREY_LEVEL
from brainsieve.training.insertion import Donor, Host

DISC = np.hypot(*np.mgrid[-128:128, -128:128]) < 20
DONOR = Donor((TISSUE_GREY_LEVEL * (1 + DISC)).astype(np.uint8), DISC)


@pytest.fixture(scope="module")
def host():
    return Host.from_volume(make_head(2, sequence="t1", shape=(40, 128, 128))[0])


@pytest.mark.parametrize("diameter", [5, 10, 20])
def test_a_disc_becomes_a_sphere_of_its_diameter_and_nothing_else_changes(host, diameter):
    volume, occupancy = host.insert(DONOR, "metastasis", diameter, np.random.default_rng(diameter))
    assert occupancy.sum() * volume.spacing.prod() == pytest.approx(np.pi * diameter**3 / 6, rel=0.12)
    np.testing.assert_array_equal(volume.voxels[occupancy == 0], host.crop.volume.voxels[occupancy == 0])
    assert volume.voxels.flat[occupancy.argmax()] > 1.3 * host.white_matter


@pytest.mark.parametrize(
    ("kind", "region"), [("pituitary", "sella"), ("schwannoma", "cerebellopontine_angle")]
)
def test_a_lesion_lies_at_the_site_of_its_kind(host, kind, region):
    volume, occupancy = host.insert(DONOR, kind, 16, np.random.default_rng(0))
    (lesion,) = measure_lesions(occupancy > 0.5, Geometry(volume.affine, host.to_atlas))
    assert lesion.region == region
