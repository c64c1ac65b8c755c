"""Compares a tool's masks with the model's and the reviewers'. Each pair is measured once, and stored."""

import math
import time

import numpy as np

from brainsieve.db.queries import tool_overlaps
from brainsieve.db.queries.tool_overlaps import MaskPair, Overlap
from brainsieve.db.record import tool_results
from brainsieve.errors import NotFound, Unreadable
from brainsieve.imaging.measuring import compute_volume_ml
from brainsieve.imaging.volume import Volume
from brainsieve.ingest import read_volume
from brainsieve.schema.tools import ToolComparison
from brainsieve.service.context import Service
from brainsieve.service.tools.config import classify_labels
from brainsieve.service.tools.masks import convert_to_tumor_labels, load_labels


def compare_tool(
    service: Service, tool: str, limit: int | None, timeout_seconds: float = math.inf
) -> ToolComparison:
    """Compare the tool's current masks, and list the `limit` most different studies for each source.

    Pairs that are new since the tool ran are measured first, for up to `timeout_seconds`. Raises `NotFound`
    if the tool has no mask that can be compared.
    """
    deadline = time.monotonic() + timeout_seconds
    with service.engine.connect() as connection:
        if not classify_labels(tool_results.get_latest_labels(connection, tool)):
            raise NotFound(
                f"the tool {tool!r} has left no tumour mask; name its tumour in `labels`, and run it first"
            )
        pending_pairs = tool_overlaps.list_pending_pairs(connection, tool)
    unreadable_count = pending_count = 0
    for index, pair in enumerate(pending_pairs):
        if index and time.monotonic() > deadline:
            pending_count = len(pending_pairs) - index
            break
        try:
            store_overlap(service, pair)
        except Unreadable:
            unreadable_count += 1
    with service.engine.connect() as connection:
        return ToolComparison(
            tool,
            model=tool_overlaps.summarize_overlaps(connection, tool, limit, of_reviewers=False),
            reviewers=tool_overlaps.summarize_overlaps(connection, tool, limit, of_reviewers=True),
            incomparable_count=unreadable_count + tool_overlaps.count_incomparable(connection, tool),
            pending_count=pending_count,
        )


def store_overlap(service: Service, pair: MaskPair, labels: Volume | None = None) -> None:
    """Measure `pair`. `labels` is the tool's label map, if it is in memory. Raises `Unreadable`."""
    with service.engine.connect() as connection:
        result = tool_results.find_result(connection, pair.result_id)
        if result is None:  # its study has been deleted
            return
        is_comparable = classify_labels(result.labels) and (
            pair.mask_name is None
            or tool_results.is_on_reference_series(connection, result, pair.analysis_id)
        )
    overlap = Overlap(None, None, None)
    if is_comparable:
        labels = labels or load_labels(service, result)
        tool_mask, _ = convert_to_tumor_labels(labels.voxels, result.labels)
        tool_count, other_count, shared_count = int(np.count_nonzero(tool_mask)), 0, 0
        if pair.mask_name is not None:
            other_mask = read_volume(service.store.url(pair.mask_name)).voxels > 0
            if other_mask.shape != tool_mask.shape:
                raise Unreadable("the series has changed since it was outlined")
            other_count, shared_count = map(int, map(np.count_nonzero, (other_mask, tool_mask[other_mask])))
        affine = labels.affine if pair.has_scale else None
        volumes_ml = (
            compute_volume_ml(count, tool_mask.shape, affine) for count in (tool_count, other_count)
        )
        total_count = tool_count + other_count
        overlap = Overlap(2 * shared_count / total_count, *volumes_ml) if total_count else Overlap(None, 0, 0)
    with service.engine.begin() as connection:
        tool_overlaps.add_overlap(connection, pair, overlap)
