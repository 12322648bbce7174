"""The random generators of an import. Each fork seeds anew those that nobody has seeded.

A number that was drawn from one of those during the import would be the same in every rank, so it
gets the module refused, unless the generator is a library's own. If that draws for the user's
module, as for a temporary name, the module may have kept the result, so ranks start afresh.
"""

import contextlib
import gc
import pickle
import random
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import FrameType, ModuleType
from typing import Any

from safelaunch_agent.process.preload.authors import Objections, own_line
from safelaunch_agent.rank.startup.import_hooks import after_import

DRAWS = "draws random numbers without a seed"
NUMPYS_ENTROPY = 16  # bytes


@dataclass
class _Generator:
    is_untouched: Callable[[], bool]
    is_seeded: Callable[[], bool]
    reseed: Callable[[], object]
    is_librarys: bool = False


class Chance:
    def __init__(self, objections: Objections) -> None:
        self._objections = objections
        self._generators: dict[int, _Generator] = {}  # by the id of what each holds on to
        self._pythons_seed = random.Random.seed
        self._pythons_global = random.seed.__self__  # type: ignore[attr-defined]
        self._pythons_state = random.getstate()
        self._patches: contextlib.ExitStack | None = None
        self.own_draw: str | None = None  # the user's line that has had a library's generator draw

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        self._add_python(self._pythons_global, is_librarys=False)

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            self._seed_python(generator, a, version)

        with contextlib.ExitStack() as self._patches:
            self._patch(random.Random, "seed", seed)
            self._patch(random, "seed", self._pythons_global.seed)
            self._patch(random, "_urandom", partial(self._give_entropy, vars(random)["_urandom"]))
            after_import("torch", self._add_torch)
            after_import("numpy.random", self._watch_numpys_seed)
            yield
        self._patches, self._pythons_state = None, random.getstate()
        self._generators = {
            key: each
            for key, each in self._generators.items()
            if each.is_untouched() or not each.is_seeded()
        }

    def check(self) -> None:
        """Also before any seeding, which would hide the draws."""
        for each in list(self._generators.values()) if self._patches else ():
            if not (each.is_librarys or each.is_seeded() or each.is_untouched()):
                self._objections.to(DRAWS, None)

    def note_call(self, caller: FrameType, builtin: Any) -> None:
        if builtin.__name__ in ("random", "getrandbits") and not self.own_draw:
            generator = self._generators.get(id(builtin.__self__))
            callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(caller))
            # `gettempdir()` tries whether it can write a file, and forgets the name.
            if generator and generator.is_librarys and "_get_default_tempdir" not in callers:
                self.own_draw = own_line()

    def reseed(self) -> None:
        random.setstate(self._pythons_state)  # any fork has reseeded it, even if it had a seed
        for each in self._generators.values():
            each.reseed()

    def _patch(self, owner: object, name: str, stand_in: object) -> None:
        if self._patches:
            self._patches.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, stand_in)

    def _seed_python(self, generator: random.Random, seed: Any, version: int) -> None:
        if id(generator) in self._generators:
            self.check()
        self._pythons_seed(generator, seed, version)
        if self._patches and seed is not None:
            self._generators.pop(id(generator), None)
        elif self._patches:
            # `tempfile` makes its own for whoever first asks, and replaces it in a fork.
            is_tempfiles = sys._getframe(3).f_globals.get("__name__") == "tempfile"
            is_global = generator is self._pythons_global
            self._add_python(generator, is_tempfiles or not (is_global or own_line()))

    def _add_python(self, generator: random.Random, is_librarys: bool) -> None:
        first = random.Random.getstate(generator)
        self._generators[id(generator)] = _Generator(
            lambda: random.Random.getstate(generator) == first,
            lambda: False,
            partial(self._pythons_seed, generator),
            is_librarys,
        )

    def _give_entropy(self, urandom: Callable[[int], bytes], size: int) -> bytes:
        """To `SystemRandom`, where numpy gets it. That does so even for a `RandomState(7)`."""
        entropy = urandom(size)
        numpy = sys.modules.get("numpy.random.bit_generator") if size == NUMPYS_ENTROPY else None
        if not (numpy and self._add_numpy(numpy, int.from_bytes(entropy, "big"))):
            self._objections.to_own(DRAWS)
        return entropy

    def _add_numpy(self, numpy: ModuleType, entropy: int) -> bool:
        """The one that is being made, if any. Being compiled, it has no frame to find it in."""
        made = (each for each in gc.get_objects() if issubclass(type(each), numpy.BitGenerator))
        new = (each for each in made if each._seed_seq is None and id(each) not in self._generators)
        if (generator := next(new, None)) is None:
            return False

        def is_untouched() -> bool:
            twin = type(generator)(entropy)
            has_spawned = getattr(generator._seed_seq, "n_children_spawned", 0)
            return not has_spawned and pickle.dumps(generator.state) == pickle.dumps(twin.state)

        is_global = not hasattr(sys.modules.get("numpy.random.mtrand"), "_rand")
        self._generators[id(generator)] = _Generator(
            is_untouched,
            lambda: generator._seed_seq is None,
            generator.__init__,
            is_librarys=not (is_global or own_line()),
        )
        return True

    def _watch_numpys_seed(self, numpy: ModuleType) -> None:
        def seed(seed: Any = None, original: Callable[[Any], None] = numpy.seed) -> None:
            self.check()
            original(seed)

        self._patch(numpy, "seed", seed)

    def _add_torch(self, torch: ModuleType) -> None:
        """Only its global one begins at random."""
        if self._patches and (generator := getattr(torch, "default_generator", None)):
            first_seed, first = generator.initial_seed(), generator.get_state().tolist()
            self._generators[id(generator)] = _Generator(
                lambda: generator.get_state().tolist() == first,
                lambda: generator.initial_seed() != first_seed,
                generator.seed,
            )
