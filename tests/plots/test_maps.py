import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from probgraph import GTM, GTMClassifier, GTMRegressor, InputError
from probgraph.plots import maps

ROWS = pd.DataFrame(np.random.default_rng(0).normal(size=(90, 3)) * [3, 2, 0.1], columns=["a", r"$\x$", "c"])
LABELS = np.where(ROWS["a"] > 0, r"$\x$", "_low")


@pytest.fixture(scope="module")
def plane():
    return GTM((7, 5), (3, 3)).fit(ROWS)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def shown_at(ax, place):
    """What the image shows at a place on the map."""
    image = ax.images[0]
    left, right, bottom, top = image.get_extent()
    pixels = image.get_array() if image.origin == "lower" else image.get_array()[::-1]
    row, column = (place[1] - bottom) / (top - bottom), (place[0] - left) / (right - left)
    return pixels[int(row * pixels.shape[0]), int(column * pixels.shape[1])]


@pytest.mark.parametrize("grid", [(7, 5), (12,)])
def test_each_picture_draws_on_the_axes_that_it_is_given(grid):
    gtm = GTM(grid, (3, 3)).fit(ROWS)
    figure, axes = plt.subplots(3, 3)
    pictures = [
        (maps.plot_means, gtm, ROWS, LABELS),
        (maps.plot_modes, gtm, ROWS, ROWS["a"]),
        (maps.plot_magnification, gtm),
        (maps.plot_density, gtm, ROWS),
        (maps.plot_posterior, gtm, ROWS.iloc[3]),
        (maps.plot_landscape, GTMClassifier.from_map(gtm, ROWS, LABELS)),
        (maps.plot_landscape, GTMRegressor.from_map(gtm, ROWS, ROWS["c"])),
    ]
    for ax, (plot, *arguments) in zip(axes.flat, pictures, strict=False):
        assert plot(*arguments, ax=ax) is ax
    assert list(maps.plot_features(gtm, [r"$\x$", 2], axes=axes[2, 1:])) == list(axes[2, 1:])
    assert all(ax.has_data() for ax in axes.flat)
    figure.canvas.draw()  # fails if a name is read as mathematics


def test_each_pixel_lies_over_its_node(plane):
    regressor = GTMRegressor.from_map(plane, ROWS, ROWS["a"])
    for ax, values in (
        (maps.plot_features(plane)[1], plane.centers_[:, 1]),
        (maps.plot_density(plane, ROWS), plane.occupancy(ROWS)),
        (maps.plot_magnification(plane), plane.magnification()),
        (maps.plot_posterior(plane, ROWS[4:5]), plane.predict_proba(ROWS[4:5])[0]),
        (maps.plot_landscape(regressor), regressor.landscape_),
    ):
        np.testing.assert_allclose([shown_at(ax, node) for node in plane.lattice_], values)


def test_points_take_the_colours_of_the_legend(plane):
    ax = maps.plot_means(plane, ROWS, LABELS, spread=False)
    np.testing.assert_allclose(ax.collections[0].get_offsets(), plane.transform(ROWS))
    legend = ax.get_legend()
    assert [text.get_text() for text in legend.get_texts()] == [r"\$\x\$", "_low"]
    assert (
        ax.collections[0].get_facecolors()[LABELS == "_low", :3] == legend.legend_handles[1].get_color()
    ).all()


def test_many_classes_share_one_entry_and_measurements_get_a_bar(plane):
    legend = maps.plot_means(plane, ROWS, [f"id{row}" for row in range(90)]).get_legend()
    assert legend.get_texts()[-1].get_text() == "70 others"
    ax = maps.plot_means(plane, ROWS, ["", *map(str, ROWS["a"][1:])])
    assert ax.get_legend() is None and ax.collections[0].colorbar is not None


def test_mistakes_are_named(plane):
    with pytest.raises(InputError, match="no feature 'z'"):
        maps.plot_features(plane, ["z"])
    with pytest.raises(InputError, match="one row"):
        maps.plot_posterior(plane, ROWS)
    with pytest.raises(InputError, match="each of the 90 rows"):
        maps.plot_means(plane, ROWS, LABELS[1:])


def test_rows_piled_on_a_node_are_spread_around_it():
    random = np.random.default_rng(0)
    rows = np.repeat(random.normal(size=(6, 40)), 20, axis=0) + 0.01 * random.normal(size=(120, 40))
    gtm = GTM((6, 6), (3, 3)).fit(rows)
    means, ax = gtm.transform(rows), maps.plot_means(gtm, rows)
    drawn = np.asarray(ax.collections[0].get_offsets())
    assert len(np.unique(means.round(3), axis=0)) < 20 and len(np.unique(drawn.round(3), axis=0)) == 120
    assert np.abs(drawn - means).max() < 0.075 and "spread out" in ax.get_title()
