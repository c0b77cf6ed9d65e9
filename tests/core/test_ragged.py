import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trackjax import ragged

COUNTS = st.lists(st.integers(0, 70), min_size=1, max_size=30)


@given(COUNTS, st.sampled_from([1, 2, 4]))
def test_batches_hold_every_row_once(counts, steps_per_doubling):
    offsets = ragged.offsets_from_counts(np.array(counts))
    values = np.arange(offsets[-1]) + 1.0
    found = {}
    for batch in ragged.batches(offsets, rows_per_batch=64, steps_per_doubling=steps_per_doubling):
        padded = batch.per_row(values)
        assert ((padded > 0) == batch.mask).all()
        for item, row in zip(batch.items, padded, strict=False):
            assert item not in found
            found[item] = row[row > 0].tolist()
    assert [found[item] for item in range(len(counts))] == [part.tolist() for part in np.split(values, offsets[1:-1])]


@given(COUNTS)
def test_selection_and_sums_match_python_lists(counts):
    offsets = ragged.offsets_from_counts(np.array(counts))
    values = np.arange(offsets[-1]) + 1.0
    parts = np.split(values, offsets[1:-1])
    items = np.arange(len(counts))[::-2]
    taken, rows = ragged.select(offsets, items)
    assert [part.tolist() for part in np.split(values[rows], taken[1:-1])] == [parts[i].tolist() for i in items]
    assert ragged.sum_rows(offsets, values).tolist() == [part.sum() for part in parts]
    best = [start + np.argmax(part % 5) if len(part) else -1 for start, part in zip(offsets, parts, strict=False)]
    assert ragged.argmax_rows(offsets, values % 5).tolist() == best
