"""A stock PyG model and training loop, with GTMAggregation where global_mean_pool would be."""

import networkx as nx
import torch
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GraphConv
from torch_geometric.utils import from_networkx

from probgraph.nn import GTMAggregation

torch.manual_seed(0)


def example(seed):
    label, size = seed % 2, 12 + seed % 9
    graph = (
        nx.barabasi_albert_graph(size, 2, seed) if label else nx.gnm_random_graph(size, 2 * size - 4, seed)
    )
    return from_networkx(graph).update({"x": torch.ones(size, 1), "y": torch.tensor([label])})


class Net(torch.nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.first, self.second = GraphConv(1, width), GraphConv(width, width)
        self.norm = torch.nn.BatchNorm1d(width)
        # The map takes a step of EM on each training batch, so the loop below needs no change.
        self.pool = GTMAggregation(
            width, grid=(6, 6), basis=(4, 4), out_channels=width, temperature=width / 3
        )
        self.classify = torch.nn.Linear(width, 2)

    def forward(self, batch):
        x = self.first(batch.x, batch.edge_index).relu()
        x = self.norm(self.second(x, batch.edge_index))
        # In place of global_mean_pool(x, batch.batch, batch.num_graphs):
        return self.classify(self.pool(x, batch.batch, dim_size=batch.num_graphs))


graphs = [example(seed) for seed in range(400)]
model = Net()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(45):
    for batch in DataLoader(graphs[:300], batch_size=32, shuffle=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch), batch.y).backward()
        optimizer.step()

test = next(iter(DataLoader(graphs[300:], batch_size=100)))
accuracy = (model.eval()(test).argmax(1) == test.y).float().mean()
print(f"Test accuracy: {accuracy:.0%}")
