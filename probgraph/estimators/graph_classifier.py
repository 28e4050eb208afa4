"""Graph classification with the GTM network of Frazzetto, Pasa, Navarin and Sperduti."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from probgraph.errors import InputError, check_choice
from probgraph.estimators.base import Estimator
from probgraph.estimators.graph_explanations import Explanation, typical_nodes
from probgraph.estimators.graph_features import Feature, NodeFeatures, choose_features, pack
from probgraph.estimators.graph_labels import class_weights, distinct_classes, encode, hold_out, label_array
from probgraph.files.records import GraphRecord, as_records
from probgraph.nn.attribution import (
    class_activity,
    enrichment,
    lattice_activity,
    node_places,
    node_scores,
    surprise,
)
from probgraph.nn.batching import Graphs
from probgraph.nn.building import TRAINERS, build_network, restore_network
from probgraph.nn.recipe import MODELS, SETTINGS, Recipe, draw_recipes, resolve_recipe
from probgraph.nn.training import Labeled, in_runs
from probgraph.runtime import RandomState, resolve_device, resolve_seed


class GraphClassifier(ClassifierMixin, Estimator):
    """Classify whole graphs, given as networkx graphs or PyG ``Data``.

    Args:
        model: ``"gtm"``, or a comparator: ``"som"``, ``"pooling"`` (no map), ``"gin"``, ``"blind"`` (no edges).
        preset: ``"tuned"``, trained end to end; ``"paper"``, in the paper's four phases; or a data set's
            published settings, such as ``"paper:ENZYMES"``.
        node_features: The node attributes to use, or a dict from each to ``"number"`` or ``"category"``. By
            default: ``x`` of PyG graphs, all complete attributes of networkx graphs, and else ``"degree"``.
        class_weight: ``"balanced"``, or a dict from label to weight.
        training, ..., search: Each overrides the preset unless it is None. docs/classifier.md lists them.

    Attributes:
        classes_: The labels, in the order of `predict_proba`'s columns.
        settings_: The settings that were used, after the preset and any search.
        history_: For each phase, its ``name``, ``curves``, ``best_epoch``, ``snapshots`` and ``cpu_seconds``.
        validation_loss_, validation_accuracy_: Those of the weights that were kept; accuracy in percent.
        trials_: With ``search``, each trial's settings and validation scores.
        notes_: Which node features were used, and which left out.
    """

    def __init__(
        self,
        model: str = "gtm",
        preset: str = "tuned",
        *,
        node_features: NodeFeatures = None,
        class_weight: str | Mapping[Any, float] | None = None,
        training: str | None = None,
        hidden: int | None = None,
        mlp_depth: int | None = None,
        dropout: float | None = None,
        standardize: bool | None = None,
        grid: Sequence[int] | None = None,
        basis: Sequence[int] | None = None,
        basis_width: float | None = None,
        regularization: float | str | None = None,
        map_start: str | None = None,
        map_rows: int | None = None,
        map_tol: float | None = None,
        epochs: int | None = None,
        patience: int | None = None,
        monitor: str | None = None,
        batch_size: int | None = None,
        pretrain_rate: float | None = None,
        readout_rate: float | None = None,
        finetune_rate: float | None = None,
        cycles: int | None = None,
        rate: float | None = None,
        sharpness: float | None = None,
        smoothing: float | None = None,
        weight_decay: float | None = None,
        validation_fraction: float | None = None,
        search: int | None = None,
        device: str = "auto",
        random_state: RandomState = None,
        progress: bool = False,
    ) -> None:
        self.model, self.preset, self.training = model, preset, training
        self.node_features, self.class_weight = node_features, class_weight
        self.hidden, self.mlp_depth, self.dropout, self.standardize = hidden, mlp_depth, dropout, standardize
        self.grid, self.basis, self.basis_width, self.regularization = (
            grid,
            basis,
            basis_width,
            regularization,
        )
        self.map_start, self.map_rows, self.map_tol = map_start, map_rows, map_tol
        self.epochs, self.patience, self.monitor, self.batch_size = epochs, patience, monitor, batch_size
        self.pretrain_rate, self.readout_rate, self.finetune_rate = pretrain_rate, readout_rate, finetune_rate
        self.cycles, self.rate, self.sharpness, self.smoothing = cycles, rate, sharpness, smoothing
        self.weight_decay, self.validation_fraction, self.search = weight_decay, validation_fraction, search
        self.device, self.random_state, self.progress = device, random_state, progress

    @torch.inference_mode(False)
    def fit(
        self, graphs: Iterable[Any], y: Any = None, validation: tuple[Iterable[Any], Any] | None = None
    ) -> Self:
        """Train on ``graphs``. Without ``y``, PyG graphs give their own.

        ``validation``, a pair (graphs, labels), decides when training stops, how the cycles' votes count,
        and which trial of a search wins. Without it, a stratified ``validation_fraction`` of the graphs is
        held out for that.
        """
        recipe, device, seed = self._recipe(), resolve_device(self.device), resolve_seed(self.random_state)
        records, labels = labeled_records(graphs, y)
        classes = distinct_classes(labels)
        parts, numbers = [(records, encode(labels, classes))], np.arange(len(records))
        if validation is None:
            targets = parts[0][1]
            sides = hold_out(targets, recipe.validation_fraction, seed)
            parts = [([records[i] for i in side], targets[side]) for side in sides]
            numbers = sides[0]
        elif isinstance(validation, tuple | list) and len(validation) == 2:
            records, labels = labeled_records(*validation)
            parts.append((records, encode(labels, classes)))
        else:
            raise InputError("validation must be a pair: (graphs, labels).")

        features, notes = choose_features(parts[0][0], self.node_features, recipe.standardize)
        training, held_out = (
            Labeled(
                pack(own, features, device, self.model != "blind"), torch.as_tensor(targets, device=device)
            )
            for own, targets in parts
        )
        weights = class_weights(self.class_weight, classes, parts[0][1])
        width, best, trials = sum(feature.width for feature in features), None, []
        for candidate in draw_recipes(recipe, self.model, self._overrides(), seed):
            network = build_network(self.model, candidate, width, len(classes), seed).to(device)
            trainer = TRAINERS[recipe.training](
                network, candidate, training, held_out, seed, weights, self.progress
            )
            network, score = trainer.run()
            trials.append(
                {**asdict(candidate), "validation_loss": score.loss, "validation_accuracy": score.accuracy}
            )
            if best is None or score.rank(recipe.monitor) > best[0].rank(recipe.monitor):
                best = score, network, trainer

        assert best is not None
        (self.validation_loss_, self.validation_accuracy_), self.network_, trainer = best
        self.classes_, self.notes_, self._features, self._model = classes, notes, features, self.model
        self.settings_ = asdict(trainer.recipe)
        self.history_ = [asdict(phase) for phase in trainer.phases]
        self.trials_ = trials if recipe.search else []
        self._survey(training, parts[0][0], numbers)
        return self

    def predict_proba(self, graphs: Iterable[Any]) -> np.ndarray:
        """(graphs, classes), in the order of ``classes_``."""
        return self._apply(lambda batch: self.network_(batch).double().softmax(1), graphs)

    def predict(self, graphs: Iterable[Any]) -> np.ndarray:
        best = self.predict_proba(graphs).argmax(1)
        return self.classes_[best]

    def transform(self, graphs: Iterable[Any]) -> np.ndarray:
        """One vector a graph: h_G, which the final perceptron takes. After cycles, that of the last."""
        return self._apply(lambda batch: torch.cat(self.network_.pooled(batch), dim=1), graphs)

    def lattice_activity(self, graphs: Iterable[Any]) -> np.ndarray:
        """(graphs, layers, *grid): how strongly each graph's nodes use each cell of each map, on average."""
        check_is_fitted(self)
        if not self.network_.maps:
            raise InputError(f"model={self._model!r} has no lattice; 'gtm' and 'som' have.")
        activity = self._apply(partial(lattice_activity, self.network_), graphs)
        return activity.reshape(*activity.shape[:2], *self.settings_["grid"])

    def novelty(self, graphs: Iterable[Any]) -> np.ndarray:
        """How much less likely the maps find each graph's nodes than a training graph's, in nats a node.

        Training graphs average 0, and an empty graph gets NaN.
        """
        check_is_fitted(self)
        if self._usual_surprise is None:
            raise InputError(f"Novelty comes from a GTM's likelihood, which model={self._model!r} lacks.")
        records = as_records(graphs)
        scores = self._apply(partial(surprise, self.network_), records).astype(float) - self._usual_surprise
        return np.where([record.n_nodes > 0 for record in records], scores, np.nan)

    @torch.inference_mode(False)
    def explain(self, graph: Any, label: Any = None) -> Explanation:
        """Which nodes of one graph, and which regions of the maps, speak for its predicted class or ``label``."""
        if isinstance(graph, list | tuple) or getattr(graph, "num_graphs", 1) > 1:
            raise InputError("explain takes one graph; call it for each.")
        records = as_records([graph])
        probabilities, classes = self.predict_proba(records)[0], self.classes_.tolist()
        if not records[0].n_nodes:
            raise InputError("This graph has no nodes, so there is nothing to explain.")
        if label is not None and label not in classes:
            raise InputError(f"label is {label!r}, and the classes are {', '.join(map(repr, classes))}.")
        target = int(probabilities.argmax()) if label is None else classes.index(label)
        (packed,) = self._pack(records)
        intrinsic = [feature.kind != "degree" for feature in self._features for _ in range(feature.width)]
        scores, baseline = node_scores(self.network_, packed, target, intrinsic)
        region_scores = node_regions = node_enrichment = None
        if self.network_.maps:
            places = node_places(self.network_, packed)
            region_scores = (scores @ places).reshape(-1, *self.settings_["grid"]).double().cpu().numpy()
            node_regions = places.argmax(2).cpu().numpy()
            node_enrichment = enrichment(places, self._activity, target).double().cpu().numpy()
        return Explanation(
            classes[target],
            float(probabilities[target]),
            baseline,
            list(records[0].ids),
            scores.double().cpu().numpy(),
            region_scores,
            node_regions,
            node_enrichment,
            records[0],
            self._typical,
        )

    def _survey(self, training: Labeled, records: list[GraphRecord], numbers: np.ndarray) -> None:
        """Keep what `explain` and `novelty` need of the training graphs."""
        filled = [position for position, record in enumerate(records) if record.n_nodes]
        graphs, records = [training.graphs[i] for i in filled], [records[i] for i in filled]
        network, self._directed = self.network_, any(graph.outgoing for graph in graphs)
        self._typical: Any = None
        self._activity: Any = None
        if network.maps:
            self._typical = typical_nodes(network, graphs, records, numbers[filled])
            self._activity = class_activity(
                network, graphs, training.targets[filled], len(self.classes_)
            ).cpu()
        self._usual_surprise = (
            float(in_runs(partial(surprise, network), graphs).mean()) if self._model == "gtm" else None
        )

    def _apply(self, function: Callable[[Graphs], Tensor], graphs: Iterable[Any]) -> np.ndarray:
        check_is_fitted(self)
        if not (records := as_records(graphs)):
            raise InputError("The list of graphs is empty.")
        packed = self._pack(records)
        with torch.autocast(packed[0].sizes.device.type, enabled=False):
            return in_runs(function, packed).cpu().numpy()

    def _pack(self, records: list[GraphRecord]) -> list[Graphs]:
        return pack(records, self._features, next(self.network_.parameters()).device, self._model != "blind")

    def _overrides(self) -> dict[str, Any]:
        return {name: value for name in SETTINGS if (value := getattr(self, name)) is not None}

    def _recipe(self) -> Recipe:
        check_choice("model", self.model, MODELS)
        return resolve_recipe(self.preset, self._overrides())

    def _export_state(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, f"{name}_") for name in _SAVED},
            "model": self._model,
            "directed": self._directed,
            "activity": self._activity,
            "typical": self._typical,
            "usual_surprise": self._usual_surprise,
            "features": [asdict(feature) for feature in self._features],
            "network": dict(self.network_.state_dict()),
        }

    @torch.inference_mode(False)
    def _restore_state(self, state: dict[str, Any]) -> None:
        for name in _SAVED:
            setattr(self, f"{name}_", state[name])
        self._model, self._features = state["model"], [Feature(**feature) for feature in state["features"]]
        self._directed, self._activity = state["directed"], state["activity"]
        self._typical, self._usual_surprise = state["typical"], state["usual_surprise"]
        width = sum(feature.width for feature in self._features)
        network = restore_network(
            self._model, Recipe(**self.settings_), width, len(self.classes_), state["network"]
        )
        self.network_ = network.to(resolve_device(self.device))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        return tags


_SAVED = ("classes", "notes", "settings", "history", "trials", "validation_loss", "validation_accuracy")


def labeled_records(graphs: Iterable[Any], y: Any) -> tuple[list[GraphRecord], np.ndarray]:
    records = as_records(graphs)
    if y is None:
        y = [record.label for record in records]
        if any(label is None for label in y):
            raise InputError("Give y, with one label for each graph.")
    labels = label_array(y)
    if len(labels) != len(records) or not records:
        raise InputError(
            f"Give at least one graph, and a label for each; got {len(records):,} and {len(labels):,}."
        )
    return records, labels
