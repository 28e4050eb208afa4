import copy

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from probgraph import GraphClassifier, InputError
from probgraph.nn import phases, training
from probgraph.nn.batching import shuffled_batches
from probgraph.nn.recipe import Recipe, draw_recipes, resolve_recipe
from probgraph.nn.som import SelfOrganizingMap
from tests.nn.graph_samples import QUICK, random_data

PAPER = {**QUICK, "preset": "paper"}


def test_flat_adamw_is_adamw():
    ours = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 1))
    theirs, x = copy.deepcopy(ours), torch.randn(8, 3)
    flat = training.FlatAdamW(list(ours.parameters()), 0.05, 0.1)
    stock = torch.optim.AdamW(theirs.parameters(), 0.05, weight_decay=0.1)
    for _ in range(5):
        flat.step(ours(x).square().mean())
        stock.zero_grad()
        theirs(x).square().mean().backward()
        stock.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(("n_graphs", "sizes"), [(33, [33]), (65, [32, 33]), (34, [32, 2]), (1, [1])])
def test_no_batch_is_a_lone_last_graph(n_graphs, sizes):
    batches = shuffled_batches(n_graphs, 32, torch.Generator())
    assert [len(batch) for batch in batches] == sizes
    assert sorted(torch.cat(batches).tolist()) == list(range(n_graphs))


def test_each_phase_changes_only_its_own_parts(monkeypatch):
    changed, descend = {}, phases.PhaseTrainer.descend

    def watched(self, name, *arguments, rival=None):
        before = self._snapshot()
        score = descend(self, name, *arguments)
        changed[name] = {
            key.split(".")[0] for key, new in self._snapshot().items() if not new.equal(before[key])
        }
        return score

    monkeypatch.setattr(phases.PhaseTrainer, "descend", watched)
    GraphClassifier(**PAPER, random_state=0).fit(random_data([8] * 20))
    assert changed == {
        "pretraining": {"encoder", "pretraining_head"},
        "readout": {"readouts", "head"},
        "finetuning": {"encoder", "readouts", "head"},
    }


@pytest.mark.parametrize("monitor", ["loss", "accuracy"])
def test_phases_stop_on_patience_and_keep_their_best_epoch(monitor):
    noise, held_out = random_data([8] * 20), random_data([8] * 20, seed=1)
    settings = {**PAPER, "epochs": 200, "patience": 3, "pretrain_rate": 0.02, "readout_rate": 0.02}
    classifier = GraphClassifier(**settings, finetune_rate=0.1, monitor=monitor, random_state=0)
    classifier.fit(noise, validation=(held_out, None))
    pick, kept = min if monitor == "loss" else max, []
    for phase in classifier.history_:
        if (curve := phase["curves"].get(f"validation_{monitor}")) and phase["best_epoch"]:
            assert curve[phase["best_epoch"] - 1] == pick(curve)
            assert len(curve) == phase["best_epoch"] + 3
        kept += curve if phase["name"] in ("readout", "finetuning") else []
    right = classifier.predict_proba(held_out)[range(20), [0, 1] * 10]
    assert classifier.validation_loss_ == pytest.approx(-np.log(right).mean(), abs=1e-5)
    assert classifier.validation_accuracy_ == pytest.approx(100 * (right > 0.5).mean())
    assert getattr(classifier, f"validation_{monitor}_") == pick(kept)


def test_activations_too_large_to_keep_are_recomputed(monkeypatch):
    graphs = random_data([8] * 20)
    kept = GraphClassifier(**PAPER, random_state=0).fit(graphs).predict_proba(graphs)
    monkeypatch.setattr(phases, "_KEPT_VALUES", 10)
    recomputed = GraphClassifier(**PAPER, random_state=0).fit(graphs).predict_proba(graphs)
    np.testing.assert_allclose(recomputed, kept, atol=1e-3)


def test_som_is_ordered_and_has_the_published_activation():
    x = torch.rand(600, 2, generator=torch.Generator().manual_seed(0))
    som = SelfOrganizingMap(2, (6, 8))
    errors = som.fit(x)
    distances, cells = cdist(x, som.centers), np.indices((6, 8)).reshape(2, -1).T
    first, second = distances.argsort(1)[:, :2].T
    assert errors[-1] < errors[1] / 4
    assert (np.abs(cells[first] - cells[second]).max(1) == 1).mean() > 0.95
    around = np.exp(-cdist(cells[first], cells, "sqeuclidean") / (2 * 4**2))
    np.testing.assert_allclose(
        som(x), np.exp(distances.min(1, keepdims=True) - distances) * around, atol=2e-3
    )


def test_presets_hold_the_published_settings_under_any_override():
    recipe = resolve_recipe("paper:PROTEINS", {"mlp_depth": 5})
    assert (recipe.grid, recipe.hidden, recipe.regularization, recipe.mlp_depth) == ((11, 16), 20, 0.01, 5)
    assert (recipe.epochs, recipe.patience) == (500, 25)


def test_the_search_space_is_the_papers_table():
    everything = draw_recipes(Recipe(search=10**6), "gtm", [], seed=0)
    assert len(set(everything)) == len(everything) == 5 * 3 * 3 * 6 * 3 * 3
    assert {r.basis_width for r in everything if r.basis == (12, 12)} == {1, 2, 5.5}  # 5.5 spacings of 2/11
    assert {r.hidden for r in draw_recipes(Recipe(search=99, hidden=7), "gtm", ["hidden"], seed=0)} == {7}
    assert len(draw_recipes(Recipe(search=99), "gin", [], seed=0)) == 9


@pytest.mark.parametrize(
    "setting",
    [
        {"hidden": 2.5},
        {"hidden": True},
        {"hidden": 10**6},
        {"dropout": 1},
        {"epochs": 0},
        {"batch_size": 1},
        {"readout_rate": float("nan")},
        {"grid": (150, 150)},
        {"regularization": -1},
        {"monitor": "test"},
    ],
)
def test_bad_settings_are_named(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        Recipe(**setting)
