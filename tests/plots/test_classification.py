import matplotlib.pyplot as plt
import numpy as np
import pytest

from probgraph.plots.classification import class_heatmaps, confusion_matrix, learning_curves


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.mark.parametrize("grid", [(4, 5), (6,)])
def test_heatmaps_show_each_class_and_layer_with_x_across(grid):
    activity = np.random.default_rng(0).random((2, 3, *grid))
    figure = class_heatmaps([activity[0], None, activity[1]], ["a", "absent", "b"])
    assert [ax.get_title() for ax in figure.axes[:2]] == ["class a", "class b"]
    np.testing.assert_array_equal(figure.axes[5].images[0].get_array().T.reshape(grid), activity[1, 2])


def test_confusion_rows_are_true_classes():
    ax = confusion_matrix(np.array([[3, 1], [0, 0]]), ["a", "b"]).axes[0]
    assert {text.get_position(): text.get_text() for text in ax.texts}[1, 0] == "1"
    assert "75.0%" in ax.get_title()


def test_curves_mark_the_epoch_kept():
    curves = {"training_loss": [3, 2, 1], "validation_loss": [4, 2.5, 3], "validation_accuracy": [50, 70, 60]}
    loss, accuracy = learning_curves([[{"name": "training", "curves": curves, "best_epoch": 2}]]).axes
    assert loss.lines[-1].get_xydata().tolist() == [[2, 2.5]]
    assert accuracy.lines[0].get_ydata().tolist() == [50, 70, 60]
    loss, _ = learning_curves(
        [[{"name": "training", "curves": curves, "best_epoch": 3, "snapshots": [1, 3]}]]
    ).axes
    assert loss.lines[-1].get_xydata().tolist() == [[1, 4], [3, 3]]
