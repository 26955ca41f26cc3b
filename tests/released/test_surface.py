"""What was public in the first release still takes the same calls and command lines. It may only grow."""

import abc
import collections
import dataclasses
import importlib
import inspect
import json
import typing
from pathlib import Path

import pytest
import torch

import mdm_kernels as mk
from tests.released import surface

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())
if not hasattr(torch.optim, "Muon"):  # The one default that depends on what is installed.
    RELEASED["mdm-kernels train --optimizer"]["default"] = "adamw"


def breaks():
    return "\n".join(surface.breaks(RELEASED, surface.describe()))


def test_the_released_names_signatures_and_flags_still_hold():
    assert breaks() == ""


@pytest.mark.parametrize(
    ("name", "default", "other", "beside"),
    [
        ("temperature", 1.0, 0.9, {}),
        ("top_k", None, 50, {}),
        ("top_p", None, 0.99, {}),
        ("min_p", None, 0.01, {}),
        ("filter_order", "top_k_first", "top_p_first", {"top_k": 5, "top_p": 0.7}),
        ("top_p_boundary", "keep", "drop", {"top_p": 0.7}),
        ("exclude", (), [0], {}),
        ("method", "inverse_cdf", "gumbel", {}),
        ("gumbel_cap", None, 2.0, {"method": "gumbel"}),
        ("offset", 0, 1, {}),
        ("seed", None, 0, {}),
        ("generator", None, torch.Generator().manual_seed(1), {}),
    ],
)
def test_a_draw_keyword_keeps_the_default_that_no_signature_shows(name, default, other, beside):
    logits = torch.randn(512, 100, generator=torch.Generator().manual_seed(0))

    def tokens(**options):
        torch.manual_seed(0)
        return mk.sample(logits, **beside, **options).tolist()

    assert tokens() == tokens(**{name: default}) != tokens(**{name: other})


def edited_signature(function, edit):
    def stand_in(*arguments, **keywords): ...

    parameters = dict(inspect.signature(function).parameters)
    edit(parameters)
    stand_in.__signature__ = inspect.Signature(sorted(parameters.values(), key=lambda parameter: parameter.kind))
    return stand_in


def changing(which, **changes):
    return lambda parameters: parameters.update({which: parameters[which].replace(**changes)})


def adding(**details):
    return lambda parameters: parameters.update(new=inspect.Parameter("new", inspect.Parameter.KEYWORD_ONLY, **details))


@pytest.mark.parametrize(
    ("edit", "found"),
    [
        (changing("pad_id", name="padding"), "pad_id is gone"),
        (changing("x", name="tokens"), "x is gone"),
        (lambda parameters: parameters.pop("draw"), "**keywords is gone"),
        (changing("pad_id", default=0), "the default of pad_id changed from -1 to 0"),
        (changing("pad_id", default=inspect.Parameter.empty), "from -1 to none"),
        (changing("sampler", default=mk.FirstHitting(8)), "to FirstHitting(steps=8)"),
        (lambda parameters: parameters.update(denoiser=parameters.pop("denoiser")), "positional order"),
        (changing("x", kind=inspect.Parameter.KEYWORD_ONLY), "positional order"),
        (changing("denoiser", kind=inspect.Parameter.POSITIONAL_ONLY), "no longer a keyword"),
        (changing("scores", annotation=typing.Literal["processed"]), "lost ['raw']"),
        (adding(), "now requires new"),
        (adding(default=None), None),
        (changing("mask_id", default=None), None),
        (changing("mask_id", kind=inspect.Parameter.POSITIONAL_OR_KEYWORD), None),
        (changing("scores", annotation=str | None), None),
        (changing("draw", name="options"), None),
    ],
)
def test_a_planted_signature_is_caught_unless_it_is_growth(monkeypatch, edit, found):
    monkeypatch.setattr(mk, "generate", edited_signature(mk.generate, edit))
    assert found in breaks() if found else breaks() == ""


class DemandingSampler(mk.samplers.Sampler):
    @abc.abstractmethod
    def plan(self): ...


@pytest.mark.parametrize(
    ("owner", "name", "value", "found"),
    [
        (mk, "unmask", None, "mdm_kernels.unmask: is gone"),
        (mk.compat.dream, "__all__", [], "dream.sample_tokens: is gone"),
        (mk, "Hit", collections.namedtuple("Hit", "times positions"), "Hit: fields changed"),
        (mk, "Hit", collections.namedtuple("Hit", "positions times rates", defaults=[0]), "Hit: fields changed"),
        (mk, "Hit", dataclasses.make_dataclass("Hit", ["positions", "times"]), "bases lost ['tuple']"),
        (mk, "DrawOptions", typing.TypedDict("DrawOptions", {"seed": int}, total=False), "top_k: is gone"),
        (mk.samplers, "Sampler", DemandingSampler, "now requires plan"),
        (mk.samplers.Run, "window", property(len), "was a method"),
        (mk.samplers.Prediction, "reveal", lambda self, slots: None, "the default of slots changed"),
        (mk.models.TextModel, "__init__", lambda self, name, denoiser, codec: None, "TextModel.name: is gone"),
        (mk.samplers.Run, "__init__", lambda self, anything: None, None),
        (mk.samplers.Run, "new_method", lambda self: None, None),
    ],
)
def test_a_planted_name_is_caught_unless_it_is_growth(monkeypatch, owner, name, value, found):
    monkeypatch.setattr(owner, name, value, raising=False)
    assert found in breaks() if found else breaks() == ""


def flag_with(flag, **changes):
    return lambda parser: vars(parser._option_string_actions[flag]).update(changes)


@pytest.mark.parametrize(
    ("edit", "found"),
    [
        (flag_with("--seed", option_strings=["--random-seed"]), "audit --seed: is gone"),
        (flag_with("--seed", default=1), "default changed from 0 to 1"),
        (flag_with("--seed", nargs=2), "nargs changed"),
        (flag_with("--budget", type=int), "takes lost ['0.5']"),
        (flag_with("--format", choices=["text"]), "choices lost ['json']"),
        (lambda parser: parser.add_argument("--new", required=True), "now requires --new"),
        (lambda parser: parser.add_argument("new"), "now requires argument 2"),
        (lambda parser: parser.add_argument("--new"), None),
        (flag_with("--seed", option_strings=["-s", "--seed"], type=float), None),
        (flag_with("--format", choices=["text", "json", "csv"]), None),
    ],
)
def test_a_planted_flag_is_caught_unless_it_is_growth(monkeypatch, edit, found):
    command = importlib.import_module("mdm_kernels.cli._audit")
    add_arguments = command.add_arguments

    def add_edited_arguments(parser):
        add_arguments(parser)
        edit(parser)

    monkeypatch.setattr(command, "add_arguments", add_edited_arguments)
    assert found in breaks() if found else breaks() == ""
