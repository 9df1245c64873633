# This file only calls the tools; docs/building.md describes each target.

PREFIX ?= /usr/local
LIBDIR ?= lib
# release, or debug: no optimisation and quick to rebuild.
BUILDTYPE ?= release
BUILD ?= build/$(BUILDTYPE)
# Holds the virtualenv and NVIDIA's headers. Several checkouts may share one.
TOOLS_DIR ?= .tools
BUNDLE ?= dist/gpu-bundle

override TOOLS_DIR := $(abspath $(TOOLS_DIR))
export TOOLS_DIR
export CARGO_TARGET_DIR ?= $(CURDIR)/target
export PATH := $(TOOLS_DIR)/venv/bin:$(PATH)

SETUP := scripts/setup.sh $(TOOLS_DIR)
CONFIGURE := scripts/configure.sh
HEADER_TOOL := cargo run --quiet --target-dir $(TOOLS_DIR)/cargo --package gpumem-headers --
# The product alone builds without NVIDIA's headers.
PRODUCT := $(BUILD)-product
CHECKS := lint check-headers check-aarch64 test-rust test-c test-installed test-package

.PHONY: all build-tools tools product install demo configure build sim headers test record bundle dist clean \
	$(CHECKS)
.NOTPARALLEL:

all: product

# A machine that has meson and ninja needs no network for `make install`.
build-tools:
	@command -v ninja >/dev/null && meson --version 2>/dev/null | grep -qv '^0\.' || $(SETUP) build

tools:
	@$(SETUP) build check cuda12 cuda13 nccl
	@command -v pkg-config >/dev/null || $(SETUP) pkgconf

product: build-tools
	@$(CONFIGURE) $(PRODUCT) --buildtype=$(BUILDTYPE) --prefix="$(abspath $(PREFIX))" --libdir=$(LIBDIR)
	@meson compile -C $(PRODUCT);

install: product
	@meson install -C $(PRODUCT) --no-rebuild;

demo: product
	@examples/demo/run.sh $(PRODUCT)/examples/demo/gpumem-demo $(PRODUCT)/sim

configure: tools
	@$(CONFIGURE) $(BUILD) --buildtype=$(BUILDTYPE) --prefix=/ --libdir=lib --werror \
		-Dtests=true -Dsdk_dir=$(TOOLS_DIR)

build: configure
	@ninja -C $(BUILD) $(TARGETS);

sim: configure
	@ninja -C $(BUILD) sim;

headers:
	@$(HEADER_TOOL) $(HEADERS)

record: build
	python3 scripts/abi_record.py $(BUILD)
	python3 scripts/symbols_page.py $(BUILD)

lint: tools
	cargo fmt --all --check
	cargo clippy --quiet --locked --workspace --all-targets -- --deny warnings
	ruff check . && ruff format --check .
	mypy;

check-headers:
	$(HEADER_TOOL) --check

check-aarch64:
	scripts/check-aarch64.sh

test-rust: sim
	GPUMEM_SIM_DIR=$(abspath $(BUILD))/sim cargo test --quiet --locked --workspace

test-c: configure
	meson test -C $(BUILD) --print-errorlogs $(TESTS);

test-installed: build
	scripts/test-installed.sh $(BUILD)

test-package: build
	BUILD_DIR=$(BUILD) pytest tests/package $(PYTEST_ARGS)

bundle: build
	@$(SETUP) nvcc rmm
	scripts/bundle.sh $(BUILD) $(BUNDLE)

dist:
	@scripts/dist.sh dist

clean:
	rm -rf build dist target

# A part may add targets of its own, and add them to CHECKS.
-include */rules.mk crates/*/rules.mk

test: $(CHECKS)
