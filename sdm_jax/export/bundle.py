"""Joins modules of this package into one modeling_sdm.py.

So an export reads videos with the very code that training did. A part may import others only by
`from sdm_jax... import NAME`, and no two parts may define the same name.
"""

import ast
import importlib.resources

PARTS = (
    *("errors", "sdm/windows", "sdm/readout", "data/notices", "data/ordering", "data/images"),
    *("data/animations", "data/containers", "data/colour", "data/tracks", "data/decoding"),
    *("data/video", "sdm/exported/hub", "layers/luma"),
    *("sdm/matching/grid", "export/torch_layers", "export/torch_vit", "export/torch_matching"),
    *("export/torch_fitting", "export/torch_dynamics", "export/torch_model"),
)
HEADER = '''"""The Structured Dynamics Model in PyTorch, written by `sdm export`.

    from modeling_sdm import SDM

    motion = SDM.from_pretrained("this/folder").encode("clip.mp4")

It needs torch, safetensors, numpy, pillow and av; for a hub name, also huggingface_hub.
Licence: Apache-2.0.
"""
'''


def source() -> str:
    imports, bodies = set(), []
    for part in PARTS:
        text = (importlib.resources.files("sdm_jax") / f"{part}.py").read_text("utf-8")
        module = ast.parse(text)
        heads = [x for x in module.body if isinstance(x, ast.Import | ast.ImportFrom)]
        imports |= {line for x in heads if "sdm_jax" not in (line := ast.unparse(x))}
        start = max(x.end_lineno or 0 for x in [module.body[0], *heads])
        title = [f"# {line}".strip() for line in (ast.get_docstring(module) or "").splitlines()]
        bodies.append("\n".join([f"# {'-' * 98}", *title, *text.splitlines()[start:]]))
    ordered = sorted(imports, key=lambda line: (line.startswith("from"), line))
    return "\n\n\n".join([HEADER + "\n" + "\n".join(ordered), *bodies]) + "\n"
