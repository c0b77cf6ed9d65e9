"""The detector's parameters. The defaults are those of Buuck et al., arXiv:2207.07805."""

import dataclasses
import math

import jax

from trackjax.errors import InputError

RECOMBINATION_MODELS = ("constant", "birks", "box")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Detector:
    """A pytree: the expected charge is differentiable in its float fields."""

    pitch_mm: float = 0.5  # Of the pixels, and of the samples along the drift.
    field_V_per_cm: float = 500.0
    temperature_K: float = 110.0  # Gives the paper's longitudinal diffusion of 6 cm^2/s.
    lifetime_us: float = 10_000.0
    transverse_diffusion_cm2_per_s: float = 12.0
    energy_per_quantum_eV: float = 22.0
    fano_factor: float = 0.116
    recombination_fraction: float = 0.30  # Used by the "constant" model alone.
    noise_e: float = 30.0  # Standard deviation on every voxel.
    threshold_e: float = 90.0
    recombination: str = dataclasses.field(default="constant", metadata={"static": True})
    noise_window_voxels: int = dataclasses.field(default=30, metadata={"static": True})  # Side of the recorded cube.

    def check(self) -> None:
        """Raises if a value is unphysical. Not for use under `jit`."""
        if self.recombination not in RECOMBINATION_MODELS:
            raise InputError(f"recombination is {self.recombination!r}; choose {', '.join(RECOMBINATION_MODELS)}")
        may_be_zero = ("fano_factor", "recombination_fraction", "noise_e", "threshold_e", "noise_window_voxels")
        for name, value in dataclasses.asdict(self).items():
            if name != "recombination" and not (0 < value < math.inf or (value == 0 and name in may_be_zero)):
                raise InputError(f"the detector's {name} is {value}; it must be finite and positive")
        if self.recombination_fraction >= 1 or self.fano_factor > 1:
            raise InputError("the detector's recombination_fraction and fano_factor are fractions, under 1")

    def differences(self, other: "Detector") -> list[str]:
        """Returns `name (ours, not theirs)` for each parameter that differs."""
        ours, theirs = dataclasses.asdict(self), dataclasses.asdict(other)
        return [
            f"{name} ({value}, not {theirs[name]})"
            for name, value in ours.items()
            if not (
                value == theirs[name] if isinstance(value, str) else math.isclose(value, theirs[name], rel_tol=1e-6)
            )
        ]
