"""The public surface, and what using it imports."""

import magneto
from support import run_python

PUBLIC = """
    ExportError GraphBreakError MagnetoWarning ShapeMarkError Stats
    allow_in_graph assume_constant_result
    capture clear_records compile config disable disallow_in_graph
    explain export graph_break install is_compiling is_supported
    list_backends load_cache lookup_backend
    mark_dynamic mark_static mark_static_address maybe_mark_dynamic nested_compile_region
    optimize optimize_assert pack_cache passes records register_backend reset run
    set_stance skip stats substitute_in_graph traces uninstall wait
""".split()


def test_public_names_are_exactly_the_promised_ones():
    assert magneto.__all__ == PUBLIC
    assert [name for name in dir(magneto) if not name.startswith("_")] == PUBLIC
    assert all(getattr(magneto, name).__doc__ for name in PUBLIC)
    assert not hasattr(magneto, "absent")


def test_import_is_light(tmp_path):
    source = """
        import sys
        import magneto

        heavy = ["torch", "importlib.metadata", "magneto._runtime", "magneto._backends"]
        print([name for name in heavy if name in sys.modules])
    """
    done = run_python(source, tmp_path)
    assert done.stdout == "[]\n", done.stderr


def test_capture_does_not_import_dynamo(tmp_path):
    source = """
        import sys
        import torch, magneto

        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4), torch.nn.GELU())
        for backend in ("eager", lambda gm, example_inputs: gm.forward):
            compiled = magneto.compile(model, backend=backend, fullgraph=True)
            for x in torch.randn(2, 3, 4):
                assert torch.equal(compiled(x), model(x))
            assert magneto.stats(compiled).graph_runs
        print(magneto.stats().recordings, "torch._dynamo" in sys.modules)
    """
    done = run_python(source, tmp_path)
    assert done.stdout == "2 False\n", done.stderr


def test_unsupported_python_warns_once_and_runs_eagerly(tmp_path):
    source = """
        import sys, warnings
        import torch, magneto
        from magneto._bytecode import versions

        versions.SUPPORTED = False
        model, x = torch.nn.Linear(4, 4), torch.randn(4)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            compiled = magneto.compile(model, backend="eager")
            assert torch.equal(compiled(x), model(x)) and compiled._orig_mod is model
            assert torch.equal(magneto.compile(torch.sin, backend="eager")(x), x.sin())
        assert magneto.stats(compiled) + magneto.stats(model) == magneto.Stats()
        magneto.reset(compiled), magneto.reset(model), magneto.reset(), magneto.wait()
        [warning] = [each for each in caught if each.category is magneto.MagnetoWarning]
        assert "runs uncompiled" in str(warning.message)
        print(magneto.stats().recordings, "magneto._runtime" in sys.modules)
    """
    done = run_python(source, tmp_path)
    assert done.stdout == "0 False\n", done.stderr
