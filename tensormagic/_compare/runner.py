"""Run the program once in one variant, watched or timed."""

from __future__ import annotations

import contextlib
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _torch_internals as internals
from .._capture.recorder import hide_our_frames
from .._capture.sites import Locator, Site
from .._live.autograd import grad_fn_of
from .._live.storage import is_plain
from .._render import words
from .._settings import Settings
from . import devices
from .attribution import Attribution
from .environment import environment
from .isolate import Snapshot
from .measure import Difference, measure
from .observer import Observer, PeakMemory
from .outputs import chosen_outputs, comparable, default_outputs
from .program import Program
from .redirect import TimedMode
from .shadow import Growth, Shadow
from .sources import Record
from .variant_recorder import Remedy, VariantRecorder
from .variants import Variant

Silence = Callable[[], contextlib.AbstractContextManager[Any]]
_MOST_REPEATS = 25


@dataclass(frozen=True)
class Timing:
    """Seconds. `spread` is half the range between the quartiles, and None for a single run."""

    median: float
    spread: float | None
    runs: int


@dataclass
class Crash:
    error: str
    site: Site | None
    op: str = ""
    constants: Sequence[float] = ()
    record: Record | None = None  # Of an operand that held NaN or inf, or that a factorisation refused.


@dataclass
class Outcome:
    differences: dict[str, Difference] = field(default_factory=dict)
    crash: Crash | None = None
    peak_bytes: int = 0
    seconds: float = 0.0
    growth: Growth | None = None
    not_followed: str = ""
    not_compared: list[str] = field(default_factory=list)
    records: dict[str, Record] = field(default_factory=dict)


class Runner:
    def __init__(
        self, program: Program, outputs: Sequence[str], settings: Settings, silence: Silence, labels: Mapping[str, Any]
    ) -> None:
        self.program = program
        self.settings = settings
        self.snapshot = Snapshot(
            program.namespace,
            program.reads | {name.split(".")[0].split("[")[0] for name in outputs},
            program.arguments,
            settings.max_search_objects,
        )
        self.reference: dict[str, torch.Tensor] = {}
        self.notes: list[str] = []
        self._outputs = outputs
        self._silence = silence
        self._labels = labels
        self._arguments: dict[str, Any] = {}
        run_code = program.run.__code__
        self.locator = Locator(
            program.cell,
            lambda frame: frame.f_code is run_code,
            lambda: {**self._arguments, **program.namespace, "_ih": labels.get("_ih")},
            settings.max_search_objects,
        )

    def run_reference(self, variant: Variant) -> None:
        """Its printed output is the one that the user sees, and its error is theirs to see too."""
        with self._prepared(variant) as pairs:
            recorder = VariantRecorder(self.locator, variant, None)
            versions = self._named_inputs(pairs)
            with self._watched(recorder, PeakMemory(variant.device, ()), None):
                bound = self.program.run(self._arguments)
            with internals.unobserved():
                for name, value in self._collect(bound, versions, recorder, strict=True).items():
                    if (values := comparable(value)) is not None:
                        self.reference[name] = values.cpu()
                    elif self._outputs:
                        self.notes.append(f"`{name}` was not compared: its values cannot be read as one dense tensor")
                cut = [self.snapshot.names.get(id(t), "a tensor") for t in self.snapshot.tensors if grad_fn_of(t)]
            if cut and recorder.ran_backward:
                self.notes.append(f"gradients stop at {words.quoted(cut)}: a copy does not bring its graph")

    def run(self, variant: Variant, *, follow: str = "", remedy: Remedy | None = None) -> Outcome:
        """`follow` is "" (just run), "growth" (with a float64 shadow) or "blame" (with attribution too)."""
        outcome = Outcome()
        with self._prepared(variant, remedy.inputs if remedy else ()) as pairs, self._silence():
            recorder = VariantRecorder(self.locator, variant, remedy)
            recorder.unfuse_rnns = follow == "blame"
            versions = self._named_inputs(pairs)
            with internals.unobserved():
                memory = PeakMemory(variant.device, (copy for copy, _ in pairs if not torch.nn.parameter.is_lazy(copy)))
                shadow = self._shadow(recorder, variant, pairs, outcome) if follow else None
            attribution = Attribution(shadow) if shadow and follow == "blame" else None
            operands: list[Record] = []
            if attribution:
                recorder.on_failure = lambda tensors: _keep_records(attribution, tensors, operands)
            started = time.perf_counter()
            try:
                with self._watched(recorder, memory, shadow):
                    bound = self.program.run(self._arguments)
            except Exception as error:
                outcome.crash = self._crash(error, recorder, operands)
            else:
                with internals.unobserved():
                    self._measure(outcome, variant, self._collect(bound, versions, recorder, strict=False), attribution)
            finally:
                if shadow:
                    outcome.not_followed = shadow.stopped
                    shadow.close()
            outcome.seconds, outcome.peak_bytes = time.perf_counter() - started, memory.peak
        return outcome

    def time(self, variant: Variant) -> Timing | None:
        """The watched run has warmed everything up; where there is time for more than one run, so does the first."""
        times: list[float] = []
        pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
        deadline = time.perf_counter() + self.settings.timing_seconds
        while self.settings.timing_seconds and len(times) <= _MOST_REPEATS:
            if times and time.perf_counter() + times[-1] >= deadline:
                break
            pairs = pairs or self.snapshot.copy_tensors(variant)
            versions = [internals.version(copy) for copy, _ in pairs]
            with self.snapshot.swapped_in(variant, pairs) as arguments, environment(variant), self._silence():
                devices.synchronize(variant.device)
                started = time.perf_counter()
                try:
                    with TimedMode(variant):
                        kept = self.program.run(arguments)
                except Exception as error:  # With its own random draws, it can fail where the watched run did not.
                    self.notes.append(
                        f"{variant.label}: not timed, because that run raised {words.clip(repr(error), 120)}"
                    )
                    return None
                devices.synchronize(variant.device)
                times.append(time.perf_counter() - started)
                del kept, arguments
            if any(
                internals.version(c) != v or (c.is_leaf and c.grad is not None)
                for (c, _), v in zip(pairs, versions, strict=True)
            ):
                pairs = []
        times = times[len(times) > 2 :]
        if len(times) < 2:
            return Timing(times[0], None, 1) if times else None
        low, _, high = statistics.quantiles(times, method="inclusive")
        return Timing(statistics.median(times), (high - low) / 2, len(times))

    @contextlib.contextmanager
    def _prepared(
        self, variant: Variant, wide: Sequence[str] = ()
    ) -> Iterator[list[tuple[torch.Tensor, torch.Tensor]]]:
        pairs = self.snapshot.copy_tensors(variant, wide)
        self.locator.forget_modules()
        try:
            with self.snapshot.swapped_in(variant, pairs) as self._arguments, environment(variant):
                yield pairs
        finally:
            self._arguments = {}

    @contextlib.contextmanager
    def _watched(self, recorder: VariantRecorder, memory: PeakMemory, shadow: Shadow | None) -> Iterator[None]:
        # On an accelerator, backward would otherwise run on threads that do not share our state.
        with torch.autograd.set_multithreading_enabled(False), Observer(memory, shadow):
            recorder.start()
            try:
                yield
            except BaseException:
                hide_our_frames(sys.exc_info()[2])
                raise
            finally:
                recorder.stop()
                memory.close()

    def _shadow(self, recorder: VariantRecorder, variant: Variant, pairs: Any, outcome: Outcome) -> Shadow | None:
        outcome.not_followed = internals.missing_for("blame") or ""
        if not is_plain(torch.empty(1, device=variant.device)):
            outcome.not_followed = f"no line can be blamed on {variant.device.type}, whose tensors have no storage"
        if outcome.not_followed:
            return None
        shadow = Shadow(recorder, self.settings.blame_seconds)
        shadow.twins.adopt_inputs(pairs, self.snapshot.names)
        recorder.on_constant, outcome.growth = shadow.adopt_constant, shadow.growth
        return shadow

    def _named_inputs(self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> dict[str, tuple[torch.Tensor, int]]:
        names = self.snapshot.names
        named = ((names[id(original)], copy) for copy, original in pairs if id(original) in names)
        return {name: (copy, internals.version(copy)) for name, copy in named if ".state" not in name}

    def _collect(
        self, bound: Mapping[str, Any], inputs: Any, recorder: VariantRecorder, strict: bool
    ) -> dict[str, Any]:
        budget = self.settings.max_search_objects
        if self._outputs:
            return chosen_outputs(self._outputs, {**self._arguments, **self.program.namespace, **bound}, budget, strict)
        kept = {
            name: value for name, value in bound.items() if name not in self.program.ignored or type(value) is not float
        }
        return default_outputs(kept, inputs, recorder.ran_backward, budget)

    def _measure(
        self, outcome: Outcome, variant: Variant, outputs: Mapping[str, Any], attribution: Attribution | None
    ) -> None:
        for name, reference in self.reference.items():
            value = comparable(outputs[name]) if name in outputs else None
            if value is None and (name in outputs or not self._outputs):
                outcome.not_compared.append(name)  # Unreadable, or bound on a branch that this variant did not take.
                continue
            outcome.differences[name] = difference = measure(
                name, value, reference, self.settings.tolerance, variant.epsilon
            )
            if attribution and difference.is_wrong and not difference.problem:
                outcome.records[name] = attribution.record_of(outputs.get(name))

    def _crash(self, error: Exception, recorder: VariantRecorder, operands: list[Record]) -> Crash:
        text = f"{type(error).__name__}: {words.clip(str(error).strip().partition(chr(10))[0], 200)}"
        cell = self.program.cell
        lines = [
            n
            for frame, n in traceback.walk_tb(error.__traceback__)
            if frame.f_code.co_filename == cell.filename and cell.first <= n <= cell.last
        ]
        if recorder.failed and (not lines or recorder.failed[1].line == lines[-1]):
            name, site, constants = recorder.failed
            is_numerical = isinstance(error, torch.linalg.LinAlgError)  # type: ignore[attr-defined]
            record = next((r for r in operands if r.poisoner or (is_numerical and r.shares)), None)
            return Crash(text, site, name, constants, record)
        return Crash(text, self.locator.line_site(lines[-1]) if lines else None)


def _keep_records(attribution: Attribution, tensors: Sequence[torch.Tensor], records: list[Record]) -> None:
    with internals.unobserved():
        records[:] = map(attribution.record_of, tensors)
