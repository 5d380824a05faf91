"""Forward, backward, clipping, the optimizer and `zero_grad` as one graph."""

import copy
from unittest import mock

import pytest
import torch
from step_helpers import DEVICES, assert_one_graph, batch, compare, small_model, state_of
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import lr_scheduler

import magneto
from support import CountingBackend, run_python

OPTIMIZERS = {
    "sgd": lambda params, **form: optim.SGD(params, 0.1, 0.9, weight_decay=0.01, **form),
    "adam": lambda params, **form: optim.Adam(params, 0.01, amsgrad=True, weight_decay=0.1, **form),
    "adamw": lambda params, **form: optim.AdamW(params, 0.01, **form),
}
FORMS = {"plain": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
SCHEDULERS = {
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 20),
    "steps": lambda optimizer: lr_scheduler.StepLR(optimizer, 3, 0.5),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=30),
}


def training(optimizer="adamw", form="plain", scheduler="cosine", device="cpu", steps=12):
    def program(jit):
        model = small_model(device)
        opt = OPTIMIZERS[optimizer](model.parameters(), **FORMS[form])
        schedule = SCHEDULERS[scheduler](opt)

        def step(x, y):
            for part, labels in zip(x.chunk(2), y.chunk(2)):
                loss = F.cross_entropy(model(part), labels)
                (loss / 2).backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            opt.step()
            opt.zero_grad()
            return loss, norm

        compiled, results = jit(step), []
        for index in range(steps):
            results.append((compiled if index else step)(*batch(device)))
            schedule.step()
        return results, state_of(model, opt)

    return program


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_step_is_one_graph_whatever_the_learning_rate(backend, optimizer, form):
    assert_one_graph(compare(training(optimizer, form), backend))


@pytest.mark.parametrize(
    ("optimizer", "form", "device"),
    [
        ("adamw", "foreach", "cpu"),
        *(
            pytest.param(o, f, "cpu", marks=pytest.mark.slow)
            for o in ("sgd", "adam")
            for f in FORMS
        ),
        *(pytest.param(*pair, "cuda", marks=pytest.mark.gpu) for pair in zip(OPTIMIZERS, FORMS)),
        pytest.param("adam", "fused", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_inductor_compiles_the_step_once(optimizer, form, device):
    from magneto._cuda_graphs.runner import counts

    before = counts.copy()
    assert_one_graph(compare(training(optimizer, form, device=device), "inductor", 1e-4))
    if device == "cuda":
        assert counts["captures"] - before["captures"] == 1
        assert counts["replays"] - before["replays"] >= 6


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_schedulers_cause_no_compile(optimizer, scheduler):
    backend = CountingBackend("aot_eager")
    assert_one_graph(compare(training(optimizer, "foreach", scheduler), backend))
    assert len(backend.graphs) == 1


def test_the_first_step_makes_the_state_and_a_scheduler_can_step_inside():
    def program(jit):
        model = small_model()
        opt = optim.AdamW(model.parameters(), 0.01)
        schedule = lr_scheduler.LambdaLR(opt, lambda step: 1 / (1 + step))
        log = []

        def step(x, y):
            opt.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            opt.step()
            schedule.step()
            log.append((loss.item(), schedule.get_last_lr()[0]))

        step = jit(step)
        for _ in range(10):
            step(*batch())
        return log, state_of(model, opt), schedule.last_epoch

    assert_one_graph(compare(program, "aot_eager"), recordings=2)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_accumulate_across_calls(set_to_none):
    def program(jit):
        model = small_model()
        opt = optim.SGD(model.parameters(), 0.1)

        def step(x, y, updates):
            F.cross_entropy(model(x), y).backward()
            if updates:
                opt.step()
                opt.zero_grad(set_to_none=set_to_none)

        step, seen = jit(step), []
        for index in range(11):
            step(*batch(), index % 3 == 2)
            seen.append(copy.deepcopy(state_of(model)))
        return seen

    assert_one_graph(compare(program, "aot_eager"), recordings=3)


def test_batches_of_many_sizes_share_a_graph():
    def program(jit):
        model = small_model()
        opt = optim.Adam(model.parameters(), 0.01)

        def step(x, y):
            F.cross_entropy(model(x), y).backward()
            opt.step()
            opt.zero_grad()

        compiled = jit(step)
        for index, size in enumerate((4, 4, 6, 9, 5, 12)):
            (compiled if index else step)(*batch(size=size))
        return state_of(model, opt)

    assert_one_graph(compare(program, "aot_eager"), recordings=2)


def test_step_counts_stay_out_of_the_graph_and_may_be_changed_from_outside():
    def program(jit):
        model = small_model()
        opt = optim.Adam(model.parameters(), 0.01, foreach=True)

        def step(x, y):
            F.cross_entropy(model(x), y).backward()
            opt.step()
            opt.zero_grad()

        compiled = jit(step)
        step(*batch())
        for index in range(9):
            compiled(*batch())
            if index == 2:
                opt.load_state_dict(copy.deepcopy(opt.state_dict()))
            if index == 5:
                opt.state[model[0].weight]["step"].zero_()
        return state_of(model, opt)

    backend = CountingBackend()
    assert_one_graph(compare(program, backend), recordings=2)
    names = [node.name for node in backend.graphs[0].graph.find_nodes(op="placeholder")]
    assert any(name.endswith("exp_avg") for name in names)
    assert not any(name.endswith("_step") for name in names)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_step_count_that_the_program_uses_or_shares(backend):
    def program(jit):
        model = small_model()
        opt = optim.Adam(model.parameters(), 0.01)

        def step(x, y, watched):
            F.cross_entropy(model(x), y).backward()
            opt.step()
            opt.zero_grad()
            return opt.state[model[0].weight]["step"] * 2, watched + 1

        step(*batch(), 0)
        step, alias = jit(step), opt.state[model[1].bias]["step"].view(1)
        others = [torch.zeros(1)] * 3 + [alias] * 3
        return [step(*batch(), watched) for watched in others], state_of(model, opt)

    assert_one_graph(compare(program, backend), recordings=2)


def test_two_optimizers_take_turns():
    def program(jit):
        maker, critic = nn.Linear(2, 4), small_model()
        opts = [optim.Adam(each.parameters(), 0.01, betas=(0.5, 0.9)) for each in (maker, critic)]

        def step(real):
            fake = maker(torch.randn(8, 2))
            opts[1].zero_grad()
            (critic(fake.detach()).square().mean() - critic(real).tanh().mean()).backward()
            opts[1].step()
            opts[0].zero_grad()
            loss = critic(fake).sigmoid().mean()
            loss.backward()
            opts[0].step()
            return loss

        step = jit(step)
        return [step(batch()[0]) for _ in range(6)], state_of(maker, critic, *opts)

    assert_one_graph(compare(program, "aot_eager"), recordings=2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("form", "fullgraph"), [("fused", True), ("foreach", True), ("plain", 0)])
def test_a_scaler_skips_the_steps_that_overflow(form, fullgraph, device):
    def program(jit):
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).to(device)
        opt = optim.AdamW(model.parameters(), 0.001, **FORMS[form])
        scaler = torch.amp.GradScaler(device, 1024.0, growth_interval=3)

        def step(x, y, weight):
            with torch.autocast(device, torch.float16):
                loss = F.cross_entropy(model(x), y)
            scaler.scale(loss * weight).backward()
            scaler.unscale_(opt)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(opt)
            scaler.update()
            opt.zero_grad()
            return loss.detach()

        compiled, seen = jit(step), []
        for index in range(14):
            weight = torch.tensor(1e9 if index in (1, 6, 7) else 1.0, device=device)
            seen.append(((compiled if index else step)(*batch(device), weight), scaler.get_scale()))
            taken = index + 1 - sum(index >= skipped for skipped in (1, 6, 7))
            assert [state["step"].item() for state in opt.state.values()] == [taken] * 4
        return seen, state_of(model, opt, scaler)

    backend, tolerance = ("aot_eager", 1e-5) if device == "cpu" else ("inductor", 3e-3)
    stats = compare(program, backend, tolerance, fullgraph=bool(fullgraph))
    if form == "fused":
        assert_one_graph(stats)
    else:
        assert (stats.graph_breaks, stats.recordings) == (0 if fullgraph else 1, 2)
        assert stats.graph_runs >= 9


def test_a_bad_label_leaves_the_model_as_eager_does():
    def program(jit):
        model = small_model()
        opt = optim.AdamW(model.parameters(), 0.01)

        def step(x, y):
            F.cross_entropy(model(x), y).backward()
            opt.step()
            opt.zero_grad()

        step(*batch())
        step = jit(step)
        for _ in range(3):
            step(*batch())
        with pytest.raises(IndexError, match="out of bounds"):
            step(batch()[0], torch.full((8,), 7))
        step(*batch())
        return state_of(model, opt)

    stats = compare(program, "aot_eager")
    assert (stats.recordings, stats.graph_runs) == (1, 3)


def test_hooks_of_the_optimizer_and_a_closure_are_traced():
    def program(jit):
        model, log = small_model(), []
        opt = optim.RMSprop(model.parameters(), 0.01)
        opt.register_step_post_hook(lambda *args: log.append(model[0].weight.norm().item()))

        def step(x, y):
            def closure():
                opt.zero_grad()
                (loss := F.cross_entropy(model(x), y)).backward()
                return loss

            return opt.step(closure)

        step = jit(step)
        return [step(*batch()) for _ in range(5)], log, state_of(model, opt)

    assert_one_graph(compare(program), recordings=2)


def test_a_break_that_the_program_asks_of_dynamo_stays_one():
    import torch._dynamo

    def function(x):
        torch._dynamo.graph_break()
        return x + 1

    with pytest.raises(magneto.GraphBreakError, match="asks for a break"):
        magneto.compile(function, backend="eager", fullgraph=True)(torch.ones(1))


def test_the_step_that_makes_the_state_is_compiled_only_if_it_recurs():
    from magneto._tiers.tiers import Tiers

    def program(jit):
        def step(weight, optimizer):
            weight.square().sum().backward()
            optimizer.step()

        step, seen = jit(step), []
        for _ in range(3):
            weight = torch.randn(3, requires_grad=True)
            step(weight, optim.SGD([weight], 0.1, momentum=0.9))
            seen.append(weight)
            requests.append(seek.call_count)
        return seen

    requests = []
    with mock.patch.object(Tiers, "_seek", autospec=True, side_effect=Tiers._seek) as seek:
        assert_one_graph(compare(program, "inductor"))
    assert requests[3:] == [0, 1, 1]


def test_a_scheduler_with_milestones_steps_inside():
    def program(jit):
        weight = torch.randn(3, requires_grad=True)
        opt = optim.SGD([weight], 0.1)
        schedule = lr_scheduler.MultiStepLR(opt, [20])

        def step():
            weight.square().sum().backward()
            opt.step()
            opt.zero_grad()
            schedule.step()

        step = jit(step)
        for _ in range(40):
            step()
        return weight, schedule.get_last_lr()

    assert_one_graph(compare(program), recordings=3)


def test_a_step_inside_an_autocast_block_is_seen_by_the_next_forward():
    def step(weight):
        with torch.autocast("cpu"):
            (weight @ weight).sum().backward()
            with torch.no_grad():
                weight.zero_()
            return (weight @ weight).sum().item()

    compiled = magneto.compile(step, backend="aot_eager", fullgraph=True)
    results = [run(torch.ones(2, 2, requires_grad=True)) for run in (step, compiled, compiled)]
    assert results == [8, 8, 0]


def test_a_weight_that_autocast_casts_twice_sums_its_gradients_in_its_own_type():
    def gradient(weight, small, caches=True):
        with torch.autocast("cpu", cache_enabled=caches):
            loss = (torch.ones(1, 1) @ weight).float() + (small @ weight).float()
        return torch.autograd.grad(loss, weight)[0].item()

    args = torch.ones(1, 1, requires_grad=True), torch.full((1, 1), 2.0**-10)
    compiled = magneto.compile(gradient, backend="aot_eager", fullgraph=True)
    assert gradient(*args) == compiled(*args) == 1
    assert gradient(*args, caches=False) == compiled(*args) == 1 + 2.0**-10


def test_a_fused_step_counts_as_a_write():
    weight = torch.ones(2, requires_grad=True)
    weight.grad = torch.ones(2)
    step = magneto.compile(optim.AdamW([weight], 0.1, fused=True).step, backend="aot_eager")
    versions = []
    for _ in range(3):
        step()
        versions.append(weight._version)
    assert versions[0] == versions[1] < versions[2]


def test_a_step_is_one_graph_after_torch_compile_has_patched_the_optimizers():
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert_one_graph(compare(training()))


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_lbfgs_compiles_its_closure_and_not_its_growing_history(search):
    """It amplifies rounding, and its own arithmetic is eager's to the last bit."""

    def program(jit):
        model = nn.Sequential(nn.Linear(4, 3), nn.Tanh())
        opt = optim.LBFGS(model.parameters(), 0.1, max_iter=4, line_search_fn=search)

        def step(x):
            def closure():
                opt.zero_grad()
                (loss := (model(x) - 0.5).square().mean()).backward()
                return loss

            return opt.step(closure).detach()

        step = jit(step)
        return [step(torch.randn(8, 4)) for _ in range(4)], list(model.parameters())

    backend = CountingBackend("aot_eager")
    compare(program, backend, tolerance=0, fullgraph=False)
    assert len(backend.graphs) <= 4 and backend.runs >= 12


def test_a_call_records_while_another_thread_makes_the_first_optimizer(tmp_path):
    """That imports Dynamo, which is in `sys.modules` long before it is whole."""
    source = """
        import sys, threading, time, torch, magneto

        compiled = magneto.compile(lambda x: x.sin(), backend="eager")
        assert "torch._dynamo" not in sys.modules
        thread = threading.Thread(target=torch.optim.SGD, args=([torch.ones(1)],))
        thread.start()
        while "torch._dynamo" not in sys.modules and thread.is_alive():
            time.sleep(0.001)
        for x in torch.rand(2, 3):
            assert torch.equal(compiled(x), x.sin())
        print(magneto.stats(compiled).recordings, magneto.stats(compiled).graph_runs)
    """
    done = run_python(source, tmp_path, MAGNETO_CACHE="0")
    assert done.stdout.split() == ["1", "1"], done.stderr
