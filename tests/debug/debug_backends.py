"""Backends with faults. They need only torch, so that a script can import them."""

import torch


def _calls(gm, target):
    return [node for node in gm.graph.nodes if node.target is target]


def refuses_tanh(gm, example_inputs):
    if _calls(gm, torch.tanh):
        raise NotImplementedError("no kernel for tanh")
    return gm.forward


def refuses_tanh_of_sin(gm, example_inputs):
    if any(getattr(node.args[0], "target", None) is torch.sin for node in _calls(gm, torch.tanh)):
        raise NotImplementedError("cannot fuse sin into tanh")
    return gm.forward


def _crash(x):
    raise RuntimeError("the kernel for tanh crashed")


def _with_tanh_as(function, gm):
    for node in _calls(gm, torch.tanh):
        node.target = function
    gm.recompile()
    return gm.forward


def crashes_in_tanh(gm, example_inputs):
    return _with_tanh_as(_crash, gm)


def sigmoid_for_tanh(gm, example_inputs):
    return _with_tanh_as(torch.sigmoid, gm)


def _flat_slope(x):
    return x.tanh().detach() + (x - x.detach())


def wrong_slope_of_tanh(gm, example_inputs):
    return _with_tanh_as(_flat_slope, gm)


def _wrong_when_huge(x):
    return x.tanh() + (x > 50)


def wrong_for_huge_numbers(gm, example_inputs):
    return _with_tanh_as(_wrong_when_huge, gm)


def _slightly_off(x):
    return x.tanh() * 1.001


def slightly_off(gm, example_inputs):
    return _with_tanh_as(_slightly_off, gm)


def refuses_symbols(gm, example_inputs):
    if _calls(gm, torch.tanh) and any(type(each) is torch.SymInt for each in example_inputs):
        raise NotImplementedError("tanh needs fixed sizes")
    return gm.forward
