"""The scenarios of the `ranks_*` files, on two real processes that talk over gloo."""

import pytest
import ranks
import torch

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs gloo")
EXAMPLE = ranks.HERE.parent.parent / "examples" / "distributed.py"

# A scenario's name is its module, its function and its arguments.
ON_ANY_BACKEND = """
    ranks_ddp.built_in_backend
    ranks_fsdp.whole_model
    ranks_collectives.every_collective
    ranks_collectives.unused_repeated_and_constant
    ranks_collectives.gradients_through_collectives
    ranks_collectives.in_place_collectives
    ranks_collectives.sizes_vary
    ranks_collectives.a_failed_run_is_not_repeated
    ranks_collectives.pending_results_as_inputs
    ranks_collectives.whole_step_in_one_graph
    ranks_dtensors.operations_and_conversions
    ranks_dtensors.gradients
    ranks_dtensors.gradients_of_a_dtensor_result
    ranks_dtensors.writes_and_aliases
    ranks_dtensors.numbers_and_unused_results
    ranks_dtensors.tensor_parallel_model
    ranks_ddp.reduces_before_the_backward_ends.outside
""".split()
QUICK = [f"{name}.aot_eager" for name in ON_ANY_BACKEND]
QUICK += """
    ranks_ddp.matches_eager.outside
    ranks_ddp.matches_eager.inside
    ranks_ddp.reduces_before_the_backward_ends.inside.aot_eager
    ranks_ddp.built_in_backend.eager
    ranks_ddp.small_model_is_one_graph
    ranks_ddp.used_with_and_without_a_wrapper
    ranks_ddp.whole_step_with_accumulation
    ranks_ddp.buffers_writes_and_aliases
    ranks_ddp.autocast_inside_the_model
    ranks_ddp.unused_parameters
    ranks_ddp.static_graph.inside
    ranks_ddp.ranks_see_different_shapes
    ranks_ddp.uneven_inputs_under_join
    ranks_ddp.an_error_leaves_the_wrapper_usable
    ranks_ddp.agree_on_dynamic_dimensions
    ranks_fsdp.each_layer.shard_first
    ranks_fsdp.each_layer.compile_first
    ranks_fsdp.each_layer.forward_only
    ranks_fsdp.whole_step_with_different_shapes
    ranks_fsdp.mixed_precision_and_evaluation
    ranks_collectives.a_backend_that_runs_its_examples
    ranks_collectives.a_test_of_values_raises_the_programs_error
    ranks_collectives.double_backward_does_not_repeat_them
    ranks_collectives.inside_branches_and_checkpoints
    ranks_fsdp.other_hooks
    ranks_dtensors.guards_on_placements_and_local_tensors
    ranks_dtensors.one_rank_past_the_limit.aot_eager.local
    ranks_dtensors.one_rank_past_the_limit.aot_eager.dtensor
    ranks_dtensors.a_native_call_does_not_move_the_gradient_of_a_result.aot_eager
    ranks_dtensors.a_native_call_does_not_move_the_gradient_of_a_result.eager
""".split()
SLOW = [f"{name}.inductor" for name in ON_ANY_BACKEND]
SLOW += """
    ranks_ddp.static_graph.outside
    ranks_ddp.sizes_from_values_and_custom_functions
    ranks_ddp.marked_sizes
    ranks_ddp.convolutions_in_place.inductor
    ranks_fsdp.with_tensor_parallelism_and_checkpoints
    ranks_dtensors.switches_of_the_dispatcher
    ranks_dtensors.one_rank_past_the_limit.inductor.dtensor
""".split()


def assert_all_pass(names):
    outcomes = ranks.outcomes(names)
    failures = [f"{name}: {outcomes[name]}" for name in names if outcomes[name] != ranks.PASSED]
    assert not failures, "\n\n".join(failures)


def test_two_ranks_match_eager():
    assert_all_pass(QUICK)


@pytest.mark.slow
def test_two_ranks_match_eager_with_inductor_and_in_rarer_cases():
    assert_all_pass(SLOW)


@pytest.mark.parametrize(
    "backend, launches",
    [("eager", [2]), pytest.param("inductor", [2, 0], marks=pytest.mark.slow)],
)
def test_the_example(backend, launches):
    """A second launch loads the traces and kernels that the ranks of the first one saved."""
    for recordings in launches:
        done = ranks.torchrun(EXAMPLE, "--backend", backend)
        assert done.returncode == 0, done.stderr[-4000:]
        assert done.stdout.count(f"as in eager; {recordings} of 8 calls recorded") == 2, done.stdout


@pytest.mark.slow
def test_stored_traces_make_each_collective_once():
    for recordings in (1, 0):
        done = ranks.torchrun(ranks.HERE / "rank_with_a_cache.py", recordings)
        assert done.returncode == 0, done.stderr[-4000:]


@pytest.mark.gpu
@pytest.mark.slow
def test_one_rank_on_nccl():
    done = ranks.torchrun(ranks.HERE / "rank_on_a_gpu.py", processes=1)
    assert done.returncode == 0, done.stderr[-4000:]
