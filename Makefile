PYTHON ?= python3
# The release that the tests are run with. `make test TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
# The floors in pyproject.toml, and test libraries that work with them.
OLDEST = lightning==2.4.0 pytorch-lightning==2.4.0 torch==2.4.1 torchmetrics==1.4.0 jsonargparse==4.39.0 matplotlib==3.8.4 \
	transformers==4.46.3 rich==13.9.4
# pytorch-tabular pins older releases of the others, so it comes without its dependencies, and needs einops.
FRAMEWORKS = chemprop darts einops neuralforecast optuna peft pytorch-forecasting scvi-tools
# Python compiles and keeps only what is imported, which is a small part of what is installed.
INSTALL = -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
PYTEST = -m pytest -q -n 2 --dist loadgroup
# The tests with two ranks spend half of their time waiting, so a third worker helps even on two cores.
ALL_TESTS = $(PYTEST) -n 3

.PHONY: demo test test-fast fuzz lint docs test-oldest test-deepspeed test-third-party bench bench-cooldown bench-early-stop bench-recovery bench-peak bench-frameworks pictures

demo: .venv/has-examples
	.venv/bin/python examples/digits.py

test: .venv/has-test .venv/has-timm
	.venv/bin/python $(ALL_TESTS)
	.venv/bin/python $(PYTEST) tests/second_device

test-fast: .venv/has-test .venv/has-timm
	.venv/bin/python $(PYTEST) -m "not slow"

fuzz: .venv/has-test
	FUZZ_CASES=5000 .venv/bin/python $(PYTEST) tests/fuzz
	FUZZ_CASES=1000 .venv/bin/python $(PYTEST) tests/second_device/test_fuzz.py

lint: .venv/has-test .venv/has-lint
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

docs: .venv/has-docs
	.venv/bin/sphinx-build --quiet --fresh-env --fail-on-warning docs build/docs

test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python $(INSTALL) $(OLDEST) --editable ".[test]"
	.venv-oldest/bin/python $(INSTALL) --no-deps timm
	.venv-oldest/bin/python $(ALL_TESTS)
	.venv-oldest/bin/python $(PYTEST) -rs tests/second_device

# DeepSpeed on the CPU. It compiles one operator, so it needs a C++ compiler.
test-deepspeed:
	$(PYTHON) -m venv .venv-deepspeed
	.venv-deepspeed/bin/python $(INSTALL) "$(TORCH)" setuptools wheel
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu .venv-deepspeed/bin/python $(INSTALL) deepspeed==0.20.4 --editable ".[test]"
	PATH="$(CURDIR)/.venv-deepspeed/bin:$$PATH" DS_ACCELERATOR=cpu .venv-deepspeed/bin/python -m pytest -q tests/with_deepspeed

# Real projects and pretrained models. They are too heavy for CI, and have an environment of their own.
.venv-third-party/ready: pyproject.toml
	$(PYTHON) -m venv .venv-third-party
	.venv-third-party/bin/python $(INSTALL) "$(TORCH)"
	.venv-third-party/bin/python $(INSTALL) $(FRAMEWORKS) --editable ".[test,bench]"
	.venv-third-party/bin/python $(INSTALL) --no-deps timm pytorch-tabular
	touch $@

test-third-party: .venv-third-party/ready
	.venv-third-party/bin/python -m pytest -q tests/third_party

bench: .venv/has-bench .venv/has-timm
	.venv/bin/python benchmarks/speed.py

bench-cooldown: .venv/has-plot
	.venv/bin/python benchmarks/cooldown.py

bench-early-stop: .venv-third-party/ready
	.venv-third-party/bin/python benchmarks/early_stop.py

bench-recovery: .venv/has-bench
	.venv/bin/python benchmarks/recovery.py

bench-peak: .venv-third-party/ready
	.venv-third-party/bin/python benchmarks/peak.py
	.venv-third-party/bin/python benchmarks/no_learning.py

bench-frameworks: .venv-third-party/ready
	.venv-third-party/bin/python benchmarks/frameworks.py

pictures: .venv/has-plot
	.venv/bin/python docs/pictures.py

# timm comes without its dependencies, since torchvision would bring another build of torch.
.venv/has-timm:
	.venv/bin/python $(INSTALL) --no-deps timm
	touch $@

# One call of pip for all that CI needs.
.venv/has-all: pyproject.toml
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	.venv/bin/python $(INSTALL) "$(TORCH)" --editable ".[test,lint,docs]"
	touch .venv/has-test .venv/has-lint .venv/has-docs $@

.venv/has-%: pyproject.toml
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	.venv/bin/python $(INSTALL) "$(TORCH)"
	.venv/bin/python $(INSTALL) --editable ".[$*]"
	touch $@
