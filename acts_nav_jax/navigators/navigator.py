"""The public call: particles in, ragged hits out."""

import functools
from typing import Any

import jax
import numpy as np

from acts_nav_jax.geometry.extents import world_of
from acts_nav_jax.geometry.index import build_index
from acts_nav_jax.geometry.outlines import outlines_of
from acts_nav_jax.geometry.surfaces import Geometry
from acts_nav_jax.navigators import loop
from acts_nav_jax.navigators.exact import IndexedSearch, TrialAndError
from acts_nav_jax.navigators.guided import GraphRanker, GuidedSearch, Ranker
from acts_nav_jax.navigators.scene import Scene, Search, make_scene
from acts_nav_jax.propagation.fields import Field
from acts_nav_jax.propagation.material import Material
from acts_nav_jax.tracks import Hits, join_hits, make_particles
from trackjax import devices
from trackjax.errors import InputError

METHODS = ("exact", "learned", "neighbours", "oracle")
HALF_TURN = 0.5
MAX_TURNS = 1000.0
MAX_TRACKS = 2**31 - 2**16  # The kernel numbers them in 32 bits.


class _Surfaces:
    """One choice of surfaces to report, with its index built when first needed."""

    def __init__(self, geometry: Geometry, field: Field, *, passive: bool) -> None:
        self.geometry = geometry if passive else geometry.modules()
        self._world = world_of(geometry)
        self.scene = make_scene(self.geometry, field, self._world)

    @functools.cached_property
    def search(self) -> IndexedSearch:
        return IndexedSearch(build_index(outlines_of(self.geometry), self._world))


class Navigator:
    """Finds the surfaces that tracks cross, in one geometry and field."""

    def __init__(
        self, geometry: Geometry, field: Field, ranker: Ranker | None = None, *, tries: int = 3, max_doubt: float = 1e-3
    ) -> None:
        """The learned method intersects the `ranker`'s best `tries`, if they leave at most `max_doubt` to others."""
        if tries < 1 or not 0 <= max_doubt <= 1:
            raise InputError("tries must be at least 1, and max_doubt a probability")
        self.geometry, self.field, self.ranker = geometry, field, jax.device_put(ranker)
        self.tries, self.max_doubt = tries, max_doubt
        self._surfaces = functools.cache(lambda passive: _Surfaces(geometry, field, passive=passive))

    @property
    def modules(self) -> Geometry:
        """The sensitive surfaces, whose rows are what rankers and `scene` call surfaces."""
        return self._surfaces(False).geometry

    @property
    def scene(self) -> Scene:
        return self._surfaces(False).scene

    def require_ranker(self) -> Ranker:
        if self.ranker is None:
            raise InputError(
                "there is no model for this geometry and field (the shipped one is for the generic detector in 2 T "
                "along z); train one with acts-nav run"
            )
        return self.ranker

    def graph_ranker(self) -> GraphRanker:
        """Returns the baseline that ranks the edges of the ranker's graph by their counts."""
        if (graph := getattr(self.require_ranker(), "graph", None)) is None:
            raise InputError("this ranker has no graph of neighbours")
        return GraphRanker(graph)

    def search(self, method: str, *, passive: bool = False) -> Search:
        """Returns the search behind a method, for use with the jitted `loop.follow`."""
        if method not in METHODS:
            raise InputError(f"the method is {method!r}; choose one of {', '.join(METHODS)}")
        if method == "oracle":
            return TrialAndError()
        exact = self._surfaces(passive).search
        if method == "exact":
            return exact
        if method == "learned":
            guided = GuidedSearch(self.require_ranker(), exact, self.max_doubt, self.tries)
        else:
            guided = GuidedSearch(self.graph_ranker(), exact, 1.0, None)
        return exact if passive else guided  # Rankers know the modules only.

    def _check_material(self, material: Material) -> None:
        if not 0 < material.mass_gev < np.inf:
            raise InputError("material.mass_gev must be finite and above 0")
        if not 0 < (self.modules.thickness.max() if material.thickness_mm is None else material.thickness_mm) < np.inf:
            raise InputError("the modules have no thickness, so material would do nothing; set material.thickness_mm")

    def navigate(
        self,
        position_mm: Any,
        direction: Any,
        qop: Any,
        *,
        method: str = "exact",
        turns: float = HALF_TURN,
        path_limit_mm: float | None = None,
        passive: bool = False,
        material: Material | None = None,
        first_track: int = 0,
    ) -> Hits:
        """Returns every crossing of each track, in path order, until it leaves the world or reaches its path limit.

        Args:
            position_mm: `[tracks, 3]`. A surface that a track starts on is not reported.
            direction: `[tracks, 3]`, of any length.
            qop: `[tracks]`, charge over momentum in e/GeV.
            method: `exact` (the spatial index, and the fastest), `learned` (the ranker, with `exact` as its fallback),
                `neighbours` (every edge of the ranker's graph) or `oracle` (every surface).
            turns: the path limit in turns, of 2 pi p / |qB| in the field at the track's start.
            path_limit_mm: a path limit in place of `turns`.
            passive: also report the surfaces that are not sensitive.
            material: scattering and energy loss in the modules.
            first_track: where these tracks start in a longer run. A track's scattering is drawn from its number.
        """
        particles = make_particles(position_mm, direction, qop, first_track)
        if not 0 <= first_track <= MAX_TRACKS - len(particles.qop):
            raise InputError(f"the tracks of one run are numbered from 0 to at most {MAX_TRACKS:,}")
        if not 0 < turns <= MAX_TURNS or not (path_limit_mm is None or path_limit_mm > 0):
            raise InputError(f"turns must be above 0 and at most {MAX_TURNS:g}, and path_limit_mm above 0")
        if material is not None:
            self._check_material(material)
        surfaces, search = self._surfaces(passive), self.search(method, passive=passive)
        if isinstance(search, GuidedSearch) and (turns > HALF_TURN or path_limit_mm is not None):
            search = search.fallback  # Tracks that curl back inwards are unlike any that a ranker has seen.
        limit = loop.PathLimit(np.float32(np.inf if path_limit_mm else turns), np.float32(path_limit_mm or np.inf))
        follow = functools.partial(
            loop.follow_queue, surfaces.scene, search, material, limit=limit, geometry_id=surfaces.geometry.geometry_id
        )

        def follow_from(start: int) -> Hits:
            return follow(particles.take(slice(start, start + loop.QUEUE_TRACKS)), first_track=first_track + start)

        return join_hits(list(devices.spread(follow_from, range(0, max(len(particles.qop), 1), loop.QUEUE_TRACKS))))
