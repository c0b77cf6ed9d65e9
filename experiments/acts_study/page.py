"""Puts the study's report together."""

from typing import Any

import numpy as np

from acts_nav_jax import load_navigator
from acts_nav_jax.navigators import evaluation
from acts_nav_jax.navigators.paper_training import WINDOW_STEPS
from experiments.acts_study import figures, measurements
from experiments.acts_study.runs import GRAPHS, Result, Study
from trackjax.report import Section, write_results

_PAPER_FIRST_GUESS = {"graph": "33%", "target": "68%", "score": "77%"}
_SHIPPED = "ours, shipped"


def _percent(share: float) -> str:
    return f"{share:.2%}" if share > 0.99 or share < 0.01 else f"{share:.1%}"


def _top_rows(scores: dict[str, Any], graph: str, names: list[str]) -> list[dict[str, Any]]:
    rows = []
    for name in names:
        if own := scores[name].get(graph):
            shares = {"correct" if k == 1 else f"in best {k}": own[f"top{k}"] for k in evaluation.TOP}
            shares |= {"worse": 1 - own["top10"], "first steps correct": own["first_step_top1"]}
            rows.append({"navigator": name} | {heading: _percent(share) for heading, share in shares.items()})
    return rows


def _budget_row(name: str, result: Result, steps: int) -> dict[str, Any]:
    model, train = result.settings.model, result.settings.train
    per_example = WINDOW_STEPS if model.kind == "recurrent" else 1
    seen = (train.steps or 0) * (train.batch_size or 0) * per_example
    return {
        "navigator": name,
        "layers": f"{model.layers} x {model.units}" if model.layers else "-",
        "optimiser": train.optimizer or "-",
        "steps seen, millions": round(seen / 1e6, 1),
        "epochs": round(seen / steps / (result.settings.data.network_fraction if model.kind == "parabola" else 1), 1),
        "CPU-minutes": round(result.cpu_s / 60, 1),
    }


def _cost_rows(costs_us: dict[str, dict[str, float]]) -> list[dict[str, Any]]:
    one_us = float(np.median([own["intersection"] for own in costs_us.values()]))
    times_us = {"one straight-line intersection": one_us} | {name: own["ranking"] for name, own in costs_us.items()}
    return [{"work": name, "us": f"{us:.3g}", "intersections": f"{us / one_us:,.0f}"} for name, us in times_us.items()]


def _navigation_rows(scores: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {"navigator": name}
        | {f"{mode}: missed": own[mode]["missed"] for mode in own}
        | {f"{mode}: searched": _percent(own[mode]["searched"]) for mode in own}
        for name, own in scores.items()
    ]


def _measure(study: Study, results: dict[str, Result], main: list[str]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Returns every figure of the study, and the ranks of its main navigators with graphs from training tracks."""
    scored, shipped = study.sample.scored, load_navigator()
    all_ranks = {name: result.ranks for name, result in results.items()}
    navigators = {name: results[name].navigator for name in main}
    if not shipped.geometry.difference_from(study.navigator.geometry) and all(
        v is None for v in study.config.field.values()
    ):
        all_ranks[_SHIPPED] = {GRAPHS[0]: evaluation.ranks_of_truth(shipped, shipped.require_ranker(), scored)}
        navigators[_SHIPPED] = shipped
    ranks = {name: all_ranks[name][GRAPHS[0]] for name in main}
    timed = scored.take(slice(study.config.study.timed_steps))
    return {
        "version": 1,
        "ranking": {
            name: {graph: evaluation.ranking_metrics(values, scored) for graph, values in own.items()}
            for name, own in all_ranks.items()
        },
        "regions": {name: measurements.shares_by_region(values, scored) for name, values in ranks.items()},
        "missing_edges": measurements.missing_edges(study),
        "cost_us": {name: measurements.cost_us(navigator, timed) for name, navigator in navigators.items()},
        "navigation": {name: measurements.navigation(study, navigator) for name, navigator in navigators.items()},
    }, ranks


def write_study(study: Study, results: dict[str, Result]) -> None:
    """Writes `metrics.json` and `report.html`, and prints the tables."""
    claims = [name for name in results if name.startswith(("target_", "score_"))]
    main, scored = [name for name in results if name not in claims], study.sample.scored
    metrics, ranks = _measure(study, results, main)
    scores, training_steps = metrics["ranking"], int((study.sample.training.next_id != 0).sum())
    sections = [
        Section(
            "The graph from training tracks",
            f"{len(scored.qop):,} steps of test tracks to a surface, first steps included. A missing edge is a miss. "
            "The shipped navigator learnt from other and more tracks.",
            _top_rows(scores, GRAPHS[0], [name for name in scores if name not in claims]),
        ),
        Section(
            "The graph from all tracks, as in the paper",
            "The same networks, with the test tracks' edges added. Target prediction does not rank by a graph.",
            [
                row | {"the authors' correct": _PAPER_FIRST_GUESS.get(row["navigator"], "-")}
                for row in _top_rows(scores, GRAPHS[1], main)
            ],
        ),
        Section(
            "Figure 2: by the region where a step starts",
            "Here and in the maps, the graph is from training tracks.",
            figures=[figures.categories(metrics["regions"])],
        ),
        Section(
            "Figure 3: maps",
            "The mean category of the steps that start in each cell.",
            figures=[figures.maps({name: own for name, own in ranks.items() if name != "graph"}, scored)],
        ),
        *(
            Section(
                f"Embeddings and splits, with the graph from {graph.replace('_', ' ')}",
                "Each kind's variants have one budget.",
                _top_rows(scores, graph, claims),
            )
            for graph in (GRAPHS if claims else ())
        ),
        Section("Missing edges", figures=[figures.missing_edges(metrics["missing_edges"])]),
        Section(
            "Cost of a step", "CPU time in JAX, to the best ten, in one batch of steps.", _cost_rows(metrics["cost_us"])
        ),
        Section(
            "Following whole tracks",
            f"Of {metrics['navigation'][main[0]]['guarded']['crossings']:,} crossings. Guarded, the exact search "
            "answers whenever the ranker is in doubt; trusting, only if none of its best three is hit.",
            _navigation_rows(metrics["navigation"]),
        ),
        Section(
            "Budget",
            rows=[_budget_row(name, result, training_steps) for name, result in results.items()],
            code=study.config.to_json(indent=2),
        ),
    ]
    write_results(study.workdir, "The ACTS navigation paper, rerun", metrics, sections)
