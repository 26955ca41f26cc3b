"""What holds the package together: one table of options, records that match their structs, and imports one way."""

import ast
import graphlib
from pathlib import Path

import pytest
import torch

import mdm_kernels as mk
from mdm_kernels._core import kernels, keywords, options, params, rng
from mdm_kernels.backends import _layout
from mdm_kernels.distributed._ranks import describe

PACKAGE = Path(mk.__file__).parent
#: A layer imports only from those before it.
LAYERS = ["schedules", "_core", "backends", "_ops", "_constraints", "_decode", "samplers", "_run"]
LAYERS += ["_sample_constrained", "_steer", "_scoring"]
#: A value other than the default for each keyword. Whoever adds a keyword is sent here by the first test below.
OTHER_VALUES = {
    "temperature": 0.5,
    "top_k": [1, 2],
    "top_p": 0.5,
    "min_p": 0.5,
    "filter_order": "top_p_first",
    "top_p_boundary": "drop",
    "exclude": [1],
    "allowed": torch.tensor([True, False, True]),
    "bias": torch.ones(3),
    "method": "gumbel",
    "gumbel_cap": 3,
    "seed": 1,
    "offset": torch.tensor(1),
    "check": False,
}
SAME_TOKENS_ANYWAY = {"generator", "backend"}


def test_every_keyword_is_typed_and_has_a_check():
    checked = {keyword.name for keyword in params.KEYWORDS.values()} | options.OTHER_KEYWORDS
    assert checked == set(mk.DrawOptions.__annotations__) == set(OTHER_VALUES) | SAME_TOKENS_ANYWAY


@pytest.mark.parametrize("name", OTHER_VALUES)
def test_ranks_that_differ_in_a_keyword_are_told_its_name(name):
    usual = {"seed": 0, "method": "gumbel" if name == "gumbel_cap" else "inverse_cdf"}
    first, second = (
        describe(options.resolve(draw, (2,), torch.device("cpu")), draw)
        for draw in (usual, {**usual, name: OTHER_VALUES[name]})
    )
    assert [key for key in first if first[key] != second[key]] == [name]


def test_the_ops_take_every_field_of_the_params():
    arguments = {argument.name for argument in torch.ops.mdm_kernels.sample.default._schema.arguments}
    assert {f"settings_params_{field}" for field in params.SamplingParams._fields} <= arguments


def test_each_struct_has_the_fields_of_its_record():
    """They are filled by position, so two that were swapped would go unnoticed. A few structs have more at the end."""
    structs = pytest.importorskip("mdm_kernels.backends._cpu_native").field_names()
    records = vars(kernels) | vars(keywords) | vars(params) | vars(rng) | vars(_layout)
    assert "SamplingParams" in structs
    for name, fields in structs.items():
        fields = fields.split(", ")
        extra = ["batch", "length", "keys", "places"] if name in ("Choice", "CoinFlips") else []
        assert fields == [*records[name]._fields, *extra], name


def imports():
    """module -> the package's modules that it imports at any depth, even for types alone."""
    paths = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    graph = {}
    for module, path in paths.items():
        graph[module] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("mdm_kernels"):
                source = node.module.removeprefix("mdm_kernels").lstrip(".")
                for name in (f"{source}.{alias.name}".lstrip(".") for alias in node.names):
                    graph[module].add(name if name in paths else source)
    return {module: found for module, found in graph.items() if module.split(".")[0] in LAYERS}


def test_imports_point_one_way():
    graph = imports()
    graphlib.TopologicalSorter(graph).prepare()  # It raises on a circle.
    for module, found in graph.items():
        own = LAYERS.index(module.split(".")[0])
        assert {name.split(".")[0] for name in found} <= {*LAYERS[: own + 1], "_extras"}, module
