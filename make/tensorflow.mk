.PHONY: test-tensorflow

# This environment has no torch, which shows that nothing needs it.
test-tensorflow: .venv-tensorflow/ready
	.venv-tensorflow/bin/python $(PYTEST) -m tensorflow tests/advisor/rules tests/examples tests/shell/retry \
		tests/probes/frameworks/tensorflow

# tensorflow-cpu has wheels for x86-64 only. Elsewhere, plain tensorflow is the CPU build.
.venv-tensorflow/ready: pyproject.toml
	$(PYTHON) -m venv .venv-tensorflow
	.venv-tensorflow/bin/python $(PIP_INSTALL) --editable . ipykernel nbclient pytest pytest-xdist \
		$(if $(filter x86_64,$(shell uname -m)),tensorflow-cpu,tensorflow)
	touch $@
