# The Salt versions under test, each described in ci/envs/. Narrow with: make pytest SALTS=3008
SALTS ?= 3006.6 3006 3007 3008
# What pytest runs for each of them, such as: make pytest TESTS='tests/unit -k config'
TESTS ?= tests/unit tests/functional tests/integration
# How many suites `make test` runs at once. Two cores carry six.
JOBS ?= 6
# The one version that has every fault.
DEMO_SALT ?= 3006.6
# What `make wheel` builds for.
ARCHES ?= x86_64 aarch64
# Which benchmarks to run, such as: make bench BENCH='beacons herds', or BENCH=all
BENCH ?=
# Such as: make soak SOAK_MINUTES=10 SOAK_SEED=7 SOAK_SALT=3006.6. With no seed, it draws one.
SOAK_MINUTES ?= 30
SOAK_SEED ?=
SOAK_SALT ?= 3008
# A release of Salt, or a series for its newest, such as: make audit-salt SALT=3008.8 ACCEPT=1
SALT ?=
ACCEPT ?=

BUILD := $(CURDIR)/.build
ENVS ?= $(BUILD)/envs
# The sources of Salt's releases, for `make audit-salt` and `make sweep`.
RELEASES ?= $(BUILD)/releases
TOOLS := $(ENVS)/tools
# Like onedir's extras folder: a plain folder on sys.path. One abi3 build serves every Python.
EXTRAS := $(BUILD)/extras
# The same, with the debug build.
DEBUG := $(BUILD)/debug
ARCH := $(shell uname -m)
# What another compiler, linker and C library could break: the wrappers that make a fork safe,
# libzmq's macros, unwinding, threads and signals, and each C library's way to the network.
DEBUG_TESTS := tests/unit/test_native.py tests/unit/test_codec.py \
	tests/functional/request_client/test_fork.py tests/functional/request_client/test_options.py \
	tests/functional/beacons/test_inotify_beacon.py tests/functional/git_provider/test_network.py

export CARGO_TARGET_DIR ?= $(CURDIR)/target
# Or cargo would look for make's job server, which make does not hand it, and warn.
export CARGO_MAKEFLAGS :=
export PATH := $(TOOLS)/bin:$(PATH)
# Without cached bytecode, compiling Salt is most of the tests' work.
unexport PYTHONDONTWRITEBYTECODE
# $(call pytest,PACKAGE,SALT). Each of Salt's loaders lists every __pycache__, so we make none.
pytest = PYTHONPATH=$1 PYTHONPYCACHEPREFIX=$(BUILD)/bytecode $(ENVS)/$2/bin/python -m pytest

.PHONY: test demo bench soak lint format wheel extras debug system system-for-tests
.PHONY: audit-salt sweep
.PHONY: beside-the-wheel cargo-test debug-test pytest mixed-test install-test soak-test

# The builds come first, so that no daemon under test waits for them. Of the suites, those that
# mostly wait start first, so that no core idles at the end.
test: system-for-tests $(TOOLS)/.done
	$(MAKE) --jobs extras beside-the-wheel
	$(MAKE) --jobs=$(JOBS) --output-sync --keep-going --old-file=extras --old-file=debug \
		pytest soak-test mixed-test install-test

# What needs no wheel. It lets the wheel go ahead, so that its own light end runs while the wheel's
# last steps use only one core.
beside-the-wheel:
	nice -n 3 $(MAKE) --jobs=1 lint $(SALTS:%=$(ENVS)/%/.done)
	$(MAKE) --jobs=1 --old-file=debug cargo-test debug-test

demo: extras $(ENVS)/$(DEMO_SALT)/.done
	@PYTHONPATH=$(EXTRAS) $(ENVS)/$(DEMO_SALT)/bin/python -m tests.faults

bench: extras $(ENVS)/bench/.done
	@ci/check-system bench
	@PYTHONPATH=$(EXTRAS) $(ENVS)/bench/bin/python -m tests.bench $(BENCH)

lint: debug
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

pytest-%: extras $(ENVS)/%/.done
	$(call pytest,$(EXTRAS),$*) $(TESTS)

mixed-test: extras $(ENVS)/3006.6/.done $(ENVS)/3006/.done $(ENVS)/3007/.done $(ENVS)/3008/.done
	$(call pytest,$(EXTRAS),3008) tests/mixed
	$(call pytest,$(EXTRAS),3006.6) tests/mixed/test_switching.py

# The tests' master starts as root and becomes another user.
AS_ROOT := $(if $(filter 0,$(shell id -u)),,unshare --map-auto --map-root-user)
install-test: extras debug $(ENVS)/3006.6/.done $(ENVS)/3008/.done
	$(AS_ROOT) env $(call pytest,$(EXTRAS),3008) tests/install

debug-test: debug $(ENVS)/3006.6/.done
	$(call pytest,$(DEBUG),3006.6) $(DEBUG_TESTS)

soak: extras $(ENVS)/$(SOAK_SALT)/.done
	@PYTHONPATH=$(EXTRAS) exec $(ENVS)/$(SOAK_SALT)/bin/python -m tests.soak \
		--minutes=$(SOAK_MINUTES) $(SOAK_SEED:%=--seed=%)

soak-test: soak-test-3006.6 soak-test-3008

soak-test-%: extras $(ENVS)/%/.done
	PYTHONPATH=$(EXTRAS) exec $(ENVS)/$*/bin/python -m tests.soak --minutes=2 --seed=1

audit-salt: $(TOOLS)/.done
	@test -n "$(SALT)" || { echo "Name a release: make audit-salt SALT=3008.8" >&2; exit 2; }
	@PYTHONPATH=python python -B -m ci.audit_salt $(SALT) --releases=$(RELEASES) \
		$(if $(filter-out 0 no false,$(ACCEPT)),--accept)

# With no SALT, on releases that together have every reviewed variant of Salt's code.
sweep: extras $(ENVS)/3006.6/.done $(ENVS)/3006/.done $(ENVS)/3007/.done $(ENVS)/3008/.done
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

$(ENVS)/bench/.done: ci/envs/3008.txt
