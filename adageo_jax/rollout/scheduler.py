"""Thread-safe schedulers. `take_task` gets a slot's loaded scene, and returns None at the end."""

import threading
from collections import deque
from collections.abc import Iterable
from typing import Generic

from adageo_jax.rollout.task import Result, RolloutTask


class FifoScheduler(Generic[Result]):
    """Starts tasks in order, so that a caller who needs ordered results buffers few of them."""

    def __init__(self, tasks: Iterable[RolloutTask[Result]]) -> None:
        self._tasks, self._lock = iter(tasks), threading.Lock()

    def take_task(self, loaded_scene: str | None) -> RolloutTask[Result] | None:
        with self._lock:
            return next(self._tasks, None)


class SceneScheduler(Generic[Result]):
    """Minimises scene loads.

    A slot stays in its scene. It then takes the largest unopened scene, or else shares the largest.
    """

    def __init__(self, tasks: Iterable[RolloutTask[Result]]) -> None:
        self._queues: dict[str, deque[RolloutTask[Result]]] = {}
        for task in tasks:
            self._queues.setdefault(task.episode.scene_id, deque()).append(task)
        self._unopened_scenes = sorted(self._queues, key=self._count_tasks)
        self._lock = threading.Lock()

    def take_task(self, loaded_scene: str | None) -> RolloutTask[Result] | None:
        with self._lock:
            if not self._queues:
                return None
            if loaded_scene is not None and loaded_scene in self._queues:
                scene = loaded_scene
            elif self._unopened_scenes:
                scene = self._unopened_scenes.pop()
            else:
                scene = max(self._queues, key=self._count_tasks)
            task = self._queues[scene].popleft()
            if not self._queues[scene]:
                del self._queues[scene]
            return task

    def _count_tasks(self, scene: str) -> int:
        return len(self._queues[scene])


Scheduler = FifoScheduler[Result] | SceneScheduler[Result]
