"""One training epoch of each supervised phase, beside the same network from stock PyG parts.

python benchmarks/classifier_speed.py --data DIR      # DIR holds tu/NCI1.zip and tu/DD.zip
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from stock_network import StockNetwork
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

from probgraph.cli.common import versions
from probgraph.estimators.graph_features import choose_features, pack
from probgraph.files.collections import read_collection
from probgraph.files.writing import write_json
from probgraph.nn.batching import dense
from probgraph.nn.building import build_network
from probgraph.nn.phases import PhaseTrainer
from probgraph.nn.recipe import resolve_recipe
from probgraph.nn.training import Labeled, without_denormals

TURN = 160  # graphs


def stock_epoch(stock, parts, forward, optimizer, loader, device):
    stock.eval().requires_grad_(False)
    for part in parts:
        part.train().requires_grad_()
    for batch in loader:
        batch = batch.to(device)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(forward(batch), batch.y).backward()
        optimizer.step()


def measure(path, device, rounds):
    def seconds(function, *arguments):
        clock = time.process_time if device.type == "cpu" else time.perf_counter
        started = clock()
        function(*arguments)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return clock() - started

    collection = read_collection(path)
    classes, targets = np.unique(collection.labels, return_inverse=True)
    features, _ = choose_features(collection.graphs, None, standardize=True)
    data = Labeled(pack(collection.graphs, features, device), torch.as_tensor(targets, device=device))
    graphs = [
        Data(dense(graph.x).cpu(), graph.incoming.edge_index.cpu(), y=target.cpu())
        for graph, target in zip(data.graphs, data.targets, strict=True)
    ]
    recipe = resolve_recipe(f"paper:{collection.name}", {})
    order = np.random.default_rng(0).permutation(len(graphs))
    network = build_network("gtm", recipe, features[0].width, len(classes), seed=0).to(device)
    some = Labeled(data.graphs[::20], data.targets[::20])
    trainer = PhaseTrainer(network, recipe, data, some, seed=0)

    def phase(parts_of, forward_of, rate, own_data):
        """Both networks start from the same weights, and take short turns, so that both meet the same load."""
        stock = StockNetwork(network).to(device)
        parameters = [parameter for part in parts_of(stock) for parameter in part.parameters()]
        optimizer = torch.optim.AdamW(parameters, rate, weight_decay=recipe.weight_decay)
        theirs = stock, parts_of(stock), forward_of(stock), optimizer
        ours = parts_of(network), forward_of(network), trainer.optimizer(parts_of(network), rate)

        def turn(index):
            loader = DataLoader([graphs[i] for i in index], recipe.batch_size, shuffle=True)
            own = Labeled([own_data.graphs[i] for i in index], own_data.targets[index])
            return seconds(stock_epoch, *theirs, loader, device), seconds(trainer.epoch, *ours, own)

        turn(order[:64])
        times = [turn(order[start : start + TURN]) for start in list(range(0, len(order), TURN)) * rounds]
        return dict(zip(("stock", "probgraph"), (np.sum(times, axis=0) / rounds).tolist(), strict=True))

    result = {}
    result["pretraining"] = phase(
        lambda net: [net.encoder, net.pretraining_head],
        lambda net: net.pretraining_logits,
        recipe.pretrain_rate,
        data,
    )
    network.pretraining_head = None
    trainer.fit_maps(patience=3)
    frozen = trainer.frozen(data)
    result["readout"] = phase(
        lambda net: [net.readouts, net.head], lambda net: net, recipe.readout_rate, frozen
    )
    result["finetuning"] = phase(lambda net: [net], lambda net: net, recipe.finetune_rate, data)
    result["together"] = {
        side: sum(times[side] for times in result.values()) for side in ("stock", "probgraph")
    }
    for times in result.values():
        times["speedup"] = times["stock"] / times["probgraph"]
    return {**result, "freezing_activations_once": seconds(trainer.frozen, data)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--names", nargs="+", default=["NCI1", "DD"])
    parser.add_argument(
        "--device", type=torch.device, default="cpu", help="cuda times the GPU path, by wall clock"
    )
    parser.add_argument("--rounds", type=int, default=1, help="epochs to average")
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    results = {}
    with without_denormals():  # for both sides
        for name in arguments.names:
            results[name] = measure(arguments.data / "tu" / f"{name}.zip", arguments.device, arguments.rounds)
            print(name, *(f"\n  {key}: {value}" for key, value in results[name].items()), flush=True)
    default = Path(__file__).parent / "results" / f"classifier_speed_{arguments.device.type}.json"
    write_json(
        arguments.out or default, {"seconds": results, "rounds": arguments.rounds, "versions": versions()}
    )
