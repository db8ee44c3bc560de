"""Show `kernels.amax` and its kin in the API reference. They are objects, whose docstring is an argument."""

import ast

import griffe


class OperatorDocs(griffe.Extension):
    def on_attribute_instance(self, *, node, attr, agent, **_):
        call = getattr(node, "value", None)
        if (
            attr.path.startswith("oarlock.kernels.")
            and isinstance(call, ast.Call)
            and ast.unparse(call.func) == "BuiltIn"
        ):
            text = ast.literal_eval(call.args[1])
            attr.docstring = griffe.Docstring(text, parent=attr, parser=agent.docstring_parser)
            attr.value = None
