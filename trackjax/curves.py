"""A run's training curves, as `history.csv` and as a TensorBoard event file."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary

from trackjax import files, tables

Row = Mapping[str, float]


class Curves:
    """Both files start again from the checkpoint's history, so steps that a killed run took after it show once."""

    def __init__(self, workdir: Path) -> None:
        self._workdir, self._written_rows = workdir, 0
        self._events: EventsWriter | None = None

    def start(self, history: Sequence[Row], wall_times_s: Sequence[float]) -> None:
        """Replaces the files of earlier starts."""
        earlier = list(self._workdir.glob("events.out.tfevents.*.trackjax"))
        for path in earlier:
            path.unlink()
        # tensorboardX's SummaryWriter writes in a thread, where a full disk goes unreported.
        with files.explaining_full_disk(self._workdir):
            self._events = EventsWriter(str(self._workdir / "events"), filename_suffix=".trackjax")
        if history:
            self.update(history, wall_times_s)
        else:
            (self._workdir / "history.csv").unlink(missing_ok=True)

    def update(self, history: Sequence[Row], wall_times_s: Sequence[float]) -> None:
        """Brings both files up to the end of `history`."""
        assert self._events is not None
        tables.write_table(self._workdir / "history.csv", {name: [row[name] for row in history] for name in history[0]})
        with files.explaining_full_disk(self._workdir):
            for row, time_s in zip(history[self._written_rows :], wall_times_s[self._written_rows :], strict=True):
                values = [Summary.Value(tag=name, simple_value=row[name]) for name in row if name != "step"]
                self._events.write_event(Event(step=int(row["step"]), wall_time=time_s, summary=Summary(value=values)))
            self._events.flush()
        self._written_rows = len(history)

    def close(self) -> None:
        if self._events:
            with contextlib.suppress(OSError):  # Only a flush that has failed, and been reported, can fail here.
                self._events.close()
