"""`ff.autotune`: a kernel that chooses its own constants, and so its own launch."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import os
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..dsl.definitions import KernelDefinition
from ..dsl.frontend.values import constant_key
from ..dsl.types import as_type
from .array import DeviceArray
from .device import Device
from .discovery import BACKENDS, current_device
from .instance import MAX_PLANS
from .interop import device_of, dtype_of
from .kernel import Kernel, _type_variable
from .tuning_file import Entry, Label, Shapes, label, read_entries, write_entries

if TYPE_CHECKING:
    from .tuning_search import Trial

Constants = Mapping[str, Any]
Candidates = Mapping[str, Sequence[Any]] | Sequence[Constants]
_MAX_CANDIDATES = 4096
# A result serves arrays whose every extent is within this factor of those that it was found for.
_REACH = 2


class Tuned:
    """What `ff.autotune` makes. Call it as the kernel, less the tuned constants and the grid."""

    def __init__(
        self,
        kernel: Kernel,
        candidates: Candidates,
        launch: tuple[str, Callable[..., Any]],
        default: Constants,
        per_device: Mapping[str, Constants],
    ) -> None:
        functools.update_wrapper(self, kernel.definition.source.function, updated=())
        self.__name__, self._kernel = kernel.__name__, kernel
        self._level, self._grid = launch
        listed = _listed(self.__name__, candidates)
        parameters = kernel.definition.source.signature.parameters
        names = dict.fromkeys(itertools.chain(*listed, default, *per_device.values()))
        if unknown := names.keys() - {each.name for each in kernel.definition.constants}:
            raise TypeError(f"{self.__name__} has no Const parameter '{min(unknown)}' to tune")
        declared = {n: p.default for n, p in parameters.items() if n in names and p.default is not p.empty}
        default = {**listed[0], **declared, **default}
        if missing := names.keys() - default.keys():
            raise TypeError(f"{self.__name__}: '{min(missing)}' needs a default")
        self._default: dict[str, Any] = self._checked(default)
        self._per_device: dict[str, dict[str, Any]] = {
            where: self._checked(each) for where, each in per_device.items()
        }
        self._candidates: list[dict[str, Any]] = [self._checked(each) for each in listed]
        self._grid_names = list(inspect.signature(self._grid).parameters)
        if unknown := set(self._grid_names) - parameters.keys():
            raise TypeError(
                f"{self.__name__}: {self._level}= takes '{min(unknown)}', which the kernel does not"
            )
        # Specialisations share these two.
        self._results: dict[Hashable, Entry] = {}
        self._launches: dict[Hashable, tuple[Callable[..., None], Callable[..., Any], dict[str, Any]]] = {}
        self._set_kernel(kernel)

    def _checked(self, constants: Constants) -> dict[str, Any]:
        bindings = self._kernel.specialize(**constants).definition.bindings
        return {name: bindings[name] for name in constants}

    def _set_kernel(self, kernel: Kernel) -> None:
        self._kernel, self._variants = kernel, dict[Hashable, Kernel]()
        self._signature, self._kinds = self._variant(self._default)._describe()
        places = {name: place for place, name in enumerate(self._kinds)}
        self._grid_places = [(name, places[name]) for name in self._grid_names if name in places]
        self._key_places = [(places[n], _KEYS[kind]) for n, kind in self._kinds.items() if kind != "value"]

    def _variant(self, constants: Constants) -> Kernel:
        key = constant_key(tuple(constants[name] for name in self._default))
        return self._variants.setdefault(key, self._kernel.specialize(**constants))

    def __repr__(self) -> str:
        return f"<ff.autotune of {self._kernel!r}>"

    def __reduce__(self) -> str:
        return self._kernel.definition.source.function.__qualname__

    def __call__(self, /, *args: Any, **named: Any) -> None:
        """Launch with the best constants known. It never searches."""
        values = args if not named and len(args) == len(self._kinds) else self._bind(args, named)
        key = self, *[key_of(values[place]) for place, key_of in self._key_places]
        launch, grid, constants = self._launches.get(key) or self._prepare(key, values)
        given = constants.copy()
        for name, place in self._grid_places:
            given[name] = values[place]
        if self._level == "blocks":
            launch(*args, **named, blocks=grid(**given))
        else:
            launch(*args, **named, threads=grid(**given))

    def _bind(self, args: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
        try:
            bound = self._signature.bind(*args, **named)
        except TypeError as error:
            raise TypeError(f"{self.__name__}: {error}") from None
        bound.apply_defaults()
        return tuple(bound.arguments.values())

    def _prepare(self, key: Hashable, values: Sequence[Any]) -> Any:
        variant = self._variant(self._choose(dict(zip(self._kinds, values, strict=True))))
        if len(self._launches) >= MAX_PLANS:
            self._launches.clear()
        bindings = {n: v for n, v in variant.definition.bindings.items() if n in self._grid_names}
        self._launches[key] = prepared = variant.__call__, self._grid, bindings
        return prepared

    def _situation(self, arguments: Mapping[str, Any]) -> tuple[Device, dict[str, Label], Shapes]:
        """All that a result depends on."""
        arrays = {name: arguments[name] for name, kind in self._kinds.items() if kind == "array"}
        dtypes = {name: dtype_of(name, array) for name, array in arrays.items()}
        fixed = dict(self._kernel.definition.bindings)
        for parameter in self._variant(self._default)._free_parameters():
            kind, value = self._kinds[parameter.name], arguments[parameter.name]
            if kind == "const":
                fixed[parameter.name] = self._kernel._constant(parameter, value)
            elif kind != "value" and (variable := _type_variable(parameter)):
                found = dtypes.get(parameter.name, type(value))
                fixed.setdefault(variable, as_type(found) or found)
        return device_of(arrays), _labels(fixed), {name: list(array.shape) for name, array in arrays.items()}

    def _default_on(self, kind: str, backend: str) -> dict[str, Any]:
        return self._default | self._per_device.get(kind, {}) | self._per_device.get(backend, {})

    def _choose(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        device, fixed, shapes = self._situation(arguments)
        wanted = device.backend, device.name, fixed
        entries = [e for e in self._results.values() if (e.backend, e.device, e.fixed) == wanted]
        nearest = min(entries, key=lambda entry: entry.distance(shapes), default=None)
        if nearest is None or nearest.distance(shapes) > _REACH:
            return self._default_on(device.kind, device.backend)
        return self._constants_of(nearest, "the result")

    def _constants_of(self, entry: Entry, source: object) -> dict[str, Any]:
        """A file only picks among the kernel's own candidates."""
        for kind, candidate in itertools.product(("gpu", "cpu"), ({}, *self._candidates)):
            constants: dict[str, Any] = self._default_on(kind, entry.backend) | candidate
            if _labels(constants) == entry.constants:
                return constants
        raise ValueError(
            f"{source} gives {self.__name__} the constants {entry.constants}, which are not among its "
            "candidates; remove that entry and tune again"
        )

    def constants(self, /, *args: Any, **named: Any) -> dict[str, Any]:
        """The constants that a call with these arguments uses."""
        return self._choose(dict(zip(self._kinds, self._bind(args, named), strict=True)))

    def specialize(self, /, **bindings: Any) -> Tuned:
        """As a kernel's, for what is not tuned. The two share their results."""
        if tuned := bindings.keys() & self._default.keys():
            raise TypeError(f"{self.__name__}: '{min(tuned)}' is tuned, so it can't be specialised")
        other = object.__new__(Tuned)
        vars(other).update(vars(self))
        other._set_kernel(self._kernel.specialize(**bindings))
        return other

    def tune(
        self,
        /,
        *args: Any,
        reference: Callable[..., Any] | None = None,
        tolerance: float | None = None,
        progress: bool = True,
        **named: Any,
    ) -> list[Trial]:
        """Try every candidate on copies of these arguments, and use the quickest right one from now on.

        `reference` takes the arguments as NumPy arrays and returns those that the kernel writes. Without it,
        candidates must agree with the default. Returns each candidate's outcome, the quickest first.
        """
        from .tuning_search import Candidate, Search

        if tolerance is not None and not 0 <= tolerance < math.inf:
            raise ValueError(f"{self.__name__}: 'tolerance' must be finite and not negative, not {tolerance}")
        arguments = dict(zip(self._kinds, self._bind(args, named), strict=True))
        device, fixed, shapes = self._situation(arguments)
        default, candidates = self._default_on(device.kind, device.backend), {}
        for constants in (default | each for each in ({}, *self._candidates)):
            variant = self._variant(constants)
            known = {**variant.definition.bindings, **arguments}
            extents = {self._level: self._grid(**{name: known[name] for name in self._grid_names})}
            candidates[variant] = Candidate(constants, variant, extents)
        search = Search(arguments, list(shapes), tolerance)
        trials = search.run(self.__name__, list(candidates.values()), reference, progress)
        trials.sort(key=lambda trial: math.inf if trial.seconds is None else trial.seconds)
        if trials[0].seconds is None:
            problems = "".join(f"\n  {trial.constants}: {trial.problem}" for trial in trials[:8])
            raise ValueError(f"no candidate of {self.__name__} gives the right result on {device}:{problems}")
        self._adopt(
            [Entry(self.__name__, device.backend, device.name, fixed, shapes, _labels(trials[0].constants))]
        )
        return trials

    def _adopt(self, entries: Iterable[Entry]) -> None:
        self._results.update((entry.key, entry) for entry in entries)
        self._launches.clear()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Add this kernel's results to a file, which keeps those for other kernels, devices and sizes."""
        if not self._results:
            raise ValueError(f"{self.__name__} has no results to save; call its tune() first")
        write_entries(path, self._results.values())

    def load(self, path: str | os.PathLike[str]) -> None:
        """Use the results that a file has for this kernel."""
        entries = [entry for entry in read_entries(path) if entry.kernel == self.__name__]
        if not entries:
            raise ValueError(f"{path} has no results for a kernel called {self.__name__}")
        for entry in entries:
            self._constants_of(entry, path)
        self._adopt(entries)

    @property
    def definition(self) -> KernelDefinition:
        """What is exported if there are no results."""
        return self._variant(self._default).definition

    def _described(self, bindings: Constants) -> str:
        return ", ".join(f"{name}={label(bindings[name])}" for name in self._default)

    def _exported(
        self, entries: Sequence[Entry], backends: Collection[str], path: object
    ) -> Constants | None:
        """The constants that these backends' results for the largest arrays agree on, if there are any."""
        declared = {each.name: each.default for each in self._kernel.definition.constants}
        fixed = {
            n: v for n, v in (declared | dict(self.definition.bindings)).items() if n not in self._default
        }
        largest = {
            f"{entry.device} ({entry.backend})": entry
            for entry in sorted(entries, key=lambda entry: entry.size)
            if (entry.kernel, entry.fixed) == (self.__name__, _labels(fixed)) and entry.backend in backends
        }
        chosen = [self._constants_of(entry, path) for entry in largest.values()]
        if any(constants != chosen[0] for constants in chosen):
            raise ValueError(
                f"{path} has different constants for {self.__name__} on {' and '.join(largest)}"
                ", but an export has one set\n"
                "hint: export each --target to its own folder, or keep one device in the file"
            )
        return chosen[0] if chosen else None


def _labels(constants: Constants) -> dict[str, Label]:
    return {name: label(value) for name, value in constants.items()}


def _array_key(array: Any) -> Hashable:
    if type(array) is DeviceArray:
        return array._spec
    home = array.device if getattr(array, "is_cuda", False) else current_device()
    return home, getattr(array, "dtype", None), getattr(array, "shape", None)


_KEYS: dict[str, Callable[[Any], Hashable]] = {"array": _array_key, "const": constant_key, "generic": type}


def _listed(name: str, candidates: Candidates) -> list[Constants]:
    if isinstance(candidates, Mapping):
        for constant, values in candidates.items():
            if isinstance(values, str) or not isinstance(values, Collection):
                raise TypeError(f"{name}: the candidates for '{constant}' must be a list, not {values!r}")
        combined = itertools.product(*candidates.values())
        each: Iterable[Constants] = (dict(zip(candidates, values, strict=True)) for values in combined)
    else:
        each = candidates
    listed = list(itertools.islice(each, _MAX_CANDIDATES + 1))
    if not all(isinstance(candidate, Mapping) for candidate in listed):
        raise TypeError(f"{name}: the candidates must be a list of dicts, or a dict of lists")
    if not any(listed) or len(listed) > _MAX_CANDIDATES:
        raise ValueError(f"{name} must have from 1 to {_MAX_CANDIDATES} candidates")
    return listed


def autotune(
    candidates: Candidates,
    *,
    blocks: Callable[..., Any] | None = None,
    threads: Callable[..., Any] | None = None,
    default: Constants | None = None,
    per_device: Mapping[str, Constants] | None = None,
) -> Callable[[Kernel], Tuned]:
    """Decorates a kernel, so that it chooses some of its `Const` parameters itself.

    `candidates` is a list of dicts of them, or a dict of lists for every combination. `blocks` or `threads`
    is a function that gives the grid from any of the kernel's parameters, by name. Until there is a result,
    a constant comes from `per_device` (under a backend's name, "gpu" or "cpu"), `default`, its parameter's
    default, or the first candidate.
    """
    grid = threads if blocks is None else blocks
    if not callable(grid) or (blocks is not None and threads is not None):
        raise TypeError(
            "ff.autotune needs one of blocks= and threads=, as a function of the kernel's parameters"
        )
    if unknown := (per_device or {}).keys() - {*BACKENDS, "gpu", "cpu"}:
        raise ValueError(f"per_device takes gpu, cpu, {', '.join(BACKENDS)}; not {min(unknown)!r}")

    def decorate(kernel: Kernel) -> Tuned:
        if not isinstance(kernel, Kernel):
            raise TypeError("@ff.autotune takes a kernel, so it goes above @ff.kernel")
        launch = "threads" if blocks is None else "blocks", grid
        return Tuned(kernel, candidates, launch, default or {}, per_device or {})

    return decorate
