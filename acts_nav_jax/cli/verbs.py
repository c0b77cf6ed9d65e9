"""The verbs of `acts-nav`. Each imports what it needs when it runs, which keeps `--help` fast."""

from pathlib import Path
from typing import Annotated, Any

from trackjax.commands import Command
from trackjax.errors import InputError

command = Command(
    "acts-nav",
    "Finds the surfaces that tracks cross in a tracking detector.",
    default_config=Path(__file__).parents[1] / "config.py",
)

Workdir = Annotated[Path, "the folder for the model, its checkpoints and its history"]
Model = Annotated[Path | None, "the folder of a trained model; the shipped one by default"]
ModelAlias = Annotated[Path | None, "the same as --model"]
GeometryFile = Annotated[Path | None, "ACTS' detectors.csv or JSON, or our table; the generic detector by default"]


def _protect(*inputs: Path | None, out: Path | None) -> None:
    from trackjax import files

    files.refuse_overwriting(inputs=inputs, outputs=[out])


def _print_written(tracks: int, crossings: int, out: Path) -> None:
    print(f"wrote {crossings:,} crossings of {tracks:,} tracks to {out}")


def _print_scores(metrics: dict[str, Any]) -> None:
    if metrics["steps"]:
        print("ranked in the best " + ", ".join(f"{k}: {metrics[f'top{k}']:.3%}" for k in (1, 2, 3, 5, 10)))
    for method, scores in metrics["navigation"].items():
        counts = f"missed {scores['missed']:,} of {scores['crossings']:,} crossings and added {scores['extra']:,}"
        print(f"{method}: {counts}, at {scores['tracks_per_cpu_s']:,} tracks per CPU-second")


@command.verb(example="acts-nav run --workdir=runs/mine --geometry=detectors.csv")
def run(*, workdir: Workdir, geometry: GeometryFile = None, config: Any) -> None:
    """Simulates, trains and evaluates; writes the model, metrics.json and report.html."""
    from acts_nav_jax import workflow

    _print_scores(workflow.run(config, workdir, geometry))
    print(f"wrote {workdir / 'report.html'}")


@command.verb(example="acts-nav geometry detectors.csv --out=detector.h5")
def geometry(
    source: Annotated[Path | None, "as --geometry elsewhere, or pyacts:generic to ask ACTS itself"] = None,
    *,
    out: Annotated[Path | None, "writes the detector as our table, .h5"] = None,
) -> None:
    """Imports and summarises a detector."""
    from acts_nav_jax.geometry.extents import world_of
    from acts_nav_jax.io import geometries

    _protect(source, out=out)
    detector = geometries.read_geometry(source or geometries.GENERIC_DETECTOR)
    if out:
        geometries.write_geometry(out, detector)
    for row in detector.summary():
        print("{surfaces:>9,} {role} {shape}".format(**row))
    thickness_mm = detector.modules().thickness
    print(f"modules: from {thickness_mm.min():g} to {thickness_mm.max():g} mm thick")
    axis, radius_mm, low_mm, high_mm = world_of(detector)
    print(f"world: within {radius_mm:.1f} mm of the {'xyz'[axis]} axis, from {low_mm:.1f} to {high_mm:.1f} mm along it")


@command.verb(
    example="acts-nav simulate --tracks=100000 --out=tracks.h5 --config.material.scattering=True", one_cpu_thread=True
)
def simulate(
    *,
    out: Annotated[Path, "tracks as .h5, or their hits as .csv"],
    tracks: Annotated[int, "how many"] = 10_000,
    geometry: GeometryFile = None,
    config: Any,
) -> None:
    """Shoots random particles through a detector."""
    from acts_nav_jax import streaming, workflow

    _protect(geometry, config.field.path, out=out)
    navigator = workflow.open_navigator(config, model=None, geometry=geometry)
    _print_written(*streaming.simulate_file(config, navigator, tracks, out), out)


@command.verb(example="acts-nav train event000000000-hits.csv --geometry=detectors.csv --workdir=runs/mine")
def train(
    data: Annotated[
        Path | None, "tracks .h5, ACTS' hits CSV or a folder of them, or a logger CSV; else simulated"
    ] = None,
    *,
    workdir: Workdir,
    particles: Annotated[Path | None, "the particles CSV of ACTS' hits, if it is not named like them"] = None,
    geometry: GeometryFile = None,
    config: Any,
) -> None:
    """Trains a ranker of next surfaces."""
    from acts_nav_jax import workflow

    workflow.train(config, workdir, workflow.bare_navigator(config, geometry), data=data, particles=particles)
    print(f"wrote the model to {workdir}")


@command.verb(example="acts-nav evaluate tracks.h5 --out=metrics.json")
def evaluate(
    tracks: Annotated[Path, "true tracks, .h5"],
    *,
    out: Annotated[Path | None, "writes every score as JSON"] = None,
    model: Model = None,
    workdir: ModelAlias = None,
    geometry: GeometryFile = None,
    config: Any,
) -> None:
    """Scores a model's ranking, and its navigation of whole tracks."""
    from acts_nav_jax import workflow
    from acts_nav_jax.io.models import model_file
    from acts_nav_jax.io.tracks import read_tracks
    from trackjax import files

    _protect(tracks, geometry, model_file(model or workdir), config.field.path, out=out)
    stored = read_tracks(tracks)
    metrics = workflow.evaluate(
        config, workflow.open_navigator(config, model=model or workdir, geometry=geometry), stored
    )
    if out:
        files.write_json(out, metrics)
    _print_scores(metrics)


@command.verb(
    example="acts-nav navigate particles.csv --out=hits.csv --config.navigate.method=learned", one_cpu_thread=True
)
def navigate(
    particles: Annotated[Path, "ACTS' particles CSV (vx, vy, vz, px, py, pz, q in mm, GeV and e), or tracks .h5"],
    *,
    out: Annotated[Path, "hits as .csv, or tracks as .h5"],
    model: Model = None,
    workdir: ModelAlias = None,
    geometry: GeometryFile = None,
    config: Any,
) -> None:
    """Lists the sensitive surfaces that each particle crosses.

    The geometry and field are the model's. Without --model, any others may be given: the exact search needs no model.
    """
    from acts_nav_jax import streaming, workflow
    from acts_nav_jax.io.models import model_file

    _protect(geometry, model_file(model or workdir), config.field.path, out=out)
    navigator = workflow.open_navigator(config, model=model or workdir, geometry=geometry)
    _print_written(*streaming.navigate_file(config, navigator, particles, out), out)


@command.verb(example="acts-nav export --out=navigator.onnx")
def export(
    *,
    out: Annotated[Path, "the ONNX file"],
    model: Model = None,
    workdir: ModelAlias = None,
    tracks: Annotated[
        Path | None, "tracks .h5 or a particles CSV to check it on; else ones like its training's"
    ] = None,
) -> None:
    """Writes a model's ranker as ONNX, after checking it in onnxruntime. Needs the extra `onnx`."""
    from acts_nav_jax import workflow
    from acts_nav_jax.io.models import model_file

    _protect(tracks, model_file(model or workdir), out=out)
    nodes, steps, error = workflow.export(out, model=model or workdir, tracks=tracks)
    print(f"wrote {out}: {nodes:,} nodes, within {error:.1g} of JAX on {steps:,} steps")


@command.verb(example="acts-nav show tracks.h5 --out=tracks.png")
def show(
    source: Annotated[Path | None, "tracks .h5, or a particles CSV to navigate; else the detector alone"] = None,
    *,
    out: Annotated[Path, "the picture: .png, .svg or .pdf"],
    tracks: Annotated[int, "how many to draw"] = 30,
    model: Model = None,
    workdir: ModelAlias = None,
    geometry: GeometryFile = None,
    config: Any,
) -> None:
    """Draws a detector and tracks in it, from the side and along its axis."""
    from acts_nav_jax import display, workflow
    from trackjax import report

    if tracks < 0:
        raise InputError("--tracks cannot be negative")
    _protect(source, geometry, config.field.path, out=out)
    navigator = workflow.open_navigator(config, model=model or workdir, geometry=geometry)
    shown = None if source is None else workflow.tracks_in(config, navigator, source)
    report.write_figure(out, display.tracks_figure(navigator.geometry, shown, count=tracks))
    print(f"wrote {out}")
