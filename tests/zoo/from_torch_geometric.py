"""torch-geometric's models, and the layers that are the models of their papers."""

import torch
from torch_geometric import nn

from tests.zoo.cases import Axis, Filled, below, case, given, normal

_NODES, _EDGES = Axis("nodes", (10, 4, 23)), Axis("edges", (30, 3, 71))
_LINKS = below(_NODES, 2, _EDGES)
_THREE_GRAPHS = Filled(lambda x: torch.arange(*x) * 3 // x[0], (_NODES,))


def _graph(**more):
    return given(x=normal(_NODES, 8), edge_index=_LINKS, **more)


_GRAPH, _WITH_EDGES = _graph(), _graph(edge_attr=normal(_EDGES, 3))
_DEGREES = torch.tensor([1, 4, 3, 2])

MODELS = {
    "GCN": case(_GRAPH, nn.GCN, 8, 12, 2, norm="batch_norm"),
    "GraphSAGE": case(_GRAPH, nn.GraphSAGE, 8, 12, 2, 4, jk="cat"),
    "GIN": case(_GRAPH, nn.GIN, 8, 12, 2),
    "GAT": case(_GRAPH, nn.GAT, 8, 12, 2, heads=2),
    "GATv2": case(_WITH_EDGES, nn.GAT, 8, 12, 1, v2=True, edge_dim=3),
    "PNA": case(
        _GRAPH,
        nn.PNA,
        8,
        12,
        1,
        aggregators=["mean", "min", "max", "std"],
        scalers=["identity", "amplification", "attenuation"],
        deg=_DEGREES,
    ),
    "EdgeCNN": case(_GRAPH, nn.EdgeCNN, 8, 12, 2),
    "AttentiveFP": case(
        _graph(edge_attr=normal(_EDGES, 3), batch=_THREE_GRAPHS), nn.AttentiveFP, 8, 12, 2, 3, 1, 1
    ),
    "GraphUNet": case(_GRAPH, nn.GraphUNet, 8, 12, 4, 1),
    "LightGCN": case(given(edge_index=below(20, 2, _EDGES)), nn.LightGCN, 20, 8, 2),
    "LINKX": case(
        given(x=normal(20, 8), edge_index=below(20, 2, _EDGES)), nn.LINKX, 20, 8, 12, 4, 1
    ),
    "PMLP": case(_GRAPH, nn.PMLP, 8, 12, 4, 2),
    "SGFormer": case(
        _graph(batch=_THREE_GRAPHS), nn.models.SGFormer, 8, 12, 4, 1, gnn_num_layers=1
    ),
    "SignedGCN": case(
        given(x=normal(_NODES, 8), pos_edge_index=_LINKS, neg_edge_index=_LINKS),
        nn.SignedGCN,
        8,
        12,
        2,
    ),
    "TransE": case(
        given(
            head_index=below(20, _EDGES), rel_type=below(3, _EDGES), tail_index=below(20, _EDGES)
        ),
        nn.TransE,
        20,
        3,
        8,
    ),
    "AGNNConv": case(_GRAPH, nn.AGNNConv),
    "APPNP": case(_GRAPH, nn.APPNP, 3, 0.1),
    "ARMAConv": case(_GRAPH, nn.ARMAConv, 8, 4, 2, 2),
    "CGConv": case(_WITH_EDGES, nn.CGConv, 8, 3),
    "ChebConv": case(_GRAPH, nn.ChebConv, 8, 4, 3),
    "FiLMConv": case(_GRAPH, nn.FiLMConv, 8, 4),
    "GatedGraphConv": case(_GRAPH, nn.GatedGraphConv, 12, 2),
    "GENConv": case(_GRAPH, nn.GENConv, 8, 4),
    "GMMConv": case(_WITH_EDGES, nn.GMMConv, 8, 4, 3, 2),
    "NNConv": case(_WITH_EDGES, lambda: nn.NNConv(8, 4, torch.nn.Linear(3, 32))),
    "PointTransformerConv": case(_graph(pos=normal(_NODES, 3)), nn.PointTransformerConv, 8, 4),
    "RGCNConv": case(_graph(edge_type=below(3, _EDGES)), nn.RGCNConv, 8, 4, 3),
    "TransformerConv": case(_WITH_EDGES, nn.TransformerConv, 8, 4, 2, beta=True, edge_dim=3),
}
