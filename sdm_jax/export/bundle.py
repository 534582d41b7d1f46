"""Joins modules of this package into one file, modeling_sdm.py.

An export therefore reads videos with the same code that training did. A module in PARTS may import
the others only by `from sdm_jax... import NAME`, and no two of them may define the same top-level
name, even a private one.
"""

import ast
import importlib.resources

PARTS = (
    "errors",
    "sdm/readout",
    "video/notices",
    "video/sizes",
    "video/images",
    "video/containers",
    "video/decoding",
    "video/reading",
    "video/bars",
    "sdm/hub",
    "layers/grid",
    "sdm/matching/epipolar",
    "export/torch_layers",
    "export/torch_vit",
    "export/torch_matching",
    "export/torch_dynamics",
    "export/torch_data",
    "export/torch_model",
    "export/torch_transformers",
)
HEADER = '''"""The Structured Dynamics Model in PyTorch, written by `sdm export`.

    from modeling_sdm import SDM

    motion = SDM.from_pretrained("this/folder").encode("clip.mp4")

It needs torch, safetensors, numpy, pillow and av; for a hub name, also huggingface_hub.
With transformers, `AutoModel.from_pretrained("this/folder", trust_remote_code=True)` loads it too.
Licence: Apache-2.0.
"""
'''


def source() -> str:
    """Returns the text of modeling_sdm.py: the header, the outside imports, and each part."""
    imports, bodies = set(), []
    for part in PARTS:
        text = (importlib.resources.files("sdm_jax") / f"{part}.py").read_text("utf-8")
        module = ast.parse(text)
        import_nodes = [x for x in module.body if isinstance(x, ast.Import | ast.ImportFrom)]
        for node in import_nodes:
            statement = ast.unparse(node)
            if "sdm_jax" not in statement:
                imports.add(statement)
        # The body follows the docstring and the imports. The docstring becomes a comment above it.
        start = max(x.end_lineno or 0 for x in [module.body[0], *import_nodes])
        title = [f"# {line}".strip() for line in (ast.get_docstring(module) or "").splitlines()]
        bodies.append("\n".join([f"# {'-' * 98}", *title, *text.splitlines()[start:]]))
    ordered = sorted(imports, key=lambda line: (line.startswith("from"), line))
    return "\n\n\n".join([HEADER + "\n" + "\n".join(ordered), *bodies]) + "\n"
