"""The code that the chooser offers: the very functions that its script times."""

import ast

from pagelocked.choosing.strategies import DIRECTIONS, TITLES
from pagelocked.rendering.evidence.markup import text
from pagelocked.sources.project import snippet_page
from pagelocked.sources.scripts import Example


def listings(example: Example) -> str:
    """One for each strategy and direction, hidden until it wins."""
    source = example.script.read_text("utf-8-sig")
    tree = ast.parse(source)
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    blocks = []
    for name in TITLES:
        for way in DIRECTIONS:
            function = functions.get(f"{name}_{way}") or functions[f"{name}_either_way"]
            imports = _imports_for(function, tree)
            code = "\n".join([*map(ast.unparse, imports), "", "", _untyped(function, source)])
            modules = {each.module for each in imports}
            links = [
                f"[{text(file.name)}](../{snippet_page(file)})"
                for file in example.files_beside
                if file.stem in modules
            ]
            beside = f"It needs {' and '.join(links)} beside it.\n{{ .byline }}" if links else ""
            blocks.append(
                f'<div class="strategy" id="{name}-{way}" data-search-exclude="" hidden="" '
                f"markdown>\n\n```python\n{code}\n```\n\n{beside}\n\n</div>"
            )
    return "\n\n".join(blocks)


def _imports_for(function: ast.FunctionDef, tree: ast.Module) -> list[ast.ImportFrom]:
    nodes = [node for statement in function.body for node in ast.walk(statement)]
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    return [
        ast.ImportFrom(node.module, names, 0)
        for node in tree.body
        if isinstance(node, ast.ImportFrom)
        and (names := [alias for alias in node.names if alias.name in used])
    ]


def _untyped(function: ast.FunctionDef, source: str) -> str:
    """Annotations would double the imports."""
    arguments = ", ".join(argument.arg for argument in function.args.args)
    body = source.splitlines()[function.body[0].lineno - 1 : function.end_lineno]
    return "\n".join([f"def {function.name}({arguments}):", *body])
