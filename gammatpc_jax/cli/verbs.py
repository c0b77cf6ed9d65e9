"""The verbs of `gammatpc`. Each reads its files, calls the library and writes; imports wait until a verb runs."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import gammatpc_jax as lib
from trackjax.commands import Command
from trackjax.errors import InputError

command = Command(
    "gammatpc",
    "Finds the heads and directions of electron tracks in liquid argon, and the pointing of a telescope.",
    default_config=Path(__file__).parents[1] / "config.py",
)

Workdir = Annotated[Path, "folder for the model and checkpoints; the same command resumes an unfinished run"]
OwnTracks = Annotated[Path | None, "your own tracks (HDF5, or a PENELOPE folder) in place of simulated ones"]
ModelFolder = Annotated[Path | None, "a trained model's folder; the shipped model if not given"]
Start = Annotated[Path | None, "a model whose network and weights to go on from"]
TruthTable = Annotated[Path | None, "the truth's table, as `readout --truth` writes it"]
Seed = Annotated[int | None, "random seed; config.seed if not given"]


def _own_events(tracks: Path | None, voxels: Path | None, truth: Path | None) -> Any:
    if (tracks and voxels) or (truth and not voxels):
        raise InputError("give either --tracks or voxels, and --truth only with the voxels that it belongs to")
    return lib.read_voxels(voxels, truth) if voxels else lib.read_tracks(tracks) if tracks else None


def _print_scores(metrics: dict[str, Any]) -> None:
    from gammatpc_jax.report import table_rows
    from trackjax.report import as_text

    print(as_text(table_rows(metrics["groups"])))


@command.verb(example="gammatpc run --workdir=runs/argon")
def run(*, config: Any, workdir: Workdir, tracks: OwnTracks = None, start: Start = None) -> None:
    """Simulates, trains, calibrates and evaluates; writes the model, metrics.json and report.html."""
    from gammatpc_jax.reconstruction import held_out
    from gammatpc_jax.report import evaluate_model

    own = held_out.split_tracks(config, lib.read_tracks(tracks)) if tracks else held_out.Split()
    if config.calibration.events:
        held_out.check_calibration(config)
    voxels = held_out.make_test_voxels(config, lib.Detector(**config.detector), own.test)
    model, history = lib.train_model(config, workdir, own.training, start=lib.load_model(start) if start else None)
    if model.calibration:
        print("The model keeps the calibration that it has; `gammatpc calibrate --workdir` replaces it.")
    elif own.calibration if tracks else config.calibration.events:
        model = held_out.calibrate(config, model, own.calibration)
        model.save(workdir)
    _print_scores(evaluate_model(model, voxels, workdir / "metrics.json", workdir / "report.html", history))
    print(f"Report: {workdir / 'report.html'}")


@command.verb(example="gammatpc simulate --energy_keV=150 --tracks=3000 --out=tracks.h5")
def simulate(
    *,
    config: Any,
    energy_keV: Annotated[str, "from 20 to 3000; several may be given, with commas"],
    out: Annotated[Path, "HDF5 file to write"],
    tracks: Annotated[int, "how many at each energy"] = 1000,
    seed: Seed = None,
) -> None:
    """Simulates the energy deposits of electrons that set off from the origin in all directions."""
    from gammatpc_jax import keys

    try:
        energies_keV = [float(word) for word in energy_keV.split(",")]
    except ValueError as error:
        raise InputError(f"--energy_keV must be numbers with commas between them, not {energy_keV!r}") from error
    key = keys.stream_key(config.seed if seed is None else seed, keys.SIMULATE)
    count = lib.simulate_file(key, energies_keV, out, tracks=tracks, step_mm=config.data.step_mm)
    print(f"Wrote {count} tracks to {out}")


@command.verb(example="gammatpc readout tracks.h5 --drift_mm=50 --out=voxels.csv --truth=truth.csv")
def readout(
    tracks: Annotated[Path, "HDF5 tracks, a PENELOPE .npz, or a folder of those"],
    *,
    config: Any,
    out: Annotated[Path, "voxels to write: .csv, .csv.gz, or .h5, which holds the detector and the truth too"],
    drift_mm: Annotated[float, "distance from each head to the anode"] = 50.0,
    truth: Annotated[Path | None, "table of true heads and directions to write"] = None,
    seed: Seed = None,
) -> None:
    """Turns tracks into the voxels that the detector of config.detector would record."""
    from gammatpc_jax import keys

    key, detector = (
        keys.stream_key(config.seed if seed is None else seed, keys.READOUT),
        lib.Detector(**config.detector),
    )
    events, voxels = lib.read_out_file(key, tracks, out, drift_mm=drift_mm, detector=detector, truth=truth)
    print(f"Wrote {voxels} voxels of {events} events to {out}")


@command.verb(example="gammatpc train --workdir=runs/fine --config.detector.pitch_mm=0.3")
def train(
    *,
    config: Any,
    workdir: Workdir,
    tracks: OwnTracks = None,
    voxels: Annotated[Path | None, "your own voxels, to go through in epochs as they are"] = None,
    truth: TruthTable = None,
    start: Start = None,
) -> None:
    """Trains a model for the detector of config.detector."""
    lib.train_model(config, workdir, _own_events(tracks, voxels, truth), start=lib.load_model(start) if start else None)
    print(f"Wrote the model to {workdir}")


@command.verb(example="gammatpc calibrate voxels.csv --truth=truth.csv --model=runs/fine --out=runs/calibrated")
def calibrate(
    voxels: Annotated[Path | None, "voxels that it was not trained on; if not given, fresh ones"] = None,
    *,
    config: Any,
    truth: TruthTable = None,
    tracks: OwnTracks = None,
    model: ModelFolder = None,
    out: Annotated[Path | None, "folder for the calibrated model"] = None,
    workdir: Annotated[Path | None, "a run's folder, as the default for --model and --out"] = None,
) -> None:
    """Scales a model's radii, cones and intervals to hold the truth as often as they say (split conformal)."""
    from gammatpc_jax.reconstruction import held_out
    from trackjax import workdirs

    model, out = model or workdir, out or workdir
    if out is None:
        raise InputError("give --workdir to calibrate a run's model in place, or --out for a calibrated copy")
    trained = lib.load_model(model)
    if lib.model_path(out).exists() and not lib.load_model(out).has_weights_of(trained):
        raise InputError(f"{out} already holds another model; choose another --out")
    if (out / "config.json").exists() and not lib.model_path(out).exists():
        raise InputError(f"{out} is the folder of an unfinished run; choose another --out")
    calibrated = held_out.calibrate(config, trained, _own_events(tracks, voxels, truth))
    with workdirs.locked(out):
        calibrated.save(out)
    print(f"Wrote the calibrated model to {out}")


@command.verb(example="gammatpc evaluate voxels.csv --truth=truth.csv --out=metrics.json --report=report.html")
def evaluate(
    voxels: Annotated[Path | None, "voxels to score on; if not given, fresh ones as config.evaluation says"] = None,
    *,
    config: Any,
    truth: TruthTable = None,
    model: ModelFolder = None,
    out: Annotated[Path | None, "JSON file of metrics to write"] = None,
    report: Annotated[Path | None, "HTML page to write"] = None,
    workdir: Annotated[
        Path | None, "a run's folder: the model, and without VOXELS the default for both outputs"
    ] = None,
    config_file: Any = None,
) -> None:
    """Prints a model's errors and coverage by energy and drift."""
    from gammatpc_jax.reconstruction.held_out import make_test_voxels
    from gammatpc_jax.report import evaluate_model
    from trackjax import files

    if workdir and not (voxels or model):
        out, report = out or workdir / "metrics.json", report or workdir / "report.html"
    files.refuse_overwriting(inputs=[voxels, truth, lib.model_path(model or workdir)], outputs=[out, report])
    trained, usual = lib.load_model(model or workdir), vars(lib.Detector())
    given = config_file.overridden if config_file else ()
    changes = {n: value for n, value in config.detector.items() if value != usual[n] or f"detector.{n}" in given}
    events = _own_events(None, voxels, truth) or make_test_voxels(
        config, dataclasses.replace(trained.detector, **changes)
    )
    _print_scores(evaluate_model(trained, events, out, report))


@command.verb(example="gammatpc predict voxels.csv --out=heads.csv")
def predict(
    voxels: Annotated[Path, "a table with event,x_mm,y_mm,z_mm,charge_e, or HDF5 voxels"],
    *,
    out: Annotated[Path, "heads to write: .csv, .csv.gz, or .h5, which holds the whole mixture too"],
    model: ModelFolder = None,
    workdir: Annotated[Path | None, "the same as --model"] = None,
    split: Annotated[bool, "events are whole photons: write a row for each site, as `sequence` takes them"] = False,
) -> None:
    """Finds each event's head and direction, with their uncertainty."""
    from trackjax import files

    files.refuse_overwriting(inputs=[lib.model_path(model or workdir)], outputs=[out])
    counts = lib.predict_file(lib.load_model(model or workdir), voxels, out, split=split)
    statuses = ", ".join(f"{count} {status}" for status, count in counts.most_common())
    print(f"Wrote {counts.total()} heads to {out}: {statuses}")


@command.verb(example="gammatpc sequence sites.csv --out=ordered.csv")
def sequence(
    sites: Annotated[Path, "a table with event,x_mm,y_mm,z_mm,energy_keV, a heads file, or .sim, .evta or .tra"],
    *,
    out: Annotated[Path, "the same rows with their order: .csv or .csv.gz; or MEGAlib's .tra or .tra.gz"],
    method: Annotated[str, "likelihood, or classic for revan's score"] = "likelihood",
    beam_width: Annotated[int, "likelihood: paths kept for each pair of sites; a power of two"] = 4,
    threshold_keV: Annotated[
        float | None, "likelihood: the least deposit seen; 40 after `predict --split`, else 0"
    ] = None,
    wall_mm: Annotated[float, "likelihood: a typical path out of the argon; inf if no photon escapes"] = 300.0,
    max_sites: Annotated[int, "classic: events with more are rejected"] = 5,
    keep_ambiguous: Annotated[bool, "classic: order the two-site events that could be either way"] = False,
    check_units: Annotated[bool, "refuse a table whose numbers look like cm, m, MeV or eV"] = True,
) -> None:
    """Finds the order in which each photon made its sites, and its energy with whatever escaped."""
    from gammatpc_jax.telescope.sequencing import sequence_file

    ordering = sequence_file(
        sites,
        out,
        check_units=check_units,
        method=method,
        beam_width=beam_width,
        threshold_keV=threshold_keV,
        wall_mm=wall_mm,
        max_sites=max_sites,
        keep_ambiguous=keep_ambiguous,
    )
    print(f"Wrote {len(ordering.probability)} events to {out}: {(ordering.probability == 0).sum()} rejected")


@command.verb(example="gammatpc telescope --workdir=runs/caesium --config.telescope.sources='((662, 30, 0),)'")
def telescope(
    *,
    config: Any,
    workdir: Annotated[Path, "folder for metrics.json, report.html and events.tra.gz"],
    model: ModelFolder = None,
    compare: Annotated[str, "more models' folders, with commas, to measure the same photons with"] = "",
) -> None:
    """Follows gamma rays from far sources to a sky image, and gives the angular resolution."""
    from gammatpc_jax.telescope_run import run_telescope

    run_telescope(config, workdir, model=model, compare=[Path(name) for name in compare.split(",") if name])


@command.verb(example="gammatpc show voxels.csv --event=7 --truth=truth.csv --out=event.png")
def show(
    voxels: Annotated[Path, "a table of voxels, or HDF5 voxels"],
    *,
    event: Annotated[str | None, "the event's id; the first if not given"] = None,
    truth: TruthTable = None,
    model: ModelFolder = None,
    workdir: Annotated[Path | None, "the same as --model"] = None,
    out: Annotated[Path, "picture to write: .png, .svg or .pdf"] = Path("event.png"),
) -> None:
    """Draws one event with its estimated head, direction and uncertainty."""
    from gammatpc_jax.plots import event_display
    from trackjax.report import write_figure

    trained, chosen = lib.load_model(model or workdir), lib.read_voxels(voxels, truth).named(event)
    write_figure(out, event_display(chosen, trained.predict(chosen), 0, pitch_mm=trained.detector.pitch_mm))
    print(f"Wrote {out}")
