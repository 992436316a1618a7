"""A run's TensorBoard log."""

import time
from collections.abc import Mapping

from etils import epath
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary


class TensorBoardWriter:
    """Writes events synchronously, since `SummaryWriter` blocks forever after a write error."""

    def __init__(self, directory: epath.Path, first_step: int) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._file = EventsWriter(str(directory / "events"), f".{time.time_ns()}")
        # START makes TensorBoard discard what a killed run logged from `first_step` on.
        self._write_event(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def write_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in metrics.items()]
        self._write_event(Event(step=step, summary=Summary(value=values)))

    def close(self) -> None:
        self._file.close()

    def _write_event(self, event: Event) -> None:
        event.wall_time = time.time()
        self._file.write_event(event)
        self._file.flush()
