"""torch.multiprocessing.spawn: the ranks are there already, so each calls the function itself."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import torch.multiprocessing

from parcheck.errors import CannotTell, Reason
from parcheck.hooks.patches import Original, named_arguments, wrap
from parcheck.launch.rank import BACKEND_TIMEOUT, Rank
from parcheck.script.recording import Habit, ScriptRecording


class Spawner:
    """`import_anew` runs the script's file again, without its main part."""

    def __init__(
        self,
        rank: Rank,
        recording: ScriptRecording,
        refuse: Callable[[CannotTell], NoReturn],
        import_anew: Callable[[], None],
    ):
        self._rank, self._recording = rank, recording
        self._refuse, self._import_anew = refuse, import_anew

    def install(self) -> None:
        for name in ("spawn", "start_processes"):
            wrap(torch.multiprocessing, name, self._spawn)

    def _spawn(self, original: Original, *args: Any, **kwargs: Any) -> NoReturn:
        given, rank = named_arguments(original, args, kwargs), self._rank
        if Habit.SPAWNS in self._recording.habits:
            self._refuse(CannotTell.own_processes())
        self._recording.habits.add(Habit.SPAWNS)
        if (count := given.get("nprocs", 1)) != rank.world:
            words = (
                f"the script starts {count} processes where the world is {rank.world}. Give it "
                "that number, and --one-rank-args with which it starts one."
            )
            self._refuse(CannotTell(Reason.OTHER_WORLD, words))
        function, arguments = given["fn"], given.get("args", ())
        if packed := self._first_ranks((function, arguments)):
            if given.get("start_method", "spawn") != "fork":
                self._import_anew()
            function, arguments = pickle.loads(packed)
        function(rank.rank, *arguments)
        os._exit(0)  # what the parent does next is no rank's

    def _first_ranks(self, call: object) -> bytes:
        """All ranks have played the parent, of which there is only one. Its own pickle is safe."""
        store, packed = self._rank.store, b""
        if self._rank.rank == 0:
            with suppress(Exception):  # a queue or a lock, which each rank then has for itself
                packed = pickle.dumps(call)
            store.set("spawned", b"." + packed)  # type: ignore[arg-type]
        store.wait(["spawned"], BACKEND_TIMEOUT)
        return store.get("spawned")[1:]
