"""Notes which of a Python program's random generators took their seed from the system, and reseeds just those."""

from __future__ import annotations

import _random
import contextlib
import functools
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, compress, repeat
from operator import methodcaller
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
        self._entropy = os.urandom = _Entropy(os.urandom)
        watchers: dict[str, Callable[[Any], None]]
        watchers = {"random": self._watch_random, "numpy.random": self._watch_numpy, "torch": self._watch_torch}
        for name in watchers.keys() & sys.modules.keys():
            watchers.pop(name)(sys.modules[name])
        self._imports = _ImportWatcher(watchers)
        sys.meta_path.insert(0, self._imports)

    def stop_tracking(self) -> None:
        self._tracking = False
        self._entropy.stop_tracking()
        self._imports.watchers.clear()
        self._numpy_streams.clear()

    def reseeding_steps(self, libc: Any) -> list[Callable[[], Any]]:
        """Return calls that run no bytecode and never release the GIL. `libc` is a `ctypes.PyDLL`."""
        import ctypes

        steps: list[Callable[[], Any]] = []
        number_in = partial(int.from_bytes, byteorder="little")

        def fresh(buffer: Any) -> Any:
            steps.append(partial(libc.getrandom, buffer, ctypes.c_size_t(ctypes.sizeof(buffer)), 0))
            return buffer

        def each_random() -> Iterator[Any]:
            """The table is read when the step runs, as the program may make another generator until then."""
            references = chain.from_iterable([self._random.data.values()])  # type: ignore[attr-defined]
            return filter(None, map(methodcaller("__call__"), references))

        # With no argument, `seed` would release the GIL while it asks the system.
        seed = (ctypes.c_char * 32)()
        refills = iter(partial(libc.getrandom, seed, ctypes.c_size_t(ctypes.sizeof(seed)), 0), None)
        seeds = map(number_in, compress(repeat(seed), refills))
        steps.append(partial(deque, map(_random.Random.seed, each_random(), seeds), 0))
        steps.append(partial(deque, map(setattr, each_random(), repeat("gauss_next"), repeat(None)), 0))
        if self._numpy is not None and self._numpy.get_state(legacy=False)["bit_generator"] == "MT19937":
            state = {"key": fresh((ctypes.c_uint32 * _MT19937_WORDS)()), "pos": _MT19937_WORDS}
            steps.append(partial(self._numpy.set_state, {"bit_generator": "MT19937", "state": state}))
        for stream, increment in list(self._numpy_streams):
            if stream.state["state"]["inc"] == increment:  # Otherwise the program has put in a state of its own.
                distance = map(number_in, [fresh((ctypes.c_char * 16)())])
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

        self._after(
            module.Random, "seed", lambda _, generator, a=None, *__, **___: mark(generator, self._entropy.gave(a))
        )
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
            if self._entropy.gave(seed):
                self._numpy_streams.append((generator.bit_generator, generator.bit_generator.state["state"]["inc"]))

        self._after(module, "seed", lambda _, seed=None: mark(self._entropy.gave(seed)))
        self._after(module, "get_state", was_read)
        self._after(module, "set_state", lambda _, state: mark(self._is_system(_pickled, state)))
        self._after(module, "default_rng", was_made)
        mark(True)

    def _watch_torch(self, module: Any) -> None:
        """A state of torch's includes its seed, so the seeds alone tell which generators the program has seeded."""
        self._torch = module
        self._torch_system_seeds.add(module.default_generator.initial_seed())
        self._after(module.random, "seed", self._torch_system_seeds.add)

        def was_seeded(generator: Any, seed: Any) -> None:
            if self._entropy.gave(seed):
                self._torch_system_seeds.add(generator.initial_seed())

        self._after(module.random, "manual_seed", was_seeded)
        module.seed, module.manual_seed = module.random.seed, module.random.manual_seed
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


class _Entropy:
    """Takes the place of `os.urandom`, to know a seed that came from there, as that of gunicorn's workers does.

    It is no function, because a function would become a method where a class has `os.urandom` as an attribute.
    """

    def __init__(self, urandom: Callable[[int], bytes]) -> None:
        self._urandom = urandom
        self._recent: deque[int] = deque(maxlen=256)
        """Hashes of the latest results, as bytes and as numbers."""
        functools.update_wrapper(self, urandom)

    def __call__(self, size: int) -> bytes:
        data = self._urandom(size)
        if self._recent.maxlen and 4 <= len(data) <= 4096:  # A shorter one may equal a fixed seed by chance.
            self._recent.extend(map(hash, [data, int.from_bytes(data, "little"), int.from_bytes(data, "big")]))
        return data

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._urandom,)

    def gave(self, seed: Any) -> bool:
        """Whether the seed is the system's, as it also is if the program gives none."""
        return seed is None or (isinstance(seed, (bytes, int)) and hash(seed) in self._recent)

    def stop_tracking(self) -> None:
        self._recent = deque(maxlen=0)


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
