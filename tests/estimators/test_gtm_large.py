import tracemalloc

import numpy as np
import pytest

from probgraph import GTM, InputError
from probgraph.inference import gtm_rows

SETTINGS = {"grid": (14, 14), "basis": (4, 4), "max_iter": 6, "tol": 0}


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    rows = np.sin(rng.uniform(-1, 1, (6000, 2)) @ rng.normal(size=(2, 20))) + 0.1 * rng.normal(
        size=(6000, 20)
    )
    rows[5000::9, 3] = np.nan
    return rows + 1000


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(gtm_rows, "BLOCK_CELLS", 2048 * 20)


def test_blocks_add_up_to_the_whole(rows, request):
    whole = GTM(**SETTINGS).fit(rows)
    request.getfixturevalue("small_blocks")
    np.testing.assert_allclose(GTM(**SETTINGS).fit(rows).centers_, whole.centers_, rtol=0, atol=1e-4)


def test_a_memory_map_is_fitted_without_a_copy(rows, tmp_path, small_blocks):
    rows = np.tile(np.nan_to_num(rows, nan=1000), (10, 1))
    np.save(tmp_path / "rows.npy", rows)
    expected = GTM(**SETTINGS | {"grid": (4, 4)}).fit(rows)
    tracemalloc.start()
    gtm = GTM(**SETTINGS | {"grid": (4, 4)}).fit(np.load(tmp_path / "rows.npy", mmap_mode="r"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes / 3
    np.testing.assert_array_equal(gtm.centers_, expected.centers_)


def test_a_dask_cluster_gives_the_fit_in_memory(rows, small_blocks):
    distributed, array = pytest.importorskip("distributed"), pytest.importorskip("dask.array")
    weights = np.arange(6000) % 5
    expected = GTM(**SETTINGS).fit(rows, sample_weight=weights)
    local = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 1, "threads_per_worker": 2}
    with distributed.LocalCluster(**local) as cluster, distributed.Client(cluster) as client:
        lazy = array.from_array(rows, chunks=(1700, 12)).persist()
        gtm = GTM(**SETTINGS).fit(lazy, sample_weight=weights)
        assert any(client.run(lambda: "torch" in __import__("sys").modules).values())
        np.testing.assert_allclose(gtm.transform(lazy), expected.transform(rows), atol=1e-9)
        with pytest.raises(InputError, match="infinity"):
            GTM(**SETTINGS).fit(lazy * np.inf)
        with pytest.raises(InputError, match="known shape"):
            GTM(**SETTINGS).fit(lazy[lazy[:, 0] > 1000])
    np.testing.assert_allclose(gtm.history_, expected.history_, rtol=1e-12)


@pytest.mark.parametrize("keyed", [False, True])
def test_partial_fit_beats_batch_em_pass_for_pass(rows, keyed):
    settings = {"grid": (8, 8), "basis": (3, 3), "estimate": "point"}
    gtm = GTM(**settings)
    for _ in range(4):
        for key, batch in enumerate(np.split(rows, 6)):
            gtm.partial_fit(batch, batch_id=key if keyed else None)
    assert gtm.score(rows) > GTM(**settings, max_iter=4, tol=0).fit(rows).score(rows) + 0.01


def test_partial_fit_after_fit_remembers_the_earlier_rows(rows):
    gtm = GTM((8, 8), (3, 3)).fit(rows)
    before = gtm.score(rows)
    assert gtm.partial_fit(rows[:1]).score(rows) == pytest.approx(before, abs=0.1)
