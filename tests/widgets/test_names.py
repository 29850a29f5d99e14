import importlib
import inspect
import pkgutil

import ipywidgets

import llmlab.widgets


def test_no_widget_takes_a_name_that_ipywidgets_uses():
    modules = [
        importlib.import_module(each.name)
        for each in pkgutil.walk_packages(llmlab.widgets.__path__, "llmlab.widgets.")
    ]
    ours = {
        kind
        for module in modules
        for _, kind in inspect.getmembers(module, inspect.isclass)
        if issubclass(kind, ipywidgets.Widget) and kind.__module__.startswith("llmlab")
    }
    methods = {
        name for kind in ours for name, value in vars(kind).items() if inspect.isfunction(value)
    }
    assert len(ours) > 10
    assert methods & set(dir(ipywidgets.VBox)) <= {"__init__", "close"}
