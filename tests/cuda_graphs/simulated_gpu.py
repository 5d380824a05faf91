"""Stands in for CUDA graphs on the CPU, with the properties that make them dangerous.

A replay repeats the captured operators with their captured arguments, on the captured memory,
and touches no version counter. A capture leaves no effect, and fails on reading a value.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from magneto._cuda_graphs import copies, memory
from magneto._torch import cuda, cuda_capture


def _raw(tensor):
    with torch.inference_mode(False):
        return copies.borrowed(tensor)


class _Graph(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu, self.calls, self.memory, self.overwritten = gpu, [], {}, []

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.overloadpacket in self.gpu.uncapturable:
            raise RuntimeError("operation not permitted when stream is capturing")
        if op.overloadpacket is torch.ops.aten.set_ or (op.is_view and not _is_composite(op)):
            return op(*args, **kwargs)
        with torch.inference_mode(False):
            given = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
            operands = tree_map_only(torch.Tensor, _raw, (args, kwargs))
            if op._schema.is_mutable or "batch_norm" in op.name():
                self.overwritten += [(s := _raw(t).untyped_storage(), s.clone()) for t in given]
        result = op(*args, **kwargs)
        known = {each.untyped_storage().data_ptr() for each in given}
        made = {}
        for index, each in enumerate(tree_leaves(result)):
            if torch.is_tensor(each) and each.untyped_storage().data_ptr() not in known:
                storage = self.memory[len(self.memory)] = each.untyped_storage()
                self.gpu.reserved += storage.nbytes()
                made[index] = _raw(each)
        if "empty" not in op.name():
            self.calls.append((op, operands, made))
        return result

    @property
    def launches(self):
        return len(self.calls)

    def replay(self):
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op, (args, kwargs), made in self.calls:
                results = tree_leaves(op(*args, **kwargs))
                for index, place in made.items():
                    place.copy_(results[index])


def _is_composite(op):
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


class _Stopwatch:
    def __init__(self, gpu):
        self.gpu = gpu

    def time(self, function, arguments):
        replayed = getattr(function, "__name__", "") == "replay"
        self.host_seconds, self.on_device = self.gpu.replay_time if replayed else self.gpu.run_time
        return function(*arguments)

    def device_seconds(self):
        return None if self.gpu.is_behind else self.on_device


class SimulatedGpu:
    def __init__(self, monkeypatch):
        self.stream, self.capturing, self.reserved, self.emptied = 0, False, 0, 0
        self.is_behind = False
        self.uncapturable = {torch.ops.aten._local_scalar_dense, torch.ops.aten.lift_fresh}
        self.bytes_per_block, self._blocks = 1024, 0
        self.run_time, self.replay_time = (10, 10), (1, 1)  # on the host, and on the device
        replaced = {
            "DEVICE_TYPE": "cpu",
            "current_stream": lambda device: self.stream,
            "is_capturing": lambda: self.capturing,
            "allocated": self._allocated,
            "free_and_total_memory": lambda device: (1 << 34, 1 << 35),
            "empty_cache": self._empty_cache,
            "Stopwatch": lambda device: _Stopwatch(self),
        }
        for name, value in replaced.items():
            monkeypatch.setattr(cuda, name, value)
        monkeypatch.setattr(cuda_capture, "is_supported", lambda: True)
        monkeypatch.setattr(cuda_capture, "Capturer", lambda device: self)
        monkeypatch.setattr(cuda_capture, "MemoryPool", lambda device: None)
        monkeypatch.setattr(cuda_capture, "would_disturb_others", lambda is_random: False)
        monkeypatch.setattr(memory, "_gpus", {})

    def _allocated(self, device):
        self._blocks += 1
        return cuda.Allocated(self._blocks, self._blocks * self.bytes_per_block, self.reserved)

    def _empty_cache(self):
        self.emptied += 1

    def capture(self, work, pool, is_random):
        graph, state = _Graph(self), torch.get_rng_state()
        try:
            with graph:
                cuda_capture.run_in_own_modes(work)
        finally:
            torch.set_rng_state(state)
            for storage, before in reversed(graph.overwritten):
                storage.copy_(before)
            graph.overwritten.clear()
        return graph
