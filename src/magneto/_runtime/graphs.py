"""Compiles a segment's graph, and undoes a run of it that raises."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from magneto._backends import Backend, GraphInput, NeedsConcreteValues
from magneto._backends.inputs import with_examples
from magneto._config import config
from magneto._errors import MagnetoWarning
from magneto._runtime import limits
from magneto._runtime.compiling import Staged, hand_over
from magneto._runtime.faults import UNCOMPILED, Blame
from magneto._runtime.specialising import ChosenSizes
from magneto._torch import ambient
from magneto._trace.segment import GraphTraits, Segment
from magneto._trace.source import GraphFailed

if TYPE_CHECKING:
    from magneto._debug.verifying import Verifier


def _copy(tensor: torch.Tensor, to_host: bool) -> torch.Tensor:
    if to_host and tensor.is_cuda and not torch.cuda.is_current_stream_capturing():
        return tensor.detach().cpu()
    return tensor.detach().clone()


class _Backup:
    """What a run of the graph changes, as it was before."""

    def __init__(
        self, written: list[torch.Tensor], generators: bool, autocast: bool, to_host: bool
    ) -> None:
        self.copies = [(tensor, _copy(tensor, to_host)) for tensor in written]
        self._rewind_generators = ambient.save_generators() if generators else None
        self._autocast = ambient.autocast_details() if autocast else None

    def restore(self) -> None:
        for tensor, copy in self.copies:
            with torch.inference_mode(tensor.is_inference()):
                # An expanded tensor refuses writes, so each of its elements is put back once.
                once = tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())
                tensor.data[once].copy_(copy[once])
        if self._rewind_generators:
            self._rewind_generators()

    def restore_autocast(self) -> None:
        if self._autocast:
            ambient.set_autocast_details(self._autocast)


_NO_BACKUP = _Backup([], False, False, False)


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    """With no cycle, a runner that is dropped frees its CUDA graphs at once."""
    reference = weakref.WeakMethod(method)

    def call(*args: Any) -> None:
        if found := reference():
            found(*args)

    return call


class _FailedRun(BaseException):
    """Carries an error, and the backup made before it, from `run` to `recover`."""


class GraphRunner:
    """Call `run`, and give whatever it raises to `recover`. Read `run` anew for each call."""

    def __init__(self, segment: Segment) -> None:
        assert segment.graph is not None
        self._graph = segment.graph
        self._ambient = segment.ambient
        self._traits = segment.traits
        nodes = segment.graph.all_nodes()
        self._opens_autocast = any(node.target is ambient.enter_autocast for node in nodes)
        self._compiled: Callable[..., Any]
        self._blame: Blame | None = None  # None while the graph runs uncompiled
        self._described: list[dict[str, Any]] = []  # the fields of each GraphInput
        self._verifier: Verifier | None = None
        self._has_run = False
        self._tiers: Staged | None = None
        self._chosen_sizes: ChosenSizes | None = None
        self.is_refused = False
        # Called if the backend, working in the background, turns out to need concrete values.
        self.on_refusal: list[Callable[[], None]] = []
        self.run: Callable[..., Any] = self._run_with_backup

    def compile(
        self,
        backend: Backend,
        examples: Sequence[GraphInput],
        may_refuse: bool,
        verify: bool = False,
    ) -> None:
        """If `may_refuse`, NeedsConcreteValues gets out. Any other failure costs only speed."""
        if self._traits.keeps_history:
            self._compiled = self._graph.to_fx().forward
            return
        described = self._graph, self._traits, self._ambient
        self._blame = blame = Blame(self._graph.to_fx, self._ambient, backend)
        self._described = [vars(each) | {"example": None} for each in examples]
        if verify:
            from magneto._debug.verifying import Verifier

            self._verifier = Verifier(*described, backend, _weakly(self._note_difference))
        if self._traits.specialize_on:
            self._chosen_sizes = ChosenSizes(*described, backend, examples)
        try:
            made = hand_over(*described, backend, examples)
        except Exception as error:
            if may_refuse and isinstance(error, NeedsConcreteValues):
                raise
            blame.failed(f"The backend {backend.name} failed", error, UNCOMPILED, lambda: examples)
            return self._run_uncompiled(self._graph.to_fx().forward)
        self._climb(made, examples, may_refuse)

    @property
    def tier(self) -> int:
        """1 while the recorded graph serves, and 2 once the backend's code does."""
        # What has no tiers of its own is compiled before it runs.
        return getattr(self._tiers, "tier", 2) if self._tiers else 1

    def _climb(self, tiers: Staged, examples: Sequence[GraphInput], may_refuse: bool) -> None:
        self._tiers = tiers
        tiers.on_change = _weakly(self._follow_tiers)
        tiers.on_refusal = _weakly(self._note_refusal) if may_refuse else None
        self._follow_tiers(is_untried=True)
        if self._traits.sets_up:
            return tiers.put_off()
        tiers.start(examples)
        if self.is_refused:
            raise NeedsConcreteValues

    def _follow_tiers(self, is_untried: bool) -> None:
        if self._tiers:
            self._use(self._tiers.run, is_untried)

    def _note_refusal(self) -> None:
        self.is_refused = True
        for notify in self.on_refusal:
            notify()

    def _note_difference(self, difference: Any, words: str, snapshot: Any) -> None:
        if blame := self._blame:  # another thread may have been first
            self._run_uncompiled(self._graph.to_fx().forward)
            blame.disagrees(difference, words, lambda: self._with(snapshot.values()), snapshot)

    def _with(self, inputs: Sequence[Any]) -> list[GraphInput]:
        return with_examples([GraphInput(**each) for each in self._described], inputs)

    def _use(self, compiled: Callable[..., Any], is_untried: bool) -> None:
        self._compiled = self._chosen_sizes.around(compiled) if self._chosen_sizes else compiled
        if self._verifier:
            self._compiled = self._verifier.around(self._compiled)
        self._has_run &= not is_untried
        self.run = self._run_with_backup

    def _run_uncompiled(self, plain: Callable[..., Any]) -> None:
        if self._tiers:
            self._tiers.stop()
        self._blame = self._tiers = self._chosen_sizes = self._verifier = None
        self._use(plain, is_untried=False)

    def __call__(self, *inputs: Any) -> Any:
        try:
            return self.run(*inputs)
        except BaseException as error:
            return self.recover(error, inputs)

    def recover(self, error: BaseException, inputs: Sequence[Any]) -> Any:
        """The outputs after all, or GraphFailed."""
        backup = _NO_BACKUP
        if type(error) is _FailedRun:
            error, backup = error.args
        if not isinstance(error, Exception):
            self._leave_modes(error, backup)
            raise GraphFailed from error
        if type(error) is MagnetoWarning:  # the verdict of `verify`, under MAGNETO_STRICT
            raise error
        return self._recover(error, inputs, backup)

    def _run_with_backup(self, *inputs: Any) -> Any:
        backup = self._back_up(inputs)
        try:
            outputs = self._compiled(*inputs)
            if (wanted := len(self._graph.outputs)) and len(outputs) != wanted:
                raise TypeError(f"it gave {len(outputs)} results for a graph of {wanted}")
            return outputs
        except BaseException as error:
            raise _FailedRun(error, backup) from None

    def _back_up(self, inputs: Sequence[Any]) -> _Backup:
        """The first run may show the backend to be broken, so before it everything is saved."""
        traits, first = self._traits, not self._has_run
        if traits.communicates:  # no run of it is undone
            traits = GraphTraits()
        redraws = traits.may_fail and traits.is_random
        self._has_run = True
        if not (traits.saved or redraws or self._opens_autocast):
            self.run = self._compiled
        written = [inputs[index] for index in (traits.written if first else traits.saved)]
        # A copy of the weights and the optimizer's state would set a training run's peak of memory.
        trains = first and any(tensor.requires_grad for tensor in written)
        if trains and sum(tensor.nbytes for tensor in written) > limits.WEIGHT_BACKUP_BYTES:
            written = [inputs[index] for index in traits.saved]
        draws = redraws or (first and traits.is_random)
        return _Backup(written, draws, self._opens_autocast, to_host=trains)

    def _recover(self, error: Exception, inputs: Sequence[Any], backup: _Backup) -> Any:
        """Raises GraphFailed if the program is at fault, so that the segment is run natively."""
        traits = self._traits
        # An error for a value comes before any write that was not saved. Another kind may not.
        for_a_value = traits.may_fail and not isinstance(error, torch.OutOfMemoryError)
        if traits.communicates or (len(backup.copies) < len(traits.written) and not for_a_value):
            self._leave_modes(error, backup)
            raise GraphFailed from error
        self._undo(error, backup)
        if (blame := self._blame) is None:
            raise GraphFailed
        snapshot = None
        if config.repro and traits.written:
            from magneto._debug.reproducing import snapshot_of

            snapshot = snapshot_of(self._with(inputs))
        plain = self._graph.to_fx().forward
        try:
            outputs = plain(*inputs)
        except Exception as again:
            self._undo(again, backup)
            raise GraphFailed from None
        self._run_uncompiled(plain)
        what = f"Code from the backend {blame.backend.name} failed"
        blame.failed(what, error, UNCOMPILED, partial(self._with, inputs), snapshot)
        return outputs

    def _undo(self, error: Exception, backup: _Backup) -> None:
        self._leave_modes(error, backup)
        backup.restore()

    def _leave_modes(self, error: BaseException, backup: _Backup) -> None:
        error.__traceback__ = None  # its frames hold the intermediates, and any open inference mode
        ambient.leave_transforms(self._ambient)
        backup.restore_autocast()
        ambient.restore(self._ambient)
