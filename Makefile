# CONTRIBUTING.md describes the targets.

# The Salt versions under test, each described in ci/envs/.
OLDEST := 3006.6
MIDDLE := 3006 3007
NEWEST := 3008
# What `make pytest` runs, such as: make pytest SALTS=3008 TESTS='tests/unit -k config'
SALTS ?= $(OLDEST) $(MIDDLE) $(NEWEST)
TESTS ?= tests/unit tests/functional tests/integration
# With WHEEL=1, `make pytest` tests the release wheel instead of the debug build.
WHEEL ?=
# How many test processes run at once. They wait much of the time, so two cores carry five.
JOBS ?= 5
# Only the oldest version has every fault that the demo shows.
DEMO_SALT ?= $(OLDEST)
# What `make wheel` builds for.
ARCHES ?= x86_64 aarch64
# Which benchmarks to run, such as: make bench BENCH='beacons herds', or BENCH=all
BENCH ?=
# Such as: make soak SOAK_MINUTES=10 SOAK_SEED=7 SOAK_SALT=3006.6. With no seed, it draws one.
SOAK_MINUTES ?= 30
SOAK_SEED ?=
SOAK_SALT ?= $(NEWEST)
# A release of Salt, or a series for its newest, such as: make audit-salt SALT=3008.8 ACCEPT=1
SALT ?=
ACCEPT ?=

BUILD := $(CURDIR)/.build
ENVS ?= $(BUILD)/envs
# The sources of Salt's releases, for `make audit-salt` and `make sweep`.
RELEASES ?= $(BUILD)/releases
TOOLS := $(ENVS)/tools
ALL_ENVS := $(foreach salt,$(OLDEST) $(MIDDLE) $(NEWEST),$(ENVS)/$(salt)/.done)
# The release wheel, unpacked into a folder on sys.path, as salt-pip does with onedir's extras.
EXTRAS := $(BUILD)/extras
# The debug build, in the same form. One abi3 build serves every Python.
DEBUG := $(BUILD)/debug
ARCH := $(shell uname -m)

export CARGO_TARGET_DIR ?= $(CURDIR)/target
# Or cargo would look for make's job server, which make does not hand it, and warn.
export CARGO_MAKEFLAGS :=
export PATH := $(TOOLS)/bin:$(PATH)
# Without cached bytecode, compiling Salt is most of the tests' work.
unexport PYTHONDONTWRITEBYTECODE
# $(call pytest,PACKAGE,SALT). Each of Salt's loaders lists every __pycache__, so we make none.
pytest = PYTHONPATH=$1 PYTHONPYCACHEPREFIX=$(BUILD)/bytecode $(ENVS)/$2/bin/python -m pytest
# Tests of one file share their daemons, so each file stays in one process.
parallel = --numprocesses=$1 --dist=loadfile --no-loadscope-reorder
# The install tests' master starts as root and becomes another user.
as_root := $(if $(filter 0,$(shell id -u)),,unshare --map-auto --map-root-user) env
is_set = $(filter-out 0 no false,$1)
side_by_side := --no-print-directory --output-sync --keep-going

.PHONY: check test test-all lint format cargo-test pytest demo bench soak audit-salt sweep
.PHONY: debug extras wheel sdist system system-for-tests
.PHONY: quick-test newest-test oldest-test mixed-test soak-test
.PHONY: install-test install-test-newest install-test-rest debug-test beside-the-wheel

check: debug $(ENVS)/$(NEWEST)/.done
	$(MAKE) --jobs $(side_by_side) lint cargo-test quick-test

# Builds come before the daemons' tests, which would time out behind a compiler.
test: system-for-tests $(TOOLS)/.done
	$(MAKE) --jobs $(side_by_side) lint cargo-test $(ENVS)/$(NEWEST)/.done
	$(MAKE) --jobs $(side_by_side) newest-test install-test-newest

# The longest suites start first, so that no core idles at the end.
test-all: test
	$(MAKE) --jobs $(side_by_side) extras $(ALL_ENVS)
	$(MAKE) --jobs=$(JOBS) $(side_by_side) --old-file=extras \
		oldest-test install-test-rest $(MIDDLE:%=middle-test-%) mixed-test soak-test

demo: extras $(ENVS)/$(DEMO_SALT)/.done
	@PYTHONPATH=$(EXTRAS) $(ENVS)/$(DEMO_SALT)/bin/python -m tests.faults

bench: extras $(ENVS)/bench/.done $(ENVS)/3006/.done
	@ci/check-system bench
	@PYTHONPATH=$(EXTRAS) $(ENVS)/bench/bin/python -m tests.bench $(BENCH)

lint: debug
	python -B -m ci.check_layers
	cargo fmt --check
	cargo clippy --locked --all-targets --all-features -- -D warnings
	ruff format --check
	ruff check
	mypy
	PYTHONPATH=$(DEBUG) stubtest --mypy-config-file pyproject.toml saltext.hotpath._native
	python ci/notices.py | diff --brief - THIRD-PARTY-NOTICES.txt
	actionlint=$$(ci/find-program actionlint) && "$$actionlint" .github/workflows/*.yml

format: $(TOOLS)/.done
	cargo fmt
	ruff check --fix-only
	ruff format
	python ci/notices.py > THIRD-PARTY-NOTICES.txt

cargo-test:
	cargo test --locked

pytest: $(SALTS:%=pytest-%)

pytest-%: $(if $(call is_set,$(WHEEL)),extras,debug) $(ENVS)/%/.done
	$(call pytest,$(BUILD)/$<,$*) $(TESTS)

quick-test: debug $(ENVS)/$(NEWEST)/.done
	$(call pytest,$(DEBUG),$(NEWEST)) $(call parallel,$(JOBS)) tests/functional tests/unit

newest-test: debug $(ENVS)/$(NEWEST)/.done
	$(call pytest,$(DEBUG),$(NEWEST)) $(call parallel,$(JOBS)) \
		tests/integration tests/functional tests/unit

oldest-test: extras $(ENVS)/$(OLDEST)/.done
	$(call pytest,$(EXTRAS),$(OLDEST)) $(call parallel,2) tests/integration tests/functional tests/unit

middle-test-%: extras $(ENVS)/%/.done
	$(call pytest,$(EXTRAS),$*) -m 'not oldest_and_newest' tests/integration tests/functional tests/unit

mixed-test: extras $(ALL_ENVS)
	$(call pytest,$(EXTRAS),$(NEWEST)) tests/mixed
	$(call pytest,$(EXTRAS),$(OLDEST)) tests/mixed/test_switching.py

install-test: install-test-newest install-test-rest

# The cases that have the newest Salt in their id. They install the debug build's wheel.
install-test-newest: debug $(ENVS)/$(NEWEST)/.done
	$(as_root) WHEEL_FOLDER=$(DEBUG)-wheel $(call pytest,$(DEBUG),$(NEWEST)) tests/install -k '[$(NEWEST)]'

install-test-rest: extras debug $(ENVS)/$(OLDEST)/.done $(ENVS)/$(NEWEST)/.done
	$(as_root) $(call pytest,$(EXTRAS),$(NEWEST)) tests/install -k 'not [$(NEWEST)]'

# `make test` needs neither of these two. They stay because scripts may call them.
debug-test: debug $(ENVS)/$(OLDEST)/.done
	$(call pytest,$(DEBUG),$(OLDEST)) $(call parallel,$(JOBS)) tests/functional tests/unit

beside-the-wheel: lint cargo-test debug-test

soak: extras $(ENVS)/$(SOAK_SALT)/.done
	@PYTHONPATH=$(EXTRAS) exec $(ENVS)/$(SOAK_SALT)/bin/python -m tests.soak \
		--minutes=$(SOAK_MINUTES) $(SOAK_SEED:%=--seed=%)

soak-test: soak-test-$(OLDEST) soak-test-$(NEWEST)

soak-test-%: extras $(ENVS)/%/.done
	PYTHONPATH=$(EXTRAS) exec $(ENVS)/$*/bin/python -m tests.soak --minutes=2 --seed=1

audit-salt: $(TOOLS)/.done
	@test -n "$(SALT)" || { echo "Name a release: make audit-salt SALT=3008.8" >&2; exit 2; }
	@PYTHONPATH=python python -B -m ci.audit_salt $(SALT) --releases=$(RELEASES) \
		$(if $(call is_set,$(ACCEPT)),--accept)

# With no SALT, on releases that together have every reviewed variant of Salt's code.
sweep: extras $(ALL_ENVS)
	@PYTHONPATH=$(EXTRAS) PYTHONPYCACHEPREFIX=$(BUILD)/bytecode python -m ci.sweep $(SALT) \
		--releases=$(RELEASES) --envs=$(ENVS)

system:
	@ci/check-system

system-for-tests:
	@ci/check-system test

# One at a time, and only those that Rust can build for here. `make wheel-ARCH` insists on one.
wheel: system
	@for arch in $(ARCHES); do \
		if ci/check-target $$arch; then $(MAKE) wheel-$$arch || exit; fi; \
	done

# A wheel reaches dist/ only once it has passed the check. Unless it is told where zig is, maturin
# starts a Python for each C file. Unless it gets -g0, zig writes debug symbols, only to strip them.
wheel-%: system $(TOOLS)/.done
	@ci/check-target $*
	rm -rf $(BUILD)/$@ dist/*_$*.whl
	OPENSSL_NO_VENDOR=0 CFLAGS="-g0 $$CFLAGS" CXXFLAGS="-g0 $$CXXFLAGS" \
	CARGO_ZIGBUILD_ZIG_COMMAND=$$(echo $(TOOLS)/lib/*/site-packages/ziglang/zig) \
	CARGO_TARGET_DIR=$(CARGO_TARGET_DIR)/manylinux maturin build --release --zig \
		--compatibility manylinux2014 --target $*-unknown-linux-gnu \
		--interpreter $(TOOLS)/bin/python --out $(BUILD)/$@
	python ci/check_wheel.py $(BUILD)/$@/*.whl
	mkdir -p dist
	mv $(BUILD)/$@/*.whl dist/

sdist: $(TOOLS)/.done
	maturin sdist --out dist

extras: wheel-$(ARCH)
	$(call unpack,dist/*_$(ARCH).whl,$(EXTRAS))

# With this machine's compiler and for its glibc, as in an install from source.
debug: $(DEBUG)/.done

# The package's folder is a link to the sources, so a Python edit needs no build. RECORD is deleted
# because the package would take an edited file for a damaged one.
$(DEBUG)/.done: $(shell find src) build.rs Cargo.toml Cargo.lock .cargo/config.toml pyproject.toml \
		| system $(TOOLS)/.done
	rm -rf $(DEBUG)-wheel
	maturin build --interpreter $(TOOLS)/bin/python --compression-method stored --out $(DEBUG)-wheel
	$(call unpack,$(DEBUG)-wheel/*.whl,$(DEBUG))
	mv $(DEBUG)/saltext/hotpath/_native.abi3.so python/saltext/hotpath/
	rm -r $(DEBUG)/saltext/hotpath $(DEBUG)/*.dist-info/RECORD
	ln -s $(CURDIR)/python/saltext/hotpath $(DEBUG)/saltext/
	touch $@

unpack = rm -rf $2 && uv pip install --quiet --no-cache --python $(TOOLS) --target $2 $1

$(TOOLS)/.done: ci/envs/tools.txt | system
	python3 -m venv --clear $(TOOLS)
	$(TOOLS)/bin/pip install --quiet --requirement $<
	touch $@

.PRECIOUS: $(ENVS)/%/.done
$(ENVS)/%/.done: ci/envs/%.txt ci/envs/common.txt ci/envs/overrides.txt | $(TOOLS)/.done
	ci/make-env $* $(@D)
	touch $@

$(ENVS)/bench/.done: ci/envs/$(NEWEST).txt
