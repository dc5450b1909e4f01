"""What tools and maintainers can read: signatures, docstrings and imports; and unfamiliar hosts."""

import ast
import inspect
from graphlib import TopologicalSorter
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from jsonargparse import ArgumentParser
from table import python

import adamite
import adamite.optax
import adamite.torch

NAMES = sorted(adamite.Optimizer.family.keys() & set(adamite.__all__))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("module", [adamite, adamite.torch], ids=["numpy", "torch"])
def test_a_docstring_has_equations_arguments_an_example_and_a_citation(module, name):
    cls = getattr(module, name)
    parameters = inspect.signature(cls).parameters
    assert {"state_bits", "max_grad_norm"} < parameters.keys()
    assert all(
        p.kind != p.VAR_KEYWORD and f"    {p.name}: " in cls.__doc__ for p in parameters.values()
    )
    assert all(part in cls.__doc__ for part in ("w = w -", ">>> opt.step", '"'))


def test_jsonargparse_reads_and_builds_an_optimizer():
    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(torch.optim.Optimizer, "opt", skip={"params"}, instantiate=False)
    given = parser.parse_args(
        ["--opt=adamite.torch.AdamW", "--opt.state_bits=8", "--opt.cautious=true"]
    )
    opt = adamite.torch.AdamW([torch.zeros(1)], **given.opt.init_args.as_dict())
    assert opt.defaults.keys() - torch.optim.AdamW([torch.zeros(1)]).defaults.keys() == {
        "state_bits",
        "cautious",
    }


def test_imports_form_no_circle():
    root = Path(adamite.__file__).parent
    paths = {
        ".".join(p.relative_to(root.parent).with_suffix("").parts): p for p in root.rglob("*.py")
    }
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    graph = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                found = [x for x in (f"{node.module}.{alias.name}", node.module) if x in paths]
                graph[name].update(found[:1])
    assert len(list(TopologicalSorter(graph).static_order())) == len(paths)


UNFAMILIAR = {
    "free-threaded": "import sysconfig; sysconfig.get_config_vars()['Py_GIL_DISABLED'] = 1",
    "moved field": "import adamite.snapshots.layouts as l; l.INLINE_RANK, l.WRITEABLE = 4, 1 << 20",
    "lost names": "import torch._dynamo; del torch._C._dispatch_keys; "
    "del torch._C._len_torch_function_stack",
}


@pytest.mark.parametrize(
    ("case", "warnings"),
    [
        ("free-threaded", 2),
        pytest.param("moved field", 2, marks=pytest.mark.whole),
        ("lost names", 1),
    ],
)
def test_on_an_unfamiliar_host_it_works_and_says_so_once(case, warnings):
    code = f"""
        import warnings, numpy as np, torch, numba
        with warnings.catch_warnings(record=True, action="always") as caught:
            {UNFAMILIAR[case]}
            import adamite, adamite.torch
            tensor, array = torch.zeros(3), np.zeros(3)
            tensor.grad = torch.ones(3)
            for _ in range(2):
                a, b = adamite.torch.Adam([tensor], lr=1), adamite.Adam(array, lr=1)
                for _ in range(2):
                    a.step(), b.step(np.ones(3))
        said = sum("public attributes" in str(each.message) for each in caught)
        print(round(tensor[0].item()), round(array[0]), said)
    """
    assert python(code) == f"-4 -4 {warnings}"


def test_the_hosts_that_we_test_on_are_familiar():
    from adamite.numpy.host import HOST as arrays
    from adamite.torch import internals
    from adamite.torch.host import HOST as tensors

    assert arrays.struct_layout()
    assert tensors.struct_layout()
    assert not any(
        x is True or x is internals._yes for k, x in vars(internals).items() if k != "_yes"
    )


def test_the_version_is_the_packages():
    assert adamite.__version__ == version("adamite")


def test_a_missing_library_names_its_extra():
    code = """
        import sys
        sys.modules.update(dict.fromkeys(["torch", "jax", "scipy"]))
        import adamite
        for use in "import adamite.torch", "import adamite.optax", "adamite.minimize(sum, [0.0])":
            try:
                exec(use)
            except ModuleNotFoundError as error:
                print(str(error).split()[-1])
    """
    assert python(code).split() == ['".[torch]"', '".[optax]"', '".[scipy]"']


def test_each_public_signature_can_be_read():
    for module in (adamite, adamite.optax):
        for name in module.__all__:
            if inspect.isfunction(function := getattr(module, name)):
                assert inspect.signature(function).parameters, name
