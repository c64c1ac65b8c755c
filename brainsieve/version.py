"""The release number, and the revisions of the code behind a result's two versions.

Raise a revision in every change that alters that half's output for some input. Stored results then count as
outdated, and a scan or `recompute --outdated` renews them. A changed model file needs no new revision.
"""

__version__ = "0.3.0"

# All that needs the images: reading files, preprocessing, image quality, segmentation, registration, fusion,
# measurement and feature extraction.
SEGMENTER_REVISION = 4
# Classification and `decide_outcome`, which need only the stored scores.
CLASSIFIER_REVISION = 1
