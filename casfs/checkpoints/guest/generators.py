"""Notes which of a Python program's random generators took their seed from the system, and reseeds just those."""

from __future__ import annotations

import _random
import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

_MT19937_WORDS = 624


class Generators:
    def __init__(self) -> None:
        self._tracking = True
        self._random: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """The instances of `random.Random` that the program has not seeded. `tempfile` has one too."""
        self._numpy: Any = None
        """NumPy's global RandomState, while the program has not seeded it."""
        self._numpy_streams: list[tuple[Any, int]] = []
        """The bit generator of each `default_rng()` that got no seed, and the increment that it began with."""
        self._system_states: set[int] = set()
        """Hashes of states that were read from unseeded generators. Putting one back undoes a temporary seed."""
        self._torch: Any = None
        self._torch_system_seeds: set[int] = set()
        self._cuda_given_seeds: set[int] = set()
        watchers = {"random": self._watch_random, "numpy.random": self._watch_numpy, "torch": self._watch_torch}
        for name in watchers.keys() & sys.modules.keys():
            watchers.pop(name)(sys.modules[name])
        self._imports = _ImportWatcher(watchers)
        sys.meta_path.insert(0, self._imports)

    def stop_tracking(self) -> None:
        self._tracking = False
        self._imports.watchers.clear()
        self._numpy_streams.clear()

    def reseeding_steps(self, libc: Any) -> list[Callable[[], Any]]:
        """Return calls that run no bytecode and never release the GIL. `libc` is a `ctypes.PyDLL`."""
        import ctypes

        steps: list[Callable[[], Any]] = []

        def fresh(buffer: Any) -> Any:
            steps.append(partial(libc.getrandom, buffer, ctypes.c_size_t(ctypes.sizeof(buffer)), 0))
            return buffer

        for generator in list(self._random.values()):
            steps += [partial(_random.Random.seed, generator), partial(setattr, generator, "gauss_next", None)]
        if self._numpy is not None and self._numpy.get_state(legacy=False)["bit_generator"] == "MT19937":
            state = {"key": fresh((ctypes.c_uint32 * _MT19937_WORDS)()), "pos": _MT19937_WORDS}
            steps.append(partial(self._numpy.set_state, {"bit_generator": "MT19937", "state": state}))
        for stream, increment in list(self._numpy_streams):
            if stream.state["state"]["inc"] == increment:  # Otherwise the program has put in a state of its own.
                distance = map(int.from_bytes, [fresh((ctypes.c_char * 16)())], ["little"])
                steps.append(partial(next, map(stream.advance, distance)))
        for generator in self._unseeded_in_torch():
            # The new seed is noted, as a save that has to wait for a better moment reseeds more than once.
            steps.append(partial(self._torch_system_seeds.update, map(type(generator).seed, [generator])))
        return steps

    def _unseeded_in_torch(self) -> list[Any]:
        if self._torch is None:
            return []
        given = self._cuda_given_seeds - self._torch_system_seeds
        generators = [each for each in self._torch.cuda.default_generators if each.initial_seed() not in given]
        if self._torch.default_generator.initial_seed() in self._torch_system_seeds:
            generators.append(self._torch.default_generator)
        return generators

    def _watch_random(self, module: Any) -> None:
        def mark(generator: Any, unseeded: bool) -> None:
            if unseeded:
                self._random[id(generator)] = generator
            else:
                self._random.pop(id(generator), None)

        def was_read(state: Any, generator: Any) -> None:
            if id(generator) in self._random:
                self._system_states.add(hash(state))

        self._after(module.Random, "seed", lambda _, generator, a=None, *__, **___: mark(generator, a is None))
        self._after(module.Random, "getstate", was_read)
        self._after(module.Random, "setstate", lambda _, each, state: mark(each, self._is_system(tuple, state)))
        for name in ("seed", "getstate", "setstate"):
            setattr(module, name, getattr(module._inst, name))
        mark(module._inst, True)
        os.register_at_fork(after_in_child=lambda: mark(module._inst, True))  # `random` itself reseeds it there.

    def _watch_numpy(self, module: Any) -> None:
        def mark(unseeded: bool) -> None:
            self._numpy = module.mtrand._rand if unseeded else None

        def was_read(state: Any, *_: Any, **__: Any) -> None:
            if self._numpy is not None:
                self._system_states.add(hash(_pickled(state)))

        def was_made(generator: Any, seed: Any = None) -> None:
            if seed is None:
                self._numpy_streams.append((generator.bit_generator, generator.bit_generator.state["state"]["inc"]))

        self._after(module, "seed", lambda _, seed=None: mark(seed is None))
        self._after(module, "get_state", was_read)
        self._after(module, "set_state", lambda _, state: mark(self._is_system(_pickled, state)))
        self._after(module, "default_rng", was_made)
        mark(True)

    def _watch_torch(self, module: Any) -> None:
        """A state of torch's includes its seed, so the seeds alone tell which generators the program has seeded."""
        self._torch = module
        self._torch_system_seeds.add(module.default_generator.initial_seed())
        self._after(module.random, "seed", self._torch_system_seeds.add)
        module.seed = module.random.seed
        for name in ("manual_seed", "manual_seed_all"):
            self._after(module.cuda, name, lambda _, seed: self._cuda_given_seeds.add(int(seed) % 2**64))

    def _is_system(self, comparable: Callable[[Any], object], state: Any) -> bool:
        try:
            return hash(comparable(state)) in self._system_states
        except TypeError:
            return False

    def _after(self, owner: Any, name: str, note: Callable[..., object]) -> None:
        """Have each call of a function followed by `note`, which gets its result and then its arguments."""
        function = getattr(owner, name)

        @functools.wraps(function)
        def noted(*arguments: Any, **options: Any) -> Any:
            result = function(*arguments, **options)
            if self._tracking:
                note(result, *arguments, **options)
            return result

        if not isinstance(owner, type):  # pickle finds a function again by these two.
            noted.__module__, noted.__qualname__ = owner.__name__, name
        setattr(owner, name, noted)


class _ImportWatcher:
    """An entry of `sys.meta_path` that passes each of the named modules to its watcher once it has been imported."""

    def __init__(self, watchers: dict[str, Callable[[Any], None]]) -> None:
        self.watchers = watchers

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.watchers:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and hasattr(spec.loader, "exec_module"):
            load = spec.loader.exec_module

            def load_and_watch(module: Any) -> None:
                load(module)
                if watch := self.watchers.pop(module.__name__, None):
                    with contextlib.suppress(AttributeError):  # The program has a module of its own by that name.
                        watch(module)

            spec.loader.exec_module = load_and_watch
        return spec


def _pickled(state: Any) -> bytes:
    import pickle

    return pickle.dumps(state)
