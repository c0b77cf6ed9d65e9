"""From file to file, a queue of tracks at a time, with this host's devices taking queues in turn."""

from collections.abc import Iterable, Iterator

from ml_collections import ConfigDict

from acts_nav_jax import workflow
from acts_nav_jax.io.tracks import particle_chunks, tracks_writer
from acts_nav_jax.navigators.loop import QUEUE_TRACKS
from acts_nav_jax.navigators.navigator import Navigator
from acts_nav_jax.tracks import Particles, Tracks
from trackjax import devices, files, streams

_PARTICLE_LIMIT = streams.Limit(items=2**17)


def _queues(chunks: Iterable[Particles]) -> Iterator[tuple[Particles, int]]:
    """Yields at most a queue of particles with the first one's number. A file of none still gives one queue."""
    first = 0
    for particles in chunks:
        for start in range(0, max(len(particles.qop), 1), QUEUE_TRACKS):
            yield particles.take(slice(start, start + QUEUE_TRACKS)), first + start
        first += len(particles.qop)


def _write_followed(
    config: ConfigDict, navigator: Navigator, chunks: Iterable[Particles], out: files.PathLike
) -> tuple[int, int]:
    def follow(queue: tuple[Particles, int]) -> Tracks:
        return workflow.navigate(config, navigator, queue[0], first_track=queue[1]).tracks

    tracks = crossings = 0
    with tracks_writer(out, navigator.field, workflow.settings_of(config)) as append:
        for followed in devices.spread(follow, _queues(chunks)):
            append(followed)
            tracks, crossings = tracks + len(followed.start.qop), crossings + len(followed.hits.qop)
    return tracks, crossings


def simulate_file(config: ConfigDict, navigator: Navigator, count: int, out: files.PathLike) -> tuple[int, int]:
    """Writes random tracks, other than any that `train` simulates; returns the numbers of tracks and of crossings."""
    return _write_followed(config, navigator, workflow.shot_in_batches(config, count), out)


def navigate_file(
    config: ConfigDict, navigator: Navigator, particles: files.PathLike, out: files.PathLike
) -> tuple[int, int]:
    """Writes the crossings of a file's particles; returns the numbers of tracks and of crossings."""
    files.refuse_overwriting(inputs=[particles], outputs=[out])
    return _write_followed(config, navigator, particle_chunks(particles, _PARTICLE_LIMIT), out)
