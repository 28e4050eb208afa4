"""The paper's network from stock PyG parts: the benchmark's baseline, and the tests' reference."""

import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric.nn import GraphConv, global_add_pool, global_max_pool, global_mean_pool


class StockLayer(nn.Module):
    def __init__(self, layer):
        super().__init__()
        root, neighbors = layer.weight.detach().chunk(2, dim=int(layer.project_first))
        self.conv = GraphConv(*root.shape)
        self.conv.load_state_dict(
            {"lin_root.weight": root.T, "lin_rel.weight": neighbors.T, "lin_rel.bias": layer.bias}
        )
        self.norm = nn.BatchNorm1d(root.shape[1])
        self.norm.load_state_dict(layer.norm.state_dict())

    def forward(self, x, edge_index):
        return self.norm(F.leaky_relu(self.conv(x, edge_index)))


def stock_head(head):
    layers = [nn.BatchNorm1d(head.norm.num_features, eps=head.norm.eps)]
    layers[0].load_state_dict(head.norm.state_dict())
    for position, own in enumerate(head.layers, 1):
        linear = nn.Linear(own.in_features, own.out_features)
        linear.load_state_dict(own.state_dict())
        layers += (
            [nn.Dropout(head.dropout), linear] if position == len(head.layers) else [linear, nn.LeakyReLU()]
        )
    return nn.Sequential(*layers)


def pool(layers, batch):
    pools = global_mean_pool, global_add_pool, global_max_pool
    return torch.cat(
        [function(x, batch.batch, batch.num_graphs) for x in layers for function in pools], dim=1
    )


class StockNetwork(nn.Module):
    """A copy of a `probgraph.nn.network.Network`, with its weights."""

    def __init__(self, network):
        super().__init__()
        self.encoder = nn.ModuleList(map(StockLayer, network.encoder))
        self.readouts = nn.ModuleList(map(StockLayer, network.readouts))
        self.pretraining_head = network.pretraining_head and stock_head(network.pretraining_head)
        self.head = stock_head(network.head)
        self.maps = [(lattice.centers.clone(), float(lattice.precision)) for lattice in network.maps]
        self.dropout = network.dropout

    def embed(self, batch):
        layers = []
        for layer in self.encoder:
            x = F.dropout(layers[-1], self.dropout, layer.training) if layers else batch.x
            layers.append(layer(x, batch.edge_index))
        return layers

    def pretraining_logits(self, batch):
        return self.pretraining_head(pool(self.embed(batch), batch))

    def forward(self, batch):
        layers = [batch.x]
        for x, (centers, precision), readout in zip(self.embed(batch), self.maps, self.readouts, strict=True):
            responsibilities = torch.softmax(-precision / 2 * torch.cdist(x.tanh(), centers) ** 2, dim=1)
            layers.append(
                readout(responsibilities / responsibilities.amax(1, keepdim=True), batch.edge_index)
            )
        return self.head(pool(layers, batch))
