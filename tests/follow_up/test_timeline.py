"""The rules of follow-up, on sizes alone."""

import json
from dataclasses import asdict, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from brainsieve.follow_up.timeline import LesionMatch, Part, ReferenceVisits, compute_change
from brainsieve.follow_up.visits import Visit, pair_with_earlier_visits
from brainsieve.schema.change_reasons import ChangeReason, find_missing_change_reason
from brainsieve.schema.sizes import Size, Sizes

AXIAL, CORONAL = [0, 0, 5], [0, 5, 0]
NO_DIFFERENCE = LesionMatch(0, 0, 0)


def make_visit(number, segmenter="a", *, steps=None, **volumes):
    """Each of `volumes` is a sequence's millilitres, or its `Size` as a tuple. The first is the reference."""
    alone = {name: Size(*(size if isinstance(size, tuple) else (size,))) for name, size in volumes.items()}
    outlined = next(iter(alone))
    sizes = Sizes(alone, alone[outlined], outlined, slice_steps_mm=steps or {})
    if not (has_tumor := alone[outlined].volume_ml != 0):
        sizes = sizes.without_tumor()
    return Visit(number, f"2024-{number:02}-01", None, segmenter, has_tumor, sizes)


def compute_last_change(*visits, match=NO_DIFFERENCE):
    return compute_change(visits[-1], ReferenceVisits.of(visits[-1], visits[:-1]), lambda *_: match)


def compute_changes(sizes):
    visits = [make_visit(number, flair=size, t1c=size) for number, size in enumerate(sizes, 1)]
    return [compute_last_change(*visits[:count]) for count in range(2, len(visits) + 1)]


@pytest.mark.parametrize(
    ("sizes", "expected_trends"),
    [
        ([10, 14], "growing"),
        ([10, 13.9], "stable"),
        ([10, 6.1], "stable"),
        ([10, 6], "shrinking"),
        # The size floor is for the lesion, not for the difference.
        ([0.6, 0.9], "growing"),
        ([0.6, 0.2], "shrinking"),
        ([0.1, 0.5], "stable"),
        ([0.5, 0.1], "stable"),
        ([(1, None, 0), (2, None, 0)], "stable"),
        # Enhancing tumour responds at -65%.
        ([(50, 10), (50, 3.6)], "stable"),
        ([(50, 10), (50, 3.5)], "shrinking"),
        ([(10, 9), (5, 4.5)], "stable"),
        ([(50, 10), (30, 10)], "shrinking"),
        # Each part has a nadir and a baseline.
        ([20, 10, 12.5, 15], "shrinking stable growing"),
        ([(80, 10), (80, 13), (80, 17), (80, 22), (80, 29)], "stable growing growing growing"),
        ([(80, 0), (80, 0.4), (80, 0.54)], "stable growing"),
        ([60, 42, 29, 20, 14], "stable shrinking shrinking shrinking"),
        ([(80, 20), (80, 13), (80, 9), (80, 6)], "stable stable shrinking"),
        ([20, 0, 5, 5], "shrinking growing stable"),
        ([20, 0, 0], "shrinking stable"),
        # Growth is tested before shrinkage.
        ([(40, 2), (20, 4)], "growing"),
        ([10, 40, 20], "growing growing"),
        # A response after a progression is the new nadir and baseline.
        ([10, 40, 20, 20, 25, 29], "growing growing stable stable growing"),
        ([60, 10, 40, 20, 20, 15, 12], "shrinking growing growing stable stable shrinking"),
        ([(80, 2), (80, 20), (80, 5), (80, 5)], "growing growing stable"),
        ([2, 20, 0, 5, 5], "growing shrinking growing stable"),
        ([10, 40, 30, 30], "growing growing growing"),
    ],
)
def test_trends_follow_rano_thresholds(sizes, expected_trends):
    assert [change.trend for change in compute_changes(sizes)] == expected_trends.split()


def test_each_part_has_its_own_nadir_and_baseline():
    change = compute_changes([(50, None), (20, 8), (30, 4), (25, 5), (24, 6)])[-1]
    assert (change.prior_id, change.days, change.volume_percent, change.enhancing_percent) == (4, 30, -4, 20)
    assert (change.nadir_id, change.nadir_volume_percent) == (2, 20)
    assert (change.enhancing_nadir_id, change.nadir_enhancing_percent) == (3, 50)
    assert (change.baseline_id, change.baseline_volume_percent) == (1, -52)
    assert (change.enhancing_baseline_id, change.baseline_enhancing_percent) == (2, -25)
    assert change.notes == ["the enhancing part has grown from 4.0 mL at its nadir, study 3, to 6.0 mL"]


@settings(derandomize=True, max_examples=40)
@given(st.lists(st.tuples(st.floats(0.1, 200), st.floats(0.1, 50)), min_size=2, max_size=5))
def test_percentages_are_the_ratios_of_the_volumes_shown(sizes):
    for before, after, change in zip(sizes, sizes[1:], compute_changes(sizes), strict=False):
        assert (change.prior_volume_ml, change.prior_enhancing_ml) == before
        assert (change.volume_ml, change.enhancing_ml) == after
        assert change.volume_percent == pytest.approx(100 * (after[0] / before[0] - 1), abs=0.051)
        assert change.enhancing_percent == pytest.approx(100 * (after[1] / before[1] - 1), abs=0.051)


def test_a_missing_sequence_is_no_change_and_the_compared_volumes_are_shown():
    change = compute_last_change(make_visit(1, flair=41, t1c=25), make_visit(2, t1c=25))
    assert (change.volume_percent, change.trend, change.sequences) == (0, "stable", ["t1c"])
    assert (change.prior_volume_ml, change.volume_ml) == (25, 25)


def test_fused_volumes_are_compared_whichever_series_is_the_reference():
    change = compute_last_change(make_visit(1, flair=40, t2=30), make_visit(2, t2=44, flair=35))
    assert (change.prior_volume_ml, change.volume_ml, change.volume_percent) == (40, 44, 10)


@pytest.mark.parametrize(
    ("later", "expected_reason"),
    [
        (make_visit(2, t1c=34), ChangeReason.OTHER_SEQUENCES),
        (make_visit(2, "b", flair=80), ChangeReason.OTHER_SEGMENTER),
        (make_visit(2, flair=1, steps={"flair": CORONAL}), ChangeReason.OTHER_ACQUISITION),
        (make_visit(2, flair=0, steps={"flair": CORONAL}), ChangeReason.OTHER_ACQUISITION),
        (make_visit(2, flair=0.5, steps={"flair": [0, 0, 1]}), ChangeReason.OTHER_ACQUISITION),
        (replace(make_visit(2, flair=1), date="2104-01-01"), ChangeReason.IMPLAUSIBLE_INTERVAL),
        (replace(make_visit(2, flair=1), sizes=None), ChangeReason.NO_VOLUME),
    ],
)
def test_an_incomparable_pair_gives_its_reason(later, expected_reason):
    change = compute_last_change(make_visit(1, flair=1.5, steps={"flair": AXIAL}), later)
    assert (change.trend, change.volume_percent) == ("not_comparable", None)
    assert (change.reason, change.notes) == (expected_reason, [expected_reason.text])


@pytest.mark.parametrize(("volume_ml", "step_mm"), [(20, [0, 0, 1]), (20, [0, 2, -4]), (0, CORONAL)])
def test_other_slices_do_not_hide_a_large_or_a_new_tumour(volume_ml, step_mm):
    before = make_visit(1, flair=volume_ml, steps={"flair": step_mm})
    assert compute_last_change(before, make_visit(2, flair=30, steps={"flair": AXIAL})).trend == "growing"


def test_a_sequence_in_the_same_plane_is_compared_instead():
    change = compute_last_change(
        make_visit(1, flair=40, t2=30, steps={"flair": AXIAL, "t2": AXIAL}),
        make_visit(2, flair=20, t2=30, steps={"flair": CORONAL, "t2": AXIAL}),
    )
    assert (change.trend, change.sequences) == ("stable", ["t2"])


def test_incomparable_prior_is_skipped():
    change = compute_last_change(make_visit(1, flair=10), make_visit(2, t1=3), make_visit(3, flair=20))
    assert (change.prior_id, change.trend) == (1, "growing")
    assert ChangeReason.OTHER_SEQUENCES.text in change.notes[0]


def test_a_new_lesion_overrides_shrinkage():
    visits = make_visit(1, flair=40), make_visit(2, flair=20)
    assert compute_last_change(*visits, match=LesionMatch(1, 1, 0)).trend == "growing"


def test_a_change_of_the_mask_alone_sets_no_trend_unless_a_reviewer_drew_it():
    before, after = make_visit(1, flair=10), make_visit(2, flair=20)
    match = LesionMatch(0, 0, 0, frozenset({Part.WHOLE}))
    change = compute_last_change(before, after, match=match)
    assert (change.trend, change.volume_percent) == ("stable", 100)
    assert "the images show no such change" in change.notes[0]
    corrected = replace(after, sizes=replace(after.sizes, is_corrected=True))
    assert compute_last_change(before, corrected, match=match).trend == "growing"


def test_sizes_stored_by_an_earlier_release_are_compared():
    stored = '{"alone": {"flair": [9, null, 400]}, "together": [10, null, 420], "outlined": "flair", '
    sizes = Sizes.from_json(json.loads(stored + '"is_mass": false, "is_corrected": false}'))
    later = make_visit(2, flair=15, steps={"flair": AXIAL})
    assert compute_last_change(replace(make_visit(1, flair=1), sizes=sizes), later).volume_percent == 50
    nested = replace(later.sizes, uncorrected=sizes)
    assert Sizes.from_json(json.loads(json.dumps(asdict(nested)))) == nested


@pytest.mark.parametrize(
    ("facts", "expected_reason"),
    [
        ({}, ChangeReason.FIRST_VISIT),
        ({"is_analysed": False, "has_patient": False}, ChangeReason.NOT_ANALYSED),
        ({"is_current": False}, ChangeReason.NOT_CURRENT),
        ({"has_patient": False, "has_order": False}, ChangeReason.NO_PATIENT_ID),
        ({"has_order": False, "is_pending": True}, ChangeReason.NO_DATE),
        ({"is_pending": True}, ChangeReason.PENDING),
        ({"doubts": ["contradicted_id"]}, ChangeReason.DOUBTFUL_IDENTITY),
        ({"doubts": ["invalid_age"]}, ChangeReason.FIRST_VISIT),
    ],
)
def test_a_missing_change_gives_its_reason(facts, expected_reason):
    defaults = dict.fromkeys(("is_analysed", "is_current", "has_patient", "has_order"), True)
    reason = find_missing_change_reason(**defaults | {"is_pending": False, "doubts": []} | facts)
    assert reason is expected_reason
    assert reason.text


@given(st.permutations(range(1, 7)))
def test_pairing_is_independent_of_input_order(months):
    pairs = pair_with_earlier_visits([make_visit(month, flair=1) for month in months])
    assert [(later_visit.id, earlier[-1].id) for later_visit, earlier in pairs] == [
        (n, n - 1) for n in range(2, 7)
    ]
