import networkx as nx
import pytest
import torch

from probgraph.models.osbm_data import as_graph_data
from probgraph.nn.membership_encoder import MembershipEncoder
from probgraph.runtime import seeded


@pytest.mark.parametrize("directed", [True, False])
def test_outputs_and_gradients_equal_a_dense_gcn(directed):
    data = as_graph_data(nx.gnp_random_graph(15, 0.12, seed=0, directed=directed))
    with seeded(0):
        encoder = MembershipEncoder(data, 3, hidden=4).eval()
    arcs = data.adjacency.float()
    rows = torch.nn.functional.normalize(torch.cat([arcs, arcs.T], 1) if directed else arcs)
    links = arcs.maximum(arcs.T)

    def smooth(x):
        looped = links + torch.eye(15)
        scale = looped.sum(1, keepdim=True) ** -0.5
        return scale * (looped @ (scale * x))

    expected = smooth(encoder.output(encoder.between(smooth(rows @ encoder.embedding) + encoder.bias)))
    torch.testing.assert_close(encoder(), expected, atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(x.square().sum(), encoder.embedding) for x in (encoder(), expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
