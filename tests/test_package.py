import os
import re
import runpy
import subprocess
import sys
from functools import cached_property
from graphlib import TopologicalSorter
from pathlib import Path
from types import FunctionType

import grimp
import pytest

import llmlab
from llmlab.client.remote import Remote
from llmlab.context import Stream
from llmlab.doctor.checklist import CODES
from llmlab.doctor.report import Report
from llmlab.records.step import Step
from llmlab.tokenizer.tokenizer import Tokenizer

ROOT = Path(__file__).parent.parent


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_importing_and_generating_load_no_heavy_library(tiny_path):
    code = (
        "import sys, llmlab; assert 'numpy' not in sys.modules;"
        f"llmlab.diagnose(llmlab.Context(llmlab.load({str(tiny_path)!r})).complete('hi', max_tokens=2));"
        "print(*sys.modules)"
    )
    heavy = {"matplotlib", "ipywidgets", "IPython", "torch", "transformers", "gguf", "llama_cpp"}
    heavy |= {
        "huggingface_hub",
        "httpx",
        "safetensors",
        "sentencepiece",
    }  # which a local file does not need
    assert not heavy & set(python("-c", code).split())


@pytest.mark.parametrize("name", llmlab.__all__)
def test_each_public_name_is_documented(name):
    assert not getattr(llmlab, name).__doc__.startswith(f"{name}(")  # a dataclass's stand-in
    assert re.search(rf"llmlab\.{name}\b", (ROOT / "docs/api.md").read_text())


@pytest.mark.slow
def test_every_name_is_there_without_the_extras():
    code = """import sys
sys.modules.update(dict.fromkeys(["uvicorn", "starlette", "pydantic", "numba"]))
from llmlab import *
try: serve(None)
except LLMLabError as error: print(error, sys.modules["llmlab"].__version__)"""
    assert re.search(r'extra "server".* \d+\.\d+', python("-c", code))


@pytest.mark.slow
def test_importing_under_ipython_does_not_load_matplotlib():
    code = "import sys, llmlab; print('llmlab.views.static' in sys.modules, 'matplotlib' in sys.modules)"
    assert python("-m", "IPython", "--no-banner", "-c", code).rstrip().endswith("True False")


def test_no_import_goes_round_in_a_circle():
    graph = grimp.build_graph(
        "llmlab", cache_dir=None
    )  # with those for types, and inside functions
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(graph.modules) > 100


def test_the_readme_example_runs(smol):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert "Paris" in python("-c", example)


@pytest.mark.slow
def test_the_wheel_works_away_from_the_clone(tmp_path, tiny_path):
    python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", ROOT)
    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    elsewhere["env"]["JUPYTER_DATA_DIR"] = str(tmp_path / "jupyter")
    code = f"import llmlab; print(llmlab.__file__); llmlab.explore(llmlab.load({str(tiny_path)!r}))"
    code += "; llmlab.quant.quantize([1.0] * 256, 'IQ2_S')"
    assert python("-c", code, **elsewhere).startswith(str(tmp_path / "site"))
    assert python("-m", "llmlab", "run", "-m", tiny_path, "-p", "hi", "-n", "9", **elsewhere)
    assert re.match(r"\d+\.\d+", python("-m", "llmlab", "lab", "--version", **elsewhere))
    assert (tmp_path / "site/llmlab/py.typed").is_file()
    description = next(tmp_path.glob("site/llmlab-*/METADATA")).read_text()
    assert ("## Limits" in description, "](docs/" in description) == (True, False)
    copied = {path.name for path in (tmp_path / "llmlab-notebooks").iterdir()}
    assert copied == {path.name for path in ROOT.glob("notebooks/*.ipynb")}


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.name)
def test_notebooks_are_saved_with_static_outputs_only(path):
    saved = path.read_text()
    assert '"text/html"' in saved
    assert "jupyter.widget" not in saved
    assert not re.search(r"/(root|home|Users|tmp|work)/", saved)
    assert len(saved) < 400_000


def test_the_docs_list_every_code_that_the_doctor_has():
    paths = [*ROOT.glob("llmlab/doctor/*/*.py"), *ROOT.glob("llmlab/traffic/*.py")]
    source = "".join(path.read_text() for path in paths)
    raised = set(re.findall(r'(?:Finding|warning|Kind)\(\s*"([a-z-]+)"', source))
    page = (ROOT / "docs/doctor.md").read_text()
    assert raised == set(CODES) == set(re.findall(r"^\| `([a-z]+-[a-z-]+)` \|", page, re.MULTILINE))


def public_members():
    classes = [getattr(llmlab, name) for name in llmlab.__all__]
    classes += [llmlab.gguf.GGUFFile, llmlab.gguf.Tensor, Report, Step, Stream, Tokenizer, Remote]
    for package in (llmlab.gguf, llmlab.quant):
        yield from ((name, getattr(package, name)) for name in package.__all__)
    for kind in (each for each in classes if isinstance(each, type)):
        for name, member in (
            pair
            for base in kind.__mro__
            if "llmlab" in base.__module__
            for pair in vars(base).items()
        ):
            if name[0] != "_" and isinstance(
                member, FunctionType | property | cached_property | classmethod | staticmethod
            ):
                yield f"{kind.__name__}.{name}", member


def test_every_public_member_has_a_docstring():
    members = dict(public_members())
    assert (len(members) > 90, [name for name, each in members.items() if not each.__doc__]) == (
        True,
        [],
    )


def test_the_docs_links_lead_somewhere_and_every_figure_is_used():
    linked = set()
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")]:
        for name, anchor in re.findall(
            r"\]\(([\w./-]+\.(?:md|png|ipynb)|)(?:#([\w-]+))?\)", page.read_text()
        ):
            linked.add(target := (page.parent / name).resolve() if name else page)
            assert target.is_file(), (page.name, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = {
                    re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
                }
                assert anchor in slugs, (page.name, name, anchor)
    assert {*ROOT.glob("figures/*"), *ROOT.glob("docs/*")} <= linked


def test_on_a_package_index_no_link_is_relative():
    rewrite = runpy.run_path(ROOT / ".ci/index_readme.py")["for_an_index"]
    readme = (ROOT / "README.md").read_text()
    targets = re.findall(r"\]\(([^)]+)\)", rewrite(readme, "https://example.org/lab/"))
    assert len(targets) == readme.count("](")
    assert all(
        re.match(r"https://example.org/lab/(raw/main/figures|blob/main)/", each) for each in targets
    )
    assert "](" not in rewrite(readme, None)
