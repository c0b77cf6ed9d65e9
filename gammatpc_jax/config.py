"""The default settings of `gammatpc`. A --config file starts from `get_config()` and changes what it needs."""

from ml_collections import ConfigDict

from trackjax.training_config import training_defaults


def _telescope() -> ConfigDict:
    """For the verb `telescope`. The pixels are those of the model's detector."""
    telescope = ConfigDict()
    telescope.sources = ((1000.0, 64.0, 0.0),)  # Each is keV, zenith and azimuth in degrees, and perhaps a flux.
    telescope.photons = 60_000  # That meet the volume.
    telescope.measurements = ("full", "fast", "exact")  # The first makes the image.
    telescope.table_tracks = 300  # At each energy and drift, for the fast measurement's table of errors.
    telescope.ordering = "likelihood"  # Or "classic", revan's.

    telescope.volume = volume = ConfigDict()
    volume.shape = "slab"  # Or "cylinder".
    volume.width_mm = 2000.0
    volume.height_mm = 350.0
    volume.cell_width_mm = 175.0
    volume.cell_drift_mm = 175.0

    telescope.calorimeter = calorimeter = ConfigDict()  # The fields of `gammatpc_jax.Calorimeter`.
    calorimeter.recombination_sigma = 0.06
    calorimeter.light_collection = 0.10
    calorimeter.light_noise_pe = 0.2
    calorimeter.wire_pitch_mm = 10.0
    calorimeter.wire_noise_e = 67.0
    calorimeter.wire_threshold_sigmas = 4.0
    calorimeter.wire_drift_sigma_mm = 1.0

    telescope.cuts = cuts = ConfigDict()
    cuts.energy_window = 0.05  # Either side of the source's energy, as a share of it.
    cuts.least_probability = 0.8  # That the first two sites are right; for the image too, like the next.
    cuts.least_lever_mm = 20.0

    telescope.image = image = ConfigDict()
    image.most_cones = 10_000  # The sharpest are used.
    image.iterations = 25  # At each cell size.
    image.use_directions = True
    return telescope


def get_config(variant: str = "") -> ConfigDict:
    """Returns the defaults, which train in a few minutes on two cores; the variant "smoke" takes seconds."""
    config = ConfigDict()
    config.seed = 0

    # The paper's detector; the fields are those of `gammatpc_jax.Detector`.
    config.detector = detector = ConfigDict()
    detector.pitch_mm = 0.5
    detector.field_V_per_cm = 500.0
    detector.temperature_K = 110.0
    detector.lifetime_us = 10_000.0
    detector.transverse_diffusion_cm2_per_s = 12.0
    detector.energy_per_quantum_eV = 22.0
    detector.fano_factor = 0.116
    detector.recombination = "constant"  # Or "birks" or "box", which depend on dE/dx and the field.
    detector.recombination_fraction = 0.30
    detector.noise_e = 30.0
    detector.threshold_e = 90.0
    detector.noise_window_voxels = 30

    # Training events. Each interval between knots gets an equal share of them, uniform in the logarithm.
    config.data = data = ConfigDict()
    data.energy_knots_keV = (25.0, 110.0, 300.0, 500.0, 750.0, 1050.0, 1600.0, 3000.0)
    data.drift_knots_mm = (8.0, 30.0, 55.0, 110.0, 220.0)
    data.step_mm = 0.07  # Of the transport; keep it under the diffusion width.
    data.gain_jitter = 0.05  # Relative errors of calibration that each event gets and the network is not told of.
    data.diffusion_jitter = 0.05

    config.model = model = ConfigDict()
    model.encoder = "sparse"  # Or "cnn", the paper's.
    model.views = 4  # Extremities of the track that the sparse encoder looks at.
    model.width = 128  # Of the sparse encoder, like `blocks`.
    model.blocks = 3
    model.head = "mixture"  # Or the paper's "squared", "gaussian" or "evidential", which give no direction.
    model.components = 6  # Of the mixture, for each view.
    model.evidential_coefficient = 0.02  # Of the regulariser, per mm of error.
    model.members = 1  # Above 1, a bootstrap ensemble.
    model.dropout = 0.0  # In each block of the encoder.
    model.dense_dropout = 0.0  # After the blocks.
    model.passes = 1  # Above 1, Monte Carlo dropout.
    model.direction_steps = 0  # Above 0, the paper's direction network is trained afterwards, for this many steps.

    config.train = train = training_defaults()
    train.steps = 4000
    train.batch_size = 256
    train.optimizer = "muon"
    train.learning_rate = 4e-3
    train.weight_decay = 0.02

    # Split-conformal calibration, on events simulated apart from the others, in bins of equal population.
    config.calibration = calibration = ConfigDict()
    calibration.events = 100_000  # With 0, `run` does not calibrate.
    calibration.energy_bins = 7
    calibration.drift_bins = 3

    # Test events, simulated apart from the training events.
    config.evaluation = evaluation = ConfigDict()
    evaluation.energies_keV = (50.0, 300.0, 500.0, 750.0, 1000.0)
    evaluation.drifts_mm = (10.0, 50.0, 100.0, 200.0)
    evaluation.tracks = 1000  # At each energy and drift.
    evaluation.held_out_fraction = 0.1  # Of a user's own tracks, which stand in for the energies above.

    config.telescope = _telescope()

    if variant == "smoke":
        config.telescope.update(photons=1500, table_tracks=40)
        model.width, model.blocks = 32, 1
        train.steps, train.batch_size, train.log_every_steps = 60, 32, 10
        data.energy_knots_keV, data.drift_knots_mm = (200.0, 600.0), (20.0, 60.0)
        evaluation.energies_keV, evaluation.drifts_mm, evaluation.tracks = (300.0, 500.0), (30.0, 50.0), 50
        calibration.events, calibration.energy_bins, calibration.drift_bins = 400, 2, 1
    elif variant:
        raise ValueError(f"unknown variant {variant!r}; the only one is 'smoke'")
    return config
