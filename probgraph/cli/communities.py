"""probgraph communities"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from probgraph.cli.common import MODEL_FILE, Device, Out, Overwrite, RunFolder, Seed, say
from probgraph.errors import InputError, check_choice

if TYPE_CHECKING:
    from probgraph import OSBM

_MODEL, _FIT = "Model", "Fitting"
_GRAPH_GUIDE_NODES = 5_000


def communities(
    graph: Annotated[Path, typer.Argument(help="An edge list, or a GraphML, GML, GEXF, Pajek or .mtx file.")],
    clusters: Annotated[str, typer.Option(metavar="N|auto", help="How many clusters.")] = "auto",
    directed: Annotated[bool, typer.Option("--directed", help="Read the edges as arcs.")] = False,
    nodes: Annotated[Path | None, typer.Option(help="A list of nodes, to include isolated ones.")] = None,
    unobserved: Annotated[Path | None, typer.Option(help="Pairs that are neither edges nor absent.")] = None,
    features: Annotated[
        Path | None, typer.Option(help="A table of node ids, then numbers, for the graph guide.")
    ] = None,
    structure: Annotated[
        str, typer.Option(help="full, assortative, or auto: full if directed.", rich_help_panel=_MODEL)
    ] = "auto",
    max_clusters: Annotated[
        int, typer.Option(min=1, help="The most that auto tries.", rich_help_panel=_MODEL)
    ] = 32,
    guide: Annotated[
        str, typer.Option(help="free, graph, or auto: graph if undirected and small.", rich_help_panel=_FIT)
    ] = "auto",
    init: Annotated[
        str,
        typer.Option(
            metavar="KIND", help="all, hubs, spectral, nmf, or a communities.txt.", rich_help_panel=_FIT
        ),
    ] = "all",
    bound: Annotated[
        str, typer.Option(help="pattern, or the paper's pairwise.", rich_help_panel=_FIT)
    ] = "pattern",
    method: Annotated[str, typer.Option(help="auto, cavi or svi.", rich_help_panel=_FIT)] = "auto",
    estimate: Annotated[
        str, typer.Option(help="bayes, or the paper's point.", rich_help_panel=_FIT)
    ] = "bayes",
    max_iter: Annotated[int, typer.Option(min=1, help="The most iterations.", rich_help_panel=_FIT)] = 500,
    out: Out = None,
    seed: Seed = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Find overlapping communities in a graph."""
    settings = dict(locals())
    check_choice("--guide", guide, ("auto", "free", "graph"))
    if clusters != "auto" and not (str(clusters).isdecimal() and int(clusters) > 0):
        raise InputError(f"--clusters must be a positive whole number or auto; got {clusters!r}.")

    import warnings

    from sklearn.exceptions import ConvergenceWarning

    from probgraph import OSBM
    from probgraph.cli.communities_files import read_features, read_node_pairs, read_start, write_results
    from probgraph.estimators.osbm_fitting import check_settings
    from probgraph.files.graphs import read_graph

    osbm = OSBM(
        "auto" if clusters == "auto" else int(clusters),
        bound=bound,
        structure=structure,
        method=method,
        estimate=estimate,
        max_clusters=max_clusters,
        max_iter=max_iter,
        device=device,
        random_state=seed,
        progress=True,
    )
    check_settings(osbm)
    folder = RunFolder(out, "communities", overwrite)
    network = read_graph(graph, directed=directed or None, nodes=nodes)
    for note in network.graph["notes"]:
        say(note)
    ids = list(network)
    hidden = None if unobserved is None else read_node_pairs(unobserved, ids)
    table = None if features is None else read_features(features, ids)
    if guide == "auto":
        plain = (init, bound, method, estimate) == ("all", "pattern", "auto", "bayes") and structure != "full"
        suits = plain and not network.is_directed() and len(ids) <= _GRAPH_GUIDE_NODES
        guide = "graph" if suits or table is not None else "free"
    osbm.set_params(guide=guide, init=read_start(init, ids))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the summary says so
        osbm.fit(network, unobserved=hidden, features=table)
    osbm.save(folder.file(MODEL_FILE))
    figures = _figures(osbm)
    _summarize(osbm, figures)
    write_results(osbm, folder)
    del settings["out"], settings["overwrite"]
    folder.finish({**settings, "guide": guide}, figures)


def predict_with(osbm: "OSBM", source: Path | None, folder: RunFolder, top: int = 100) -> dict[str, Any]:
    """Score the pairs in ``source`` or, without it, list the ``top`` likeliest missing links."""
    import pandas as pd

    from probgraph.cli.communities_files import read_node_pairs
    from probgraph.files.writing import write_csv

    if source is None:
        links = osbm.missing_links(top)
        say(f"Listed the {len(links):,} likeliest missing links.")
    else:
        pairs = read_node_pairs(source, osbm.nodes_)
        links = pd.DataFrame(pairs, columns=["source", "target"], dtype=object)
        links["probability"] = osbm.predict_proba(pairs)
        say(f"Scored {len(links):,} pairs from {source}.")
    for i, j, probability in links.nlargest(3, "probability").itertuples(index=False):
        say(f"  {i} {'->' if osbm.data_.directed else '--'} {j}: {probability:.3g}")
    write_csv(folder.file("links.csv"), links)
    return {"pairs": len(links)}


def _figures(osbm: "OSBM") -> dict[str, Any]:
    held = (osbm.memberships_ > 0.5).sum(1)
    return {
        "nodes": osbm.data_.n,
        "edges": osbm.data_.edges.shape[1],
        "directed": osbm.data_.directed,
        "unobserved_pairs": osbm.data_.unobserved.shape[1],
        "n_clusters": osbm.n_clusters_,
        "sizes": [len(community) for community in osbm.communities_],
        "nodes_in_several": int((held > 1).sum()),
        "nodes_in_none": int((held == 0).sum()),
        "guide": osbm.guide,
        "start": osbm.start_,
        "elbo": osbm.elbo_,
        "iterations": len(osbm.history_),
        "converged": osbm.converged_,
        "evidence": osbm.evidence_,
        "pruned": osbm.pruned_,
        "proportions": osbm.proportions_,
        "weights": osbm.weights_,
    }


def _summarize(osbm: "OSBM", figures: dict[str, Any]) -> None:
    import numpy as np
    from rich.table import Table
    from rich.text import Text

    count = osbm.n_clusters_
    if figures["unobserved_pairs"]:
        say(f"Unobserved pairs: {figures['unobserved_pairs']:,}.")
    if count == 0:
        say("Found no community structure: no clusters explain this graph better than chance does.")
        if osbm.model_.layout.assortative:
            say("--structure full also looks for groups that link to other groups.")
        return
    if osbm.evidence_:
        peak = max(osbm.evidence_, key=osbm.evidence_.__getitem__)
        say(f"Clusters kept: {count}. The evidence peaks at {peak}, of up to {max(osbm.evidence_)} tried.")
        if peak == osbm.max_clusters:
            say("That is the most that were allowed; --max-clusters raises the limit.")
    if any(osbm.pruned_.values()):
        say(f"Pruned clusters: {', '.join(f'{n} {cause}' for cause, n in osbm.pruned_.items() if n)}.")
    guide = "graph guide (a GNN)" if osbm.guide == "graph" else "free guide"
    say(f"Fitted with the {guide} and the {osbm.bound} bound: ELBO {osbm.elbo_:,.1f}.")
    if not osbm.converged_:
        say(f"The fit had not converged after {osbm.max_iter} iterations; raise --max-iter.")
    matrix = osbm.data_.to_scipy()
    busiest = np.argsort(-(matrix.sum(0) + matrix.sum(1)), kind="stable")
    table = Table("cluster", "nodes", "best-connected members", box=None)
    for cluster in range(min(count, 20)):
        rows = busiest[osbm.memberships_[busiest, cluster] > 0.5]
        names = ", ".join(str(osbm.nodes_[row]) for row in rows[:5]) + ", ..." * (len(rows) > 5)
        table.add_row(str(cluster), f"{len(rows):,}", Text(names))
    say(table)
    if count > 20:
        say(f"... and {count - 20} more.")
    if empty := figures["sizes"].count(0):
        cause = (
            "--guide free fills more" if osbm.guide == "graph" else f"The graph supports fewer than {count}"
        )
        say(f"Empty clusters: {empty}. {cause}.")
    say(f"Nodes in several clusters: {figures['nodes_in_several']:,}; in none: {figures['nodes_in_none']:,}.")
