# Kubric and Blender get an environment of their own: Blender needs Python 3.11 and NumPy 1.
KUBRIC_PYTHON ?= python3.11

.PHONY: kubric

kubric: .venv-kubric/installed

.venv-kubric/installed: requirements-kubric.txt
	$(KUBRIC_PYTHON) -m venv .venv-kubric
	.venv-kubric/bin/pip install --quiet --no-deps --requirement requirements-kubric.txt
	.venv-kubric/bin/python -c "import bpy" || \
		{ echo "Blender lacks a system library. docs/scenes.md lists them."; exit 1; }
	touch $@
